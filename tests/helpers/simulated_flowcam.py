"""Write small simulated FlowCam runs."""

from meltline_simulators.flowcam.camera import FlowCamOptics, FlowCellScene
from meltline_simulators.flowcam.simulator import simulate_flowcam

SMALL_OPTICS = FlowCamOptics(width_px=640, height_px=480)


def simulate_run(output_directory, frame_count=60, form="run", scene=None, **options):
    """Write a run and return `output_directory`.

    `form` is "run" for a `.lst` table with collages, "frames" for raw frames, or "export" for a CSV with one image for
    each particle.
    """
    options.setdefault("particles_per_collage", 40)
    simulate_flowcam(
        output_directory, frame_count, scene or FlowCellScene(optics=SMALL_OPTICS), output_format=form, **options
    )
    return output_directory
