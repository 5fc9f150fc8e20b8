"""Decoding of TIFF, PNG, JPEG and BMP bytes to upright arrays. A corrupt file is an error, never a partial image."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import imagecodecs
import numpy as np
import tifffile

from meltline_core.errors import InputError
from meltline_core.limits import MAX_IMAGE_PIXELS, MAX_PLANES
from meltline_core.pixel_values import has_unwritten_tail, to_eight_bit
from meltline_core.types import Array, Image
from meltline_imaging.exif_orientation import ORIENTATION_TAG, UPRIGHT_ORIENTATION, apply_orientation, parse_orientation
from meltline_imaging.focal_planes import find_sharpest_index
from meltline_imaging.lzw import decode_lzw_strips
from meltline_imaging.memory_file import open_memory_file

# Corruption is reported by `InputError`, to which the caller adds the file name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)

_BAND_ROWS = 1024
"""The number of rows that are tested for equal channels at once, which limits the size of temporary copies."""
_NEARLY_WHITE_FRACTION = 0.85
_TIFF_MAGICS = (b"II", b"MM")
_PNG_MAGIC = b"\x89P"
_JPEG_MAGIC = b"\xff\xd8"
_BMP_MAGIC = b"BM"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_APP1_MARKER = 0xE1
_EXIF_HEADER = b"Exif\0\0"
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LZW_FIRST_BYTE = 0x80
"""The first 8 bits of the clear code, with which a strip starts."""
_PHOTOMETRIC = tifffile.PHOTOMETRIC
_GREY_OR_RGB_PHOTOMETRICS = (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.RGB)


class ImageTooLargeError(InputError):
    """An image has no pixels or more than the limit. `shape` is its declared height and width."""

    def __init__(self, width: int, height: int, max_pixel_count: int) -> None:
        super().__init__(f"the image is {width} × {height}; the limit is {max_pixel_count:,} pixels")
        self.shape = height, width


def decode_image(
    encoded: bytes | memoryview, allow_zero_tail: bool = True, max_pixel_count: int = MAX_IMAGE_PIXELS
) -> Image:
    """Return the result of `decode_pixels`, converted to 8 bits per channel."""
    return to_eight_bit(decode_pixels(encoded, allow_zero_tail, max_pixel_count))


def decode_pixels(
    encoded: bytes | memoryview,
    allow_zero_tail: bool = True,
    max_pixel_count: int = MAX_IMAGE_PIXELS,
    alpha_background: int | None = None,
) -> Array:
    """Return grey (h, w) or RGB (h, w, 3) of 8 or 16 bits, with orientation and alpha applied.

    A colour image with equal channels is returned as grey. A copy in progress may preallocate its file; if that is
    uncompressed it decodes with trailing zeros, which is an error unless `allow_zero_tail`. Transparent pixels
    get the level `alpha_background`, or by default one that contrasts with the visible pixels.
    """
    return _decode_planes(memoryview(encoded), allow_zero_tail, max_pixel_count, 1, alpha_background)[0]


def decode_specimen(encoded: bytes | memoryview, allow_zero_tail: bool = True) -> Image:
    """Return the image of one specimen: as `decode_image`, but a multi-page TIFF gives its sharpest plane."""
    planes = _decode_planes(memoryview(encoded), allow_zero_tail, MAX_IMAGE_PIXELS, MAX_PLANES)
    if len(planes) == 1:
        return to_eight_bit(planes[0])
    if len({plane.ndim for plane in planes}) > 1:
        planes = [np.broadcast_to(np.atleast_3d(plane), (*plane.shape[:2], 3)) for plane in planes]
    stack = to_eight_bit(np.stack(planes))
    return np.array(stack[find_sharpest_index(list(stack))])


def read_orientation(encoded: bytes | memoryview) -> int:
    """Return the EXIF orientation, 1 to 8, that the decoder applies. From 5 on, width and height are exchanged."""
    data = memoryview(encoded)
    with _wrap_codec_errors():
        if bytes(data[:2]) in _TIFF_MAGICS:
            with tifffile.TiffFile(open_memory_file(data)) as tiff:
                return int(tiff.pages.first.tags.valueof(ORIENTATION_TAG, UPRIGHT_ORIENTATION))
        return _read_exif_orientation(data)


def _read_exif_orientation(data: memoryview) -> int:
    exif = _find_exif(data)
    return parse_orientation(exif) if exif else UPRIGHT_ORIENTATION


@contextmanager
def _wrap_codec_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the codecs share no exception type
        raise InputError(f"the image is corrupt or truncated ({error})") from error


def _decode_planes(
    data: memoryview,
    allow_zero_tail: bool,
    max_pixel_count: int,
    max_plane_count: int,
    alpha_background: int | None = None,
) -> list[Array]:
    """Return each full-size page of a TIFF, or the one image of another format, as upright grey or RGB."""
    if not data:
        raise InputError("the file is empty")
    magic = bytes(data[:2])
    with _wrap_codec_errors():
        if magic in _TIFF_MAGICS:
            planes, orientation = _decode_tiff(data, max_pixel_count, max_plane_count)
        else:
            planes = [_decode_single_image(data, max_pixel_count)]
            orientation = _read_exif_orientation(data)
    is_uncompressed = magic not in (_PNG_MAGIC, _JPEG_MAGIC) and len(data) > planes[-1].nbytes * len(planes)
    rows = planes[-1][::-1] if magic == _BMP_MAGIC else planes[-1]  # BMP stores its rows bottom-up.
    if not allow_zero_tail and is_uncompressed and has_unwritten_tail(rows):
        raise InputError("the image ends in black; the file is incompletely written")
    return [apply_orientation(_to_grey_or_rgb(plane, alpha_background), orientation) for plane in planes]


def _decode_single_image(data: memoryview, max_pixel_count: int) -> Array:
    magic = bytes(data[:2])
    if magic == _PNG_MAGIC:
        _check_image_size(max_pixel_count, *struct.unpack_from(">II", data, 16))
        return np.asarray(imagecodecs.png_decode(_to_bytes(data)))
    if magic == _JPEG_MAGIC:
        return _decode_jpeg(data, max_pixel_count)
    if magic == _BMP_MAGIC:
        _check_image_size(max_pixel_count, *map(abs, struct.unpack_from("<ii", data, 18)))
        return np.asarray(imagecodecs.bmp_decode(_to_bytes(data)))
    raise InputError("not a TIFF, PNG, JPEG or BMP image")


def _decode_tiff(data: memoryview, max_pixel_count: int, max_plane_count: int) -> tuple[list[Array], int]:
    """Return the full-size pages, without thumbnails, and their orientation."""
    with tifffile.TiffFile(open_memory_file(data)) as tiff:
        if not tiff.pages:
            raise InputError("the TIFF is truncated or corrupt")
        if len(tiff.pages) > MAX_PLANES:
            raise InputError(f"the TIFF has {len(tiff.pages):,} pages; the limit is {MAX_PLANES:,}")
        pages = [page.aspage() for page in tiff.pages if not page.aspage().is_reduced] or [tiff.pages.first]
        if len(pages) > max_plane_count:
            raise InputError("the TIFF has several pages")
        if max_plane_count > 1:
            _check_is_focal_stack(tiff, pages)
        page_rows = pages[0].imagelength * max(pages[0].imagedepth, pages[0].samplesperpixel // 3)
        _check_image_size(max_pixel_count, pages[0].imagewidth, page_rows * len(pages))
        planes = [_decode_tiff_page(data, page) for page in pages]
        return planes, int(pages[0].tags.valueof(ORIENTATION_TAG, UPRIGHT_ORIENTATION))


def _check_is_focal_stack(tiff: tifffile.TiffFile, pages: list[tifffile.TiffPage]) -> None:
    """Raise `InputError` if the page list is truncated, or `pages` differ in size or are channels or time points."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize).strip(b"\0"):
        raise InputError(f"the TIFF is truncated: its page list ends prematurely after page {len(tiff.pages)}")
    if len({page.shape for page in pages}) > 1:
        raise InputError("the TIFF's pages differ in size, so they are not the focal planes of one specimen")
    if len(pages) > 1:
        axes = tiff.series[0].axes
        if "C" in axes or "T" in axes:
            raise InputError(f"the TIFF has the axes {axes}; its pages must be the focal planes of one specimen")


