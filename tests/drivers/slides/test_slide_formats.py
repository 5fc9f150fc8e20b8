"""Grains are detected in every slide format, and corrupt slides are rejected with a specific reason."""

import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile

from meltline_core.errors import InputError, SettingsError
from meltline_drivers.slides.format_registry import open_scenes
from meltline_simulators.slides.ndpi import write_ndpi
from tests.helpers.czi_writer import write_czi
from tests.helpers.real_data import SLIDE_DATA_DIRECTORY
from tests.helpers.run_files import format_rejections
from tests.helpers.simulated_slides import (
    PIXEL_SIZE_SETTINGS,
    SLIDE_PLANE_COUNT,
    SLIDE_SIZE_PX,
    TILE_PX,
    UM_PER_PX,
    assert_grains_detected,
)
from tests.helpers.skip_markers import needs_real_slides


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image[..., ::-1])


def open_scene(path):
    (scene,), rejection_reasons = open_scenes(path)
    assert not rejection_reasons
    return scene


@pytest.mark.parametrize("slide_format", ["ndpi", "ome-tiff", "tiles"])
def test_pixel_size_is_read_from_slide_metadata(record_with_detector, get_simulated_slide, slide_format):
    input_directory, scan = get_simulated_slide(slide_format)
    run = record_with_detector(input_directory)
    assert_grains_detected(run, scan)
    (sample,) = run.summary()["samples"]
    assert sample["name"] == "slide"
    assert sample["um_per_px"] == pytest.approx(UM_PER_PX, rel=1e-3)
    assert sample["slide"]["scanned_area_mm2"] == pytest.approx(np.prod(SLIDE_SIZE_PX) * UM_PER_PX**2 / 1e6, rel=1e-3)
    assert set(run.particles.class_name) == {"candidate"}
    assert sample["pollen"]["sum"] is None


@pytest.mark.parametrize("has_root_directory", [False, True])
def test_zip_yields_same_rows_as_directory(record_with_detector, get_simulated_slide, tmp_path, has_root_directory):
    input_directory, _ = get_simulated_slide("tiles")
    if has_root_directory:
        shutil.make_archive(tmp_path / "slide", "zip", input_directory, "slide")
    else:
        shutil.make_archive(tmp_path / "slide", "zip", input_directory / "slide")
    zip_rows = record_with_detector(tmp_path / "slide.zip").particles.drop(columns="particle_id")
    directory_rows = record_with_detector(input_directory).particles.drop(columns="particle_id")
    pd.testing.assert_frame_equal(zip_rows, directory_rows)


def test_powermosaic_is_stitched_only_when_columns_is_set(record_with_detector, get_simulated_slide):
    input_directory, scan = get_simulated_slide("powermosaic")
    with pytest.raises(InputError, match="give planes"):
        record_with_detector(input_directory, instrument=PIXEL_SIZE_SETTINGS)
    column_count = SLIDE_SIZE_PX[0] // TILE_PX
    assert_grains_detected(
        record_with_detector(
            input_directory,
            instrument=PIXEL_SIZE_SETTINGS,
            slides={"planes": SLIDE_PLANE_COUNT, "columns": column_count},
        ),
        scan,
    )
    unstitched_run = record_with_detector(
        input_directory, instrument=PIXEL_SIZE_SETTINGS, slides={"planes": SLIDE_PLANE_COUNT}
    )
    assert unstitched_run.summary()["items"]["committed"] == 6
    assert unstitched_run.particles.x_px.max() < TILE_PX


def test_custom_pattern_stitches_overlapping_tiles(record_with_detector, scan, tmp_path):
    for row, column, plane in np.ndindex(2, 3, SLIDE_PLANE_COUNT):
        top = 448 * row
        left = 480 * column
        save_image(
            tmp_path / f"Z{7 * plane - 7}" / f"A_r{row}c{column}.png", scan.planes[plane][top:, left:][:576, :576]
        )
    settings = {"pattern": "z{z}/*_r{row}c{column}.png", "overlap_px": 96}
    for path in tmp_path.glob("*/*r1*"):  # Rewrite the second row with the same overlap as the columns.
        plane = (int(path.parent.name[1:]) + 7) // 7
        column = int(path.stem[-1])
        save_image(
            path, np.pad(scan.planes[plane], ((0, 32), (0, 0), (0, 0)), "edge")[480:, 480 * column :][:576, :576]
        )
    assert_grains_detected(record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS, slides=settings), scan)
    with pytest.raises(SettingsError, match=r"use \{x\} and \{y\}"):
        record_with_detector(tmp_path, slides={"pattern": "{x}_{plane}.png"})


