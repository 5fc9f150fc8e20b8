"""The source's transport when its workers are those of a Dask cluster.

Each thread of a Dask worker appears to the source as one worker. Results return through the source's process, which
forwards them to the recorder.

The source is the process that reads the input and assigns tasks, and the recorder is the one that writes the run file.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from distributed import Client, Future, as_completed

from meltline.cluster.connection import NO_WORKERS_MESSAGE, fetch_worker_thread_counts
from meltline.cluster.dask_worker import ClusterNode, NodeReport, PackedMessage, pack_message
from meltline.pipeline.messages import AlarmReport, ProviderReport, ReadyReport, WorkerConnected, WorkerLeft
from meltline.pipeline.modalities import get_modality
from meltline.pipeline.transport import RECORDER_ID, SUPERVISOR_ID, MessageTransport, ReceivedMessages
from meltline.pipeline.version_check import get_software_version
from meltline.pipeline.worker_pool import MAX_TASKS_PER_WORKER
from meltline.processes.process_config import ProcessConfig
from meltline_core.errors import PipelineError
from meltline_core.io.message_codec import Message, TypedMessage

_WORKER_REFRESH_INTERVAL_S = 0.5
_POLL_INTERVAL_S = 0.004


@dataclass(eq=False)
class _WorkerSlot:
    """One thread of the Dask worker at `address`."""

    identity: bytes
    address: str
    queued_tasks: deque[PackedMessage] = field(default_factory=deque)
    submitted_count: int = 0


class ClusterTransport:
    """The `MessageTransport` that submits tasks to Dask, and uses `local_transport` for all other messages."""

    def __init__(self, config: ProcessConfig, local_transport: MessageTransport, client: Client) -> None:
        self._config = config
        self._local_transport = local_transport
        self._client = client
        self._uses_single_process = get_modality(config.job).uses_one_worker_per_machine
        self._nodes_by_address: dict[str, Future[ClusterNode]] = {}
        self._slots_by_identity: dict[bytes, _WorkerSlot] = {}
        self._startup_futures: dict[Future[Any], list[_WorkerSlot]] = {}
        self._task_futures: dict[Future[Any], _WorkerSlot] = {}
        self._completed_futures = as_completed(loop=client.loop, with_results=True, raise_errors=False)
        self._reported_providers: set[str] = set()
        self._sequence_numbers = count(1)
        self._last_refresh_s = 0.0
        self._alarm_text = ""

    def receive_messages(self, timeout_s: float) -> ReceivedMessages:
        """Return the local messages, and messages for the Dask workers and tasks whose state has changed."""
        messages = self._local_transport.receive_messages(min(timeout_s, _POLL_INTERVAL_S))
        if time.monotonic() - self._last_refresh_s > _WORKER_REFRESH_INTERVAL_S:
            messages += self._refresh_workers()
        while self._completed_futures.has_ready():
            future, result = next(self._completed_futures)
            if future in self._startup_futures:
                _raise_if_failed(future, result)
                messages += self._register_slots(self._startup_futures.pop(future), provider=result)
            elif future in self._task_futures:
                _raise_if_failed(future, result)
                messages += self._handle_task_result(self._task_futures.pop(future), replies=result)
        return messages

    def send_message(self, recipient: bytes, message: Message) -> bool:
        """Send `message` to `recipient`. Return False if that is a worker which has left the cluster."""
        if recipient in (RECORDER_ID, SUPERVISOR_ID):
            return self._local_transport.send_message(recipient, message)
        slot = self._slots_by_identity.get(recipient)
        if slot is None:
            return False
        slot.queued_tasks.append(pack_message(message))
        self._submit_queued_tasks(slot)
        return True

    def _refresh_workers(self) -> ReceivedMessages:
        """Start a node on each Dask worker that has joined, and return `WorkerLeft` for the slots that are gone."""
        thread_counts = fetch_worker_thread_counts(self._client)
        self._last_refresh_s = time.monotonic()
        for address in thread_counts.keys() - self._nodes_by_address.keys():
            self._start_node(address, thread_counts[address])
        messages: ReceivedMessages = []
        for address in self._nodes_by_address.keys() - thread_counts.keys():
            messages += self._remove_node(address)
        alarm_text = "" if thread_counts else NO_WORKERS_MESSAGE
        if alarm_text != self._alarm_text:
            self._alarm_text = alarm_text
            self._send_report(AlarmReport(alarm_text))
        return messages

    def _start_node(self, address: str, thread_count: int) -> None:
        config_json = self._config.model_dump_json(exclude_unset=True)
        node = self._submit_to_worker(address, ClusterNode, config_json, get_software_version())
        self._nodes_by_address[address] = node
        slot_count = 1 if self._uses_single_process else thread_count
        slots = [_WorkerSlot(b"%d" % next(self._sequence_numbers), address) for _ in range(slot_count)]
        self._startup_futures[self._submit_and_track(address, ClusterNode.start_first_worker, node)] = slots

    def _register_slots(self, slots: list[_WorkerSlot], provider: str) -> ReceivedMessages:
        self._send_report(ReadyReport(provider))
        self._slots_by_identity |= {slot.identity: slot for slot in slots}
        return [(slot.identity, WorkerConnected().to_message()) for slot in slots]

    def _remove_node(self, address: str) -> ReceivedMessages:
        self._startup_futures = {
            future: slots for future, slots in self._startup_futures.items() if slots[0].address != address
        }
        self._task_futures = {future: slot for future, slot in self._task_futures.items() if slot.address != address}
        self._client.cancel(self._nodes_by_address.pop(address))  # This also cancels the tasks that depend on it.
        identities = [slot.identity for slot in self._slots_by_identity.values() if slot.address == address]
        for identity in identities:
            del self._slots_by_identity[identity]
        return [(identity, WorkerLeft().to_message()) for identity in identities]

    def _submit_queued_tasks(self, slot: _WorkerSlot) -> None:
        # A second concurrent task would make the node start a second subprocess.
        max_submitted_count = 1 if self._uses_single_process else MAX_TASKS_PER_WORKER
        while slot.queued_tasks and slot.submitted_count < max_submitted_count:
            slot.submitted_count += 1
            node = self._nodes_by_address[slot.address]
            future = self._submit_and_track(slot.address, ClusterNode.process_task, node, slot.queued_tasks.popleft())
            self._task_futures[future] = slot

    def _handle_task_result(self, slot: _WorkerSlot, replies: list[PackedMessage]) -> ReceivedMessages:
        slot.submitted_count -= 1
        self._submit_queued_tasks(slot)
        report_message, *results, completion = map(Message.from_parts, replies)
        node_report = NodeReport.from_message(report_message)
        _check_node_file_access(node_report)
        if node_report.provider not in self._reported_providers:
            self._reported_providers.add(node_report.provider)
            self._send_report(ProviderReport(node_report.provider))
        for result in results:
            self._local_transport.send_message(RECORDER_ID, result)
        return [(slot.identity, completion)]

    def _send_report(self, report: TypedMessage) -> None:
        self._local_transport.send_message(SUPERVISOR_ID, report.to_message())

    def _submit_and_track(self, address: str, function: Callable[..., object], *arguments: object) -> Future[Any]:
        future = self._submit_to_worker(address, function, *arguments)
        self._completed_futures.add(future)
        return future

    def _submit_to_worker(self, address: str, function: Callable[..., object], *arguments: object) -> Future[Any]:
        # Decreasing priorities make a Dask worker run its tasks in the order of submission.
        priority = -next(self._sequence_numbers)
        return self._client.submit(function, *arguments, workers=[address], pure=False, priority=priority)


def _check_node_file_access(node_report: NodeReport) -> None:
    """Raise PipelineError if only the node cannot read a file, because the file's rejection would be permanent."""
    for path in node_report.unreadable_paths:
        if os.access(path, os.R_OK):
            raise PipelineError(
                f"a worker on {node_report.host_name} cannot read {path}, which this computer can; "
                "correct its access or stop it, and run the same command again to resume",
                code="input_unreadable_on_node",
            )


def _raise_if_failed(future: Future[Any], result: Any) -> None:
    """Raise the exception of a failed or cancelled `future`. `result` is what `as_completed` yielded with it."""
    if isinstance(result, BaseException):
        raise result
    if future.status == "error":
        _, error, _ = result
        raise error
