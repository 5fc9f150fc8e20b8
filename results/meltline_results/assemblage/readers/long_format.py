"""Pivot long tables, which have a row for each sample and taxon, such as those of the EMPD and of R's neotoma2.

The EMPD is the European Modern Pollen Database.
"""

from dataclasses import dataclass

import numpy as np

from meltline_core.errors import SettingsError
from meltline_core.tabular.cell_grid import CellGrid
from meltline_core.text_normalisation import normalise_name
from meltline_core.types import Array
from meltline_results.assemblage.counts import check_table_size
from meltline_results.assemblage.names import to_lookup_key
from meltline_results.assemblage.readers.header_classification import (
    HEADER_PATTERNS,
    VariableRole,
    classify_column_name,
    matches_column_name,
)
from meltline_results.assemblage.readers.variables import (
    SampleTable,
    TableVariable,
    create_variable,
    find_attribute_columns,
)

_AMOUNT_HEADER_PATTERNS = (
    "counted",
    "counts?|n|nisp|number",
    "values?|abundance|amount",
    r"%|percent(age)?|rel abund\w*",
)
"""The names of a column of amounts, in order of preference."""
_MIN_EXPORT_COLUMN_COUNT = 11
"""A table with meltline's column names and at least this many columns is an export of a run, and is rejected."""


@dataclass(frozen=True)
class _LongLayout:
    """The meaning of a long table's columns."""

    column_names: list[str]
    roles: list[VariableRole]
    is_text_column: Array
    taxon_column: int
    amount_columns: list[int]
    """The first is read. The others are alternative measures."""
    attribute_columns: dict[str, int]
    """The indices of the columns that describe a taxon, such as its group or units, by attribute name."""
    original_name_columns: list[int]
    """The EMPD lists several original types under one accepted name, and their counts are summed."""


def pivot_long_table(grid: CellGrid) -> SampleTable | None:
    """Return `grid`, whose first row is the header, with a column for each taxon. Return None if it is not long."""
    import pandas as pd

    body = grid.select_cells(slice(1, None))
    layout = _detect_long_layout(grid.texts[0].tolist(), body)
    if layout is None:
        return None
    amount_column = layout.amount_columns[0]
    is_total = np.isin(np.char.lower(body.first_filled_cells.astype(str)), ("total", "sum"))
    has_amount = np.isfinite(body.numbers[:, amount_column])
    body = body.select_cells(body.is_filled[:, layout.taxon_column] | (has_amount & ~is_total))

    row_taxa = _create_row_taxa(body, layout)
    taxon_keys = [f"{to_lookup_key(normalise_name(taxon.name))} {taxon.role}" for taxon in row_taxa]
    taxon_indices, _ = pd.factorize(np.array(taxon_keys))
    _, first_rows = np.unique(taxon_indices, return_index=True)
    taxa = [row_taxa[row] for row in first_rows]
    key_columns, sample_indices = _identify_samples(body, layout, taxon_indices)
    check_table_size(grid.source_name, sample_indices.max() + 1, len(taxa))

    original_names = body.texts[:, layout.original_name_columns]
    is_duplicate = pd.DataFrame(np.c_[sample_indices, taxon_indices, original_names]).duplicated()
    if is_duplicate.any():
        row = int(is_duplicate.argmax())
        raise SettingsError(
            f"{body.format_cell_location(row, amount_column)}: '{row_taxa[row].name}' is listed twice for one sample; "
            "sum the rows, or distinguish the samples in a column named sample"
        )
    key_variables = [
        create_variable(layout.column_names[index], grid.format_cell_reference(0, index), {})
        for index in key_columns.tolist()
    ]
    wide_body = body.to_wide_format(key_columns, amount_column, sample_indices, taxon_indices)
    note = f"read a row for each sample and taxon, from '{layout.column_names[amount_column]}'"
    return SampleTable(key_variables + taxa, wide_body, [note])


def _find_columns(column_names: list[str], *patterns: str) -> list[int]:
    """Return the indices of the matching `column_names`, in the order of `patterns`."""
    return [
        index for pattern in patterns for index, name in enumerate(column_names) if matches_column_name(pattern, name)
    ]


