"""Tests that single-particle images and raw frames are measured correctly for any camera and file format."""

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile

from tests.helpers.real_data import SLIDE_DATA_DIRECTORY
from tests.helpers.run_files import format_rejections
from tests.helpers.skip_markers import needs_real_slides

INSTRUMENT_SETTINGS = {"um_per_px": 1.0}
PARTICLE_UM = 17.5
"""22 px across, minus the diffraction fringe of 4.5 px."""
MAGENTA = (205, 150, 200)
AMBER = (185, 155, 110)
WHITE = (230, 230, 230)


def draw_grain(radius_px, background, wall, side_px=120):
    """Return a grain with a pale interior and three protruding, open pores, and its true mask."""
    y, x = np.mgrid[:side_px, :side_px] - side_px / 2
    pore = np.cos(1.5 * np.arctan2(y, x)) ** 40
    distance = np.hypot(x, y) / (radius_px * (1 + 0.15 * pore))
    image = np.full((side_px, side_px, 3), background, float)
    image[distance < 1] -= 5
    image[(distance < 1) & (distance > 0.88) & (pore < 0.9)] = wall
    noise = np.random.default_rng(radius_px).normal(0, 1.5, image.shape)
    return (cv2.GaussianBlur(image, (0, 0), 0.7) + noise).clip(0, 255).astype(np.uint8), distance < 1


def draw_particle(level=60):
    return cv2.circle(np.full((64, 64), 200, np.uint8), (32, 32), 11, level, -1)


def save_png(path, pixels):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(pixels))


@pytest.mark.parametrize(
    ("background", "wall", "radii_px"),
    [(AMBER, (70, 40, 30), (25, 35, 45)), (WHITE, MAGENTA, (25, 35, 45)), ((5, 5, 5), (60, 120, 70), (25, 45))],
)
def test_pale_grain_mask_includes_pores(record_run, tmp_path, background, wall, radii_px):
    images, masks = zip(*(draw_grain(radius_px, background, wall) for radius_px in radii_px), strict=True)
    for index, image in enumerate(images):
        save_png(tmp_path / f"{index}.png", image)
    run = record_run(tmp_path, instrument=INSTRUMENT_SETTINGS)
    particles = run.particles.sort_values("diameter_abd_um")
    assert particles.diameter_abd_um.tolist() == pytest.approx(
        [2 * np.sqrt(mask.sum() / np.pi) for mask in masks], abs=4
    )
    outline = run.mask(particles.particle_id.iloc[-1]) > 0
    assert (outline & masks[-1]).sum() > 0.985 * masks[-1].sum()


def test_touching_neighbour_is_excluded_from_mask(record_run, tmp_path):
    image, mask = draw_grain(36, AMBER, (70, 40, 30))
    save_png(tmp_path / "a.png", cv2.circle(image, (8, 60), 15, (70, 40, 30), -1))
    diameter_um = record_run(tmp_path, instrument=INSTRUMENT_SETTINGS).particles.diameter_abd_um.item()
    assert diameter_um == pytest.approx(2 * np.sqrt(mask.sum() / np.pi), rel=0.05)


def test_image_without_closed_wall_has_no_diameter(record_run, tmp_path):
    image = cv2.ellipse(np.full((120, 120, 3), AMBER, np.uint8), (60, 60), (70, 40), 0, 0, 130, (70, 40, 30), 4)
    save_png(tmp_path / "a.png", image)
    assert record_run(tmp_path, instrument=INSTRUMENT_SETTINGS).particles.diameter_abd_um.isna().tolist() == [True]


def test_outline_setting_segments_tightly_cropped_grey_grain(record_run, tmp_path):
    image, mask = draw_grain(30, WHITE, (150, 150, 150), side_px=72)
    save_png(tmp_path / "a.png", image[..., 0].copy())
    run = record_run(tmp_path, instrument=INSTRUMENT_SETTINGS, segmentation={"outline": "grain"})
    assert run.particles.diameter_abd_um.item() == pytest.approx(2 * np.sqrt(mask.sum() / np.pi), rel=0.05)


