"""Encoding and decoding of point clouds in the PLY (Stanford polygon) format."""

import numpy as np

from meltline_core.errors import InputError
from meltline_core.types import Array, Image

_VERTEX_DTYPE = np.dtype([*((axis, "<f4") for axis in "xyz"), *((name, "u1") for name in ("red", "green", "blue"))])
_DTYPE_BY_PLY_TYPE = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
}


def encode_ply(points_um: Array, colours: Image) -> bytes:
    """Return a binary PLY file of (n, 3) `points_um` with (n, 3) RGB `colours`."""
    header = ["ply", "format binary_little_endian 1.0", "comment in micrometres", f"element vertex {len(points_um)}"]
    header += [f"property {'float' if name in 'xyz' else 'uchar'} {name}" for name in _VERTEX_DTYPE.names or ()]
    vertices = np.rec.fromarrays([*points_um.T, *colours.T], _VERTEX_DTYPE)
    return "\n".join([*header, "end_header\n"]).encode() + vertices.tobytes()


def decode_ply(content: bytes) -> Array:
    """Return the (n, 3) vertex coordinates of an ASCII or binary PLY file. Raise `InputError` if it is invalid."""
    header, _, remainder = content.partition(b"end_header")
    body = remainder.partition(b"\n")[2]
    try:
        vertex_count, fields = _parse_vertex_element(header)
        if b"format ascii" in header:
            vertices = np.loadtxt(body.decode().splitlines(), fields, max_rows=vertex_count, ndmin=1)
        else:
            vertices = np.frombuffer(body, fields, vertex_count)
        points = np.stack([vertices[axis] for axis in "xyz"], axis=1).astype(np.float32)
        if not 0 < len(points) == vertex_count:
            raise ValueError(f"the header declares {vertex_count} vertices and the body has {len(points)}")
        if not np.isfinite(points).all():
            raise ValueError("a coordinate is NaN or infinite")
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"the file is not a complete PLY point cloud ({error})") from error
    return points


def _parse_vertex_element(header: bytes) -> tuple[int, list[tuple[str, str]]]:
    """Return the row count and the NumPy fields of the first element, which must be 'vertex'."""
    _, first_element, *_ = header.decode("latin-1").split("\nelement ")
    (element_name, row_count), *lines = (line.split() for line in first_element.strip().splitlines())
    if element_name != "vertex":
        raise ValueError(f"the first element is {element_name[:40]!r}, not 'vertex'")
    byte_order = ">" if b"binary_big_endian" in header else "<"
    fields = []
    for words in lines:
        if words[0] == "property":
            dtype = np.dtype(_DTYPE_BY_PLY_TYPE.get(words[1], words[1]))
            fields.append((words[2], byte_order + dtype.str[1:]))
    return int(row_count), fields