def test_planes_are_distinguished_from_fields_and_sorted_by_depth(record_with_detector, scan, tmp_path):
    for name, plane in zip((8, 9, 10), scan.planes, strict=True):
        save_image(tmp_path / "planes" / f"plane {name}.png", plane)
    for number, left in enumerate((0, 512, 1024)):
        save_image(tmp_path / "fields" / f"photo {number}.png", scan.planes[1][:, left : left + 512])
    run = record_with_detector(tmp_path / "planes", instrument=PIXEL_SIZE_SETTINGS)
    assert_grains_detected(run, scan)
    grain = run.particles.iloc[len(run.particles) // 2]
    for plane, crop in zip(scan.planes, run.stack(grain.particle_id), strict=True):
        original = plane[grain.crop_top_px :, grain.crop_left_px :][: len(crop), : crop.shape[1]]
        assert np.abs(crop.astype(int) - original).mean() < 3
    assert (run.crop(grain.particle_id) == run.stack(grain.particle_id)[grain.plane]).all()
    fields_run = record_with_detector(tmp_path / "fields", instrument=PIXEL_SIZE_SETTINGS)
    assert fields_run.summary()["items"]["committed"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "rgb"},
        {"photometric": "rgb", "compression": "lzw", "rowsperstrip": 50},
        {"photometric": "rgb", "compression": "zlib", "tile": (64, 96), "bigtiff": True},
        {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"},
        {"photometric": "rgb", "planarconfig": "separate"},
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "ZCYX"}},
        {"imagej": True, "photometric": "rgb", "metadata": {"axes": "ZYXS"}},
    ],
)
def test_region_is_read_from_every_tiff_layout(scan, tmp_path, options):
    stack = np.stack(scan.planes)[:, :333, :411]
    is_planar = "planarconfig" in options or options.get("ome")
    tifffile.imwrite(tmp_path / "a.tif", stack.transpose(0, 3, 1, 2) if is_planar else stack, **options)
    scene = open_scene(tmp_path / "a.tif")
    assert scene.plane_count == SLIDE_PLANE_COUNT
    assert (scene.read_region(2, (100, 37, 411, 301)) == stack[2, 37:301, 100:]).all()


def test_planes_are_sorted_by_depth_and_twelve_bit_values_are_scaled(get_simulated_slide, scan, tmp_path):
    scene = open_scene(get_simulated_slide("ndpi")[0] / "slide.ndpi")
    assert scene.slide.depths_um == (-7, 0, 7)
    for plane_index in range(SLIDE_PLANE_COUNT):
        errors = [
            np.abs(scene.read_region(plane_index, scene.extent).astype(int) - plane).mean() for plane in scan.planes
        ]
        assert np.argmin(errors) == plane_index
    grey_stack = np.stack(scan.planes)[:, :200, :200, 0]
    metadata = {"axes": "ZYX", "Plane": {"PositionZ": [5.0, -1.0, 2.0], "PositionZUnit": ["µm"] * 3}}
    tifffile.imwrite(tmp_path / "a.ome.tif", grey_stack * np.uint16(16), photometric="minisblack", metadata=metadata)
    scene = open_scene(tmp_path / "a.ome.tif")
    assert scene.slide.depths_um == (-1, 2, 5)
    assert np.abs(scene.read_region(0, scene.extent).astype(int) - grey_stack[1]).max() <= 1


def test_czi_stack_is_read_and_rejected_when_truncated(record_with_detector, scan, tmp_path):
    path = tmp_path / "slide.czi"
    write_czi(path, scan.planes, UM_PER_PX, 7)
    assert (open_scene(path).read_region(2, (5, 6, 1100, 700)) == scan.planes[2][6:700, 5:1100]).all()
    assert_grains_detected(record_with_detector(path), scan)
    path.write_bytes(path.read_bytes()[:-5000])
    assert "truncated" in format_rejections(record_with_detector(path))


@pytest.mark.parametrize("slide_format", ["ndpi", "ome-tiff"])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.7, 0.9, 0.9999])
def test_truncated_slide_is_rejected(record_with_detector, copy_slide, slide_format, fraction):
    (path,) = copy_slide(slide_format).glob("slide.*")
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    run = record_with_detector(path.parent)
    assert "truncated" in format_rejections(run)
    assert run.particles.empty


