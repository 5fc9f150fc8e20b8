"""The marker file of simulated data, and the rule that keeps an unproven model from labelling real data."""

from pathlib import Path

SIMULATION_MARKER_NAME = "SIMULATED.txt"


def write_simulation_marker(directory: Path) -> None:
    """Mark the contents of `directory` as simulated."""
    (directory / SIMULATION_MARKER_NAME).write_text(
        "These files were drawn by meltline's simulator, not by an instrument.\n"
    )


def has_simulation_marker(directory: Path) -> bool:
    """Return whether `directory` is marked as simulated."""
    return (directory / SIMULATION_MARKER_NAME).is_file()


NOT_VALIDATED_REASON = (
    "scored too low on other labs' real images (teach a model on the review page, train one from this one, "
    "or calibrate it on your own labelled images)"
)


def get_real_data_refusal(is_simulated: bool, is_validated: bool) -> str:
    """Return why a classifier must not label real particles, as a phrase to follow its name; empty if it may."""
    if is_simulated:
        return "has seen only simulated particles"
    return "" if is_validated else NOT_VALIDATED_REASON
