"""The worker process, which analyses the source's tasks and sends their particles to the recorder.

The source is the process that reads the input, and the recorder is the one that writes the run file.
"""

import os
from pathlib import Path

import cv2
import zmq

from meltline.pipeline.messages import ProviderReport, ReadyReport, TaskCompleted, TaskResult, WorkAssignment
from meltline.pipeline.modalities import create_analyser
from meltline.pipeline.protocol import Socket, create_socket, receive_message, send_message
from meltline.pipeline.transport import format_worker_identity
from meltline.pipeline.version_check import open_verified_models
from meltline.processes.control_channel import ControlChannel
from meltline.processes.process_config import ProcessConfig
from meltline_core.heartbeat import send_heartbeat
from meltline_models import execution_providers
from meltline_models.execution_providers import join_providers, used_providers

_POLL_TIMEOUT_MS = 100


def run_worker(config: ProcessConfig, control_channel: ControlChannel) -> None:
    """Load the models, and then analyse tasks until the parent kills this process."""
    cv2.setNumThreads(1)
    execution_providers.cuda_socket_path = config.cuda_socket
    model_set = open_verified_models(config.model_folders, config.job.model_hashes)
    scratch_directory = Path(config.scratch or Path(config.output).parent)
    analyser = create_analyser(config.job, model_set, send_heartbeat, scratch_directory)
    source_socket = _connect_to_source(config.work_address)
    recorder_socket = create_socket(zmq.DEALER)
    recorder_socket.connect(config.recorder_address)
    reported_provider = analyser.provider
    control_channel.send_report(ReadyReport(reported_provider))
    while True:
        _wait_for_socket(source_socket, zmq.POLLIN)
        received = receive_message(source_socket)
        if received is None:
            continue
        _, message = received
        assignment = WorkAssignment.from_message(message)
        batch, unready_indices = analyser(assignment.loaded_work)
        provider = join_providers([reported_provider, *used_providers])
        if provider != reported_provider:
            reported_provider = provider
            control_channel.send_report(ProviderReport(provider))
        if batch:
            result = TaskResult(assignment.epoch, batch, sample_fields=message.fields["sample"])
            send_message(recorder_socket, result.to_message())
        _wait_for_socket(source_socket, zmq.POLLOUT)
        send_message(source_socket, TaskCompleted(assignment.epoch, assignment.task_id, unready_indices).to_message())


def _connect_to_source(address: str) -> Socket:
    socket = create_socket(zmq.DEALER)
    socket.setsockopt(zmq.ROUTING_ID, format_worker_identity(os.getpid()))
    # Together, these two options send a probe to each source that binds the address, and not only to the first.
    socket.setsockopt(zmq.PROBE_ROUTER, 1)
    socket.setsockopt(zmq.IMMEDIATE, 1)
    socket.connect(address)
    return socket


def _wait_for_socket(socket: Socket, event: int) -> None:
    """Send heartbeats until `event` occurs, because waiting for the source is not a hang of the worker."""
    send_heartbeat()
    while not socket.poll(_POLL_TIMEOUT_MS, event):
        send_heartbeat()
