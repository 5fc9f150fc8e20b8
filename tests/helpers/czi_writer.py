"""Write an uncompressed colour stack as a Zeiss CZI file. Zeiss's writer has no build for this Python version."""

import math
import struct

_BGR24_PIXEL_TYPE = 3
_FILE_HEADER_BYTES = 544
_SEGMENT_HEADER_BYTES = 32
_SEGMENT_ALIGNMENT_BYTES = 32
_SUBBLOCK_HEADER_BYTES = 256


def write_czi(path, planes, um_per_px, step_um):
    """Write `planes`, which are RGB images `step_um` apart, as one subblock each."""
    height, width, _ = planes[0].shape
    subblocks = b""
    entries = []
    for z, plane in enumerate(planes):
        axes = {b"X": (0, width), b"Y": (0, height), b"Z": (z, 1), b"C": (0, 1), b"S": (0, 1)}
        entry = struct.pack("<2siq14xi", b"DV", _BGR24_PIXEL_TYPE, _FILE_HEADER_BYTES + len(subblocks), len(axes))
        entry += b"".join(struct.pack("<4siifi", name, start, size, 0, size) for name, (start, size) in axes.items())
        subblock_header = (struct.pack("<8xq", plane.nbytes) + entry).ljust(_SUBBLOCK_HEADER_BYTES, b"\0")
        subblocks += _pack_segment(b"ZISRAWSUBBLOCK", subblock_header + plane[..., ::-1].tobytes())
        entries.append(entry)

    xml = _build_metadata_xml(width, height, len(planes), um_per_px, step_um).encode()
    metadata = _pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    directory = _pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    metadata_offset = _FILE_HEADER_BYTES + len(subblocks)
    directory_offset = metadata_offset + len(metadata)
    header = struct.pack("<i48xqq", 1, directory_offset, metadata_offset)
    header = header.ljust(_FILE_HEADER_BYTES - _SEGMENT_HEADER_BYTES, b"\0")
    path.write_bytes(_pack_segment(b"ZISRAWFILE", header) + subblocks + metadata + directory)


def _build_metadata_xml(width, height, plane_count, um_per_px, step_um):
    sizes = {"X": width, "Y": height, "Z": plane_count, "C": 1, "S": 1}
    size_xml = "".join(f"<Size{axis}>{size}</Size{axis}>" for axis, size in sizes.items())
    channel_xml = '<Channels><Channel Id="Channel:0"><PixelType>Bgr24</PixelType></Channel></Channels>'
    distances_um = {"X": um_per_px, "Y": um_per_px, "Z": step_um}
    distance_xml = "".join(
        f'<Distance Id="{axis}"><Value>{distance_um / 1e6}</Value></Distance>'
        for axis, distance_um in distances_um.items()
    )
    return (
        "<ImageDocument><Metadata>"
        f"<Information><Image>{size_xml}<Dimensions>{channel_xml}</Dimensions></Image></Information>"
        f"<Scaling><Items>{distance_xml}</Items></Scaling>"
        "</Metadata></ImageDocument>"
    )


def _pack_segment(name, content):
    allocated_bytes = math.ceil(len(content) / _SEGMENT_ALIGNMENT_BYTES) * _SEGMENT_ALIGNMENT_BYTES
    return struct.pack("<16sqq", name, allocated_bytes, len(content)) + content.ljust(allocated_bytes, b"\0")
