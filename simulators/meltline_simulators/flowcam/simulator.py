"""Simulate one FlowCam run: the instrument's files, and the ground truth in `truth.tsv` and `truth.json`."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from meltline_simulators.flowcam.camera import FlowCellScene, RenderedParticle, SimulatedCamera
from meltline_simulators.flowcam.writers import (
    FlowCamExportWriter,
    FlowCamWriter,
    OutputOptions,
    RawFrameWriter,
    RunDirectoryWriter,
)
from meltline_simulators.output_directory import create_output_directory

FlowCamOutputFormat = Literal["run", "frames", "export"]
_WRITER_CLASSES: dict[FlowCamOutputFormat, type[FlowCamWriter]] = {
    "run": RunDirectoryWriter,
    "frames": RawFrameWriter,
    "export": FlowCamExportWriter,
}
_DEFAULT_SCENE = FlowCellScene()


def simulate_flowcam(
    output_directory: Path,
    frame_count: int,
    scene: FlowCellScene = _DEFAULT_SCENE,
    *,
    output_format: FlowCamOutputFormat = "run",
    pace_fps: float = 0,
    seed: int = 0,
    delay_writes: bool = False,
    lzw: bool = False,
    particles_per_collage: int = 900,
    after_frame: Callable[[int], bool | None] = lambda _: None,
) -> None:
    """Write `frame_count` frames of `scene` to a new `output_directory`.

    `pace_fps` limits the frame rate; 0 means no limit. `after_frame` receives each frame's index. If it returns True,
    the run ends early, with complete files. `OutputOptions` describes the other parameters.
    """
    create_output_directory(output_directory)
    camera = SimulatedCamera(scene, seed)
    options = OutputOptions(
        output_directory,
        scene.optics,
        camera.background,
        start_time_s=time.time() // 1,
        is_paced=bool(pace_fps),
        lzw=lzw,
        delay_writes=delay_writes,
        particles_per_collage=particles_per_collage,
    )
    writer = _WRITER_CLASSES[output_format](options)
    start_s = time.monotonic()
    with (output_directory / "truth.tsv").open("w") as truth_file:
        truth_file.write("frame\tparticle\tclass_name\tdiameter_um\tx_px\ty_px\tstuck\n")
        for frame_index in range(frame_count):
            image, particles = camera.capture_frame()
            if pace_fps:
                time.sleep(max(start_s + frame_index / pace_fps - time.monotonic(), 0))
            writer.write_frame(image, frame_index)
            truth_file.writelines(_format_truth_row(frame_index, particle) for particle in particles)
            if after_frame(frame_index):
                break
    written_frame_count = frame_index + 1
    writer.finish_run(written_frame_count)
    (output_directory / "truth.json").write_text(json.dumps(_build_ground_truth(scene, written_frame_count), indent=2))


def _format_truth_row(frame_index: int, particle: RenderedParticle) -> str:
    return (
        f"{frame_index}\t{particle.particle_id}\t{particle.class_name}\t{particle.diameter_um:.4f}\t"
        f"{particle.x_px}\t{particle.y_px}\t{particle.is_stuck}\n"
    )


def _build_ground_truth(scene: FlowCellScene, frame_count: int) -> dict[str, object]:
    classes = {
        population.class_name: {
            "concentration_per_ml": scene.compute_concentration_per_ml(population),
            "mass_concentration_ng_ml": scene.compute_concentration_per_ml(population) * population.mean_mass_ng,
            "median_diameter_um": population.median_diameter_um,
            "density_g_cm3": population.density_g_cm3,
        }
        for population in scene.populations
    }
    return {"frames": frame_count, "imaged_volume_ml": frame_count * scene.optics.frame_volume_ml, "classes": classes}
