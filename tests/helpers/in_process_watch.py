"""Runs `watch` in this process, with the real source, analyser and recorder, a simulated clock and no file events."""

import math
import time
from pathlib import Path
from unittest import mock

import meltline
from meltline.pipeline import source
from meltline.pipeline.config_builder import build_process_config
from meltline.pipeline.messages import (
    AbandonCommand,
    Acknowledgement,
    ResumeRequest,
    ResumeState,
    SampleUpdate,
    SeenCount,
    StopCommand,
    TaskCompleted,
    TaskResult,
    WorkAssignment,
    WorkerConnected,
)
from meltline.pipeline.modalities import create_analyser
from meltline.pipeline.transport import RECORDER_ID, SUPERVISOR_ID
from meltline_core.io.message_codec import Message, decode_message
from meltline_core.settings.pipeline import Settings
from meltline_models.model_set import ModelSet
from meltline_results.storage.recorder import RunRecorder
from meltline_results.storage.run_paths import RunPaths

TIMEOUT_S = 4
SETTLE_TIME_S = 2 * TIMEOUT_S
"""Input that has been complete for this long must be recorded."""
KILL_STEP = "kill"
ABANDON_STEP = "abandon"

_STOP_STEP = "stop"
_COMMAND_BY_STEP = {_STOP_STEP: StopCommand(), ABANDON_STEP: AbandonCommand()}
_WORKER_ID = b"1"
_TICK_S = 0.125


class _SourceKilledError(Exception):
    pass


class _FakeTransport:
    """Acts as the source's worker, recorder and supervisor, each of which replies immediately."""

    def __init__(self, config, steps, has_worker):
        self._has_worker = has_worker
        self._steps = steps
        self._analyser = create_analyser(config.job)
        self.recorder = RunRecorder(RunPaths(Path(config.output)), config.job, "")
        self.now_s = 1000.0
        self._next_step_s = self.now_s
        self._replies = []

    def receive_messages(self, timeout_s):
        self.now_s += _TICK_S
        while self.now_s >= self._next_step_s:
            self._run_step(next(self._steps, _STOP_STEP))
        messages = [(sender, reply.to_message()) for sender, reply in self._replies]
        self._replies.clear()
        return messages

    def send_message(self, recipient, message):
        if recipient == _WORKER_ID:
            self._process_task(WorkAssignment.from_message(Message.from_parts(message.to_parts())))
            return True
        match decode_message(message):
            case ResumeRequest():
                self._replies = [(RECORDER_ID, self._build_resume_state())]
                if self._has_worker:
                    self._replies.append((_WORKER_ID, WorkerConnected()))
            case SampleUpdate():
                self.recorder.commit_messages([message])
            case SeenCount(item_count=item_count):
                if item_count != self.recorder.totals.seen_item_count:
                    self.recorder.commit_messages([message])
                self._replies.append((RECORDER_ID, Acknowledgement([], includes_seen_count=True)))
        return True

    def _run_step(self, step):
        if step == KILL_STEP:
            raise _SourceKilledError
        if step in _COMMAND_BY_STEP:
            self._next_step_s = math.inf
            self._replies.append((SUPERVISOR_ID, _COMMAND_BY_STEP[step]))
        else:
            self._next_step_s = self.now_s + step

    def _build_resume_state(self):
        totals = self.recorder.totals
        item_versions = self.recorder.read_item_versions()
        return ResumeState(list(totals.samples.values()), totals.recorded_ranges, item_versions, totals.item_count)

    def _process_task(self, assignment):
        batch, unready_indices = self._analyser(assignment.loaded_work)
        self._replies.append((_WORKER_ID, TaskCompleted(assignment.epoch, assignment.task_id, unready_indices)))
        if batch:
            result = TaskResult(assignment.epoch, batch, assignment.loaded_work.work.sample.model_dump())
            self.recorder.commit_messages([result.to_message()])
            item_keys = [(batch.sample_key, item.start) for item in batch.items]
            self._replies.append((RECORDER_ID, Acknowledgement(item_keys, includes_seen_count=False)))


def record_steps(
    input_paths, output_path, steps=(), live=True, has_worker=True, timeout_s=TIMEOUT_S, **settings_sections
):
    """Run `watch`, or `process` if not `live`, on a new or existing run file, and return the sealed run.

    `steps` is a generator that changes the input. It yields a delay in seconds, KILL_STEP to restart the source, or
    ABANDON_STEP. When it is exhausted, the source gets a stop request.
    """
    if not isinstance(input_paths, list):
        input_paths = [input_paths]
    settings = Settings().with_overrides(pipeline={"patience_s": timeout_s}, **settings_sections)
    config = build_process_config(input_paths, output_path, ModelSet.open([]), settings, None, is_live=live)
    transport = _FakeTransport(config, iter(steps if live else [math.inf]), has_worker)
    with (
        mock.patch.object(time, "monotonic", lambda: transport.now_s),
        mock.patch.object(time, "process_time", lambda: 0.0),
        mock.patch.object(source, "FilesystemEventQueue", lambda inputs: mock.Mock(pop_changed_directories=set)),
    ):
        _run_source_with_restarts(config, transport)
    transport.recorder.seal_run()
    return meltline.open_run(output_path)


def record_finished_input(input_paths, output_path, **settings_sections):
    """Run `process` in this process, and return the sealed run."""
    return record_steps(input_paths, output_path, live=False, **settings_sections)


def _run_source_with_restarts(config, transport):
    while True:
        try:
            source.run_source(config, transport)
        except _SourceKilledError:
            continue
        return
