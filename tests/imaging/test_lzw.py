"""Tests the LZW decoder against imagecodecs, and that corrupt strips never make it access memory out of bounds."""

import contextlib
import io
from unittest import mock

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from meltline_core.errors import InputError
from meltline_imaging import lzw
from meltline_imaging.decode import decode_image

pytestmark = pytest.mark.unit

CLEAR_CODE = 256
END_CODE = 257


def create_image(seed, shape, level_count):
    """Return noise with black rectangles, which gives both short and long strings."""
    generator = np.random.default_rng(seed)
    image = generator.integers(0, level_count, shape, np.uint8)
    image[generator.integers(shape[0]) :, generator.integers(shape[1]) :] = 0
    return image


def encode_lzw_tiff(image, **options):
    buffer = io.BytesIO()
    photometric = "rgb" if image.ndim == 3 else "minisblack"
    tifffile.imwrite(buffer, image, compression="lzw", photometric=photometric, metadata=None, **options)
    return buffer.getvalue()


def encode_codes(codes):
    """Pack `codes` with the widths that a decoder expects."""
    bits = []
    next_code = END_CODE + 1
    for code in codes:
        bits.append(f"{code:0{min(next_code.bit_length(), 12)}b}")
        next_code = END_CODE + 1 if code == CLEAR_CODE else next_code + 1
    return np.packbits(np.array([bit == "1" for bit in "".join(bits)], bool)).tobytes()


def decode_strip(strip, byte_count):
    extent = np.array([0]), np.array([len(strip)])
    return lzw.decode_lzw_strips(memoryview(strip), *extent, (1, byte_count), 1, False).tobytes()


def decode_strip_with_bounds_checks(strip, byte_count):
    """Run the kernels as Python, in which NumPy checks each index. Numba widens the bytes of the input to 64 bits."""
    kernels = {name: getattr(lzw, name).__wrapped__ for name in ("_decode_strips", "_decode_strip")}
    decode_strips = kernels["_decode_strips"]
    kernels["_decode_strips"] = lambda encoded, *arguments: decode_strips(encoded.astype(np.int64), *arguments)
    with mock.patch.multiple(lzw, **kernels):
        return decode_strip(strip, byte_count)


@settings(max_examples=80, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    size=st.tuples(st.integers(1, 120), st.integers(1, 200)),
    channel_shape=st.sampled_from([(), (3,)]),
    level_count=st.sampled_from([1, 2, 16, 256]),
    rows_per_strip=st.integers(1, 130),
    has_predictor=st.booleans(),
)
def test_valid_strips_decode_to_the_encoded_image(
    seed, size, channel_shape, level_count, rows_per_strip, has_predictor
):
    image = create_image(seed, size + channel_shape, level_count)
    encoded = encode_lzw_tiff(image, rowsperstrip=rows_per_strip, predictor=has_predictor)
    with mock.patch.object(lzw, "_decode_strips", wraps=lzw._decode_strips) as kernel:
        decoded = decode_image(encoded)
    assert kernel.call_count == 1
    assert (np.atleast_3d(decoded) == np.atleast_3d(image)).all()


@settings(max_examples=80, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    replacements=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3),
    removed_byte_count=st.sampled_from([0, 0, 1, 2, 3, 50]),
)
def test_corrupt_strip_is_rejected_or_decodes_as_in_imagecodecs(seed, replacements, removed_byte_count):
    pixels = create_image(seed, (20, 60), 4).tobytes()
    strip = bytearray(imagecodecs.lzw_encode(pixels))
    for index, value in replacements:
        strip[2 + index % (len(strip) - 2)] = value
    strip = bytes(strip[: len(strip) - removed_byte_count])
    try:
        decoded = decode_strip_with_bounds_checks(strip, len(pixels))
    except InputError:
        with pytest.raises(InputError):
            decode_strip(strip, len(pixels))
        return
    assert decode_strip(strip, len(pixels)) == decoded
    with contextlib.suppress(imagecodecs.LzwError):  # It also reads the codes after the last pixel.
        assert decoded.startswith(imagecodecs.lzw_decode(strip, out=len(pixels)))


def test_longest_strings_and_a_full_table_stay_in_bounds():
    codes = [CLEAR_CODE, 7, *range(END_CODE + 1, 4096), 9, 4095, 4095]
    longest_length = 4095 - CLEAR_CODE
    expected = bytes([7]) * sum(range(longest_length + 1)) + bytes([9]) + bytes([7]) * (longest_length + 1)
    assert decode_strip(encode_codes(codes), len(expected)) == expected
    assert decode_strip_with_bounds_checks(encode_codes(codes), len(expected)) == expected


@pytest.mark.parametrize(
    "codes", [[CLEAR_CODE, 258, 1, 1], [CLEAR_CODE, 1, 259, 1], [CLEAR_CODE, 1, END_CODE, 1, 1], [CLEAR_CODE, 1, 1], []]
)
def test_undefined_code_or_early_end_is_rejected(codes):
    with pytest.raises(InputError, match="strip 0 is not valid LZW"):
        decode_strip(encode_codes(codes), 3)


@pytest.mark.parametrize(
    ("offsets", "byte_counts", "rows_per_strip"),
    [([0], [4], 1), ([0, 0], [4], 1), ([0, 0], [4, 4], 0), ([0, 2**40], [4, 4], 1), ([0, 3], [4, 2**62], 1)],
)
def test_strips_that_are_missing_or_outside_the_file_are_rejected(offsets, byte_counts, rows_per_strip):
    data = memoryview(encode_codes([CLEAR_CODE, 1, 2]))
    with pytest.raises(InputError, match="corrupt"):
        lzw.decode_lzw_strips(data, np.array(offsets), np.array(byte_counts), (2, 2), rows_per_strip, False)


@pytest.mark.parametrize("shape", [(48, 64), (48, 64, 3)])
def test_preallocated_zeros_are_rejected(shape):
    encoded = encode_lzw_tiff(create_image(0, shape, 256), rowsperstrip=2, predictor=True)
    with pytest.raises(InputError, match="corrupt"):
        decode_image(encoded[:-500] + bytes(500))


@pytest.mark.parametrize("options", [{"tile": (16, 16)}, {"bigtiff": True, "byteorder": ">"}])
def test_other_lzw_layouts_decode(options):
    image = create_image(0, (48, 64, 3), 256)
    assert np.array_equal(decode_image(encode_lzw_tiff(image, **options)), image)
