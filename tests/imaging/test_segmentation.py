"""Tests of threshold segmentation, particle measurements, vendor outlines and corrupt images.

The vendor is the maker of the FlowCam, whose software stores particle outlines in `.edg` files.
"""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from meltline_core.errors import InputError
from meltline_core.settings.pipeline import SegmentationSettings
from meltline_imaging.bitmap import MARGIN_ROWS, close_bitmap, threshold_image
from meltline_imaging.collage import extract_crops, pack_masks, rasterise_edg_outlines
from meltline_imaging.decode import decode_image
from meltline_imaging.kernel_views import to_read_only
from meltline_imaging.measure import MEASUREMENT_NAMES
from meltline_imaging.segment import (
    compute_median_background,
    measure_mask,
    segment_frame,
    to_particle_rows,
    to_vendor_grey,
)

pytestmark = pytest.mark.unit


BACKGROUND = np.full((120, 160), 150, np.uint8)


def segment_particles(frame, **options):
    return to_particle_rows(segment_frame(frame, BACKGROUND, SegmentationSettings(**options), 1.0).measurements)


def test_rectangle_with_hole_has_exact_measurements():
    frame = BACKGROUND.copy()
    frame[20:30, 40:70] = 50
    frame[23:27, 50:55] = 150
    (particle,) = segment_particles(frame)
    expected = {"area_px2": 280, "filled_area_px2": 300, "perimeter_px": 76, "feret_min_px": 10, "intensity": 50}
    expected |= {"x_px": 54.5, "y_px": 24.5, "convex_area_px2": 29 * 9, "symmetry": 1, "particles_per_chain": 1}
    assert {name: particle[name] for name in expected} == expected


def test_circle_fit_and_symmetry_distinguish_disc_from_triangle():
    frame = cv2.circle(BACKGROUND.copy(), (40, 30), 20, 50, -1)
    disc, triangle = segment_particles(cv2.fillPoly(frame, [np.array([(90, 60), (150, 60), (90, 110)])], 50))
    assert disc["circle_fit"] > 0.97 and disc["symmetry"] == 1
    assert triangle["circle_fit"] < 0.8 and triangle["symmetry"] == pytest.approx(2 / 3, abs=0.03)


def test_thresholds_are_exclusive_and_respect_polarity():
    frame = BACKGROUND.copy()
    frame[10:20, 10:20] = 150 - 18
    frame[40:50, 10:20] = 150 - 19
    frame[70:80, 10:20] = 150 + 19
    assert segment_particles(frame)["intensity"].tolist() == [131, 169]
    assert segment_particles(frame, pixels="dark")["intensity"].tolist() == [131]


def test_blobs_within_neighbour_distance_are_merged():
    frame = BACKGROUND.copy()
    frame[10:20, 10:20] = frame[10:20, 24:34] = 50
    assert len(segment_particles(frame)) == 2
    assert segment_particles(frame, neighbour_distance_um=5)["particles_per_chain"].tolist() == [2]


@given(st.integers(0, 10_000))
def test_connected_components_match_scipy(seed):
    foreground = ndimage.gaussian_filter(np.random.default_rng(seed).random(BACKGROUND.shape), 2) > 0.55
    labels, _ = ndimage.label(foreground, np.ones((3, 3)))
    measured_areas = segment_particles(np.where(foreground, 50, BACKGROUND).astype(np.uint8), close_holes=0)["area_px2"]
    expected_areas = np.bincount(labels.ravel())[1:]
    assert sorted(measured_areas[measured_areas > 25]) == sorted(expected_areas[expected_areas > 25])


@settings(deadline=None)
@given(
    seed=st.integers(0, 10_000),
    height=st.integers(1, 50),
    width=st.sampled_from([1, 7, 43, 44, 62, 63, 64, 65, 127, 200]),
    radius_px=st.sampled_from([1, 2, 3, 20]),
)
def test_closing_matches_opencv(seed, height, width, radius_px):
    foreground = (np.random.default_rng(seed).random((height, width)) < 0.3 / radius_px**2).astype(np.uint8)
    bitmap = threshold_image(to_read_only(foreground), to_read_only(0 * foreground), 255, 0, radius_px)
    close_bitmap(bitmap, width, radius_px)
    closed = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((2 * radius_px + 1,) * 2, np.uint8))
    pixels = np.unpackbits(bitmap.view(np.uint8), axis=1, bitorder="little")
    expected = np.zeros_like(pixels)
    expected[MARGIN_ROWS:, :width][1 : height - 1, 1:-1] = closed[1:-1, 1:-1]
    assert np.array_equal(pixels, expected)