def _detect_long_layout(column_names: list[str], body: CellGrid) -> _LongLayout | None:
    has_export_columns = "class_name" in column_names and ("counted" in column_names or "particle_id" in column_names)
    if has_export_columns and len(column_names) >= _MIN_EXPORT_COLUMN_COUNT:
        raise SettingsError(f"{body.source_name} is an export of a run, with rows that are not taxa; give the run file")
    is_text = body.is_text_column
    amount_columns = [index for index in _find_columns(column_names, *_AMOUNT_HEADER_PATTERNS) if not is_text[index]]
    name_candidates = _find_columns(column_names, HEADER_PATTERNS["taxon_names"], "species|name")
    name_columns = [index for index in name_candidates if is_text[index]]
    if not (amount_columns and name_columns):
        return None
    roles = [classify_column_name(name) for name in column_names]
    has_repeated_taxa = len(set(body.texts[:, name_columns[0]])) < len(body.texts)
    if not (has_repeated_taxa or VariableRole.SAMPLE in roles):
        return None
    # Further numeric columns with unknown names indicate a wide table. One is tolerated if taxa repeat.
    is_data_column = np.isin(roles, (VariableRole.TAXON, VariableRole.PERCENTAGE)) & ~is_text
    is_data_column &= body.is_filled.any(axis=0)
    max_extra_column_count = 1 if has_repeated_taxa else 0
    if np.delete(is_data_column, amount_columns).sum() > max_extra_column_count:
        return None
    return _LongLayout(
        column_names=column_names,
        roles=roles,
        is_text_column=is_text,
        taxon_column=name_columns[0],
        amount_columns=amount_columns,
        attribute_columns=find_attribute_columns(column_names),
        original_name_columns=_find_columns(column_names, "original varname|var"),
    )


def _create_row_taxa(body: CellGrid, layout: _LongLayout) -> list[TableVariable]:
    """Return the taxon of each row. Rows with the same name and attributes share one object."""
    default_attributes = {"units": layout.column_names[layout.amount_columns[0]]}
    descriptions = body.texts[:, [layout.taxon_column, *layout.attribute_columns.values()]]
    taxon_by_description: dict[tuple[str, ...], TableVariable] = {}
    row_taxa = []
    for row, description in enumerate(map(tuple, descriptions)):
        if description not in taxon_by_description:
            name, *attribute_values = description
            attributes = default_attributes | dict(zip(layout.attribute_columns, attribute_values, strict=True))
            location = body.format_cell_reference(row, layout.taxon_column)
            taxon_by_description[description] = create_variable(name, location, attributes)
        row_taxa.append(taxon_by_description[description])
    return row_taxa


def _identify_samples(body: CellGrid, layout: _LongLayout, taxon_indices: Array) -> tuple[Array, Array]:
    """Return the indices of the columns that identify a sample, and the sample index of each row."""
    import pandas as pd

    # Compare parsed values, so that 1.5 equals 1.50 and NA is missing.
    cells = pd.DataFrame(np.where(body.is_text, body.texts, body.numbers))
    is_key = layout.is_text_column | np.isin(layout.roles, (VariableRole.AGE, VariableRole.METADATA))
    # A column that is constant for each taxon, such as its family, does not identify a sample.
    is_key &= (cells.groupby(taxon_indices).nunique(dropna=False) > 1).any().to_numpy()
    is_key |= np.isin(layout.roles, (VariableRole.SAMPLE, VariableRole.DEPTH))
    non_key_columns = [
        layout.taxon_column,
        *layout.amount_columns,
        *layout.attribute_columns.values(),
        *layout.original_name_columns,
        *_find_columns(layout.column_names, "notes?|comments?|remarks?"),
    ]
    is_key[non_key_columns] = False
    keys = cells.loc[:, is_key]
    if VariableRole.SAMPLE in layout.roles:
        # A sample's depth is often written in only one of its rows, so fill the others.
        keys_by_sample = keys.groupby(body.texts[:, layout.roles.index(VariableRole.SAMPLE)])
        has_conflict = keys_by_sample.transform("nunique") > 1
        keys = keys.where(keys.notna() | has_conflict, keys_by_sample.transform("first"))
    sample_indices, _ = pd.factorize(np.array([str(row) for row in keys.to_numpy().tolist()]))
    return np.flatnonzero(is_key), sample_indices
