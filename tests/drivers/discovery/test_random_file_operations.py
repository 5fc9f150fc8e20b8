"""Applies random file operations to a watched directory.

The invariant is that each particle is recorded exactly once, unless its file is reported as rejected.
To test more scenarios, set the environment variable MELTLINE_TEST_SEEDS to "FIRST_SEED SEED_COUNT".
"""

import os
import random
import shutil
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

import meltline
from meltline_core.settings.pipeline import Settings
from tests.helpers.commands import list_child_processes, start_command, stop_command
from tests.helpers.in_process_watch import KILL_STEP, SETTLE_TIME_S, TIMEOUT_S, record_steps
from tests.helpers.polling import wait_until
from tests.helpers.traceable_inputs import INPUT_KINDS, NO_PARTICLE, TABLE_KINDS, InputRunFactory, write_or_append_file


class Timing(NamedTuple):
    """The source's timeout for incomplete input, and the duration of a SETTLE_STEP."""

    timeout_s: float
    settle_time_s: float


FIRST_SEED, SEED_COUNT = map(int, os.environ.get("MELTLINE_TEST_SEEDS", "0 8").split())
SETTLE_STEP = "settle"
"""A pause after which every particle whose files are complete must be recorded."""
SHORT_TIMEOUT = Timing(TIMEOUT_S, SETTLE_TIME_S)
"""Timeouts expire during each SETTLE_STEP."""
DEFAULT_TIMEOUT = Timing(Settings().pipeline.patience_s, settle_time_s=12)
"""Only the 10 s timeout for a collage's mask expires during a SETTLE_STEP."""

SETTLE_PROBABILITY = 0.6
SLOW_WRITE_PROBABILITY = 0.6
PARTIAL_IMAGE_PROBABILITY = 0.3
CLEAR_DIRECTORY_PROBABILITY = 0.3
INPUT_SUFFIXES = (".lst", ".csv", ".tif", ".png", ".txt")
RENAMABLE_SUFFIXES_BY_KIND = {"list": (".lst",), "export": (), "frames": (".tif",), "images": (".png",)}
"""Excludes images that rows refer to by name: for its rows, renaming such an image is the same as deleting it."""


def find_particle_files(particle, contents_by_name):
    """Return the names of the files that hold `particle`, or an empty list if its image or its row is missing."""
    image_names = [name for name, content in contents_by_name.items() if content == particle.image_bytes]
    if not particle.row:
        return image_names
    table_names = [name for name, content in contents_by_name.items() if particle.row in content]
    if table_names and particle.image_name in image_names:
        return [particle.image_name, *table_names]
    return []


