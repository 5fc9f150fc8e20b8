"""Find the image that an annotation file refers to. Data sets often repeat a file name in several directories."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from meltline_core.errors import InputError
from meltline_core.io.file_types import is_image_file_name
from meltline_core.text_normalisation import normalise_name
from meltline_drivers.slides.format_registry import is_slide_name

_IMAGE_DIRECTORY_NAMES = frozenset({"images", "jpegimages"})


class PathScore(NamedTuple):
    """The similarity of an image's directory to the expected directory. In each field, greater is better."""

    is_exact: bool
    common_prefix_length: int
    """The number of leading path components that are equal."""
    common_suffix_length: int
    """The number of trailing path components that are equal."""
    is_in_split_directory: bool
    """Whether a directory is named after the annotation file, as `train` is after `instances_train.json`."""
    is_in_image_directory: bool
    """Whether a directory has a conventional name for images, such as `JPEGImages`."""

    def is_better_than(self, other: PathScore) -> bool:
        """Return whether only this score is exact, or else whether it is better in one field and worse in none."""
        if self.is_exact or other.is_exact:
            return not other.is_exact
        return self != other and all(value >= other_value for value, other_value in zip(self, other, strict=True))


class ImageMatch(NamedTuple):
    """A candidate image and the score of its path."""

    image_path: Path
    score: PathScore


class ImageIndex:
    """The images and slides among a list of files, indexed by case-insensitive name."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._path_by_directory_and_name: dict[tuple[Path, str], Path] = {}
        self._paths_by_name: dict[str, list[Path]] = defaultdict(list)
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in filter(is_image_path, files):
            name = normalise_name(path.name)
            stem = normalise_name(path.stem)
            self._path_by_directory_and_name[path.parent, stem] = path
            self._path_by_directory_and_name[path.parent, name] = path
            self._paths_by_name[name].append(path)
            self._paths_by_stem[stem].append(path)

    def get_by_stem(self, directory: Path, stem: str) -> Path | None:
        """Return the image in `directory` whose stem or full name is `stem`, as for `a.json` or `a.png.json`."""
        return self._path_by_directory_and_name.get((directory, normalise_name(stem)))

    def find_by_name(self, annotation_path: Path, name: str) -> ImageMatch | None:
        """Return the best match for `name`, a path listed in the file `annotation_path`. A tie raises InputError."""
        candidates = self._paths_by_name[normalise_name(PurePosixPath(name).name)]
        return _choose_image(annotation_path, annotation_path.parent / name.lstrip("/"), candidates)

    def find_by_stem(self, annotation_path: Path) -> ImageMatch | None:
        """Return the best match among the images with the stem of `annotation_path`. A tie raises InputError."""
        sibling_path = self.get_by_stem(annotation_path.parent, annotation_path.stem)
        candidates = [sibling_path] if sibling_path else self._paths_by_stem[normalise_name(annotation_path.stem)]
        return _choose_image(annotation_path, annotation_path.with_suffix(".*"), candidates)


def is_image_path(path: Path) -> bool:
    """Return whether `path` has the name of an image or a slide file."""
    return is_image_file_name(path.name) or is_slide_name(path.name)


def _choose_image(annotation_path: Path, expected_path: Path, candidates: Sequence[Path]) -> ImageMatch | None:
    if not candidates:
        return None
    if expected_path in candidates:
        candidates = [expected_path]
    expected_parts = _split_directories(expected_path)
    split_name = annotation_path.stem.rpartition("_")[2].casefold()
    matches = [
        ImageMatch(path, _score_path(_split_directories(path), expected_parts, split_name)) for path in candidates
    ]
    best_match = max(matches, key=lambda match: match.score)
    for match in matches:
        if match is not best_match and not best_match.score.is_better_than(match.score):
            raise InputError(
                f"{expected_path} does not exist, and could be {best_match.image_path} or {match.image_path}",
                code="ambiguous_image",
            )
    return best_match


def _split_directories(path: Path) -> list[str]:
    return list(Path(os.path.normpath(path.absolute())).parent.parts)


def _score_path(parts: list[str], expected_parts: list[str], split_name: str) -> PathScore:
    prefix_length = _count_common_prefix_parts(parts, expected_parts)
    differing_names = {part.casefold() for part in parts[prefix_length:]}
    return PathScore(
        is_exact=parts == expected_parts,
        common_prefix_length=prefix_length,
        common_suffix_length=_count_common_prefix_parts(parts[::-1], expected_parts[::-1]),
        is_in_split_directory=split_name in differing_names,
        is_in_image_directory=not differing_names.isdisjoint(_IMAGE_DIRECTORY_NAMES),
    )


def _count_common_prefix_parts(first_parts: list[str], second_parts: list[str]) -> int:
    part_count = 0
    for first_part, second_part in zip(first_parts, second_parts, strict=False):
        if first_part != second_part:
            break
        part_count += 1
    return part_count
