"""Injects faults into the child processes of a run, through a `sitecustomize` module."""

import os
import textwrap

CRASH_MARKER = b"poison"
"""A worker that runs CRASHING_DECODER_CODE aborts on an image file that ends with these bytes."""
CRASHING_DECODER_CODE = f"""
    import meltline_imaging.decode as decode
    decode_planes = decode._decode_planes
    def decode_or_abort(data, *arguments, **keywords):
        if bytes(data[-{len(CRASH_MARKER)}:]) == {CRASH_MARKER!r}:
            os.abort()
        return decode_planes(data, *arguments, **keywords)
    decode._decode_planes = decode_or_abort
"""


def append_crash_marker(image_path):
    """Make the image at `image_path` abort a worker that runs CRASHING_DECODER_CODE."""
    image_path.write_bytes(image_path.read_bytes() + CRASH_MARKER)


def inject_code(monkeypatch, directory, role, code):
    """Run `code` at the start of every later child process with `role`. It can use `os`, `sys` and `time`."""
    source = f"import os, sys, time\nif sys.orig_argv[-1] == {role!r}:\n"
    (directory / "sitecustomize.py").write_text(source + textwrap.indent(textwrap.dedent(code), "    "))
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
