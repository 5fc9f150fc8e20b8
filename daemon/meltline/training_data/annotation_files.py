"""Recognise annotation files, and pair each annotation with the image that it describes.

The parsers of the formats (COCO, VIA, box tables, Labelme, NDPA, Pascal VOC, YOLO) are in `meltline_drivers.slides`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from meltline.training_data.example import WarningCallback
from meltline.training_data.files import (
    FileEntry,
    convert_os_errors,
    get_root_directory,
    iter_file_entries,
    walk_files,
)
from meltline.training_data.image_index import ImageIndex, PathScore, is_image_path
from meltline_core.errors import InputError
from meltline_core.io.zip_archives import ZIP_ERRORS
from meltline_core.limits import MAX_ANNOTATION_FILE_BYTES
from meltline_core.schema.slides import Slide
from meltline_core.text_normalisation import normalise_name
from meltline_drivers.slides import annotations, box_files, via
from meltline_drivers.slides.annotations import ImageAnnotation

_YOLO_NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
_YOLO_NAME_SUFFIXES = (".yaml", ".yml", ".names")
_HEAD_BYTES = 4096
_JSON_KEY_PATTERN = re.compile(rb'"(shapes|annotations|category_id|categories|shape_attributes)"')
_YOLO_LINE_PATTERN = re.compile(rb"^\W*\d[\d.]*([ \t,;]+[-+.,\deE]+){4}", re.MULTILINE)
_VOC_ELEMENT_PATTERN = re.compile(rb"<annotation[\s>]")

type _JsonObject = dict[str, Any]


@dataclass(frozen=True)
class AnnotationSource:
    """The part of an annotation file that describes one image."""

    path: Path
    image_path: Path
    read_annotation: Callable[[Slide, float | None], ImageAnnotation]
    """Parses the annotation. Its arguments are the image's geometry and its pixel size in µm."""
    path_score: PathScore | None = None
    """How closely `image_path` matches the expected path, in formats whose images are searched for by name."""


def has_annotations(input_path: Path) -> bool:
    """Return whether `input_path` is or contains an annotation file, even one whose images are missing."""
    if not input_path.exists():
        return False
    with convert_os_errors(input_path):
        candidates = _find_annotation_candidates(list(iter_file_entries(input_path)))
        if not candidates:
            return False
        for entry in candidates:
            if entry.zip_member:
                raise InputError(
                    f"{entry.path}: annotations are not read from archives, so unpack them first",
                    code="unsupported_archive",
                )
        files = list(walk_files(get_root_directory(input_path)))
        missing_image_warnings: list[str] = []
        return any(find_annotations(files, missing_image_warnings.append)) or bool(missing_image_warnings)


def find_annotations(files: list[Path], warn: WarningCallback) -> Iterator[AnnotationSource]:
    """Yield the annotations in `files`. Call `warn` for each one whose image is missing."""
    finder = _AnnotationFinder(files, warn)
    for path in files:
        yield from finder.iter_sources(path)


def remove_mismatches(sources: Sequence[AnnotationSource], warn: WarningCallback) -> list[AnnotationSource]:
    """Return `sources` without those whose image matches another annotation of the same format more closely.

    Such an annotation describes a missing image, such as `a/1.jpg`, that only shares its name with `b/1.jpg`.
    """
    scores_by_image_and_suffix = defaultdict(list)
    for source in sources:
        if source.path_score:
            scores_by_image_and_suffix[source.image_path, source.path.suffix.lower()].append(source.path_score)
    matched_sources = []
    for source in sources:
        scores = scores_by_image_and_suffix[source.image_path, source.path.suffix.lower()]
        if source.path_score and any(score.is_better_than(source.path_score) for score in scores):
            warn(
                f"skipped {source.image_path.name} in {source.path}: {source.image_path} is another image of that name"
            )
        else:
            matched_sources.append(source)
    return matched_sources


