"""The journal returns what was appended, whichever of its two files holds it and wherever a crash interrupts it."""

import contextlib
import os
import shutil

import numpy as np
import pytest

from meltline_core.errors import OutputError
from meltline_core.io.message_codec import Message
from meltline_results.storage.journal import Journal
from tests.helpers.files import list_file_names

LARGE_BYTES = 100_000


@pytest.fixture
def journal_path(tmp_path):
    return tmp_path / "run.h5.journal"


@pytest.fixture
def data_path(tmp_path):
    return tmp_path / "run.h5.journal-data"


def create_message(seed, byte_count=LARGE_BYTES):
    pixels = np.random.default_rng(seed).integers(0, 256, byte_count, np.uint8)
    return Message("test", {"seed": seed}, {"pixels": pixels, "empty": np.empty((0, 3))}, [b"file contents"])


def append_messages(journal_path, messages):
    with contextlib.closing(Journal(journal_path, has_data_file=True)) as journal:
        journal.append_messages(messages)


def assert_has_messages(journal_path, expected_messages):
    with contextlib.closing(Journal(journal_path, has_data_file=True)) as journal:
        actual_parts = [list(map(bytes, message.to_parts())) for message in journal]
    assert actual_parts == [list(map(bytes, message.to_parts())) for message in expected_messages]


def test_only_large_messages_go_to_data_file_and_order_is_kept(journal_path, data_path):
    messages = [create_message(0, 10), create_message(1), create_message(2, 10), create_message(3)]
    append_messages(journal_path, messages)
    assert data_path.stat().st_size == 2 * (LARGE_BYTES + len(b"file contents"))
    assert journal_path.stat().st_size < LARGE_BYTES
    assert_has_messages(journal_path, messages)


def test_single_file_journal_continues_with_data_file(journal_path, tmp_path):
    with contextlib.closing(Journal(journal_path)) as journal:
        journal.append_messages([create_message(0)])
    assert list_file_names(tmp_path) == [journal_path.name]
    append_messages(journal_path, [create_message(1)])
    assert_has_messages(journal_path, [create_message(0), create_message(1)])


def test_data_are_synced_before_their_row_is_inserted(journal_path, data_path, monkeypatch):
    events = []
    with contextlib.closing(Journal(journal_path, has_data_file=True)) as journal:
        monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_size))
        journal._database.set_trace_callback(lambda statement: events.append(statement.split()[0]))
        journal.append_messages([create_message(0)])
    assert events == [data_path.stat().st_size, "BEGIN", "INSERT", "COMMIT"]


def test_partial_extent_of_interrupted_commit_is_ignored(journal_path, data_path):
    append_messages(journal_path, [create_message(0)])
    with data_path.open("ab") as file:
        file.write(bytes(12_345))
    append_messages(journal_path, [create_message(1)])
    assert_has_messages(journal_path, [create_message(0), create_message(1)])


def test_failed_sync_of_data_commits_no_message(journal_path, monkeypatch):
    def raise_error(_):
        raise OSError("No space left on device")

    with contextlib.closing(Journal(journal_path, has_data_file=True)) as journal, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_error)
        with pytest.raises(OSError, match="No space"):
            journal.append_messages([create_message(0, 10), create_message(1)])
    assert_has_messages(journal_path, [])


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, LARGE_BYTES // 2),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
    ids=["deleted", "truncated", "overwritten"],
)
def test_damaged_data_file_is_reported(journal_path, data_path, damage_file):
    append_messages(journal_path, [create_message(0)])
    damage_file(data_path)
    with pytest.raises(OutputError, match=r"run\.h5\.journal-data is missing, is damaged"):
        assert_has_messages(journal_path, [])


@pytest.mark.parametrize("pattern", ["*.journal", "*-data", "*"])
def test_deleted_files_of_open_journal_are_restored(journal_path, pattern):
    with contextlib.closing(Journal(journal_path, has_data_file=True)) as journal:
        journal.append_messages([create_message(0)])
        for path in list(journal_path.parent.glob(pattern)):
            path.unlink()
        journal.append_messages([create_message(1)])
        journal.restore_if_deleted()
        journal.append_messages([create_message(2)])
    assert_has_messages(journal_path, [create_message(seed) for seed in range(3)])


def test_data_file_of_moved_journal_is_kept(journal_path, tmp_path):
    append_messages(journal_path, [create_message(0)])
    moved_path = journal_path.rename(tmp_path / "moved")
    with pytest.raises(OutputError, match="journal-data already exists"):
        Journal(journal_path, has_data_file=True)
    moved_path.rename(journal_path)
    assert_has_messages(journal_path, [create_message(0)])


def test_crash_at_each_step_of_deletion_leaves_empty_journal(tmp_path, monkeypatch):
    directory = tmp_path / "run"
    directory.mkdir()
    journal = Journal(directory / "journal", has_data_file=True)
    journal.append_messages([create_message(0)])
    snapshots = []

    def copy_directory(_):
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_directory)
        journal.delete_file()
    assert list_file_names(directory) == []
    assert [list_file_names(snapshot) for snapshot in snapshots] == [["journal", "journal-data"], ["journal"]]
    for snapshot in snapshots:
        assert_has_messages(snapshot / "journal", [])
        assert (snapshot / "journal-data").stat().st_size == 0
