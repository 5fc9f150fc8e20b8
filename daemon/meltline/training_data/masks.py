"""Match mask images to the images that they annotate, and convert them to outlines for training a segmenter."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline.training_data.example import WarningCallback
from meltline.training_data.files import add_error_location
from meltline_core.errors import InputError, SettingsError
from meltline_core.limits import MAX_IMAGE_FILE_BYTES
from meltline_core.schema.annotations import Annotations
from meltline_core.types import Array
from meltline_core.user_message import Setting
from meltline_imaging.decode import decode_pixels
from meltline_imaging.polygons import find_outlines

DEFAULT_MASK_PATTERNS = ("*mask.*", "*mask_{class}.*", "masks/*", "masks/{class}/*")
"""If several patterns match a path, the last one applies."""
_CLASS_PLACEHOLDER = "{class}"
_MAX_WILDCARD_COUNT = 3
_DEFAULT_CLASS_NAME = "object"
_MAX_CLASS_COUNT = 32
_MIN_OBJECT_AREA_PX2 = 9
_MIN_16_BIT_FULL_SCALE = 0xFF00
_CLASS_LEVEL_AREA_DIVISOR = 20
"""A grey level encodes a class if it covers more than the foreground's area divided by this."""
_RGB_CODE_WEIGHTS = (1 << 16, 1 << 8, 1)


class MaskMatch(NamedTuple):
    """A mask file and the image that it annotates."""

    mask_path: Path
    image_path: Path
    class_name: str
    """The text that `{class}` matched in the mask's path; empty if the pattern has no such placeholder."""


def match_masks_to_images(image_paths: Sequence[Path], pattern: str, warn: WarningCallback) -> Iterator[MaskMatch]:
    """Yield each path that matches `pattern`, with the image whose stem is the longest prefix of the mask's stem.

    An empty `pattern` selects `DEFAULT_MASK_PATTERNS`. Among images with equal stems, the one that shares the most
    parent directories with the mask is selected, and a tie raises InputError.
    """
    patterns = [pattern] if pattern else DEFAULT_MASK_PATTERNS[::-1]
    regexes = list(map(_compile_mask_pattern, patterns))
    class_names_by_mask = {}
    images_by_stem = defaultdict(list)
    for path in image_paths:
        class_name = _match_mask_path(path, regexes)
        if class_name is None:
            images_by_stem[path.stem.lower()].append(path)
        else:
            class_names_by_mask[path] = class_name
    for mask_path, class_name in class_names_by_mask.items():
        if candidates := _find_images_by_stem_prefix(mask_path, images_by_stem):
            yield MaskMatch(mask_path, _select_nearest_image(mask_path, candidates), class_name)
        else:
            warn(f"skipped {mask_path}: no image has a name that is a prefix of the mask's name")


def read_mask_annotations(
    path: Path, class_name: str, class_names: Sequence[str], size_px: tuple[int, int]
) -> Annotations:
    """Return the outline of each object in the mask `path`, whose width and height must equal `size_px`.

    A non-empty `class_name` labels all objects. Otherwise `class_names` labels the pixel values 1, 2 and so on.
    """
    with add_error_location(path):
        mask = _read_mask_values(path)
        height_px, width_px = mask.shape[:2]
        if (width_px, height_px) != size_px:
            raise InputError(
                f"the mask has {width_px} × {height_px} pixels, but its image has {size_px[0]} × {size_px[1]}"
            )
        class_masks = list(_iter_class_masks(mask, class_name, class_names))
    return Annotations.from_outlines(
        (name, outline)
        for name, class_mask in class_masks
        for outline in find_outlines(class_mask, _MIN_OBJECT_AREA_PX2)
    )


def _compile_mask_pattern(pattern: str) -> re.Pattern[str]:
    """Return a regular expression that matches the trailing components of a POSIX path."""
    placeholder_count = pattern.count(_CLASS_PLACEHOLDER)
    has_unknown_placeholder = pattern.count("{") != placeholder_count
    if pattern.count("*") > _MAX_WILDCARD_COUNT or placeholder_count > 1 or has_unknown_placeholder:
        raise SettingsError(
            t"invalid {Setting('masks')} pattern {pattern!r}; "
            t"expected at most three * and one {_CLASS_PLACEHOLDER}, and no other braces"
        )
    regex = re.escape(pattern).replace(r"\*", "[^/]*").replace(re.escape(_CLASS_PLACEHOLDER), "([^/]+?)")
    return re.compile(f"/{regex}$", re.IGNORECASE)