@settings(deadline=None)
@given(st.integers(0, 10_000))
def test_porous_blob_with_a_long_contour_is_measured_as_by_scipy(seed):
    generator = np.random.default_rng(seed)
    labels, _ = ndimage.label(generator.random((60, 70)) < 0.47, np.ones((3, 3)))
    mask = labels == np.bincount(labels[labels > 0]).argmax()
    grey = generator.integers(0, 256, mask.shape, np.uint8)
    filled = ndimage.binary_fill_holes(mask)
    y, x = np.nonzero(filled)
    (contour,), _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    expected = {
        "area_px2": mask.sum(),
        "sigma_intensity": grey[mask].std(),
        "filled_area_px2": filled.sum(),
        "x_px": x.mean(),
        "y_px": y.mean(),
        "legendre_major_px": 4 * np.linalg.eigvalsh(np.cov(x, y, bias=True)).max() ** 0.5,
        "perimeter_px": cv2.arcLength(contour, closed=True),
        "convex_area_px2": cv2.contourArea(cv2.convexHull(contour)),
        "box_width_px": np.ptp(x) + 1,
    }
    measured = dict(zip(MEASUREMENT_NAMES, measure_mask(grey, mask), strict=True))
    assert {name: measured[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_crops_and_packed_masks_equal_the_slices_of_the_image(channel_shape):
    image = np.random.default_rng(0).integers(0, 3, (30, 40, *channel_shape), np.uint8)
    rectangles = np.array([[40 - width, 30 - height, width, height] for width in range(41) for height in (0, 1, 30)])
    expected = [image[top : top + height, left : left + width] for left, top, width, height in rectangles]
    crops = extract_crops(image, rectangles)
    assert [crop.tolist() for crop in crops] == [crop.tolist() if crop.size else [] for crop in expected]
    assert np.array_equal(pack_masks(crops), np.concatenate([np.packbits(crop) for crop in expected]))


@pytest.mark.parametrize("rectangle", [(-1, 0, 5, 5), (156, 0, 5, 5), (0, 116, 5, 5), (2**63 - 1, 0, 5, 5)])
def test_crop_outside_the_image_is_rejected(rectangle):
    with pytest.raises(InputError, match="outside"):
        extract_crops(BACKGROUND, np.array([rectangle]))


def test_vendor_grey_exchanges_red_and_blue_weights():
    assert to_vendor_grey(np.array([[[255, 0, 0], [0, 0, 255]]], np.uint8)).tolist() == [[29, 76]]


def test_median_background_matches_numpy():
    frames = np.random.default_rng(0).integers(0, 255, (9, 20, 20), np.uint8)
    assert (compute_median_background(list(frames)) == np.median(frames, axis=0)).all()


def test_edg_outline_is_rasterised_unless_corrupt():
    lines = b"7,8,11,21,77113355\r\n8,8,11,21,7711\r\n"
    valid_mask, corrupt_mask = rasterise_edg_outlines(lines, np.array([7, 8]), np.array([[10, 20, 5, 5]] * 2))
    assert (valid_mask == np.pad(np.ones((3, 3)), 1)).all()
    assert corrupt_mask.size == 0


@pytest.mark.parametrize(
    ("suffix", "options"),
    [(".png", []), (".jpg", []), (".bmp", []), *((".tif", [cv2.IMWRITE_TIFF_COMPRESSION, code]) for code in (1, 5))],
)
def test_truncated_file_never_decodes_to_partial_image(suffix, options):
    image = np.random.default_rng(1).integers(60, 200, (64, 80), np.uint8)
    encoded = cv2.imencode(suffix, image, options)[1].tobytes()
    complete = decode_image(encoded)
    assert suffix == ".jpg" or (complete == image).all()
    for length in range(0, len(encoded), 37):
        try:
            partial = decode_image(encoded[:length])
        except InputError:
            continue
        assert (partial == complete).all() and length > len(encoded) - 100


def test_oversized_image_is_rejected_from_header():
    encoded = bytearray(cv2.imencode(".png", BACKGROUND)[1])
    encoded[16:24] = (100_000).to_bytes(4) * 2
    with pytest.raises(InputError, match="limit"):
        decode_image(bytes(encoded))