def _decode_tiff_page(data: memoryview, page: tifffile.TiffPage) -> Array:
    offsets = np.array(page.dataoffsets)
    byte_counts = np.array(page.databytecounts)
    if not byte_counts.all() or (offsets + byte_counts).max() > len(data):
        raise InputError("the TIFF is truncated")
    if page.dtype not in (np.bool_, np.uint8, np.uint16) or page.imagedepth > 1:
        raise InputError(f"its pixels are {page.dtype}, as {page.axes}; only planes of 8 or 16 bits a channel are read")
    if page.bitspersample == 8 and page.axes[0] == "Y" and not page.extrasamples:
        if page.photometric in _GREY_OR_RGB_PHOTOMETRICS and page.is_contiguous:
            return np.frombuffer(data, np.uint8, page.size, int(offsets[0])).reshape(page.shape)
        if _has_standard_lzw_strips(data, page):
            has_predictor = page.predictor == tifffile.PREDICTOR.HORIZONTAL
            return decode_lzw_strips(data, offsets, byte_counts, page.shape, page.rowsperstrip, has_predictor)
        if page.index == 0 and page.tags.valueof(ORIENTATION_TAG, UPRIGHT_ORIENTATION) == UPRIGHT_ORIENTATION:
            return _decode_first_tiff_page(data, page)
    pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
    return _convert_tiff_colour_space(pixels, page)