@pytest.mark.parametrize(("wall", "side_px"), [((200, 200, 200), 90), ((200, 200, 200), 150), ((190, 200, 170), 72)])
def test_unstained_grain_is_segmented_with_default_settings(record_run, tmp_path, wall, side_px):
    image, mask = draw_grain(30, WHITE, wall, side_px)
    if len(set(wall)) == 1:
        image = image[..., 0].copy()
    save_png(tmp_path / "a.png", image)
    diameter_um = record_run(tmp_path, instrument=INSTRUMENT_SETTINGS).particles.diameter_abd_um.item()
    assert diameter_um == pytest.approx(2 * np.sqrt(mask.sum() / np.pi), rel=0.05)


def test_hollow_particle_with_flowcam_margins_uses_threshold(record_run, tmp_path):
    save_png(tmp_path / "a.png", cv2.circle(np.full((73, 73), 200, np.uint8), (36, 36), 29, 60, 4))
    automatic, thresholded = (
        record_run(tmp_path, instrument=INSTRUMENT_SETTINGS, segmentation={"outline": outline})
        for outline in ("auto", "threshold")
    )
    assert automatic.particles.diameter_abd_um.item() == thresholded.particles.diameter_abd_um.item() < 45


def test_multipage_tiff_gives_one_particle_from_sharpest_plane(record_run, tmp_path):
    sharp = draw_particle()
    planes = [cv2.GaussianBlur(sharp, (0, 0), 4), cv2.GaussianBlur(sharp, (0, 0), 2), sharp]
    tifffile.imwrite(tmp_path / "a.tif", np.stack([*planes, planes[1]]), photometric="minisblack", compression="lzw")
    run = record_run(tmp_path)
    assert np.array_equal(run.crop(run.particles.particle_id.item()), sharp)


def test_diameter_is_independent_of_alpha_and_bit_depth(record_run, tmp_path):
    opaque = draw_particle()
    transparent = np.dstack([opaque, opaque, opaque, np.full_like(opaque, 255)])
    transparent[opaque >= 100] = 0
    for name, pixels in {"opaque": opaque, "transparent": transparent, "deep": opaque * np.uint16(16)}.items():
        save_png(tmp_path / f"{name}.png", pixels)
    assert record_run(tmp_path, instrument=INSTRUMENT_SETTINGS).particles.diameter_abd_um.tolist() == pytest.approx(
        [PARTICLE_UM] * 3, abs=0.2
    )


@pytest.mark.parametrize("factor", [1, 80])
def test_frames_with_a_black_corner_or_sixteen_bits_are_measured(record_run, tmp_path, factor):
    """At 16 bits the background is just below 2**14, and a bright particle exceeds it."""
    background = np.full((96, 128), 200, np.uint8)
    background[-20:, -30:] = 0
    frames = [cv2.circle(background.copy(), (30 + 9 * index, 40), 11, 60, -1) for index in range(3)]
    frames[1][5, 5] = 255
    names = ["cal_image_000001.tif", *(f"rawfile_{index:06}.tif" for index in range(3))]
    for name, frame in zip(names, [background, *frames], strict=True):
        tifffile.imwrite(tmp_path / name, frame if factor == 1 else frame * np.uint16(factor))
    run = record_run(tmp_path, instrument=INSTRUMENT_SETTINGS)
    assert not format_rejections(run)
    assert run.particles.diameter_abd_um.tolist() == pytest.approx([PARTICLE_UM] * 3, abs=0.2)


@pytest.mark.slow
@needs_real_slides
def test_real_stained_grains_match_their_masks(record_run, tmp_path):
    """The outline was developed on the fields whose timestamps are even; these are the others."""
    paths = [
        path for path in sorted(SLIDE_DATA_DIRECTORY.glob("pollen13k/[123]/*OBJ/*.png")) if int(path.name[:14]) % 2
    ]
    for path in paths:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    run = record_run(tmp_path, instrument=INSTRUMENT_SETTINGS)
    sized_rows = run.particles.dropna(subset="diameter_abd_um")
    masks = {path.name: cv2.imread(str(path).replace("OBJ", "MASK"), cv2.IMREAD_GRAYSCALE) > 127 for path in paths}
    expected_um = [2 * np.sqrt(masks[name].sum() / np.pi) for name in sized_rows.source_file]
    errors = sized_rows.diameter_abd_um / expected_um - 1
    correlation = np.corrcoef(sized_rows.diameter_abd_um, expected_um)[0, 1]
    print(f"{len(sized_rows)}/{len(paths)} sized; median error {errors.abs().median():.1%}; r = {correlation:.2f}")
    assert len(sized_rows) > 0.9 * len(paths)
    assert errors.abs().median() < 0.06
    assert correlation > 0.5
