"""Fixtures that provide files written by earlier releases."""

import contextlib
import fcntl
import os
import shutil
import tarfile

import pytest

from tests.compatibility.write_archive import ARCHIVE_DIRECTORY
from tests.compatibility.write_shipped_archive import SHIPPED_ARCHIVE_DIRECTORY
from tests.helpers.paths import REPOSITORY_ROOT


@contextlib.contextmanager
def unpack_archive(archive_path, directory):
    """Unpack an archive to `directory`, the path where its files were written, for one test at a time."""
    lock_descriptor = os.open(f"{directory}.lock", os.O_CREAT | os.O_RDONLY, 0o666)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
        shutil.rmtree(directory, ignore_errors=True)
        with tarfile.open(archive_path) as archive:
            archive.extractall(directory)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        os.close(lock_descriptor)


@pytest.fixture
def archive_directory():
    """Yield the directory of the files of format version 1."""
    with unpack_archive(REPOSITORY_ROOT / "tests/fixtures/format_1.tar.xz", ARCHIVE_DIRECTORY) as directory:
        yield directory


@pytest.fixture
def shipped_archive_directory():
    """Yield the directory of the runs that release 0.3.0 recorded with its shipped models."""
    archive_path = REPOSITORY_ROOT / "tests/compatibility/release_0_3.tar.xz"
    with unpack_archive(archive_path, SHIPPED_ARCHIVE_DIRECTORY) as directory:
        yield directory
