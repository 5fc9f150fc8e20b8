"""Fields and planes are distinguished by settings, names and label files; no grain or area is counted twice."""

import json
from functools import partial

import cv2
import numpy as np
import pytest

from meltline.analysis.image_comparison import PixelComparer
from meltline.analysis.slide_cache import SlideCache
from meltline_core.errors import InputError
from meltline_core.settings.pipeline import SlideSettings
from meltline_drivers.slides.grouping import group_images
from meltline_drivers.slides.seams import TileOverlapEstimator
from tests.helpers.real_data import SLIDE_DATA_DIRECTORY
from tests.helpers.run_files import format_rejections
from tests.helpers.simulated_slides import PIXEL_SIZE_SETTINGS, SLIDE_PLANE_COUNT, UM_PER_PX, assert_grains_detected
from tests.helpers.skip_markers import needs_real_slides
from tests.helpers.stepped_slide_source import SteppedSlideSource

FIELD_PX = 384
FIELD_CORNERS = [(0, 0), (400, 20), (800, 0), (1150, 40), (30, 600), (500, 620)]


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image[..., ::-1])


def render_field(scan, corner, plane=1, blur_px=0):
    """Return a field imaged through dirty optics. The dirt has more contrast than the grains."""
    left, top = corner
    field = scan.planes[plane][top : top + FIELD_PX, left : left + FIELD_PX]
    dirt = np.zeros((FIELD_PX, FIELD_PX), np.float32)
    for centre in np.random.default_rng(0).integers(0, FIELD_PX, (40, 2)).tolist():
        cv2.circle(dirt, centre, 9, 0.85, -1)
    field = cv2.GaussianBlur(field, (0, 0), blur_px) if blur_px else field
    return (field * (1 - cv2.GaussianBlur(dirt, (0, 0), 3))[..., None]).astype(np.uint8)


def save_fields(directory, scan, name_format):
    for number, corner in enumerate(FIELD_CORNERS, 1):
        save_image(directory / name_format.format(number), render_field(scan, corner))


def get_slide_summary(run):
    (sample,) = run.summary()["samples"]
    return sample["slide"]


def compute_area_in_fields(run):
    """Return the searched area in units of one field."""
    return get_slide_summary(run)["scanned_area_mm2"] * 1e6 / (FIELD_PX * UM_PER_PX) ** 2


def test_snapshots_with_dirty_optics_are_grouped_as_fields(record_with_detector, scan, tmp_path):
    save_fields(tmp_path, scan, "Snap-{:03}.png")
    run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)
    assert get_slide_summary(run)["planes"] == 1
    assert compute_area_in_fields(run) == pytest.approx(6)


def test_ambiguous_names_require_images_are(record_with_detector, scan, tmp_path):
    save_fields(tmp_path, scan, "core7_{}.png")
    with pytest.raises(InputError, match="give images_are"):
        record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)
    fields_run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS, slides={"images_are": "fields"})
    assert compute_area_in_fields(fields_run) == pytest.approx(6)
    planes_run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS, slides={"images_are": "planes"})
    assert get_slide_summary(planes_run)["planes"] == 6


@pytest.mark.parametrize("label_format", ["yolo", "coco"])
def test_labelled_images_are_grouped_as_fields(record_with_detector, scan, tmp_path, label_format):
    save_fields(tmp_path / "images", scan, "{}.png")
    if label_format == "yolo":
        (tmp_path / "labels").mkdir()
        (tmp_path / "labels" / "2.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    else:
        (tmp_path / "images" / "coco.json").write_text(json.dumps({"images": [{"file_name": "2.png"}]}))
    assert compute_area_in_fields(record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)) == pytest.approx(6)


@pytest.mark.parametrize("name_format", ["{}.png", "IMG_{}.png", "image{}.png", "10-0{0}-1{0}.png"])
def test_stack_with_ambiguous_names_requires_images_are(record_with_detector, scan, tmp_path, name_format):
    for plane in range(SLIDE_PLANE_COUNT):
        save_image(tmp_path / name_format.format(plane), render_field(scan, (0, 0), plane))
    with pytest.raises(InputError, match="give images_are"):
        record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)


def test_distant_planes_with_camera_names_require_images_are():
    # Each plane shows a different texture within the same grains, so no two planes match.
    rng = np.random.default_rng(0)
    grain_mask = draw_beads(rng.integers(20, 172, (4, 2)), 14) < 150
    textures = (cv2.GaussianBlur(rng.normal(0, 100, grain_mask.shape), (0, 0), 1.5) for _ in range(4))
    planes = {
        f"IMG_{index}.png": add_noise(180 + np.where(grain_mask, texture, 0), rng)
        for index, texture in enumerate(textures)
    }
    with pytest.raises(InputError, match=r"3 of 3 images .* give images_are"):
        group_images(list(planes), SlideSettings(), partial(PixelComparer, planes.__getitem__), list)