def _has_standard_lzw_strips(data: memoryview, page: tifffile.TiffPage) -> bool:
    """Return whether `page` is grey or RGB in the LZW strips of TIFF 6.0. Older strips have another bit order."""
    return (
        page.compression == tifffile.COMPRESSION.LZW
        and not page.is_tiled
        and (page.photometric, page.samplesperpixel) in ((_PHOTOMETRIC.MINISBLACK, 1), (_PHOTOMETRIC.RGB, 3))
        and page.predictor in (tifffile.PREDICTOR.NONE, tifffile.PREDICTOR.HORIZONTAL)
        and data[page.dataoffsets[0]] == _LZW_FIRST_BYTE
    )


def _convert_tiff_colour_space(pixels: Array, page: tifffile.TiffPage) -> Array:
    """Convert the samples of `page` to grey or RGB of at least 8 bits, keeping an alpha channel."""
    if page.photometric == _PHOTOMETRIC.PALETTE and page.colormap is not None:
        return to_eight_bit(page.colormap.T, 65_535 if page.colormap.max() > 255 else 255)[pixels.astype(np.intp)]
    if page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == _PHOTOMETRIC.MINISWHITE:
        return np.asarray(2 ** max(page.bitspersample, 8) - 1 - pixels)
    if not (page.photometric in _GREY_OR_RGB_PHOTOMETRICS or page.compression == tifffile.COMPRESSION.JPEG):
        raise InputError(f"the TIFF's colour space is {_PHOTOMETRIC(page.photometric).name}; save it as grey or RGB")
    if page.extrasamples and page.extrasamples[0] == tifffile.EXTRASAMPLE.UNSPECIFIED:
        return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return pixels


def _decode_first_tiff_page(data: memoryview, page: tifffile.TiffPage) -> Array:
    """Decode 8-bit strips with libtiff, which is faster on them than tifffile."""
    if page.photometric == _PHOTOMETRIC.MINISBLACK and page.axes == "YX":
        return np.asarray(imagecodecs.tiff_decode(_to_bytes(data)))
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR)
    if image is None:
        raise InputError("the TIFF is corrupt")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if image.ndim == 3 else image


