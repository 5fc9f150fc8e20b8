"""Focus stacking from end to end: from a sector's planes to objects with point clouds.

A sector is one scanned area of a phytolith slide, with all its focal planes. The baseline is the method of the
Sorometry study, in `benchmarks/baselines`.
"""

import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from playwright.sync_api import expect

import meltline
from benchmarks.baselines import sorometry
from meltline.analysis import stacking_buffer
from meltline.analysis.tile_decoding import decode_tile
from meltline_core.errors import DiskError, InputError, SettingsError
from meltline_core.io.ply import decode_ply
from meltline_core.schema.slides import InMemoryStack
from meltline_core.settings.pipeline import Settings, SlideSettings
from meltline_drivers.slides import window_source
from meltline_imaging import focus_stacking, segmentation_3d
from meltline_imaging.focus_stacking import FocusStackResult
from meltline_imaging.point_clouds import measure_point_cloud
from tests.helpers.browser import open_browser_page
from tests.helpers.commands import run_command, run_json_command, start_command
from tests.helpers.phytolith_sectors import (
    MICROSCOPE,
    build_3d_settings,
    find_nearest_true_objects,
    write_planes,
)
from tests.helpers.ports import find_free_port
from tests.helpers.real_data import MICROFOSSIL_DATA_DIRECTORY
from tests.helpers.review_page import sign_in_reviewer
from tests.helpers.skip_markers import needs_program
from tests.helpers.slide_viewer import wait_for_image

COMPARED_COLUMNS = ["x_px", "y_px", "points", "length_3d_um", "hull_volume_um3", "diameter_abd_um", "plane"]


@pytest.fixture
def sector(sector_and_planes):
    return sector_and_planes[0]


@pytest.fixture
def planes(sector_and_planes):
    return sector_and_planes[1]


@pytest.fixture
def sector_directory(sector_directory_and_run):
    return sector_directory_and_run[0]


@pytest.fixture
def sector_run(sector_directory_and_run):
    return sector_directory_and_run[1]


def stack_planes(planes):
    height, width = planes[0].shape[:2]
    result = FocusStackResult.from_size(width, height)
    result.stack_planes(InMemoryStack(planes), 2)
    return result


def count_objects(planes, z_step_um=0.75):
    depths_um = np.arange(len(planes)) * z_step_um
    return len(segmentation_3d.Segmentation3d(stack_planes(planes), 0.25, depths_um, SlideSettings()).boxes)


def get_sorted_measurements(run):
    return run.particles[COMPARED_COLUMNS].sort_values(COMPARED_COLUMNS, ignore_index=True)