def test_plane_numbers_in_names_group_several_fields(record_with_detector, scan, tmp_path):
    for field, plane in np.ndindex(2, SLIDE_PLANE_COUNT):
        save_image(tmp_path / f"spot{field}_z{plane}.png", render_field(scan, FIELD_CORNERS[field], plane))
    run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)
    assert get_slide_summary(run)["planes"] == SLIDE_PLANE_COUNT
    assert compute_area_in_fields(run) == pytest.approx(2)


def test_different_fields_with_plane_names_are_rejected(record_with_detector, scan, tmp_path):
    for number in range(3):
        save_image(tmp_path / f"Z{number}.png", scan.planes[1][:FIELD_PX, FIELD_PX * number :][:, :FIELD_PX])
    with pytest.raises(InputError, match="named like planes"):
        record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)


def test_refocused_duplicate_is_counted_once_from_sharper_image(record_with_detector, scan, tmp_path):
    for directory_name in ("reference", "duplicate"):
        save_fields(tmp_path / directory_name, scan, "Snap-{}0.png")
    blurred_duplicate = render_field(scan, np.add(FIELD_CORNERS[1], (6, -4)), blur_px=1.5)
    save_image(tmp_path / "duplicate" / "Snap-19.png", blurred_duplicate)
    reference_run = record_with_detector(tmp_path / "reference", instrument=PIXEL_SIZE_SETTINGS)
    run = record_with_detector(tmp_path / "duplicate", instrument=PIXEL_SIZE_SETTINGS)
    assert len(reference_run.particles) > 0
    assert run.particles.x_px.tolist() == reference_run.particles.x_px.tolist()
    assert compute_area_in_fields(run) == pytest.approx(6)
    assert get_slide_summary(run)["complete"]
    assert "Snap-20.png repeats Snap-19.png" in json.dumps(run.summary())


def test_overlap_of_fields_is_counted_once(record_with_detector, scan, tmp_path):
    for number, left in enumerate((0, 384, 768)):
        save_image(tmp_path / f"field {number}.png", scan.planes[1][:768, left : left + 768])
    run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)
    expected_boxes = [box for _, box in scan.grains if (box[1] + box[3]) / 2 < 768]
    assert compute_area_in_fields(run) == pytest.approx(8, rel=0.01)
    assert len(run.particles.query("detection_score > 0.5")) == pytest.approx(len(expected_boxes), abs=2)


def draw_beads(centres, radius_px, side_px=192):
    image = np.full((side_px, side_px), 225, np.uint8)
    for centre in centres.tolist():
        cv2.circle(image, centre, radius_px, 90, -1)
    return cv2.GaussianBlur(image, (0, 0), 0.8)


def add_noise(image, rng):
    return (image + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)


def plan_fields(images):
    images_by_name = {str(index): image for index, image in enumerate(images)}
    comparer = PixelComparer(images_by_name.__getitem__, list(images_by_name))
    return [comparer.plan_field(name) for name in images_by_name]


@pytest.mark.parametrize(
    ("centres", "jitter_px", "radius_px"),
    [
        ([(48, 48), (48, 144), (144, 48), (144, 144)], 10, 18),
        ([(96, 96)], 2, 20),
        ([(96, 96)], 50, 40),
        ([(96, 96)] * 3, 90, 8),
    ],
)
def test_fields_of_identical_beads_do_not_overlap(centres, jitter_px, radius_px):
    rng = np.random.default_rng(0)
    jitters_px = rng.integers(-jitter_px, jitter_px + 1, (16, len(centres), 2))
    field_plans = plan_fields([add_noise(draw_beads(jitter + centres, radius_px), rng) for jitter in jitters_px])
    assert [plan.excluded_rects for plan in field_plans] == [()] * 16


def test_shifted_duplicate_of_two_beads_is_counted_once():
    rng = np.random.default_rng(0)
    centres = list(rng.integers(20, 172, (5, 2, 2)))
    centres += [np.array([(40, 50), (130, 120)]), np.array([(45, 47), (135, 117)])]
    field_plans = plan_fields([add_noise(draw_beads(field_centres, 8), rng) for field_centres in centres])
    assert [plan.excluded_rects for plan in field_plans] == [()] * 6 + [((0, 0, 192, 192),)]


def test_overlap_is_detected_from_texture_around_one_bead():
    rng = np.random.default_rng(0)
    texture = cv2.GaussianBlur(rng.normal(0, 12, (300, 300)), (0, 0), 1.5)
    slide = draw_beads(np.array([(150, 100)]), 10, side_px=300) + texture
    field_plans = plan_fields([add_noise(slide[:192, left : left + 192], rng) for left in (0, 100)])
    assert [plan.excluded_rects for plan in field_plans] == [(), ((-100, 0, 92, 192),)]


