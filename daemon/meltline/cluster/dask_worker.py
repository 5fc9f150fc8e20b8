"""The code that runs in a Dask worker: it reads each task's files and passes them to a worker subprocess."""

import logging
import os
import socket
import tempfile
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import zmq
from distributed import get_worker

from meltline.pipeline.file_loader import FileLoader, list_work_paths
from meltline.pipeline.messages import (
    ProviderReport,
    ReadyReport,
    TaskCompleted,
    TaskCrashed,
    TaskResult,
    WorkAssignment,
)
from meltline.pipeline.protocol import Socket, create_socket, receive_message, send_message
from meltline.pipeline.transport import format_worker_identity
from meltline.pipeline.version_check import check_software_version
from meltline.pipeline.worker_failures import build_replacement_config, is_input_suspect
from meltline.processes.control_messages import ErrorReport, ExitReport
from meltline.processes.hang_policy import HangPolicy
from meltline.processes.process_config import ProcessConfig
from meltline.processes.process_group import ChildProcess, create_socket_directory
from meltline_core.errors import PipelineError, SettingsError
from meltline_core.io.message_codec import Message, TypedMessage

type PackedMessage = list[bytes]
"""The parts of a `Message`, in a form that Dask can serialise."""

_logger = logging.getLogger(__name__)

_POLL_TIMEOUT_MS = 200
_MAX_THREAD_COUNT = 256
"""The upper limit of the setting `pipeline.workers`."""


@dataclass(frozen=True)
class NodeReport(TypedMessage, kind="node"):
    """The conditions under which a cluster node processed one task."""

    host_name: str
    unreadable_paths: list[str]
    provider: str
    """The ONNX Runtime execution provider, or an empty string."""


def pack_message(message: Message) -> PackedMessage:
    """Copy the parts of `message` into bytes objects."""
    return [bytes(part) for part in message.to_parts()]


class _WorkerCrashedError(Exception):
    """The worker subprocess exited or hung, and has been killed."""

    def __init__(self, worker: ChildProcess) -> None:
        self.worker = worker


class ClusterNode:
    """The worker subprocesses of one Dask worker.

    Dask keeps this object as a task's result and drops it when the client disconnects, which ends the subprocesses.
    """

    def __init__(self, config_json: str, software_version: str) -> None:
        check_software_version(software_version)
        self._constructor_arguments = (config_json, software_version)
        self._config = ProcessConfig.model_validate_json(config_json)
        self._idle_workers: list[_WorkerSubprocess] = []
        self._hang_policy = HangPolicy(self._config.job.settings.pipeline.stall_s)

    def __reduce__(self) -> tuple[type[ClusterNode], tuple[str, str]]:
        """Pickle only the constructor's arguments, because Dask may spill this object to disk."""
        return ClusterNode, self._constructor_arguments

    def start_first_worker(self) -> str:
        """Check that this node can access the input and load the models, and return its execution provider."""
        for input_path in self._config.job.inputs:
            if not Path(input_path).exists():
                raise SettingsError(
                    f"{socket.gethostname()} cannot see {input_path}; workers need the same paths",
                    code="input_missing_on_node",
                )
        worker = self._start_worker()
        self._idle_workers.append(worker)
        return worker.provider

    def process_task(self, packed_assignment: PackedMessage) -> list[PackedMessage]:
        """Analyse a `WorkAssignment` that has no file contents.

        Return a `NodeReport`, then a `TaskResult` if there are results, then `TaskCompleted` or `TaskCrashed`.
        """
        assignment = WorkAssignment.from_message(Message.from_parts(packed_assignment))
        work_paths = list_work_paths(assignment.loaded_work.work)
        unreadable_paths = [path for path in work_paths if not os.access(path, os.R_OK)]
        provider, replies = self._analyse_with_retry(assignment)
        node_report = NodeReport(socket.gethostname(), unreadable_paths, provider)
        return [pack_message(message) for message in (node_report.to_message(), *replies)]

    def _analyse_with_retry(self, assignment: WorkAssignment) -> tuple[str, list[Message]]:
        """Return the execution provider and the replies. Retry after a failure that the input did not cause."""
        while True:
            # Other threads pop from this list too, so testing for emptiness first would be a race.
            try:
                worker = self._idle_workers.pop()
            except IndexError:
                worker = self._start_worker()
            try:
                replies = worker.analyse_work(assignment)
            except _WorkerCrashedError as crash:
                self._config = build_replacement_config(crash.worker, self._config)
                if is_input_suspect(crash.worker):
                    return "", [TaskCrashed(assignment.task_id).to_message()]
            else:
                self._idle_workers.append(worker)
                self._hang_policy.record_progress()
                return worker.provider, replies

    def _start_worker(self) -> _WorkerSubprocess:
        while True:
            try:
                return _WorkerSubprocess(self._config, self._hang_policy)
            except _WorkerCrashedError as crash:
                if is_input_suspect(crash.worker):
                    raise PipelineError(
                        f"a worker cannot start on {socket.gethostname()}; see its log", code="worker_start_failed"
                    ) from None
                self._config = build_replacement_config(crash.worker, self._config)