def test_missing_planes_and_previews_are_rejected(record_with_detector, scan, tmp_path):
    small_planes = [plane[:256, :256] for plane in scan.planes] * 2
    write_ndpi(tmp_path / "gap.ndpi", small_planes[:5], (0, 3, 6, 12, 15), UM_PER_PX)
    write_ndpi(tmp_path / "small.ndpi", [*small_planes[:2], small_planes[2][:64, :64]], (0, 3, 6), UM_PER_PX)
    for number in (0, 1, 3):
        save_image(tmp_path / "planes" / f"{number}z.png", small_planes[number])
    path = tmp_path / "short.ome.tif"
    tifffile.imwrite(path, np.stack(small_planes[:3]), metadata={"axes": "ZYXS"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="3"', 'SizeZ="4"').encode())
    tifffile.imwrite(tmp_path / "lone.vsi", small_planes[0])
    run = record_with_detector(tmp_path, instrument=PIXEL_SIZE_SETTINGS)
    rejections = format_rejections(run)
    for reason in (
        "gap.ndpi: a plane is missing between 6 and 12",
        "small.ndpi: the plane at 6 µm has only a preview",
        "a plane is missing between 1 and 3",
        "short.ome.tif: a plane is missing: it has 3 of the 4",
        "lone.vsi: it holds only a preview",
    ):
        assert reason in rejections
    assert run.particles.empty


def test_incomplete_tile_is_excluded_from_count_and_area(record_with_detector, copy_slide):
    input_directory = copy_slide("tiles")
    slide_directory = input_directory / "slide"
    complete_slide = record_with_detector(input_directory).summary()["samples"][0]["slide"]

    (slide_directory / "0x_0y" / "1z.png").unlink()
    shutil.rmtree(slide_directory / "1024x_512y")
    run = record_with_detector(input_directory)
    slide = run.summary()["samples"][0]["slide"]
    assert "a plane is missing from this tile (1)" in format_rejections(run)
    assert "it has 5 of its 6 tiles" in format_rejections(run)
    assert not slide["complete"]
    assert slide["scanned_area_mm2"] == pytest.approx(complete_slide["scanned_area_mm2"] * 4 / 6)
    assert len(run.particles)
    assert run.particles.query("x_px < 512 and y_px < 512").empty

    plane_path = slide_directory / "512x_0y" / "2z.png"
    plane_path.write_bytes(plane_path.read_bytes()[:9999])
    run = record_with_detector(input_directory)
    assert "512x_0y/2z.png: the image is corrupt or truncated" in format_rejections(run)

    (slide_directory / "metadata.json").write_text(json.dumps({"ome_metadata": {"z_plane": 4}}))
    run = record_with_detector(input_directory, instrument=PIXEL_SIZE_SETTINGS)
    assert "a plane is missing: it has 3 of 4" in format_rejections(run)


def test_missing_detector_or_pixel_size_raises_before_recording(
    record_run, record_with_detector, get_simulated_slide, scan, run_directory, tmp_path
):
    for slide_format in ("ndpi", "tiles"):
        with pytest.raises(InputError, match="need a detector"):
            record_run(get_simulated_slide(slide_format)[0])
    with pytest.raises(InputError, match="a detector or in_3d is for slides"):
        record_with_detector(run_directory)
    path = tmp_path / "bare.tif"
    tifffile.imwrite(path, np.stack(scan.planes), photometric="rgb")
    with pytest.raises(InputError, match="give um_per_px"):
        record_with_detector(path)
    run = record_with_detector(path, slides={"grain_px": 28 / UM_PER_PX})
    assert_grains_detected(run, scan)
    assert run.particles.diameter_abd_um.isna().all()
    assert (run.particles.area_px2 > 0).all()


@needs_real_slides
def test_real_ndpi_and_vsi_files_are_read(record_with_detector, tmp_path):
    ndpi_path = next(SLIDE_DATA_DIRECTORY.glob("scanner-files/*.ndpi"))
    scene = open_scene(ndpi_path)
    assert scene.um_per_px == pytest.approx(0.2282, abs=1e-4)
    assert scene.slide.centre_nm == (12538720, -96063)
    assert (scene.read_region(0, (100, 2003, 900, 2500)) == tifffile.imread(ndpi_path)[2003:2500, 100:900]).all()

    vsi_path = next(SLIDE_DATA_DIRECTORY.glob("scanner-files/*.vsi"))
    (sample,) = record_with_detector(vsi_path).summary()["samples"]
    assert [sample["slide"][key] for key in ("planes", "width_px", "height_px", "complete")] == [11, 1645, 1682, True]

    copy_directory = tmp_path / "copy"
    shutil.copytree(
        vsi_path.parent, copy_directory, ignore=shutil.ignore_patterns("*.ndpi"), copy_function=shutil.copyfile
    )
    ets_path = next(tmp_path.rglob("*.ets"))
    ets_path.write_bytes(ets_path.read_bytes()[:-3000])
    assert "frame_t_0.ets is truncated" in format_rejections(record_with_detector(copy_directory))


@needs_real_slides
def test_real_lif_yields_its_readable_images():
    import liffile

    path = next(SLIDE_DATA_DIRECTORY.glob("lif-sample/*.lif"))
    scenes, rejection_reasons = open_scenes(path)
    assert len(scenes) + len(rejection_reasons) == 3
    assert "only focal planes and channels" in rejection_reasons[0]
    with liffile.LifFile(path) as file:
        for scene in scenes:
            expected_pixels = file.images[scene.name].asarray()[-1]
            assert (scene.read_region(scene.plane_count - 1, scene.extent) == expected_pixels).all()


@needs_real_slides
@pytest.mark.parametrize(
    ("relative_directory", "plane_count"),
    [
        ("paleopollen-sample/PAL1999/img_stack_w_annot", 9),
        ("kong-bci-stack", 9),
        ("tofsi-stack", 5),
        ("vonallmen-fossil-tiles", 1),
    ],
)
def test_real_image_directories_have_expected_plane_count(record_with_detector, relative_directory, plane_count):
    run = record_with_detector(SLIDE_DATA_DIRECTORY / relative_directory, instrument={"um_per_px": 0.225})
    (sample,) = run.summary()["samples"]
    assert sample["slide"]["planes"] == plane_count
    assert sample["slide"]["complete"]


@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"truncate": True}])
def test_big_endian_and_single_page_entry_imagej_stacks_are_read(scan, tmp_path, options):
    grey_stack = np.stack(scan.planes)[:, :200, :300, 1]
    tifffile.imwrite(tmp_path / "a.tif", grey_stack * np.uint16(257), imagej=True, metadata={"axes": "ZYX"}, **options)
    assert (
        np.abs(open_scene(tmp_path / "a.tif").read_region(2, (0, 0, 300, 200)).astype(int) - grey_stack[2]).max() <= 1
    )