@pytest.mark.parametrize("overlap_px", [0, 32])
@pytest.mark.parametrize("seed", range(5))
def test_overlap_of_tiles_with_identical_beads_is_measured(overlap_px, seed):
    rng = np.random.default_rng(seed)
    step_px = 192 - overlap_px
    side_px = 2 * step_px + 192
    slide = draw_beads(rng.integers(0, side_px, (50, 2)), 7, side_px)
    names = {cell: str(cell) for cell in np.ndindex(3, 3)}
    tiles = {name: add_noise(slide[y * step_px :, x * step_px :][:192, :192], rng) for (x, y), name in names.items()}
    measured_px = TileOverlapEstimator(PixelComparer(tiles.__getitem__, ())).measure_overlap(names, has_ended=True)
    assert measured_px == pytest.approx((overlap_px, overlap_px), abs=1)


def test_resumed_run_keeps_initial_grouping(scan, tmp_path):
    source = SteppedSlideSource(tmp_path / "in", instrument=PIXEL_SIZE_SETTINGS)
    for number in (1, 2):
        save_image(source.input_directory / f"Snap-{number}.png", render_field(scan, FIELD_CORNERS[number]))
    source.advance_clock(40)
    source.advance_clock(40)
    for number in (3, 4):
        save_image(source.input_directory / f"Snap-{number}.png", render_field(scan, FIELD_CORNERS[2]))
    source.restart()
    source.advance_clock(40)
    source.advance_clock(400)
    assert not source.rejection_reasons
    assert [bool(window.excluded_rects) for window in source.windows] == [False, False, True, True]


def save_grid(directory, scan, tile_px, step_px):
    for row, column in np.ndindex(2, 3):
        tile = scan.planes[1][step_px[1] * row :, step_px[0] * column :][: tile_px[1], : tile_px[0]]
        save_image(directory / f"r{row}c{column}.png", tile)


@pytest.mark.parametrize(("tile_px", "step_px"), [((576, 600), (480, 424)), ((512, 512), (512, 512))])
def test_tile_overlap_is_measured(record_with_detector, scan, tmp_path, tile_px, step_px):
    save_grid(tmp_path, scan, tile_px, step_px)
    run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS, slides={"pattern": "r{row}c{column}.png"})
    assert (get_slide_summary(run)["width_px"], get_slide_summary(run)["height_px"]) == (1536, 1024)
    assert_grains_detected(run, scan)


def test_blank_seams_add_sample_note(tmp_path):
    source = SteppedSlideSource(
        tmp_path / "in", instrument=PIXEL_SIZE_SETTINGS, slides={"pattern": "r{row}c{column}.png"}
    )
    for column in range(2):
        cv2.imwrite(
            str(source.input_directory / f"r0c{column}.png"), draw_beads(np.array([(96, 60 + 60 * column)]), 10)
        )
    source.advance_clock(400)
    source.advance_clock(400)
    assert source.windows
    assert "taken to abut" in source.work_groups[-1].sample.notes[0]


@pytest.mark.parametrize("is_dark_field", [False, True])
def test_sixteen_bit_files_of_one_slide_use_same_white_level(tmp_path, is_dark_field):
    # Only one tile has pixels above 2**12: a highlight in a bright field, or a grain in a dark field.
    source = SteppedSlideSource(tmp_path / "in", instrument=PIXEL_SIZE_SETTINGS, slides={"pattern": "f{field}.png"})
    tiles = np.full((3, 64, 64), 768 if is_dark_field else 3840, np.uint16)
    bright_side_px = 20 if is_dark_field else 1
    tiles[1, :bright_side_px, :bright_side_px] = 12_800
    for index, tile in enumerate(tiles):
        cv2.imwrite(str(source.input_directory / f"f{index}.png"), tile)
    source.advance_clock(400)
    source.advance_clock(400)
    slide_cache = SlideCache(SlideSettings())
    sample = source.work_groups[-1].sample
    levels = [
        slide_cache.open_view(sample, window).stack.read_region(0, (40, 40, 41, 41)).item(0)
        for window in source.windows
    ]
    assert levels == [12 if is_dark_field else 60] * 3


def test_overlapping_tiles_in_reverse_order_are_rejected(record_with_detector, scan, tmp_path):
    for row, column in np.ndindex(2, 3):
        save_image(tmp_path / f"r{row}c{2 - column}.png", scan.planes[1][424 * row :, 480 * column :][:600, :576])
    with pytest.raises(InputError, match="against the direction of x"):
        record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS, slides={"pattern": "r{row}c{column}.png"})


@pytest.mark.slow
@needs_real_slides
def test_real_snapshots_are_grouped_without_images_are(record_with_detector):
    run = record_with_detector(
        SLIDE_DATA_DIRECTORY / "ntnu-airborne", instrument=PIXEL_SIZE_SETTINGS, slides={"grain_px": 68}
    )
    assert not format_rejections(run)
    assert get_slide_summary(run)["scanned_area_mm2"] == pytest.approx(58 * 960 * 540 * UM_PER_PX**2 / 1e6)
