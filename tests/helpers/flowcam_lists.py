"""Reads a FlowCam particle list (`.lst`) as text, independently of the reader under test."""


def read_list_lines(path):
    """Return the header lines and the particle rows of the list at `path`, with their line endings.

    The header is a version line, a `num-fields|N` line, and N `name|type` lines.
    """
    lines = path.read_text().splitlines(keepends=True)
    field_count = int(lines[1].split("|")[1])
    header_line_count = 2 + field_count
    return lines[:header_line_count], lines[header_line_count:]
