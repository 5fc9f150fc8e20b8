"""Detect whether the samples of a wide count table are in its rows or in its columns."""

import re
from typing import Literal

import numpy as np

from meltline_core.errors import SettingsError
from meltline_core.schema.class_names import is_latin_name, is_recognised_taxon
from meltline_core.tabular.cell_grid import CellGrid
from meltline_core.user_message import Setting
from meltline_results.assemblage.readers.depths import find_depth_cells
from meltline_results.assemblage.readers.header_classification import (
    HEADER_PATTERNS,
    VariableRole,
    classify_column_name,
    matches_column_name,
)

SampleOrientation = Literal["rows", "columns"]
_MAX_INSPECTED_ROWS = 50
_MIN_DECISIVE_SCORE = 1
_SAMPLE_HEADER_PATTERN = r"(sample|slide|sector|site|plant|source|reference).*"
_TAXON_HEADER_PATTERN = f"{HEADER_PATTERNS['taxon_names']}|element"
_METADATA_ROLES = (VariableRole.SAMPLE, VariableRole.DEPTH, VariableRole.AGE, VariableRole.METADATA)


def count_label_columns(grid: CellGrid) -> int:
    """Return the number of leading columns that hold text, or that are empty below a non-numeric header."""
    body = grid.select_cells(slice(1, None))
    is_empty = ~body.is_filled.any(axis=0) & np.isnan(grid.numbers[0])
    return int(np.cumprod(body.is_text_column | is_empty).sum())


def detect_orientation(grid: CellGrid) -> SampleOrientation:
    """Return where the samples of `grid`, whose first row is the header, are. Raise `SettingsError` if unclear."""
    label_count = count_label_columns(grid)
    label_headers = grid.texts[0, :label_count]
    column_names = grid.texts[0, label_count:].tolist()
    if column_names and find_depth_cells(grid.select_cells(slice(1)))[0, label_count:].mean() > 0.5:
        if not label_count:
            raise SettingsError(f"{grid.source_name} has no names of taxa in its first row or in its first column")
        return "columns"
    if not label_count:
        return "rows"
    if classify_column_name(label_headers[0]) == VariableRole.DEPTH and find_depth_cells(grid)[1:, 0].mean() > 0.5:
        return "rows"

    # A positive score means that the column names are the taxa.
    row_names = [" ".join(labels).strip() for labels in grid.texts[1:_MAX_INSPECTED_ROWS, :label_count]]
    score = _score_taxon_names(column_names) - _score_taxon_names(row_names)
    if any(matches_column_name(_SAMPLE_HEADER_PATTERN, header) for header in label_headers):
        score += 1.5
    if any(matches_column_name(_TAXON_HEADER_PATTERN, header) for header in label_headers):
        score -= 2
    if abs(score) < _MIN_DECISIVE_SCORE:
        raise SettingsError(
            t"{grid.source_name}: either '{row_names[0]}' or '{grid.texts[0, -1]}' could be a sample; "
            t"give {Setting('samples_in', 'rows')} or {Setting('samples_in', 'columns')}",
            code="ambiguous_orientation",
        )
    return "rows" if score > 0 else "columns"


def _score_taxon_names(names: list[str]) -> float:
    """Return a score that is high for taxa mixed with some metadata, and low for numbered samples."""
    unnumbered_names = [name for name in names if not re.search(r"\d", name)]
    metadata_count = sum(classify_column_name(name) in _METADATA_ROLES for name in unnumbered_names)
    score = 0.0
    if 0 < metadata_count < len(names) / 2:
        score += 1
    if any(map(is_recognised_taxon, names)):
        score += 1.5
    elif sum(map(is_latin_name, unnumbered_names)) > len(names) / 2:
        score += 1
    if len(unnumbered_names) < 0.4 * len(names):
        score -= 1.5
    return score
