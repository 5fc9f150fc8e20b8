"""Finds the installed input formats, built-in and plug-in alike, through an entry-point group."""

import logging
from functools import cache
from importlib import metadata

from meltline_core.errors import SettingsError
from meltline_drivers.formats.input_format import InputContent, InputFormat

ENTRY_POINT_GROUP = "meltline.formats"
_BUILT_IN_MODULE_PREFIX = "meltline_drivers."

_logger = logging.getLogger(__name__)


def list_input_formats(content: InputContent | None = None) -> list[type[InputFormat]]:
    """Return the installed formats in scan order: those for `content`, or all if it is None."""
    return [format_class for format_class in _load_input_formats() if content in (None, format_class.content)]


@cache
def _load_input_formats() -> tuple[type[InputFormat], ...]:
    entry_points = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name)
    if not any(map(_is_built_in, entry_points)):
        raise SettingsError(
            f"the entry-point group {ENTRY_POINT_GROUP} lacks meltline's own input formats; reinstall meltline",
            code="missing_input_formats",
        )
    format_classes = filter(None, map(_load_format_class, entry_points))
    return tuple(sorted(format_classes, key=lambda format_class: format_class.scan_order))


def _load_format_class(entry_point: metadata.EntryPoint) -> type[InputFormat] | None:
    """Return None for a broken plug-in. It must not stop the recording of other formats."""
    try:
        format_class = entry_point.load()
        if not (isinstance(format_class, type) and issubclass(format_class, InputFormat)):
            raise TypeError("it is not a subclass of InputFormat")
        format_class.check_definition()
    except Exception as error:
        if _is_built_in(entry_point):
            raise
        _logger.warning("the input format %r (%s) cannot be loaded: %s", entry_point.name, entry_point.value, error)
        return None
    return format_class


def _is_built_in(entry_point: metadata.EntryPoint) -> bool:
    return entry_point.module.startswith(_BUILT_IN_MODULE_PREFIX)
