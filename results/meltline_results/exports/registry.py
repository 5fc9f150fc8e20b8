"""Find an export format by name or suffix, validate the request, and run the format's `write` function.

To add a format, write a module in this package that defines `FORMAT`, and add the module's name to the
`export_formats` of the modalities that support it. Modules are imported on demand, because PyArrow loads slowly.

A modality is a kind of analysis: flow, slide or 3D slide.
"""

import contextlib
from dataclasses import fields
from importlib import import_module
from pathlib import Path

from meltline_core.errors import OutputError, SettingsError
from meltline_core.io.atomic_output import check_output_available
from meltline_core.io.writeback import sync_in_background
from meltline_core.user_message import Setting
from meltline_results.exports.base import ExportFormat, ExportOptions, ExportOutput, ExportResult
from meltline_results.exports.context import ExportContext
from meltline_results.modalities.registry import MODALITY_CLASSES

FORMAT_NAMES = tuple(dict.fromkeys(name for modality in MODALITY_CLASSES.values() for name in modality.export_formats))


def load_format(name: str) -> ExportFormat:
    """Import and return the format `name`, which is one of `FORMAT_NAMES`."""
    export_format: ExportFormat = import_module(f"meltline_results.exports.{name}").FORMAT
    return export_format


def export_run(
    context: ExportContext, output_path: Path, format_name: str | None, options: ExportOptions
) -> ExportResult:
    """Write an export to `output_path`, whose suffix selects the format if `format_name` is None."""
    export_format = _find_format(format_name, output_path)
    if export_format.name not in context.modality.export_formats:
        raise SettingsError(f"{export_format.name} is for {export_format.required_input}", code="unsupported_format")
    if output_path.is_dir() and not export_format.can_write_directory:
        example = f", such as run{export_format.suffixes[0]}" if export_format.suffixes else ""
        raise OutputError(f"{output_path} is a directory; the output must be a file{example}")
    _check_options_accepted(export_format, options)
    if export_format.check_request:
        export_format.check_request(context, options)
    check_output_available(output_path)
    with contextlib.ExitStack() as exit_stack:
        output = ExportOutput(output_path, exit_stack)
        try:
            with sync_in_background(lambda: output.temporary_part_paths[-2:]):
                row_count = export_format.write(context, options, output)
        except RuntimeError as error:  # HDF5 raises this for a full disk
            raise OutputError(f"{output_path} cannot be written: {error}") from error
    return ExportResult(output.part_paths, row_count)


def _find_format(format_name: str | None, output_path: Path) -> ExportFormat:
    if not format_name:
        for export_format in map(load_format, FORMAT_NAMES):
            if output_path.suffix.lower() in export_format.suffixes:
                return export_format
    elif format_name.lower() in FORMAT_NAMES:
        return load_format(format_name.lower())
    raise SettingsError(f"give the format: one of {', '.join(FORMAT_NAMES)}", code="unknown_format")


def _check_options_accepted(export_format: ExportFormat, options: ExportOptions) -> None:
    for option in fields(options):
        value = getattr(options, option.name)
        if value == option.default or option.name in export_format.accepted_options:
            continue
        setting = Setting(option.name, False) if value is False else Setting(option.name)
        names = ", ".join(name for name in FORMAT_NAMES if option.name in load_format(name).accepted_options)
        raise SettingsError(t"{setting} is for {names}, not for {export_format.name}", code="unsupported_option")
