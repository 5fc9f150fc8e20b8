"""Reads a run's inputs in the calling process, with no workers and no run file."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from meltline.pipeline.file_loader import load_work_files, read_image
from meltline.pipeline.modalities import create_analyser, create_input_scanner
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import ResultBatch, WorkItemGroup
from meltline_drivers.discovery.source_state import SourceState
from meltline_results.run_config import RunConfig

if TYPE_CHECKING:
    from meltline_models.model_set import ModelSet

_SCAN_TIME_S = 1.0
"""Finished files are never waited for, so the scan's clock can stand still."""


class InProcessReader:
    """One pass over the finished inputs of a `RunConfig`. Iteration raises PipelineError if an input is unreachable."""

    def __init__(self, run_config: RunConfig) -> None:
        self._run_config = run_config
        self._source_state = SourceState(run_config.settings, "finished", read_image)
        self._scanner = create_input_scanner(run_config, self._source_state)

    def iter_work(self) -> Iterator[WorkItemGroup]:
        """Yield the work items, rejections included, without analysing them."""
        while work := self._scanner.poll_work(_SCAN_TIME_S):
            yield work

    def iter_results(self, model_set: ModelSet | None = None) -> Iterator[tuple[Sample, ResultBatch]]:
        """Yield each analysed batch with its sample. Without `model_set`, particles are measured and not classified."""
        analyser = create_analyser(self._run_config, model_set)
        for work in self.iter_work():
            batch, _ = analyser(load_work_files(work, is_final=True, with_background=True))
            if batch:
                yield work.sample, batch

    def pop_sample_updates(self) -> list[Sample]:
        """Return the samples that were published since the last call, oldest first."""
        samples = list(self._source_state.sample_updates)
        self._source_state.sample_updates.clear()
        return samples
