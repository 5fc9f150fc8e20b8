"""Inputs that exceed each limit. Run as a script, it prints each error message under an address-space limit."""

import io
import json
import resource
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import psutil
import tifffile

from meltline_core import limits
from meltline_core.errors import MeltlineError
from meltline_core.io.message_codec import Message
from meltline_core.settings.pipeline import SegmentationSettings, Settings
from meltline_core.tabular.cell_grid import read_cell_grid
from meltline_core.tabular.reader import ColumnSpec, read_table
from meltline_drivers.flowcam.reader import ListReader
from meltline_drivers.slides.annotations import read_json_object
from meltline_drivers.slides.mosaic import TileStore
from meltline_imaging.decode import decode_image
from meltline_imaging.segment import segment_crop, segment_frame

HEADROOM_BYTES = 150_000_000
OVERSIZED_SIDE_PX = 60_000
COLUMN_SPECS = {"depth": ColumnSpec(("depth",), {})}
ODS_CONTENT_TEMPLATE = (
    '<office:document-content xmlns:office="o" xmlns:table="t" xmlns:text="x"><office:body><office:spreadsheet>'
    '<table:table table:name="a"><table:table-row table:number-rows-repeated="{}">'
    '<table:table-cell table:number-columns-repeated="{}" office:value-type="float" office:value="1"/>'
    "</table:table-row></table:table></office:spreadsheet></office:body></office:document-content>"
)


def write_sparse_file(file_name, content=b"", size_bytes=None):
    """Write `content`, and extend the file to `size_bytes` without allocating disk space."""
    with Path(file_name).open("wb") as file:
        file.write(content)
        file.truncate(size_bytes or len(content))
    return Path(file_name)


def build_oversized_png():
    """Return the start of a PNG file that declares an oversized image."""
    header = b"IHDR" + struct.pack(">IIBBBBB", OVERSIZED_SIDE_PX, OVERSIZED_SIDE_PX, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))


def build_oversized_tiff():
    """Return a small TIFF file whose tags declare an oversized image."""
    file = io.BytesIO()
    tifffile.imwrite(file, np.zeros((2, 2), np.uint8), compression="zlib")
    content = bytearray(file.getvalue())
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            struct.pack_into("<H", content, tiff.pages.first.tags[tag].valueoffset, OVERSIZED_SIDE_PX)
    return bytes(content)


def write_zip(file_name, members, declared_size_bytes=None):
    """Write a zip of `members`, whose index optionally declares `declared_size_bytes` for each."""
    with zipfile.ZipFile(file_name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
            archive.getinfo(member).file_size = declared_size_bytes or len(content)
    return Path(file_name)


def write_zip_with_many_members(file_name, member_count):
    """Write a central directory of more than `member_count` entries, with an end record that declares one."""
    with Path(file_name).open("wb") as file:
        for _ in range(member_count // 1000 + 1):
            file.write(b"PK\x01\x02".ljust(46, b"\0") * 1000)
        file.write(struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, file.tell(), 0, 0))
    return Path(file_name)


def write_zip_with_understated_size():
    """Write a zip whose member declares 100 bytes and unpacks to more than `HEADROOM_BYTES`."""
    with zipfile.ZipFile("small.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("a.png", "w") as member:
            member.writelines([bytes(HEADROOM_BYTES // 100)] * 120)
        archive.getinfo("a.png").file_size = 100
    return Path("small.zip")


def write_workbook_with_distant_cell():
    """Write an Excel workbook whose two cells span billions of empty cells."""
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1000000"] = 1
    workbook.save("far.xlsx")
    return Path("far.xlsx")


def write_workbook_with_repeated_cells():
    """Write an OpenDocument workbook whose repeat counts expand to 25 million cells."""
    members = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "META-INF/manifest.xml": "<manifest/>"}
    return write_zip("many.ods", members | {"content.xml": ODS_CONTENT_TEMPLATE.format(5000, 5000)})


def segment_frame_with_many_particles():
    """Segment a frame of 22,500 particles."""
    frame = np.full((1200, 1200), 200, np.uint8)
    frame.reshape(150, 8, 150, 8)[:, 2:6, :, 2:6] = 0
    return segment_frame(frame, np.full_like(frame, 200), SegmentationSettings(), None, None)


LIMIT_CASES = {
    "png": lambda: decode_image(build_oversized_png()),
    "jpeg": lambda: decode_image(
        b"\xff\xd8\xff\xc0\0\x0b\x08" + struct.pack(">HH", OVERSIZED_SIDE_PX, OVERSIZED_SIDE_PX)
    ),
    "bmp": lambda: decode_image(b"BM".ljust(18, b"\0") + struct.pack("<ii", OVERSIZED_SIDE_PX, -OVERSIZED_SIDE_PX)),
    "tiff": lambda: decode_image(build_oversized_tiff()),
    "particles": segment_frame_with_many_particles,
    "settings": lambda: Settings.from_file(write_sparse_file("a.toml", size_bytes=10**10)),
    "annotations": lambda: read_json_object(write_sparse_file("a.json", size_bytes=10**10)),
    "line": lambda: ListReader(write_sparse_file("a.lst", b"1" * 10**6)).read_block(is_final=True),
    "rows": lambda: read_table(write_sparse_file("a.csv", b"depth\n" + b"1\n" * 9_000_000), COLUMN_SPECS, COLUMN_SPECS),
    "cells": lambda: read_cell_grid(write_sparse_file("b.csv", (b"1," * 3000 + b"\n") * 3000)),
    "far cell": lambda: read_cell_grid(write_workbook_with_distant_cell()),
    "repeated cells": lambda: read_cell_grid(write_workbook_with_repeated_cells()),
    "workbook bytes": lambda: read_cell_grid(write_zip("a.xlsx", {"xl/sharedStrings.xml": "a"}, 10**9)),
    "workbook members": lambda: read_cell_grid(write_zip_with_many_members("b.xlsx", limits.MAX_WORKBOOK_MEMBERS)),
    "zip bytes": lambda: TileStore(write_zip("a.zip", {"a.png": "a"}, 10**12)),
    "zip members": lambda: TileStore(write_zip_with_many_members("b.zip", limits.MAX_ARCHIVE_MEMBERS)),
    "zip member": lambda: TileStore(write_zip("c.zip", {"a.png": "a"}, 10**10)).read_bytes("a.png"),
    "understated member": lambda: TileStore(write_zip_with_understated_size()).read_bytes("a.png"),
    "message header": lambda: Message.from_parts([bytes(limits.MAX_MESSAGE_HEADER_BYTES + 1)]),
    "message part": lambda: Message("work", file_contents=[np.broadcast_to(np.uint8(0), 10**9).data]).to_parts(),
}

if __name__ == "__main__":
    segment_crop(np.zeros((9, 9), np.uint8), SegmentationSettings(), None)  # compile before limiting memory
    memory_limit_bytes = psutil.Process().memory_info().vms + HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit_bytes, memory_limit_bytes))
    for name, case in LIMIT_CASES.items():
        try:
            case()
        except MeltlineError as error:
            sys.stdout.write(json.dumps([name, str(error)]) + "\n")
