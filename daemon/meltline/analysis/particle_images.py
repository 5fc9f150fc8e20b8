"""Measures images that show one particle each. An image in which no outline is found is a particle of unknown size."""

from typing import NamedTuple

import numpy as np

from meltline.analysis.item_result import ItemResult, get_file_content
from meltline_calibration.particle_features import fill_missing_features
from meltline_core.errors import InputError
from meltline_core.schema.particle_columns import FRAME_DTYPE
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import LoadedWork
from meltline_core.settings.pipeline import SegmentationSettings
from meltline_core.types import Array, Image
from meltline_imaging.collage import EMPTY_IMAGE
from meltline_imaging.decode import decode_specimen
from meltline_imaging.focal_planes import to_grey
from meltline_imaging.image_type_detection import is_microscope_image, is_threshold_unreliable
from meltline_imaging.measure import MEASUREMENT_NAMES
from meltline_imaging.segment import measure_mask, segment_crop, to_particle_rows, to_vendor_grey
from meltline_imaging.specimen_segmentation import find_specimen_mask

_FRAME_POSITION_INDICES = [MEASUREMENT_NAMES.index(name) for name in ("x_px", "y_px", "box_left_px", "box_top_px")]


class _Specimen(NamedTuple):
    mask: Image
    measurements: Array
    """One row of `MEASUREMENT_NAMES`."""
    is_grain: bool
    """Whether the outline follows a grain's wall. If not, it comes from a threshold."""


_UNMEASURED_SPECIMEN = _Specimen(EMPTY_IMAGE, np.full(len(MEASUREMENT_NAMES), np.nan), is_grain=False)


def analyse_particle_images(loaded_work: LoadedWork) -> list[ItemResult]:
    """Return one result for each image file."""
    sample = loaded_work.work.sample
    settings = sample.segmentation or SegmentationSettings()
    results = []
    specimens = []
    for index in range(len(loaded_work.work.items)):
        try:
            image = decode_specimen(get_file_content(loaded_work, index), allow_zero_tail=loaded_work.is_final)
            specimen = _measure_specimen(image, settings, sample.um_per_px)
            results.append(ItemResult(crops=[image], masks=[specimen.mask]))
        except InputError as error:
            specimen = _UNMEASURED_SPECIMEN
            results.append(ItemResult(error_message=error.message))
        specimens.append(specimen)
    particles = _build_particle_rows(specimens, sample)
    for index, result in enumerate(results):
        result.particles = particles[index : index + len(result.crops)]
    return results


def analyse_embedded_images(loaded_work: LoadedWork) -> list[ItemResult]:
    """Return the result of the one item whose rows and pixels are in the work's `arrays`."""
    if error_message := loaded_work.read_errors[0]:
        return [ItemResult(error_message=error_message)]
    sample = loaded_work.work.sample
    settings = sample.segmentation or SegmentationSettings()
    rows = loaded_work.work.arrays["rows"]
    images = _unpack_images(rows, loaded_work.work.arrays["pixels"])
    specimens = []
    for image in images:
        try:
            specimens.append(_measure_specimen(image, settings, sample.um_per_px))
        except InputError:  # the row is still a particle
            specimens.append(_UNMEASURED_SPECIMEN)
    particles = _build_particle_rows(specimens, sample)
    particles["source_id"] = rows["source_id"]
    particles["instrument_time_s"] = rows["instrument_time_s"]
    particles["frame"] = rows["frame"]
    _set_frame_positions(particles, rows, specimens)
    # Triggers come at irregular intervals. Frames without a number divide the sample's volume by time.
    frame_times_s = np.unique(rows["instrument_time_s"])
    frames = np.zeros(len(frame_times_s), FRAME_DTYPE)
    frames["frame"] = -1
    frames["instrument_time_s"] = frame_times_s
    return [ItemResult(particles, images, [specimen.mask for specimen in specimens], frames)]


def _set_frame_positions(particles: Array, rows: Array, specimens: list[_Specimen]) -> None:
    """Set the centre and the crop's box of each particle whose row has a position in the frame."""
    has_position = np.isfinite(rows["left_px"] + rows["top_px"])
    for centre_name, origin_name in (("x_px", "left_px"), ("y_px", "top_px")):
        index = MEASUREMENT_NAMES.index(centre_name)
        particles[centre_name] = rows[origin_name] + [specimen.measurements[index] for specimen in specimens]
    for name in ("left_px", "top_px", "width_px", "height_px"):
        particles[f"box_{name}"][has_position] = np.rint(rows[name][has_position])


def _unpack_images(rows: Array, pixels: Array) -> list[Image]:
    images = []
    offset = 0
    for height, width, channels in rows[["height_px", "width_px", "channels"]].tolist():
        byte_count = height * width * channels
        shape = (height, width) if channels == 1 else (height, width, channels)
        # A message's buffer is read-only, for which Numba would compile its kernels again.
        images.append(pixels[offset : offset + byte_count].reshape(shape).copy())
        offset += byte_count
    return images


def _build_particle_rows(specimens: list[_Specimen], sample: Sample) -> Array:
    measurements = np.array([specimen.measurements for specimen in specimens], np.float64)
    measurements[:, _FRAME_POSITION_INDICES] = np.nan
    particles = to_particle_rows(measurements)
    is_grain = np.array([specimen.is_grain for specimen in specimens], bool)
    if is_grain.any():
        grains = particles[is_grain]
        fill_missing_features(grains, sample.um_per_px, fringe_px=0)  # a grain's wall has no diffraction fringe
        particles[is_grain] = grains
    return particles


def _measure_specimen(image: Image, settings: SegmentationSettings, um_per_px: float | None) -> _Specimen:
    if settings.outline == "grain":
        return _measure_grain(image, find_specimen_mask(image))
    grey = to_vendor_grey(image)
    thresholded = segment_crop(grey, settings, um_per_px)
    if settings.outline == "auto":
        if is_microscope_image(image, grey, thresholded, settings):
            return _measure_grain(image, find_specimen_mask(image))
        if is_threshold_unreliable(image, grey, thresholded, settings):
            mask = find_specimen_mask(image)
            if mask is not None:
                return _measure_grain(image, mask)
    if not thresholded.masks:
        return _UNMEASURED_SPECIMEN
    return _Specimen(thresholded.masks.pixels.reshape(grey.shape), thresholded.measurements[0], is_grain=False)


def _measure_grain(image: Image, mask: Image | None) -> _Specimen:
    if mask is None:
        return _UNMEASURED_SPECIMEN._replace(is_grain=True)
    return _Specimen(mask, measure_mask(to_grey(image), mask), is_grain=True)
