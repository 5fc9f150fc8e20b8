"""Slide readers return the pixels, scale and depths that their formats specify."""

import numpy as np
import pytest
import tifffile

from meltline_core.errors import InputError
from meltline_drivers.slides.format_registry import open_scenes
from tests.helpers.lif_writer import write_lif
from tests.helpers.run_files import format_rejections

STACK = np.random.default_rng(0).integers(40, 220, (3, 40, 50, 3), np.uint8)
GREY_STACK = STACK[..., 0].copy()


def open_scene(path):
    (scene,), rejection_reasons = open_scenes(path)
    assert not rejection_reasons
    return scene


def write_ome(path, **metadata):
    tifffile.imwrite(path, GREY_STACK, photometric="minisblack", metadata={"axes": "ZYX", **metadata})
    return path


def write_imagej(path, resolution=(2, 2), **metadata):
    tifffile.imwrite(path, GREY_STACK, imagej=True, resolution=resolution, metadata={"axes": "ZYX", **metadata})
    return path


@pytest.mark.parametrize("padding_px", [0, 2])
@pytest.mark.parametrize("is_blue_first", [False, True])
def test_rgb_lif_pixels_match_liffile(tmp_path, padding_px, is_blue_first):
    import liffile

    channel_order = np.s_[::-1] if is_blue_first else np.s_[:]
    path = tmp_path / "a.lif"
    write_lif(path, STACK[..., channel_order], ("red", "green", "blue")[channel_order], padding_px)
    scene = open_scene(path)
    with liffile.LifFile(path) as file:
        assert file.images[0].shape == STACK.shape
        assert np.array_equal(file.images[0].asarray(), STACK)
    assert np.array_equal(scene.read_region(2, (3, 5, 50, 40)), STACK[2, 5:, 3:])
    assert (scene.um_per_px, *scene.slide.depths_um) == pytest.approx((0.5, 0, 2, 4))


def test_grey_lif_with_padded_rows_is_not_sheared(tmp_path):
    path = tmp_path / "a.lif"
    write_lif(path, STACK[..., :1], ("grey",), padding_px=2)
    assert np.array_equal(open_scene(path).read_region(2, (0, 0, 50, 40)), GREY_STACK[2])


def test_sparse_tiff_white_level_uses_only_stored_tiles(tmp_path):
    tile = np.full((256, 256), 200 * 16, np.uint16)
    tiles = (tile if index in (0, 1, 5) else None for index in range(25))
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, tiles, shape=(1280, 1280), dtype="u2", tile=(256, 256))
    pixels = open_scene(path).read_region(0, (0, 0, 1280, 1280))
    assert (pixels[0, 0], pixels[640, 640]) == (200, 255)


def test_non_square_pixels_are_rejected(record_with_detector, tmp_path):
    write_ome(tmp_path / "ome.ome.tif", PhysicalSizeX=0.5, PhysicalSizeY=1.0)
    write_imagej(tmp_path / "imagej.tif", resolution=(2, 1), unit="um")
    write_lif(tmp_path / "leica.lif", STACK, ("red", "green", "blue"), pixel_size_um=(0.5, 1))
    tifffile.imwrite(tmp_path / "plain.tif", STACK[0], resolution=(20_000, 10_000), resolutionunit="CENTIMETER")
    run = record_with_detector(tmp_path, instrument={"um_per_px": 0.5})
    assert format_rejections(run).count("its pixels are 0.5 × 1 µm") == 4
    assert run.summary()["items"]["committed"] == 0


@pytest.mark.parametrize(("unit", "um_per_unit"), [("m", 1e6), ("cm", 1e4), ("nm", 1e-3), ("Å", 1e-4)])
def test_ome_lengths_are_converted_from_their_unit(tmp_path, unit, um_per_unit):
    sizes = {f"PhysicalSize{axis}": size_um / um_per_unit for axis, size_um in zip("XYZ", (0.5, 0.5, 3), strict=True)}
    scene = open_scene(write_ome(tmp_path / "a.ome.tif", **sizes, **{f"{name}Unit": unit for name in sizes}))
    assert (scene.um_per_px, *scene.slide.depths_um) == pytest.approx((0.5, 0, 3, 6))


@pytest.mark.parametrize(("step_metadata", "expected_um"), [({"PhysicalSizeZ": 3}, (0, 3, 6)), ({}, ())])
def test_ome_positions_without_unit_determine_only_plane_order(tmp_path, step_metadata, expected_um):
    scene = open_scene(write_ome(tmp_path / "a.ome.tif", Plane={"PositionZ": [9000, 6000, 3000]}, **step_metadata))
    assert scene.slide.depths_um == expected_um
    assert np.array_equal(scene.read_region(0, scene.extent), GREY_STACK[2])


@pytest.mark.parametrize(
    ("metadata", "expected_um"),
    [
        ({"unit": "um", "zunit": "nm", "spacing": 1500}, (0.5, 0, 1.5, 3)),
        ({"unit": "micron"}, (0.5, 0, 1, 2)),
        ({"unit": "um", "zunit": "sec", "spacing": 5}, (0.5,)),
    ],
)
def test_imagej_units_and_spacing_are_converted_to_micrometres(tmp_path, metadata, expected_um):
    scene = open_scene(write_imagej(tmp_path / "a.tif", **metadata))
    assert (scene.um_per_px, *scene.slide.depths_um) == pytest.approx(expected_um)


def test_z_step_setting_overrides_default_imagej_spacing(record_run, tmp_path):
    run = record_run(write_imagej(tmp_path / "a.tif", unit="um"), slides={"in_3d": True, "z_step_um": 4})
    assert list(run.summary()["samples"][0]["slide"]["depths_um"]) == [0, 4, 8]


def test_auxiliary_series_are_skipped_but_scan_named_map_is_read(tmp_path):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(STACK, metadata={"axes": "ZYXS", "Name": "core 3 map 2"})
        tiff.write(STACK[0], metadata={"Name": "label image"})
        tiff.write(STACK[0, :20, :20], metadata={"Name": "core 3 [overview]"})
    assert open_scene(path).name == "core 3 map 2"


def test_round_field_stop_is_not_reported_as_truncation(tmp_path):
    y, x = np.mgrid[-20:20, -25:25]
    stack = np.where(np.hypot(x, y) < 16, GREY_STACK, 0)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stack, photometric="minisblack")
    assert np.array_equal(open_scene(path).read_region(2, (0, 0, 50, 40)), stack[2])
    tifffile.imwrite(path, np.where(y < 0, GREY_STACK, 0), photometric="minisblack")
    with pytest.raises(InputError, match="ends in black"):
        open_scenes(path)
