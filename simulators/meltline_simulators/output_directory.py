"""Create the directory that a simulated instrument writes to while it runs."""

from pathlib import Path

from meltline_core.errors import OutputError
from meltline_core.simulation_marker import write_simulation_marker


def create_output_directory(output_directory: Path) -> None:
    """Create `output_directory` with the simulation marker as its first file.

    Raise `OutputError` if it already contains files, because they might be real data.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise OutputError(f"{output_directory} already exists and is never overwritten")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        write_simulation_marker(output_directory)
    except OSError as error:
        raise OutputError(f"{output_directory} cannot be written: {error.strerror}") from error
