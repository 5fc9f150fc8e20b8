"""Storage of a run in its journal and run file, and the summaries, tables and exports that are derived from it."""

from typing import Any

Json = dict[str, Any]
"""A JSON object, as the command line prints it or a web page receives it."""
