"""Test the default number of workers, and its growth during a backlog."""

import shutil

import psutil
import pytest

import meltline
from meltline.pipeline import worker_count
from meltline.pipeline.worker_count import WorkerScaler, compute_max_worker_count, estimate_worker_count
from meltline_models.model_set import ModelSet
from tests.helpers.commands import list_child_processes
from tests.helpers.polling import wait_until
from tests.helpers.run_files import assert_same_rows

MB = 1_000_000


@pytest.mark.parametrize(
    ("core_count", "expected_count", "expected_live_count"),
    [(1, 1, 1), (2, 2, 2), (3, 3, 2), (4, 4, 3), (8, 7, 6), (16, 14, 13), (32, 30, 29), (128, 32, 32)],
)
def test_max_count_leaves_cores_for_other_processes(core_count, expected_count, expected_live_count):
    assert compute_max_worker_count(core_count, 128_000 * MB, 400 * MB, is_live=False) == expected_count
    assert compute_max_worker_count(core_count, 128_000 * MB, 400 * MB, is_live=True) == expected_live_count


@pytest.mark.parametrize(
    ("memory_mb", "worker_mb", "expected_count"), [(500, 400, 1), (2000, 400, 2), (4000, 400, 6), (4000, 800, 3)]
)
def test_max_count_fits_in_memory(memory_mb, worker_mb, expected_count):
    assert compute_max_worker_count(16, memory_mb * MB, worker_mb * MB, is_live=False) == expected_count


@pytest.mark.parametrize(
    ("file_count", "file_bytes", "expected_count"),
    [(0, 0, 1), (3, MB, 1), (5, 8 * MB, 3), (1001, 1, 2), (9, 99 * MB, 14)],
)
def test_initial_count_follows_input_size(tmp_path, file_count, file_bytes, expected_count):
    (tmp_path / "run").mkdir()
    (tmp_path / "broken.tif").symlink_to("missing.tif")
    for index in range(file_count):
        with (tmp_path / "run" / f"{index}.tif").open("wb") as file:
            file.truncate(file_bytes)
    assert estimate_worker_count([tmp_path], max_count=14) == expected_count


def test_lasting_backlog_doubles_count_up_to_maximum():
    scaler = WorkerScaler(2, 13)
    counts = []
    for now_s in range(8):
        scaler.update_backlog(1000, done_count=now_s, now_s=now_s)
        counts.append(scaler.worker_count)
    assert counts == [2, 4, 4, 8, 8, 13, 13, 13]


@pytest.mark.parametrize("pending_counts", [[8] * 10, [1000, 0] * 5])
def test_small_or_brief_backlog_adds_no_worker(pending_counts):
    scaler = WorkerScaler(2, 13)
    for now_s, pending_count in enumerate(pending_counts):
        scaler.update_backlog(pending_count, done_count=now_s, now_s=now_s)
    assert scaler.worker_count == 2


def test_backlog_without_progress_adds_no_worker():
    scaler = WorkerScaler(2, 13)
    for now_s in range(8):
        scaler.update_backlog(5000, done_count=70, now_s=now_s)
    assert scaler.worker_count == 2


def test_run_continues_if_added_worker_cannot_start(
    large_input_directory, reference_run_path, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(worker_count, "compute_max_worker_count", lambda *_: 2)
    monkeypatch.setattr(worker_count, "estimate_worker_count", lambda *_: 1)
    monkeypatch.setattr(worker_count, "_BACKLOG_DURATION_S", 0)
    (shipped_model,) = ModelSet.open(["icecore-sim"]).models
    model_directory = shutil.copytree(shipped_model.directory, tmp_path / "model")

    def delete_model(_):
        shutil.rmtree(model_directory, ignore_errors=True)
        # Block the supervisor, so that the run cannot end before the added worker has failed.
        wait_until(lambda: len(list_child_processes(psutil.Process(), "worker")) <= 1)

    run = meltline.process(large_input_directory, tmp_path / "run.h5", model=model_directory, on_progress=delete_model)
    assert "an additional worker" in caplog.text
    assert_same_rows(run.path, reference_run_path)


def test_workers_added_during_run_record_same_rows(large_input_directory, reference_run_path, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_count, "compute_max_worker_count", lambda *_: 3)
    monkeypatch.setattr(worker_count, "estimate_worker_count", lambda *_: 2)
    monkeypatch.setattr(worker_count, "_BACKLOG_DURATION_S", 0)
    worker_counts = []

    def record_worker_count(_):
        worker_counts.append(len(list_child_processes(psutil.Process(), "worker")))

    run = meltline.process(
        large_input_directory, tmp_path / "run.h5", model="icecore-sim", on_progress=record_worker_count
    )
    assert (worker_counts[0], max(worker_counts)) == (2, 3)
    assert_same_rows(run.path, reference_run_path)
