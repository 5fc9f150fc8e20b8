"""Runs the input scanner alone in its `live` mode, on a simulated clock, and collects the work that it dispatches."""

import shutil

from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.file_loader import read_image
from meltline.pipeline.modalities import create_input_scanner
from meltline_core.settings.pipeline import Settings
from meltline_drivers.discovery.source_state import SourceState
from meltline_models.model_set import ModelSet

_START_TIME_S = 1e9
_POLL_COUNT = 8
_POLL_INTERVAL_S = 20


class SteppedSource:
    """A scanner of `input_directory`, which it creates. Time passes only when a method says so."""

    def __init__(self, input_directory, models=(), **sections):
        input_directory.mkdir()
        self.input_directory = input_directory
        self.now_s = _START_TIME_S
        self.work_groups = []
        settings = Settings().with_overrides(**sections)
        self.run_config = build_run_config((str(input_directory),), ModelSet.open(models), settings)
        self.source_state = SourceState(self.run_config.settings, "live", read_image)
        self.scanner = create_input_scanner(self.run_config, self.source_state)

    def copy_and_poll(self, source_directory=None, pattern="*", subdirectory="ice"):
        """Copy the files that match `pattern` into `subdirectory`, and poll until all timeouts have passed."""
        target_directory = self.input_directory / subdirectory
        target_directory.mkdir(parents=True, exist_ok=True)
        if source_directory:
            for path in source_directory.glob(pattern):
                shutil.copy(path, target_directory)
        for _ in range(_POLL_COUNT):
            self._poll_after(_POLL_INTERVAL_S)

    def restart(self):
        """Replace the scanner, as a resumed run does, keeping the samples and the dispatched ranges."""
        self.source_state = SourceState(
            self.run_config.settings,
            "live",
            read_image,
            self.source_state.samples.values(),
            self.source_state.dispatched_ranges,
        )
        self.scanner = create_input_scanner(self.run_config, self.source_state)

    def stop(self):
        """Make the final scan that follows a stop request."""
        self.scanner.schedule_final_scan()
        self._collect_work()

    @property
    def dispatched_count(self):
        """The number of frames, rows, images or windows in the dispatched work that is not rejected."""
        items = (item for work in self.work_groups if work.kind != "rejected" for item in work.items)
        return sum(item.stop - item.start for item in items)

    @property
    def rejections(self):
        """The name and reason of each rejected item."""
        return [(item.name, item.reason) for work in self.work_groups if work.kind == "rejected" for item in work.items]

    def _poll_after(self, delay_s):
        self.now_s += delay_s
        self.scanner.schedule_scans(self.now_s)
        self._collect_work()

    def _collect_work(self):
        while work := self.scanner.poll_work(self.now_s):
            self.work_groups.append(work)