class _WorkerSubprocess:
    """A pipeline worker, for which this object acts as source, recorder and supervisor.

    It is a separate process, so that a crash or a hang does not end the Dask worker, and threads share no GIL.
    """

    def __init__(self, config: ProcessConfig, hang_policy: HangPolicy) -> None:
        socket_directory = create_socket_directory()
        config = _build_subprocess_config(config, socket_directory.name)
        self.provider = ""
        self._hang_policy = hang_policy
        self._file_loader = FileLoader()
        self._socket = create_socket(zmq.ROUTER)
        self._socket.bind(config.work_address)
        self._socket.bind(config.recorder_address)
        self._child = ChildProcess("worker", config, ())
        self.close = weakref.finalize(self, _close_worker, self._child, self._socket, socket_directory)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._child.stdout.fileno(), zmq.POLLIN)
        self._wait_for_message()  # This is `WorkerConnected`.
        while not self._child.is_ready:
            self._poll_child()

    def analyse_work(self, assignment: WorkAssignment) -> list[Message]:
        """Load the files of `assignment`, and return the worker's `TaskResult`, if any, and its `TaskCompleted`."""
        unloaded_work = assignment.loaded_work
        work = unloaded_work.work
        try:
            loaded_work = self._file_loader(work, unloaded_work.is_final, rejection_reason=unloaded_work.read_errors[0])
        except OSError as error:
            raise PipelineError(
                f"on {socket.gethostname()}, {error.filename or work.directory}: {error.strerror}; "
                "run the same command again to resume",
                code="input_unreachable",
            ) from error
        message = replace(assignment, loaded_work=loaded_work).to_message()
        send_message(self._socket, message, format_worker_identity(self._child.pid))
        return self._wait_for_replies(len(work.items))

    def _wait_for_replies(self, item_count: int) -> list[Message]:
        """Collect both replies, which use different connections and so arrive in either order."""
        result: Message | None = None
        completion: Message | None = None
        expects_result = True
        while completion is None or (expects_result and result is None):
            reply = self._wait_for_message()
            if reply.kind == TaskResult.kind:
                result = reply
            elif reply.kind == TaskCompleted.kind:
                completion = reply
                expects_result = len(TaskCompleted.from_message(reply).unready_indices) < item_count
        return [result, completion] if result else [completion]

    def _wait_for_message(self) -> Message:
        while True:
            if received := receive_message(self._socket):
                _, message = received
                return message
            self._poll_child()

    def _poll_child(self) -> None:
        """Poll for a message, and handle any reports. Raise _WorkerCrashedError on an exit or a hang."""
        child = self._child
        readable_sources = dict(self._poller.poll(_POLL_TIMEOUT_MS))
        if child.stdout.fileno() in readable_sources:
            for report in child.read_reports():
                self._handle_report(report)
        if self._hang_policy.is_hung(child, is_stopping=False):
            self._hang_policy.record_hang(child)
            self._raise_crash("sends no heartbeat")

    def _handle_report(self, report: TypedMessage) -> None:
        match report:
            case ErrorReport():
                error = report.error_record.to_error()
                raise type(error)(t"on {socket.gethostname()}, {error}", code=error.code)
            case ExitReport():
                self._raise_crash("ended")
            case ReadyReport() | ProviderReport():
                self._child.is_ready = True
                self.provider = report.provider

    def _raise_crash(self, cause: str) -> NoReturn:
        _logger.warning("the worker process (pid %d) %s; restarting it", self._child.pid, cause)
        self.close()
        raise _WorkerCrashedError(self._child)


def _build_subprocess_config(config: ProcessConfig, socket_directory: str) -> ProcessConfig:
    """Return `config` with the thread count and the scratch directory of the current Dask worker."""
    dask_worker = get_worker()
    thread_count = min(dask_worker.state.nthreads, _MAX_THREAD_COUNT)
    config = config.with_pipeline_settings(workers=thread_count)
    return config.model_copy(update={"sockets": socket_directory, "scratch": dask_worker.local_directory})


def _close_worker(
    child: ChildProcess, worker_socket: Socket, socket_directory: tempfile.TemporaryDirectory[str]
) -> None:
    child.kill()
    worker_socket.close()
    socket_directory.cleanup()
