"""Time the simulation and the recording of raw FlowCam frames."""

from benchmarks import inputs
from benchmarks.interfaces.timing import Group, Timings, create_workspace, time_commands


def measure_timings(frame_count: int) -> Timings:
    """Yield the timings for `frame_count` frames. The run of beads has a tenth as many, because simulation is slow."""
    create_workspace({"frames": inputs.create_frame_directory(3, frame_count)})
    yield from time_commands(
        "process frames -o out.h5 --model icecore-sim",
        "simulate flowcam beads --beads-um 5 --frames {tenth}",
        "process beads -o beads.h5",
        "calibrate beads beads.h5 --diameter-um 5 -o out",
        tenth=frame_count // 10,
    )


GROUP = Group(measure_timings, "simulated frames", (300, 3000, 30_000))
