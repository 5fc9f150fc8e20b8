"""`watch` on many recorded directories polls few of them in a second, and finds every change without any event."""

import os
import shutil
from collections import Counter

import pytest

from meltline_drivers.discovery import poll_schedule
from meltline_drivers.discovery.directory_scanner import DirectoryScanner
from tests.helpers.simulated_flowcam import simulate_run
from tests.helpers.stepped_source import SteppedSource

DIRECTORY_COUNT = 300
STEP_S = 0.25


def advance_clock(source, duration_s):
    for _ in range(round(duration_s / STEP_S)):
        source._poll_after(STEP_S)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    return [simulate_run(directory / f"run_{seed}", 20, seed=seed) for seed in range(2)]


@pytest.fixture
def source(tmp_path, runs):
    """Return a scanner whose directories are all idle. The first of them holds a recorded run."""
    source = SteppedSource(tmp_path / "input")
    for index in range(DIRECTORY_COUNT):
        (source.input_directory / f"month_{index % 3}" / f"sample_{index}").mkdir(parents=True)
    shutil.copytree(runs[0], source.input_directory / "month_0" / "sample_0", dirs_exist_ok=True)
    for _ in range(4):
        source._poll_after(100)
    assert source.dispatched_count
    return source


@pytest.fixture
def poll_counts(monkeypatch):
    """Count the polls of each directory, by its name, in the order of their first polls."""
    counts = Counter()
    poll_work = DirectoryScanner.poll_work

    def count_poll(scanner, now_s):
        counts[scanner.directory.path.name] += 1
        return poll_work(scanner, now_s)

    monkeypatch.setattr(DirectoryScanner, "poll_work", count_poll)
    return counts


def test_idle_directories_take_turns(source, poll_counts):
    advance_clock(source, 1)
    assert poll_counts.total() <= 30
    advance_clock(source, DIRECTORY_COUNT / 8)
    assert len(poll_counts) == DIRECTORY_COUNT + 4


@pytest.mark.parametrize(("relative_path", "delay_s"), [("new", 1), ("month_1/new", 1), ("month_1/sample_151", 4)])
def test_new_run_is_found_by_directory_mtime(source, runs, monkeypatch, relative_path, delay_s):
    monkeypatch.setattr("meltline_drivers.discovery.directory_scanner._MAX_LISTING_TIME_FRACTION", 1e9)
    dispatched_count = source.dispatched_count
    directory = shutil.copytree(runs[1], source.input_directory / relative_path, dirs_exist_ok=True)
    os.utime(directory)
    advance_clock(source, delay_s)
    assert source.dispatched_count > dispatched_count


def test_change_that_keeps_directory_mtime_is_found(source, runs):
    dispatched_count = source.dispatched_count
    directory = source.input_directory / "month_1" / "sample_151"
    status = directory.stat()
    shutil.copytree(runs[1], directory, dirs_exist_ok=True)
    os.utime(directory, ns=(status.st_atime_ns, status.st_mtime_ns))
    advance_clock(source, DIRECTORY_COUNT / poll_schedule._IDLE_POLLS_PER_S + 1)
    assert source.dispatched_count > dispatched_count


def test_new_run_in_another_parent_goes_before_recorded_one_after_restart(source, runs, poll_counts):
    shutil.copytree(runs[1], source.input_directory / "month_2" / "new")
    source.restart()
    source._poll_after(STEP_S)
    polled_names = list(poll_counts)
    assert polled_names.index("new") < polled_names.index("sample_0")