def find_class_names(files: list[Path], directory: Path) -> list[str]:
    """Return the names in the YOLO class list in `directory` or its nearest ancestor that has one, if any."""
    list_paths = [
        path for path in files if path.suffix.lower() in _YOLO_NAME_SUFFIXES or path.name.lower() in _YOLO_NAME_FILES
    ]
    candidates = []
    for ancestor in (directory, *directory.parents):
        candidates += [path for path in list_paths if path.parent == ancestor]
    # The input may be one split of a data set, such as `train`. The data set's YAML file is then not in `files`.
    for ancestor in directory.resolve().parents[:2]:
        candidates += sorted(ancestor.glob("data*.y*ml"))
    for path in candidates:
        if class_names := annotations.read_yolo_class_names(path):
            return class_names
    return []


class _AnnotationFinder:
    """Detects the format of a file, and looks up its images by the convention of that format."""

    def __init__(self, files: list[Path], warn: WarningCallback) -> None:
        self._image_index = ImageIndex(files)
        self._find_class_names = cache(partial(find_class_names, files))
        self._warn = warn

    def iter_sources(self, path: Path) -> Iterator[AnnotationSource]:
        """Yield a source for each existing image that `path` annotates. Other files yield nothing."""
        suffix = path.suffix.lower()
        json_content = annotations.read_json_object(path) if suffix == ".json" else {}
        if named_annotations := _read_multi_image_file(path, json_content):
            yield from self._iter_multi_image_sources(path, named_annotations)
        elif "shapes" in json_content or suffix == ".ndpa":
            yield from self._iter_sidecar_sources(path, json_content)
        elif suffix == ".xml" and _is_voc(_read_head(FileEntry(path, ()))):
            yield from self._iter_voc_sources(path)
        elif suffix == ".txt":
            yield from self._iter_yolo_sources(path)

    def _iter_multi_image_sources(
        self, path: Path, named_annotations: list[tuple[str, ImageAnnotation]]
    ) -> Iterator[AnnotationSource]:
        for image_name, annotation in named_annotations:
            if match := self._image_index.find_by_name(path, image_name):
                yield AnnotationSource(path, match.image_path, partial(_get_annotation, annotation), match.score)
            else:
                self._warn(f"skipped {image_name} in {path}: the image does not exist")

    def _iter_sidecar_sources(self, path: Path, json_content: _JsonObject) -> Iterator[AnnotationSource]:
        """Yield the source in a Labelme file or, if `json_content` is empty, in an NDPA file."""
        image_path = self._image_index.get_by_stem(path.parent, path.stem) or _find_labelme_image(path, json_content)
        if image_path is None:
            self._warn(f"skipped {path}: its directory has no image or slide of that name")
        elif json_content:
            content_without_pixels = json_content | {"imageData": None}
            yield AnnotationSource(path, image_path, partial(_read_labelme, path, content_without_pixels))
        else:
            yield AnnotationSource(path, image_path, partial(_read_ndpa, path))

    def _iter_voc_sources(self, path: Path) -> Iterator[AnnotationSource]:
        if match := self._image_index.find_by_stem(path):
            yield AnnotationSource(path, match.image_path, partial(_read_voc, path), match.score)
        else:
            self._warn(f"skipped {path}: there is no image of that name")

    def _iter_yolo_sources(self, path: Path) -> Iterator[AnnotationSource]:
        """Yield the source in a YOLO file. A text file without an image is assumed to be something else."""
        image_path = self._image_index.get_by_stem(path.parent, path.stem)
        if image_path is None:
            image_path = self._image_index.get_by_stem(_get_yolo_image_directory(path.parent), path.stem)
        if image_path is not None:
            yield AnnotationSource(path, image_path, partial(_read_yolo, path, self._find_class_names(path.parent)))


def _find_labelme_image(path: Path, json_content: _JsonObject) -> Path | None:
    """Return the file that the key `imagePath` names, if it exists."""
    image_path = path.parent / str(json_content.get("imagePath", "")).replace("\\", "/")
    return image_path.resolve() if image_path.is_file() else None