class Scenario:
    """A reproducible sequence of random operations on a new directory, and the particles that it must produce."""

    def __init__(self, root_directory, seed):
        self._root_directory = root_directory
        self._random = random.Random(seed)
        self._run_factory = InputRunFactory(seed)
        self._kinds_by_directory = {}
        self._copied_directories = set()
        self._particles = []
        self._directory_name_count = 0
        self._has_unread_rows = False
        self._truncated_names = set()
        self.expected_files = defaultdict(set)
        """Maps the number of each particle that was complete at a SETTLE_STEP to its (directory name, file name)s."""
        self.operation_log = []
        root_directory.mkdir()

    def generate_steps(self, operation_count):
        """Perform the operations, yielding delays in seconds, KILL_STEP and SETTLE_STEP."""
        weights_by_operation = {
            self._create_run: 2,
            self._overwrite_run: 4,
            self._rename_directory: 2,
            self._copy_directory: 2,
            self._rename_file: 1,
            self._copy_file: 1,
            self._truncate_file: 1,
            self._delete_file: 1,
            self._delete_directory: 0.5,
            self._kill_source: 1,
        }
        for _ in range(operation_count):
            (operation,) = self._random.choices(list(weights_by_operation), list(weights_by_operation.values()))
            directory = self._random.choice(sorted(self._kinds_by_directory) or [None])
            if directory is None:
                operation = self._create_run
                self.operation_log.append(operation.__name__)
            else:
                self.operation_log.append(f"{operation.__name__} {directory.name}")
            # An operation that takes time is a generator of steps. An instantaneous one returns None.
            yield from operation(directory) or ()
            if self._random.random() < SETTLE_PROBABILITY:
                yield from self._wait_for_recording()
            else:
                yield self._random.random()
        yield from self._wait_for_recording()

    def find_violations(self, run):
        """Return the affected particle numbers for each type of violation that occurs in `run`."""
        identities = self._run_factory.identify_rows(run)
        row_counts = Counter(identity.number_by_row for identity in identities)
        numbers_with_pixels = {identity.number_by_row for identity in identities if identity.number_by_pixels}
        rejected_files = self._find_valid_rejections(run)
        expected_numbers = {number for number, files in self.expected_files.items() if not files & rejected_files}
        incomplete_numbers = expected_numbers - numbers_with_pixels
        numbers_by_violation = {
            "recorded twice": sorted(number for number, row_count in row_counts.items() if row_count > 1),
            "wrong pixels": sorted(
                identity.number_by_row
                for identity in identities
                if identity.number_by_pixels not in (None, identity.number_by_row)
            ),
            "unknown particle": [NO_PARTICLE] * row_counts[NO_PARTICLE],
            "lost": sorted(incomplete_numbers - row_counts.keys()),
            "without pixels": sorted(incomplete_numbers & row_counts.keys()),
        }
        return {violation: numbers for violation, numbers in numbers_by_violation.items() if numbers}

    def _find_valid_rejections(self, run):
        """Return the rejected files that were truncated. Accepting others would pass a source that rejects all."""
        return {
            (rejection["sample"].split(" #")[0], rejection["file"])
            for rejection in run.summary()["rejections"]
            if rejection["file"] in self._truncated_names
        }

    def _log_detail(self, detail):
        self.operation_log[-1] += f" {detail}"

    def _wait_for_recording(self):
        self.operation_log.append(SETTLE_STEP)
        self._has_unread_rows = False
        for directory in self._kinds_by_directory:
            contents_by_name = {path.name: path.read_bytes() for path in directory.iterdir()}
            for particle in self._particles:
                for name in find_particle_files(particle, contents_by_name):
                    self.expected_files[particle.number].add((directory.name, name))
        yield SETTLE_STEP

    def _choose_new_directory(self):
        """Return a path that does not exist. It may be that of a directory that was renamed or deleted."""
        names = [f"run{index}" for index in range(self._directory_name_count + 1)]
        available_names = [name for name in names if not (self._root_directory / name).exists()]
        name = self._random.choice(available_names)
        if name == names[-1]:
            self._directory_name_count += 1
        self._log_detail(f"-> {name}")
        return self._root_directory / name

    def _choose_file(self, directory, suffixes=INPUT_SUFFIXES):
        """Return a random file with one of `suffixes` that is not a calibration image, or None if there is none."""
        paths = sorted(path for path in directory.iterdir() if path.suffix in suffixes and "cal_" not in path.name)
        path = self._random.choice(paths or [None])
        self._log_detail(path.name if path else "(no file)")
        return path

    def _choose_renamable_file(self, directory):
        return self._choose_file(directory, RENAMABLE_SUFFIXES_BY_KIND[self._kinds_by_directory[directory]])

    def _write_files(self, directory, file_writes, write_file):
        directory.mkdir(exist_ok=True)
        is_slow = self._random.random() < SLOW_WRITE_PROBABILITY
        for name, content in file_writes:
            if is_slow and name.endswith((".png", ".tif")) and self._random.random() < PARTIAL_IMAGE_PROBABILITY:
                (directory / name).write_bytes(content[: len(content) // 2])
                yield 0.3
            write_file(directory / name, content)
            yield self._random.choice([0, 0, 0.15, 0.4]) if is_slow else 0

    def _write_run(self, directory, kind, first_frame=0):
        input_run = self._run_factory.create_run(kind, self._random.randint(3, 11), first_frame)
        self._log_detail(f"{kind} {input_run.particles[0].number}-{input_run.particles[-1].number}")
        self._kinds_by_directory[directory] = kind
        if kind in TABLE_KINDS:
            self._has_unread_rows = True
        self._particles += input_run.particles
        yield from self._write_files(directory, input_run.file_writes, write_or_append_file)

    def _create_run(self, _directory):
        yield from self._write_run(self._choose_new_directory(), self._random.choice(INPUT_KINDS))

    def _overwrite_run(self, directory):
        # If a table is overwritten before it is read, the source cannot determine which run its images belong to.
        if self._has_unread_rows:
            yield from self._wait_for_recording()
        if self._random.random() < CLEAR_DIRECTORY_PROBABILITY:
            self._log_detail("cleared")
            for path in list(directory.iterdir()):
                path.unlink()
        first_frame = self._random.choice([0, 0, 1])
        yield from self._write_run(directory, self._kinds_by_directory[directory], first_frame)

    def _rename_directory(self, directory):
        new_directory = directory.rename(self._choose_new_directory())
        self._kinds_by_directory[new_directory] = self._kinds_by_directory.pop(directory)
        if directory in self._copied_directories:
            self._copied_directories.add(new_directory)
            self._has_unread_rows = True

    def _copy_directory(self, directory):
        file_writes = sorted((path.name, path.read_bytes()) for path in directory.iterdir())
        self._random.shuffle(file_writes)
        kind = self._kinds_by_directory[directory]
        new_directory = self._choose_new_directory()
        self._kinds_by_directory[new_directory] = kind
        self._copied_directories.add(new_directory)
        if kind in TABLE_KINDS:
            self._has_unread_rows = True
        yield from self._write_files(new_directory, file_writes, Path.write_bytes)

    def _rename_file(self, directory):
        if path := self._choose_renamable_file(directory):
            unique_number = 100 + len(self.operation_log)
            new_stem = f"rawfile_{unique_number:06d}" if path.suffix == ".tif" else f"renamed{unique_number}"
            path.rename(path.with_stem(new_stem))

    def _copy_file(self, directory):
        if path := self._choose_renamable_file(directory):
            shutil.copyfile(path, path.with_stem(f"{path.stem} - Copy"))

    def _truncate_file(self, directory):
        if path := self._choose_file(directory):
            self._truncated_names.add(path.name)
            os.truncate(path, int(path.stat().st_size * self._random.random()))

    def _delete_file(self, directory):
        if path := self._choose_file(directory):
            path.unlink()

    def _delete_directory(self, directory):
        shutil.rmtree(directory)
        del self._kinds_by_directory[directory]

    def _kill_source(self, _directory):
        yield KILL_STEP


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEED_COUNT))
def test_each_particle_is_recorded_once_or_rejected(tmp_path, output_path, seed):
    watched_directory = tmp_path / "share"
    scenario = Scenario(watched_directory, seed)
    timing = SHORT_TIMEOUT if seed % 2 == 0 else DEFAULT_TIMEOUT
    steps = (timing.settle_time_s if step == SETTLE_STEP else step for step in scenario.generate_steps(14))
    run = record_steps(watched_directory, output_path, steps, timeout_s=timing.timeout_s)
    assert scenario.expected_files
    assert not scenario.find_violations(run), "\n".join(scenario.operation_log)


@pytest.mark.slow
def test_each_particle_is_recorded_once_or_rejected_by_watch_command(tmp_path, output_path):
    watched_directory = tmp_path / "share"
    scenario = Scenario(watched_directory, seed=1)
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(f"[pipeline]\npatience_s = {TIMEOUT_S}\nworkers = 1")

    def has_recorded_expected_particles():
        violations = scenario.find_violations(meltline.open_run(output_path))
        return "lost" not in violations and "without pixels" not in violations

    with start_command("watch", watched_directory, "-o", output_path, "--settings", settings_path) as process:
        wait_until(output_path.exists)
        for step in scenario.generate_steps(9):
            if step == SETTLE_STEP:
                time.sleep(TIMEOUT_S)
                wait_until(has_recorded_expected_particles)
            elif step == KILL_STEP:
                source_processes = wait_until(lambda: list_child_processes(process, "source"))
                source_processes[0].kill()
            else:
                time.sleep(step)
        stop_command(process, signal.SIGTERM)
    assert not scenario.find_violations(meltline.open_run(output_path)), "\n".join(scenario.operation_log)
