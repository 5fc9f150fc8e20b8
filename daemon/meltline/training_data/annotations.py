"""Read annotated images and slides, in any supported format, as fields for training or evaluating a detector.

A field is a rectangle of an image in which every grain, such as pollen, is assumed to be annotated.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from meltline.training_data.annotation_files import (
    AnnotationSource,
    find_annotations,
    find_class_names,
    remove_mismatches,
)
from meltline.training_data.class_name_index import ClassNameIndex, sanitise_class_name
from meltline.training_data.example import WarningCallback
from meltline.training_data.field_splitting import split_into_fields
from meltline.training_data.files import convert_os_errors, get_root_directory, walk_files
from meltline.training_data.masks import match_masks_to_images, read_mask_annotations
from meltline.training_data.reviewed import is_run_file, read_reviewed_fields
from meltline.training_data.source_images import SourceImage, SourceImageLoader
from meltline_core.errors import InputError
from meltline_core.io.file_types import is_image_file_name
from meltline_core.schema.annotations import Annotations
from meltline_core.schema.slides import Slide
from meltline_core.settings.pipeline import Settings
from meltline_core.simulation_marker import has_simulation_marker
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.user_message import Setting
from meltline_drivers.slides.annotation_geometry import transform_annotations
from meltline_drivers.slides.annotations import ImageAnnotation
from meltline_drivers.slides.format_registry import is_slide_file
from meltline_imaging.boxes import match_boxes
from meltline_imaging.decode import read_orientation
from meltline_models.detection.dataset import AnnotatedField

_SAME_GRAIN_IOU = 0.6
_UPRIGHT_EXIF_ORIENTATION = 1


@dataclass(frozen=True)
class _AnnotatedImage:
    source_image: SourceImage
    file_annotations: list[ImageAnnotation]
    """One element for each source that describes the image or another plane of its stack."""


def read_annotated_fields(
    input_path: Path,
    settings: Settings,
    warn: WarningCallback = lambda _: None,
    excluded_classes: Collection[str] = (),
    mask_pattern: str | None = None,
) -> list[AnnotatedField]:
    """Read the fields in `input_path`: a directory, an annotation file, an annotated image or a reviewed run file.

    Objects of `excluded_classes` count as background. Skipped files are reported to `warn`. Mask images are read
    only if `mask_pattern` is not None; an empty pattern selects `masks.DEFAULT_MASK_PATTERNS`.
    """
    if not input_path.exists():
        raise InputError(f"{input_path} does not exist")
    if is_run_file(input_path):
        return read_reviewed_fields(input_path, excluded_classes)
    with convert_os_errors(input_path):
        annotated_images = _read_annotated_images(input_path, settings, warn, mask_pattern)
    name_index = ClassNameIndex(_iter_class_names(annotated_images))
    excluded_names = name_index.resolve_names(excluded_classes, str(input_path))

    root_directory = get_root_directory(input_path)
    fields: list[AnnotatedField] = []
    for annotated_image in annotated_images:
        fields += _build_fields(annotated_image, root_directory, name_index, excluded_names)
    if not any(len(field.annotations) for field in fields):
        raise InputError(
            t"{input_path} contains no annotated grains; expected images or slides with Labelme, NDPA, YOLO, COCO, "
            t"Pascal VOC or VIA files, or masks for a segmenter (see {Setting('masks')})",
            code="no_labelled_data",
        )
    return fields


def _read_annotated_images(
    input_path: Path, settings: Settings, warn: WarningCallback, mask_pattern: str | None
) -> list[_AnnotatedImage]:
    root_directory = get_root_directory(input_path)
    files = list(walk_files(root_directory))
    sources = remove_mismatches(list(find_annotations(files, warn)), warn)
    if input_path != root_directory:
        sources = [source for source in sources if input_path in (source.path, source.image_path)]
    mask_sources = [] if mask_pattern is None else list(_find_mask_sources(files, mask_pattern, warn))
    loader = SourceImageLoader(
        settings,
        standalone_images={path for source in mask_sources for path in (source.path, source.image_path)},
        annotated_images={source.image_path for source in sources},
    )
    images_by_path: dict[Path, _AnnotatedImage] = {}
    for source in sources + mask_sources:
        source_image = loader.load_image(source.image_path)
        annotated_image = images_by_path.setdefault(source_image.path, _AnnotatedImage(source_image, []))
        annotated_image.file_annotations.append(_read_annotation(source, source_image))
    return list(images_by_path.values())


def _find_mask_sources(files: list[Path], pattern: str, warn: WarningCallback) -> Iterator[AnnotationSource]:
    image_paths = [path for path in files if is_image_file_name(path.name)]
    for mask_path, image_path, class_name in match_masks_to_images(image_paths, pattern, warn):
        listed_names = find_class_names(files, mask_path.parent)
        foreground_names = [name for name in listed_names if name.strip("_").casefold() != "background"]
        yield AnnotationSource(mask_path, image_path, partial(_read_mask, mask_path, class_name, foreground_names))


def _read_mask(
    path: Path, class_name: str, class_names: list[str], slide: Slide, _um_per_px: float | None
) -> ImageAnnotation:
    size_px = (slide.width_px, slide.height_px)
    return ImageAnnotation(read_mask_annotations(path, class_name, class_names, size_px), size_px)


def _read_annotation(source: AnnotationSource, source_image: SourceImage) -> ImageAnnotation:
    """Read an annotation, and transform it to the pixel coordinates of `source_image`."""
    annotation = source.read_annotation(source_image.slide, source_image.um_per_px)
    size_px = (source_image.slide.width_px, source_image.slide.height_px)
    orientation = _UPRIGHT_EXIF_ORIENTATION
    if annotation.size_px not in (None, size_px) and not is_slide_file(source.image_path):
        orientation = read_orientation(source.image_path.read_bytes())
    grains = transform_annotations(source.path, annotation.annotations, annotation.size_px, size_px, orientation)
    ignored = transform_annotations(source.path, annotation.ignore_regions, annotation.size_px, size_px, orientation)
    return ImageAnnotation(grains, size_px, ignored)


def _iter_class_names(annotated_images: Sequence[_AnnotatedImage]) -> Iterator[str]:
    for annotated_image in annotated_images:
        for file_annotation in annotated_image.file_annotations:
            yield from map(sanitise_class_name, file_annotation.annotations.class_names)


def _build_fields(
    annotated_image: _AnnotatedImage, root_directory: Path, name_index: ClassNameIndex, excluded_names: set[str]
) -> Iterator[AnnotatedField]:
    file_annotations = annotated_image.file_annotations
    annotations = _merge_annotations([file_annotation.annotations for file_annotation in file_annotations])
    class_names = [name_index.get_canonical_name(sanitise_class_name(name)) for name in annotations.class_names]
    is_included = np.array([name not in excluded_names for name in class_names], bool)
    annotations = replace(annotations, class_names=np.array(class_names, object))[is_included]
    ignore_regions = np.concatenate([file_annotation.ignore_regions.boxes for file_annotation in file_annotations])

    source_image = annotated_image.source_image
    image_name = replace_surrogates(os.path.relpath(source_image.path, root_directory))
    is_simulated = any(map(has_simulation_marker, source_image.path.parents))
    return split_into_fields(image_name, source_image, annotations, ignore_regions, is_simulated)


def _merge_annotations(annotations_by_file: list[Annotations]) -> Annotations:
    """Concatenate annotations without duplicates. A grain may be annotated on several planes, or in two formats."""
    merged = annotations_by_file[0]
    for annotations in annotations_by_file[1:]:
        equal_scores = np.zeros(len(annotations))
        matched_indices = match_boxes(annotations.boxes, equal_scores, merged.boxes, _SAME_GRAIN_IOU)
        merged += annotations[matched_indices < 0]
    return merged