def _get_yolo_image_directory(label_directory: Path) -> Path:
    """Replace the last `labels` in the path with `images`, as YOLO does."""
    parts = list(label_directory.parts)
    if label_indices := [index for index, part in enumerate(parts) if part.lower() == "labels"]:
        parts[label_indices[-1]] = "images"
    return Path(*parts)


def _find_annotation_candidates(entries: Sequence[FileEntry]) -> list[FileEntry]:
    """Return the entries that look like annotation files, without parsing them."""
    image_paths = [entry.path for entry in entries if is_image_path(entry.path)]
    image_keys = {normalise_name(name) for path in image_paths for name in (path.stem, path.name)}
    return [
        entry
        for entry in entries
        if _has_annotation_head(entry, has_image=normalise_name(entry.path.stem) in image_keys)
    ]


def _has_annotation_head(entry: FileEntry, has_image: bool) -> bool:
    match entry.path.suffix.lower():
        case ".json":
            return _JSON_KEY_PATTERN.search(_read_head(entry, MAX_ANNOTATION_FILE_BYTES)) is not None
        case ".csv":
            head = _read_head(entry)
            return via.is_via_table(head) or box_files.is_box_table(head)
        case ".xml":
            return has_image and _is_voc(_read_head(entry))
        case ".txt":
            return has_image and _YOLO_LINE_PATTERN.search(_read_head(entry)) is not None
        case suffix:
            return suffix == ".ndpa"


def _read_head(entry: FileEntry, byte_count: int = _HEAD_BYTES) -> bytes:
    """Return the start of a file without NUL bytes, so that ASCII patterns match UTF-16 text too."""
    try:
        with entry.open() as file:
            return file.read(byte_count).replace(b"\0", b"")
    except ZIP_ERRORS as error:
        raise InputError(f"{entry.path} cannot be read ({error})") from error


def _is_voc(head: bytes) -> bool:
    return _VOC_ELEMENT_PATTERN.search(head) is not None and b"<ndpviewstate" not in head


def _read_multi_image_file(path: Path, json_content: _JsonObject) -> list[tuple[str, ImageAnnotation]]:
    """Return the image names and annotations in a COCO file, VIA file or box table; an empty list for other files."""
    if "annotations" in json_content and "images" in json_content:
        return annotations.parse_coco(path, json_content)
    head = _read_head(FileEntry(path, ())) if path.suffix.lower() == ".csv" else b""
    if box_files.is_box_table(head):
        return box_files.read_box_table(path)
    shapes_by_image = via.read_via_table(path) if via.is_via_table(head) else via.parse_via_json(path, json_content)
    return [(image_name, ImageAnnotation(shapes)) for image_name, shapes in shapes_by_image.items()]


# With their leading arguments bound, the functions below implement `AnnotationSource.read_annotation`.


def _get_annotation(annotation: ImageAnnotation, _slide: Slide, _um_per_px: float | None) -> ImageAnnotation:
    return annotation


def _read_labelme(path: Path, json_content: _JsonObject, slide: Slide, _um_per_px: float | None) -> ImageAnnotation:
    return annotations.parse_labelme(path, json_content, (slide.width_px, slide.height_px))


def _read_voc(path: Path, _slide: Slide, _um_per_px: float | None) -> ImageAnnotation:
    return box_files.read_voc(path)


def _read_ndpa(path: Path, slide: Slide, um_per_px: float | None) -> ImageAnnotation:
    return ImageAnnotation(annotations.read_ndpa(path, slide, um_per_px), (slide.width_px, slide.height_px))


def _read_yolo(path: Path, class_names: list[str], slide: Slide, _um_per_px: float | None) -> ImageAnnotation:
    size_px = (slide.width_px, slide.height_px)
    return ImageAnnotation(annotations.read_yolo(path, size_px, class_names), size_px)
