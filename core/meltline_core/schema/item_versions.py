"""The file version from which each recorded work item was read, so that a resumed run can detect changed input.

A work item is the smallest part of a sample that is committed, such as a frame or a range of particle rows. A digest is
a hash of its content, and a signature is a hash of its file's name, size and times.
"""

import numpy as np

ITEM_VERSION_DTYPE = np.dtype(
    [
        ("sample_key", "i8"),
        ("start", "i8"),
        ("stop", "i8"),
        ("digest", "i8"),
        ("signature", "i8"),
        ("modified_ns", "i8"),
        ("rows_digest", "i8"),
        ("is_rejected", "?"),
        ("lacks_pixels", "?"),
    ]
)
"""Fields mirror those of `WorkItem`. `lacks_pixels` is true if the item has rows and none of them has pixels."""

MAX_ITEM_VERSIONS = 2_000_000
"""The number of most recent items that are tracked. Older items are identified only by file name and first frame."""
