"""Split a byte stream, which arrives in arbitrary chunks, into text requests."""

import re

_MAX_LINE_BYTES = 256


class LineBuffer:
    """Buffers an incomplete line until its terminator arrives. Only the end of an overlong line is kept."""

    def __init__(self, terminator_pattern: bytes = rb"\r") -> None:
        self._terminator = re.compile(terminator_pattern)
        self._partial_line = b""

    def extract_lines(self, data: bytes) -> list[str]:
        """Return the non-empty lines that `data` completes, without leading or trailing CR and LF."""
        *lines, remainder = self._terminator.split(self._partial_line + data)
        self._partial_line = remainder[-_MAX_LINE_BYTES:]
        stripped = (line[-_MAX_LINE_BYTES:].strip(b"\r\n") for line in lines)
        return [line.decode("ascii", "replace") for line in stripped if line]
