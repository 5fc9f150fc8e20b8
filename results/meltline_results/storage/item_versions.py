"""Read the columns of /items that identify each work item's content, so that a resumed run can detect changed files.

In run files of earlier releases these columns are 0 or absent.

A work item is the smallest part of a sample that is recorded, such as an image file or a range of rows of a FlowCam's
particle table (its list). An item's version consists of hashes and the modification time of its input.
"""

import numpy as np

from meltline_core.schema.item_versions import ITEM_VERSION_DTYPE, MAX_ITEM_VERSIONS
from meltline_core.schema.particle_columns import ColumnSchema
from meltline_core.types import Array
from meltline_results.storage.reader import RunFileReader

VERSION_COLUMNS = (
    ColumnSchema(
        "digest", "i8", "1", "Hash of the bytes of its image file, or of a file rejection's code; 0 if unknown"
    ),
    ColumnSchema("signature", "i8", "1", "Hash of that file's name, size and times; 0 if unknown"),
    ColumnSchema("modified_ns", "i8", "ns since 1970-01-01 UTC", "When that file was last written; 0 if unknown"),
    ColumnSchema("rows_digest", "i8", "1", "Hash of its rows of a list; 0 if it has none"),
)


def read_version_column(reader: RunFileReader, column_name: str, row_slice: slice) -> Array:
    """Return `row_slice` of one of `VERSION_COLUMNS`, or zeros if the file lacks the column."""
    if column_name not in reader.file["items"]:
        return np.zeros(row_slice.stop - row_slice.start, np.int64)
    return reader.read_column("items", column_name, row_slice)


def find_items_without_pixels(reader: RunFileReader) -> Array:
    """Return a mask over /items: true where an item has particle rows and none of them has pixels."""
    item_count = int(reader.commit["items"])
    has_rows = np.zeros(item_count, bool)
    has_pixels = np.zeros(item_count, bool)
    if any(sample.traits.has_vendor_measurements for sample in reader.samples):
        for block in reader.list_blocks("particles"):
            item_indices = reader.read_column("particles", "item", block)
            has_rows[item_indices] = True
            has_pixels[item_indices[reader.read_column("particles", "has_pixels", block)]] = True
    return np.asarray(has_rows & ~has_pixels)


def read_item_versions(reader: RunFileReader, max_count: int = MAX_ITEM_VERSIONS) -> Array:
    """Return the newest `max_count` items as `ITEM_VERSION_DTYPE`, without the rejections of whole files."""
    item_count = int(reader.commit["items"])
    row_slice = slice(max(item_count - max_count, 0), item_count)
    versions = np.zeros(row_slice.stop - row_slice.start, ITEM_VERSION_DTYPE)
    if not len(versions):
        return versions
    sample_keys = np.array([sample.key for sample in reader.samples], np.int64)
    versions["sample_key"] = sample_keys[reader.read_column("items", "sample", row_slice)]
    for name in ("start", "stop"):
        versions[name] = reader.read_column("items", name, row_slice)
    for column in VERSION_COLUMNS:
        versions[column.name] = read_version_column(reader, column.name, row_slice)
    rejected_indices = reader.read_column("rejections", "item") - row_slice.start
    versions["is_rejected"][rejected_indices[rejected_indices >= 0]] = True
    versions["lacks_pixels"] = find_items_without_pixels(reader)[row_slice]
    return np.asarray(versions[versions["start"] >= 0])