def sort_by_grid_cell(run):
    """Return the particles in row-major order of 208 px cells. Each object has its own cell, so the order is stable."""
    return run.particles.sort_values(["y_px", "x_px"], key=lambda position_px: position_px // 208)


def crop_tile(planes, x, y, side_px):
    """Return the square in column `x` and row `y` of a grid of `side_px`, from each of `planes`."""
    return [plane[side_px * y : side_px * (y + 1), side_px * x : side_px * (x + 1)] for plane in planes]


def test_each_object_is_found_once_at_its_depth(sector_run, sector):
    rows = sector_run.particles
    true_objects = find_nearest_true_objects(rows, sector)
    assert len(set(map(id, true_objects))) == len(rows) == len(sector.objects) == 16
    true_classes = np.array([true_object.class_name for true_object in true_objects])
    true_depths_um = [true_object.plane_index * MICROSCOPE.z_step_um for true_object in true_objects]
    errors_um = np.abs(rows.focus_um - true_depths_um)
    assert errors_um[true_classes != "debris"].max() < 2.5  # debris is not centred on its nominal depth
    rows_by_class = rows.groupby(true_classes)
    assert 11 < rows_by_class.diameter_abd_um.median()["spheroid psilate"] < 17
    assert 20 < rows_by_class.length_3d_um.median()["elongate entire"] < 30
    assert set(rows.class_name) == {"candidate"}
    assert not rows.edge.any()
    row = rows.iloc[0]
    cloud = sector_run.cloud(rows.particle_id[0])
    assert len(cloud) == row.points
    assert abs(cloud.x_um.mean() - row.x_px * MICROSCOPE.um_per_px) < 4


def test_sharp_pixels_cover_the_objects_of_the_sorometry_baseline(planes):
    baseline_maps = sorometry.stack_planes(planes)[1:]
    baseline_objects = sorometry.segment_objects(*baseline_maps, MICROSCOPE.um_per_px, MICROSCOPE.z_step_um)
    response = stack_planes(planes).response
    is_sharp = response > segmentation_3d.compute_response_threshold(np.bincount(response.ravel()), 3.75)
    assert len(baseline_objects) > 10
    assert all(is_sharp[*points].mean() > 0.9 for points in baseline_objects)


def test_result_does_not_depend_on_tiling_or_disk_buffer(sector_run, planes, record_run, tmp_path, monkeypatch):
    """Cover the boundaries of files, filter tiles, segmentation bands and windows."""
    for x, y in np.ndindex(3, 3):
        write_planes(tmp_path / "tiles" / f"{280 * x}x_{280 * y}y", crop_tile(planes, x, y, 280), "{}z.png")
    monkeypatch.setattr(focus_stacking, "_TILE_PX", (311, 103))
    monkeypatch.setattr(segmentation_3d, "_BAND_PX2", 90_000)
    monkeypatch.setattr(window_source, "_SECTOR_WINDOW_PX", 310)
    monkeypatch.setattr(stacking_buffer, "MAX_IN_MEMORY_BYTES", 0)
    run = record_run(tmp_path / "tiles", **build_3d_settings())
    assert run.summary()["items"]["committed"] == 9
    pd.testing.assert_frame_equal(get_sorted_measurements(run), get_sorted_measurements(sector_run))
    with pytest.raises(DiskError, match="stacking this sector needs"):
        record_run(tmp_path / "tiles", **build_3d_settings(), storage={"reserve_mb": 1e12})


def test_result_does_not_depend_on_reader_count_and_earlier_plane_wins_ties(planes, monkeypatch):
    monkeypatch.setattr(focus_stacking, "_TILE_PX", (150, 110))
    distinct_planes = crop_tile(planes[::4], 0, 0, 280)
    expected = stack_planes(distinct_planes)
    stack = InMemoryStack([plane for plane in distinct_planes for _ in range(2)])
    result = FocusStackResult.from_size(280, 280)
    result.stack_planes(stack, 6, stack_copies=[stack] * 4)
    assert expected.plane_indices.any()
    np.testing.assert_array_equal(result.plane_indices, 2 * expected.plane_indices)
    np.testing.assert_array_equal(result.orthoimage, expected.orthoimage)


def test_offset_scan_with_missing_corner_keeps_its_coordinates(sector_run, planes, record_run, tmp_path):
    for x, y in ((0, 0), (1, 0), (0, 1)):
        write_planes(tmp_path / f"{90_000 + 416 * x}x_{50_000 + 416 * y}y", crop_tile(planes, x, y, 416), "{}z.png")
    expected_rows = get_sorted_measurements(sector_run).query("x_px < 416 or y_px < 416")
    rows = get_sorted_measurements(record_run(tmp_path, **build_3d_settings()))
    positions_px = rows[["x_px", "y_px"]].to_numpy() - (90_000, 50_000)
    assert positions_px.tolist() == expected_rows[["x_px", "y_px"]].to_numpy().tolist()


def test_planes_above_the_image_size_limit_are_read(sector_directory, sector_run, record_run, monkeypatch):
    monkeypatch.setattr(decode_tile, "__defaults__", (100_000,))
    run = record_run(sector_directory, **build_3d_settings())
    pd.testing.assert_frame_equal(get_sorted_measurements(run), get_sorted_measurements(sector_run))


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_stack_in_two_parts_is_registered_and_colour_matched(sector_run, planes, record_run, tmp_path, is_mirrored):
    lower_planes = planes[:21]
    shifted_planes = [np.roll(plane, (9, -14), (0, 1)) for plane in planes[20:]]
    upper_planes = [(plane * (0.8, 0.9, 0.7) + 12).astype(np.uint8) for plane in shifted_planes]
    write_planes(tmp_path, lower_planes[::-1] if is_mirrored else lower_planes, "s1_a_z{:03}.png", 1)
    write_planes(tmp_path, upper_planes, "s1_b_z{:03}.png", 1)
    settings = build_3d_settings(pattern="{field}_{part}_z{z}.png")
    run = record_run(tmp_path, **settings)
    rows = sort_by_grid_cell(run)
    expected_rows = sort_by_grid_cell(sector_run)
    assert run.summary()["samples"][0]["name"] == "s1"
    assert len(rows) == len(expected_rows)
    for name, tolerance in (("x_px", 5), ("y_px", 5), ("focus_um", 0.5), ("intensity", 3)):
        assert np.abs(rows[name].to_numpy() - expected_rows[name].to_numpy()).max() <= tolerance

    invalid_directory = tmp_path / "more"
    for part in "abc":
        write_planes(invalid_directory, lower_planes[:3], f"s2_{part}_z{{}}.png")
    write_planes(invalid_directory, lower_planes[:3], "s3_a_z{}.png")
    assert sorted(record_run(invalid_directory, **settings).rejections.reason.str[-5:]) == ["has 1", "has 3"]

    shutil.rmtree(invalid_directory)
    for path in tmp_path.glob("*_b_*"):
        cv2.imwrite(str(path), cv2.imread(str(path))[::-1, ::-1])
    assert "no end plane in common" in record_run(tmp_path, **settings).rejections.reason[0]


def test_invalid_sector_is_rejected_and_others_are_read(planes, record_run, tmp_path):
    small_planes = crop_tile(planes, 0, 0, 208)
    for name in ("good", "gap", "cut"):
        write_planes(tmp_path, small_planes, name + "_{}.png")
    write_planes(tmp_path, small_planes[:1], "flat_{}.png")
    (tmp_path / "gap_7.png").unlink()
    (tmp_path / "cut_30.png").write_bytes((tmp_path / "cut_30.png").read_bytes()[:2000])
    run = record_run(tmp_path, **build_3d_settings(pattern="{field}_{z}.png"))
    assert run.particles["sample"].tolist() == ["good"]
    assert len(run.rejections) == 3
    for expected_reason in ("missing between 6 and 8", "cut_30.png: the image is corrupt", "it has one plane"):
        assert run.rejections.reason.str.contains(expected_reason).any()


def test_missing_or_conflicting_setting_is_refused_before_any_output(sector_directory, tmp_path):
    output_path = tmp_path / "a.h5"
    settings = Settings().with_overrides(instrument={"um_per_px": 1}, slides={"in_3d": True})
    with pytest.raises(InputError, match="give z_step_um") as error_info:
        meltline.process(sector_directory, output_path, settings=settings)
    assert error_info.value.settings == ("z_step_um",)
    result = run_command("process", sector_directory, "-o", output_path, "--3d", "--um-per-px", 1)
    assert "give --z-step-um" in result.stderr
    settings = Settings().with_overrides(**build_3d_settings())
    with pytest.raises(SettingsError, match="takes no detector"):
        meltline.process(sector_directory, output_path, model="pollen-detector", settings=settings)
    assert "give --3d" in run_command("process", sector_directory, "-o", output_path, "--z-step-um", 1).stderr
    assert not list(tmp_path.iterdir())


def test_blank_sector_has_no_objects():
    assert count_objects([np.full((90, 70), 200, np.uint8)] * 3) == 0
    assert count_objects(np.random.default_rng(0).normal(200, 3, (9, 200, 200)).astype("u1")) == 0


def test_objects_in_crowded_sector_are_separated(sector, planes):
    spheroids = [body for body in sector.objects if body.class_name == "spheroid psilate"][:3]
    crowded_planes = [
        np.hstack([plane[body.y_px - 45 : body.y_px + 45, body.x_px - 45 : body.x_px + 45] for body in spheroids])
        for plane in planes
    ]
    assert count_objects(crowded_planes) == 3


@pytest.mark.parametrize(("gain", "dtype"), [(0.4, "u1"), (17, "u2"), (130, "u2")])
def test_object_count_does_not_depend_on_brightness(planes, record_run, tmp_path, gain, dtype):
    stack = (np.stack([plane[:416, :416, 1] for plane in planes]) * float(gain)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.ome.tif", stack, metadata={"axes": "ZYX"}, photometric="minisblack")
    assert len(record_run(tmp_path, **build_3d_settings()).particles) == 4


@pytest.mark.parametrize(("outer_radius_px", "outer_arc_deg", "outer_plane"), [(120, 360, 3), (190, 320, 26)])
def test_objects_within_the_outline_of_another_stay_separate(outer_radius_px, outer_arc_deg, outer_plane):
    rings = [
        ((200, 220), 24, 360, 26),
        ((290, 250), 24, 360, 26),
        ((240, 240), outer_radius_px, outer_arc_deg, outer_plane),
    ]
    stack = np.random.default_rng(0).normal(230, 1.5, (30, 480, 480))
    for centre_px, radius_px, arc_deg, sharp_plane in rings:
        ring = np.zeros((480, 480), np.float32)
        cv2.ellipse(ring, centre_px, (radius_px, radius_px), 0, 0, arc_deg, 1, 3)
        blur_sigmas_px = [0.6 + min(abs(plane_index - sharp_plane), 12) for plane_index in range(30)]
        stack -= [110 * cv2.GaussianBlur(ring, (0, 0), sigma_px) for sigma_px in blur_sigmas_px]
    assert count_objects(stack.astype("u1"), z_step_um=1.5) == 3


def test_cuboid_cloud_is_measured_at_any_orientation():
    rotation = np.linalg.qr(np.arange(9.0).reshape(3, 3) ** 2)[0]
    points = np.random.default_rng(0).uniform(0, (20, 10, 4), (20_000, 3)) @ rotation
    measurements = measure_point_cloud(points)
    extents_um = [measurements[f"{name}_3d_um"] for name in ("length", "width", "thickness")]
    assert extents_um == pytest.approx([20, 10, 4], rel=0.03)
    assert measurements["hull_volume_um3"] == pytest.approx(800, rel=0.12)
    assert measure_point_cloud(points * (1, 1, 0))["hull_volume_um3"] == 0


@pytest.mark.skipif(not MICROFOSSIL_DATA_DIRECTORY.is_dir(), reason="the real stacks are absent")
@pytest.mark.parametrize("name", ["IP.307717_obj00001", "IP.307717_obj00002"])
def test_real_foraminifer_is_closer_to_published_stack_than_any_single_plane(name, tmp_path):
    dataset_directory = MICROFOSSIL_DATA_DIRECTORY / "automorph-foram-zstacks"
    plane_directory = dataset_directory / "stripped" / name
    options = ("--pattern", "*_plane{z}.jpg", "--um-per-px", 0.975, "--z-step-um", 31.1)
    assert run_command("focus", plane_directory, "-o", tmp_path / "out", *options).returncode == 0
    reference = tifffile.imread(dataset_directory / "focused_unlabeled" / f"{name}.tif")[..., :3].astype(float)
    stacked_error = np.square(tifffile.imread(tmp_path / "out" / f"{name}.tif") - reference).mean()
    plane_errors = [
        np.square(cv2.imread(str(path))[..., ::-1] - reference).mean() for path in plane_directory.glob("*.jpg")
    ]
    assert len(plane_errors) == 31
    assert stacked_error < min(plane_errors)


def test_simulated_sectors_are_processed_and_exported_with_their_clouds(tmp_path):
    assert run_command("simulate", "phytoliths", tmp_path / "in", "--side-px", 420, "--planes", 36).returncode == 0
    summary = run_json_command("process", tmp_path / "in", "--3d", "-o", tmp_path / "run.h5")
    assert [(sample["particles"], sample["slide"]["complete"]) for sample in summary["samples"]] == [(4, True)] * 2
    run = meltline.open_run(tmp_path / "run.h5")
    for name in ("copy.h5", "table.csv", "report.html", "eco.zip"):
        run.export(tmp_path / name)
    assert run.export(tmp_path / "clouds", "ply").row_count == 8
    assert "hull_volume_um3" in pd.read_csv(tmp_path / "table.csv")
    particle_id = run.particles.particle_id[5]
    cloud = meltline.open_run(tmp_path / "copy.h5").cloud(particle_id)
    ply_content = (tmp_path / "clouds" / "candidate" / f"{particle_id}.ply").read_bytes()
    assert (decode_ply(ply_content) == cloud[["x_um", "y_um", "z_um"]].to_numpy()).all()
    for corrupt_content in (ply_content[:-9], b"", b"ply\nelement vertex 1\nend_header\n"):
        with pytest.raises(InputError, match="not a complete PLY"):
            decode_ply(corrupt_content)


def test_ascii_ply_is_decoded_by_property_name():
    properties = "".join(f"property double {axis}\r\n" for axis in "zyx")
    text = f"ply\r\nformat ascii 1.0\r\nelement vertex 1\r\n{properties}element face 0\r\nend_header\r\n1 2 3\r\n"
    assert decode_ply(text.encode()).tolist() == [[3, 2, 1]]


@needs_program("chromium")
def test_reviewer_rotates_cloud_and_labels_its_quality(sector_run, tmp_path):
    run_path = shutil.copy(sector_run.path, tmp_path / "run.h5")
    port = find_free_port()
    with start_command("review", run_path, "--port", port) as process, open_browser_page() as page:
        process.stderr.readline()
        sign_in_reviewer(page, f"http://127.0.0.1:{port}")
        canvas = page.locator("#cloud")
        expect(canvas).not_to_have_attribute("data-points", "0")
        initial_screenshot = canvas.screenshot()
        box = canvas.bounding_box()
        page.keyboard.press(",")
        rotated_screenshot = canvas.screenshot()
        page.mouse.move(box["x"] + 20, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 90, box["y"] + 60, steps=3)
        page.mouse.up()
        assert len({initial_screenshot, rotated_screenshot, canvas.screenshot()}) == 3
        for key in ("Enter", "2", "3", "4"):
            page.keyboard.press(key)
        expect(page.locator("#saved")).to_have_text("4 reviewed, all saved")
        with page.expect_popup() as popup:
            page.keyboard.press("f")
        expect(popup.value.locator("#close-up img")).to_be_visible()
        wait_for_image(popup.value)
        assert page.errors == []
    expected_classes = ["well segmented", "debris", "clump", "poor segment"]
    assert meltline.open_run(run_path).reviews.class_name.tolist() == expected_classes