def _match_mask_path(path: Path, regexes: Sequence[re.Pattern[str]]) -> str | None:
    """Return the class name, possibly empty, that the first matching regex captures. Return None if none matches."""
    for regex in regexes:
        if match := regex.search(path.as_posix()):
            return "".join(match.groups())
    return None


def _find_images_by_stem_prefix(mask_path: Path, images_by_stem: Mapping[str, list[Path]]) -> list[Path]:
    """Return the images with the longest matching stem. No digit may follow it, so `a1` does not match `a12_mask`."""
    stem = mask_path.stem.lower()
    for prefix_length in range(len(stem), 0, -1):
        prefix = stem[:prefix_length]
        next_character = stem[prefix_length : prefix_length + 1]
        if prefix in images_by_stem and not next_character.isdigit():
            return images_by_stem[prefix]
    return []


def _select_nearest_image(mask_path: Path, candidates: Sequence[Path]) -> Path:
    common_parent_counts = [len(set(path.parents) & set(mask_path.parents)) for path in candidates]
    max_count = max(common_parent_counts)
    nearest_paths = [path for path, count in zip(candidates, common_parent_counts, strict=True) if count == max_count]
    if len(nearest_paths) > 1:
        raise InputError(
            f"{mask_path} could be the mask of {nearest_paths[0]} or of {nearest_paths[1]}", code="ambiguous_image"
        )
    return nearest_paths[0]


def _read_mask_values(path: Path) -> Array:
    """Return a mask as uint8. Class indices keep their values, and a transparent pixel is background."""
    if path.stat().st_size > MAX_IMAGE_FILE_BYTES:
        raise InputError(f"the mask is larger than the limit of {MAX_IMAGE_FILE_BYTES:,} bytes")
    mask = decode_pixels(path.read_bytes(), alpha_background=0)
    max_value = int(mask.max())
    if max_value > np.iinfo(np.uint8).max:
        if max_value < _MIN_16_BIT_FULL_SCALE:
            raise InputError(
                f"the mask's values reach {max_value:,}; expected class indices, or full scale for objects"
            )
        mask = mask >> 8
    return mask.astype(np.uint8, copy=False)


def _iter_class_masks(mask: Array, class_name: str, class_names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """Yield each class name with a boolean mask of its pixels."""
    is_colour = mask.ndim == 3
    is_bright_greyscale = not is_colour and mask.max() > _MAX_CLASS_COUNT
    if is_bright_greyscale and (class_name or not _has_intermediate_class_level(mask)):
        # This is a binary mask. Thresholding keeps anti-aliased edges from becoming classes.
        yield class_name or _DEFAULT_CLASS_NAME, mask > mask.max() // 2
        return
    codes = mask.astype(np.int32) @ _RGB_CODE_WEIGHTS if is_colour else mask
    foreground_codes = np.setdiff1d(codes, 0).tolist()
    if len(foreground_codes) > _MAX_CLASS_COUNT:
        raise InputError(f"the mask has {len(foreground_codes):,} colours; use one per class, and save it as PNG")
    for code in foreground_codes:
        yield class_name or _format_class_name(code, is_colour, class_names), codes == code


def _has_intermediate_class_level(mask: Array) -> bool:
    """Return whether a grey level that is far from black and white covers enough area to encode a class."""
    levels, pixel_counts = np.unique(mask, return_counts=True)
    is_foreground = levels > _MAX_CLASS_COUNT
    is_intermediate = is_foreground & (levels < 256 - _MAX_CLASS_COUNT)
    is_frequent = pixel_counts > pixel_counts[is_foreground].sum() / _CLASS_LEVEL_AREA_DIVISOR
    return bool((is_intermediate & is_frequent).any())


def _format_class_name(code: int, is_colour: bool, class_names: Sequence[str]) -> str:
    if is_colour:
        return f"#{code:06x}"
    if code <= len(class_names):
        return class_names[code - 1]
    return str(code)
