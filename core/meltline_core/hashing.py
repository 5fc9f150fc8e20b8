"""A deterministic hash, from which sample keys and item identifiers are derived."""

import hashlib

MIN_HASH_VALUE = 1 << 48
"""Every hash has this bit set, so no hash equals a row or frame number."""


def compute_stable_hash(content: str | bytes) -> int:
    """Return a 62-bit hash of `content` that is identical on every machine and at least `MIN_HASH_VALUE`."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    digest = hashlib.blake2b(data, digest_size=8).digest()
    return (int.from_bytes(digest) >> 2) | MIN_HASH_VALUE