def _decode_jpeg(data: memoryview, max_pixel_count: int) -> Array:
    *_, frame_offset = _iter_jpeg_segments(data)
    height, width = struct.unpack_from(">HH", data, frame_offset + 5)
    _check_image_size(max_pixel_count, width, height)
    content = _to_bytes(data)
    # libjpeg paints the missing part of a truncated file grey.
    if content.find(_JPEG_END_MARKER, frame_offset) < 0:
        raise InputError("the JPEG is truncated")
    component_count = data[frame_offset + 9]
    if component_count == 4:
        raise InputError("the JPEG's colour space is CMYK; save it as grey or RGB")
    return np.asarray(imagecodecs.jpeg8_decode(content))


def _iter_jpeg_segments(data: memoryview) -> Iterator[int]:
    """Yield the offset of each segment, up to and including the frame header."""
    offset = 2
    while data[offset + 1] not in _JPEG_FRAME_MARKERS:
        yield offset
        offset += 1 if data[offset + 1] == 0xFF else 2 + int.from_bytes(data[offset + 2 : offset + 4])
    yield offset


def _find_exif(data: memoryview) -> memoryview | None:
    if data[:2] == _JPEG_MAGIC and _EXIF_HEADER in _to_bytes(data):  # a search is faster than parsing the segments
        for offset in _iter_jpeg_segments(data):
            if data[offset + 1] == _JPEG_APP1_MARKER and bytes(data[offset + 4 : offset + 10]) == _EXIF_HEADER:
                return data[offset + 10 : offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])]
    elif data[:2] == _PNG_MAGIC:
        offset = 8
        while offset + 8 <= len(data):
            length, chunk_type = struct.unpack_from(">I4s", data, offset)
            if chunk_type == b"eXIf":
                return data[offset + 8 : offset + 8 + length]
            offset += length + 12  # the length, type and CRC fields have 4 bytes each
    return None


def _check_image_size(max_pixel_count: int, width: int, height: int) -> None:
    if not 0 < width * height <= max_pixel_count:
        raise ImageTooLargeError(width, height, max_pixel_count)


def _to_bytes(data: memoryview) -> bytes:
    """Return `data` as bytes, without a copy if it views an entire `bytes` object."""
    return data.obj if isinstance(data.obj, bytes) and len(data.obj) == len(data) else bytes(data)


def _to_grey_or_rgb(image: Array, alpha_background: int | None) -> Array:
    if image.ndim == 2:
        return image
    if image.shape[2] in (2, 4):
        image = _flatten_alpha(image[..., :-1], image[..., -1:], alpha_background)
    bands = (image[top : top + _BAND_ROWS] for top in range(0, len(image), _BAND_ROWS))
    # Testing the middle row first identifies most colour images without a pass over all pixels.
    if image.shape[2] < 3 or (_is_grey(image[len(image) // 2]) and all(map(_is_grey, bands))):
        return np.ascontiguousarray(image[..., 0])
    return np.ascontiguousarray(image[..., :3])


def _flatten_alpha(colour: Array, alpha: Array, background: int | None) -> Array:
    """Composite onto `background`: by default white, or black where the visible pixels are nearly white."""
    max_alpha = alpha.max()
    if alpha.min() == max_alpha:  # some writers leave an unused alpha channel at 0
        return colour
    full_scale = np.iinfo(colour.dtype).max
    if background is None:
        is_nearly_white = (
            np.median(colour[alpha[..., 0] == max_alpha].min(axis=1)) > _NEARLY_WHITE_FRACTION * full_scale
        )
        background = 0 if is_nearly_white else full_scale
    weights = alpha.astype(np.float32) / full_scale
    return np.asarray(np.rint(colour * weights + background * (1 - weights)).astype(colour.dtype))


def _is_grey(image: Array) -> bool:
    return image[..., 0].tobytes() == image[..., 1].tobytes() == image[..., 2].tobytes()