def test_thumbnail_scale_is_ignored_and_preallocated_tail_is_rejected(scan, tmp_path):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as file:
        for image, um_per_px in ((scan.planes[0][::4, ::4], 2.4), *((plane, 0.6) for plane in scan.planes)):
            file.write(image, resolution=(1e4 / um_per_px,) * 2, resolutionunit="CENTIMETER", metadata=None)
    assert (open_scene(path).plane_count, open_scene(path).um_per_px) == (SLIDE_PLANE_COUNT, pytest.approx(0.6))
    path.write_bytes(path.read_bytes()[:-50_000] + bytes(50_000))
    with pytest.raises(InputError, match="ends in black"):
        open_scene(path)


def test_single_plane_tiffs_are_grouped_as_one_stack(record_with_detector, scan, tmp_path):
    for number, plane in enumerate(scan.planes):
        scale = {"resolution": (1 / UM_PER_PX,) * 2, "metadata": {"unit": "um"}}
        tifffile.imwrite(tmp_path / f"f_z{number}.tif", plane[..., 1] * np.uint16(16), imagej=True, **scale)
    (sample,) = record_with_detector(tmp_path).summary()["samples"]
    assert sample["slide"]["planes"] == SLIDE_PLANE_COUNT
    assert sample["um_per_px"] == pytest.approx(UM_PER_PX)


def test_numbered_images_are_never_grouped_into_wrong_fields(record_with_detector, copy_slide):
    slide_directory = copy_slide("powermosaic") / "slide"
    for plane_count in (1, 2, 6):
        with pytest.raises(InputError, match="do not show a new field"):
            record_with_detector(slide_directory, instrument=PIXEL_SIZE_SETTINGS, slides={"planes": plane_count})
    run = record_with_detector(slide_directory, instrument=PIXEL_SIZE_SETTINGS, slides={"pattern": "T{z}.bmp"})
    assert "no image is named like" in format_rejections(run)

    for path in sorted(slide_directory.iterdir())[3:6]:
        path.unlink()
    run = record_with_detector(slide_directory, instrument=PIXEL_SIZE_SETTINGS, slides={"planes": SLIDE_PLANE_COUNT})
    assert "it has 5 of its 6 tiles" in format_rejections(run)

    for path in list(slide_directory.iterdir()):
        path.rename(path.with_name(path.name.replace("Tile", "img")))
    with pytest.raises(InputError, match="give images_are"):
        record_with_detector(slide_directory, instrument=PIXEL_SIZE_SETTINGS)


def test_copied_slide_is_counted_once_and_unsupported_format_is_rejected(record_with_detector, copy_slide):
    input_directory = copy_slide("ndpi")
    shutil.copy(input_directory / "slide.ndpi", input_directory / "slide backup.ndpi")
    (input_directory / "other.svs").touch()
    run = record_with_detector(input_directory)
    summary = run.summary()
    assert len(summary["samples"]) == 1
    assert "a copy of" in summary["notes"][0]
    assert ".svs files are not" in format_rejections(run)
