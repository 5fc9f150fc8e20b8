"""Tests that image files decode to what the tools that write them display.

An unwritten tail is a run of zeros at the end of a preallocated file that is still being written.
"""

import io
import struct

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile

from meltline_core.errors import InputError
from meltline_core.pixel_values import convert_tile_to_eight_bit
from meltline_imaging.decode import decode_image

pytestmark = pytest.mark.unit


COLOUR = np.random.default_rng(0).integers(30, 220, (48, 64, 3), np.uint8)
GREY = COLOUR[..., 0].copy()


def encode_tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "byte_order"), [(".jpg", ">"), (".png", "<")])
def test_exif_orientation_matches_opencv(suffix, byte_order, orientation):
    exif = {">": b"MM", "<": b"II"}[byte_order]
    exif += struct.pack(f"{byte_order}HIHHHIHHI", 42, 8, 1, 274, 3, 1, orientation, 0, 0)
    encoded = cv2.imencodeWithMetadata(suffix, COLOUR, [cv2.IMAGE_METADATA_EXIF], [np.frombuffer(exif, np.uint8)])[1]
    expected = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    assert (expected.shape != COLOUR.shape) == (orientation >= 5)
    decoded = decode_image(encoded.tobytes())
    assert decoded.shape == expected.shape
    assert np.abs(decoded.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tiff_orientation_is_applied_once(compression):
    encoded = encode_tiff(COLOUR, compression=compression, extratags=[(274, "H", 1, 6)])
    assert np.array_equal(decode_image(encoded), np.rot90(COLOUR, -1))


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
@pytest.mark.parametrize("factor", [1, 4, 16, 64, 256, 257])
def test_sixteen_bit_image_is_scaled_to_eight_bits(encode, factor):
    assert np.array_equal(decode_image(bytes(encode(COLOUR * np.uint16(factor)))), COLOUR)


def test_dim_image_widened_to_sixteen_bits_keeps_its_levels():
    assert np.array_equal(decode_image(encode_tiff(GREY // 4 * np.uint16(257))), GREY // 4)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
@pytest.mark.parametrize(("level", "expected_background"), [(60, 255), (250, 0)])
def test_transparent_pixels_contrast_with_the_visible_ones(encode, level, expected_background):
    pixels = np.zeros((20, 20, 4), np.uint8)
    pixels[5:15, 5:15] = level, level, level, 255
    expected = np.where(pixels[..., 3], level, expected_background)
    assert np.array_equal(decode_image(bytes(encode(pixels))), expected)


def test_thumbnail_page_is_ignored():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as tiff:
        tiff.write(COLOUR, compression="lzw")
        tiff.write(COLOUR[::4, ::4], subfiletype=1)
    assert np.array_equal(decode_image(buffer.getvalue()), COLOUR)


def test_private_tiff_tags_print_no_warnings(capfd):
    tags = [(code, "H", 1, 7) for code in range(51_000, 51_020)]
    assert np.array_equal(decode_image(encode_tiff(COLOUR, compression="lzw", extratags=tags)), COLOUR)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", [".tif", ".bmp"])
@pytest.mark.parametrize("radius_px", [22, 30])
def test_round_field_stop_is_not_rejected_as_unwritten_tail(suffix, radius_px):
    frame = GREY * cv2.circle(np.zeros_like(GREY), (32, 24), radius_px, 1, -1)
    frame[-5:, -20:] = frame[:5, -20:] = 0
    encoded = encode_tiff(frame) if suffix == ".tif" else cv2.imencode(suffix, frame)[1].tobytes()
    assert np.array_equal(decode_image(encoded, allow_zero_tail=False), frame)


@pytest.mark.parametrize("zero_count", [20, 64, 1000, GREY.size - 3, GREY.size])
def test_preallocated_zeros_are_rejected_as_unwritten_tail(zero_count):
    encoded = encode_tiff(GREY)[:-zero_count] + bytes(zero_count)
    with pytest.raises(InputError, match="incompletely written"):
        decode_image(encoded, allow_zero_tail=False)


def test_tile_uses_slide_white_level_unless_more_than_highlights_clip():
    tile = np.full((64, 64), 3840, np.uint16)
    tile[0, 0] = 12_800
    assert convert_tile_to_eight_bit(tile, 4095)[[0, 63], 0].tolist() == [255, 240]
    tile[:8] = 12_800
    assert convert_tile_to_eight_bit(tile, 4095)[[0, 63], 0].tolist() == [200, 60]
