"""The user's table of display names and groups, with the columns `class`, `display name` and `group`."""

import shutil
from pathlib import Path
from typing import Any

from meltline_core.errors import ModelError, SettingsError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.schema.class_naming import ClassNaming
from meltline_core.tabular.reader import ColumnSpec, TableRow, read_table
from meltline_core.text_normalisation import normalise_name, normalise_whitespace
from meltline_models.classification.manifest import ClassifierManifest
from meltline_models.detection.manifest import DetectorManifest
from meltline_models.model_directory import ModelDirectory

_COLUMN_SPECS = {
    "class": ColumnSpec(("class", "classes", "classname", "code")),
    "display name": ColumnSpec(("displayname", "displaynames", "display", "name", "fullname", "classdisplayname")),
    "group": ColumnSpec(("group", "groups", "groupname", "classgroup")),
}


def read_naming_table(path: Path, naming: ClassNaming) -> ClassNaming:
    """Return `naming` with the display names and groups of the table at `path`.

    An empty cell removes a display name or a group. A class or a column that the table lacks is unchanged.
    """
    header, rows = read_table(path, _COLUMN_SPECS, ["class"], keep_total_rows=True)
    if len(header.column_indices) == 1:
        raise SettingsError(
            f"{path} has no column 'display name' or 'group'; the headings are {', '.join(header.column_names)}"[:500]
        )
    text_by_column = {"display name": dict(naming.display_names), "group": dict(naming.groups)}
    for class_name, row in _index_rows_by_class(rows, naming).items():
        for column in text_by_column.keys() & header.column_indices.keys():
            text_by_column[column][class_name] = normalise_whitespace(row.texts.get(column, ""))

    display_names = {}
    groups = {}
    group_by_key: dict[str, str] = {}
    for class_name in naming.classes:
        if display_name := text_by_column["display name"].get(class_name):
            display_names[class_name] = display_name
        if group := text_by_column["group"].get(class_name):
            groups[class_name] = group_by_key.setdefault(normalise_name(group), group)
    new_naming = ClassNaming(naming.classes, display_names, groups)
    try:
        new_naming.check_names()
    except ValueError as error:
        raise SettingsError(f"{path}: {error}", code="invalid_class_naming") from error
    return new_naming


def get_model_naming(model: ModelDirectory[Any]) -> ClassNaming:
    """Return the classes of `model` with their names. Raise `ModelError` if it has no classes."""
    manifest = model.manifest
    if not (isinstance(manifest, ClassifierManifest | DetectorManifest) and manifest.classes):
        raise ModelError(f"{manifest.name} has no classes to name")
    return manifest.naming


def create_named_copy(model: ModelDirectory[Any], naming: ClassNaming, output_directory: Path) -> ModelDirectory[Any]:
    """Copy `model` to `output_directory` with the display names and groups of `naming`. The copy has the same hash."""
    named_model = model.with_manifest_fields(**naming.manifest_fields)
    if output_directory.resolve().is_relative_to(model.directory):
        raise SettingsError(f"{output_directory} is in the model's own directory; the copy needs a new one outside it")
    with open_atomic_output(output_directory) as temporary_directory:
        shutil.copytree(model.directory, temporary_directory)
        named_model.manifest.save(temporary_directory)
    return type(model).open(output_directory.resolve())


def _index_rows_by_class(rows: list[TableRow], naming: ClassNaming) -> dict[str, TableRow]:
    row_by_class: dict[str, TableRow] = {}
    for row in rows:
        if not row.texts:
            continue
        text = row.texts.get("class", "")
        class_name = naming.find_class(text)
        if class_name is None:
            raise SettingsError(
                f"{row.location}: there is no class '{text}'; the classes are {', '.join(naming.classes)}",
                code="unknown_class",
            )
        first_row = row_by_class.setdefault(class_name, row)
        if first_row.texts | {"class": text} != row.texts:
            raise SettingsError(
                f"{row.location}: line {first_row.line_number} gives '{class_name}' another display name or group; "
                "a class has one of each",
                code="invalid_class_naming",
            )
    return row_by_class
