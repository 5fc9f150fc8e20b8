"""Time the commands that write and read labelled images. `benchmarks.training` times the networks that need PyTorch."""

from benchmarks.interfaces.timing import Group, Timings, create_workspace, time_commands


def measure_timings(images_per_class: int) -> Timings:
    """Yield the timings for `images_per_class` simulated images of each class."""
    create_workspace()
    yield from time_commands(
        "simulate labelled images --per-class {n} --seed 77",
        "evaluate icecore-sim images",
        "models calibrate icecore-sim images -o out",
        "train classifier images --network linear -o out",
        n=images_per_class,
    )


GROUP = Group(measure_timings, "simulated images a class", (20, 200, 2000))
