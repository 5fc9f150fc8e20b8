"""Connects the recorder, the process that writes the run file, to a melt line.

It copies the devices' readings and events from the device journal into the run, and forwards particles to the control
loop. A line continues in a new run file at each rollover, so it also excludes the input that earlier files recorded.
"""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import override

import numpy as np
import zmq

from meltline.pipeline.messages import (
    CameraPreview,
    CommittedParticles,
    RecorderInput,
    ResumeState,
    SampleUpdate,
    TaskResult,
)
from meltline.pipeline.protocol import create_socket
from meltline.pipeline.recorder_extension import RecorderExtension
from meltline.processes.process_config import ProcessConfig
from meltline_core.io.message_codec import Message, TypedMessage
from meltline_core.range_set import RangeSet
from meltline_results.melt_line.device_journal import DeviceJournal
from meltline_results.melt_line.rollover_state import RolloverState
from meltline_results.storage.recorder import RunRecorder

_COPY_INTERVAL_S = 0.25


class RecorderBridge(RecorderExtension):
    """The recorder's extension for a run of a melt line."""

    def __init__(self, config: ProcessConfig, run_recorder: RunRecorder) -> None:
        super().__init__(config, run_recorder)
        output_directory = Path(config.output).parent
        self._device_journal = DeviceJournal(output_directory)
        self._rollover_state = RolloverState.from_directory(output_directory)
        self._deferred_sample_updates: dict[int, SampleUpdate] = {}
        self._last_copy_s = 0.0
        self._control_loop_socket = create_socket(zmq.PUSH)
        self._control_loop_socket.setsockopt(zmq.IMMEDIATE, 1)
        self._control_loop_socket.connect(config.line_address)

    @override
    def extend_resume_state(self, state: ResumeState) -> ResumeState:
        rollover_state = self._rollover_state
        samples = rollover_state.samples | {sample.key: sample for sample in state.samples}
        recorded_ranges = dict(rollover_state.recorded_ranges)
        for sample_key, ranges in state.recorded_ranges.items():
            earlier_ranges = recorded_ranges.get(sample_key, RangeSet())
            recorded_ranges[sample_key] = RangeSet([*earlier_ranges.to_array().tolist(), *ranges.to_array().tolist()])
        assert state.item_versions is not None
        item_versions = np.concatenate([rollover_state.item_versions, state.item_versions])
        return ResumeState(list(samples.values()), recorded_ranges, item_versions, state.item_count)

    @override
    def handle_preview(self, preview: CameraPreview) -> None:
        self._send_to_control_loop(preview)

    @override
    def filter_messages(self, messages: list[RecorderInput]) -> list[RecorderInput]:
        """Defer the update of an earlier run file's sample until this run file gets results for that sample."""
        current_messages: list[RecorderInput] = []
        for message in messages:
            if isinstance(message, SampleUpdate) and self._is_only_in_earlier_run(message.sample.key):
                self._deferred_sample_updates[message.sample.key] = message
            else:
                current_messages.append(message)
        result_sample_keys = {message.batch.sample_key for message in messages if isinstance(message, TaskResult)}
        due_sample_keys = result_sample_keys & self._deferred_sample_updates.keys()
        due_updates = [self._deferred_sample_updates.pop(sample_key) for sample_key in due_sample_keys]
        return [*due_updates, *current_messages]

    @override
    def handle_commit(self, journal_entries: Sequence[Message]) -> None:
        config = self._run_recorder.config  # Its model can change during the run.
        for entry in journal_entries:
            if entry.kind == TaskResult.kind:
                batch = entry.to_batch()
                sample = self._run_recorder.totals.samples[batch.sample_key]
                particles = CommittedParticles(sample, config.naming, batch.particles, config.model_sha256)
                self._send_to_control_loop(particles)

    @override
    def is_copy_due(self) -> bool:
        return time.monotonic() - self._last_copy_s >= _COPY_INTERVAL_S

    @override
    def copy_readings(self) -> bool:
        self._last_copy_s = time.monotonic()
        message = self._device_journal.read_entries_after(*self._run_recorder.device_journal_ids)
        return bool(message and self._run_recorder.commit_messages([message]))

    def _is_only_in_earlier_run(self, sample_key: int) -> bool:
        return sample_key in self._rollover_state.samples and sample_key not in self._run_recorder.totals.samples

    def _send_to_control_loop(self, message: TypedMessage) -> None:
        # The message is dropped if the control loop is not running, because that must not block the recording.
        with contextlib.suppress(zmq.Again):
            self._control_loop_socket.send_multipart(message.to_message().to_parts(), zmq.NOBLOCK)
