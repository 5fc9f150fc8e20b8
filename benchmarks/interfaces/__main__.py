"""Print a table of timings for each group: `python -m benchmarks.interfaces [GROUP[=SIZE,...]]... [--sizes NAME,...]`.

A size is a number, or small, large and xlarge. A step that fails is reported, and the others still run.
"""

import argparse
import sys
import traceback
from collections import defaultdict
from importlib import import_module

from benchmarks.interfaces.timing import FAILED_CELL, Group, create_workspace

_GROUP_NAMES = (
    "fixed",
    "commands",
    "exports",
    "figures",
    "python",
    "requests",
    "samples",
    "flowcam",
    "teaching",
    "library",
    "line",
    "frames",
    "slides",
    "sectors",
    "labelled",
    "tables",
    "logs",
    "simulations",
    "imports",
)
_SIZE_NAMES = ("small", "large", "xlarge")


def select_sizes(group: Group, size_list: str) -> list[int]:
    """Return the distinct sizes of the comma-separated `size_list`. A group of one size has it under every name."""
    size_by_name = {name: group.sizes[min(index, len(group.sizes) - 1)] for index, name in enumerate(_SIZE_NAMES)}
    return list(dict.fromkeys(size_by_name.get(size) or int(size) for size in size_list.split(",")))


def print_table(group_name: str, size_list: str) -> bool:
    """Measure a group and print its table. Return whether every step succeeded."""
    group = import_module(f"benchmarks.interfaces.{group_name}").GROUP
    sizes = select_sizes(group, size_list)
    cells_by_title: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for size in sizes:
        try:
            for title, cell in group.measure_timings(size):
                cells_by_title[title][size] = cell
        except Exception:
            traceback.print_exc()
            cells_by_title["The remaining steps"][size] = FAILED_CELL
    print(f"\n| {group_name}: {group.size_unit} |", *(f"{size:,} |" for size in sizes))
    print("|---|" + "---|" * len(sizes))
    for title, cells in cells_by_title.items():
        print(f"| {title} |", *(f"{cells.get(size, '')} |" for size in sizes), flush=True)
    return not any(FAILED_CELL in cells.values() for cells in cells_by_title.values())


def main() -> None:
    """Print the tables that the command line selects, and exit with 1 if a step failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=_GROUP_NAMES, help=f"default: {' '.join(_GROUP_NAMES)}")
    parser.add_argument("--sizes", default="small,large", help="default: small,large")
    arguments = parser.parse_args()
    selections = [argument.partition("=") for argument in arguments.groups]
    if unknown_names := [name for name, _, _ in selections if name not in _GROUP_NAMES]:
        parser.error(f"unknown groups: {', '.join(unknown_names)}")
    print("A command's cell has its elapsed time, its CPU time and its peak memory, all with start-up.")
    successes = [print_table(name, size_list or arguments.sizes) for name, _, size_list in selections]
    create_workspace()
    sys.exit(0 if all(successes) else 1)


if __name__ == "__main__":
    main()
