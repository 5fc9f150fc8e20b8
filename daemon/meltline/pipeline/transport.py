"""The source's connection to the workers, the recorder and the supervisor.

The source is the process that reads the input. It uses only `MessageTransport`, so it runs unchanged with a Dask
cluster or on another computer. Each peer is addressed by an identity, which is a byte string.
"""

from typing import Protocol

import zmq

from meltline.pipeline.protocol import Socket, create_socket, iter_waiting_messages, send_message
from meltline.processes.control_channel import ControlChannel
from meltline.processes.process_config import ProcessConfig
from meltline_core.heartbeat import send_heartbeat
from meltline_core.io.message_codec import Message, decode_message

RECORDER_ID = b"recorder"
SUPERVISOR_ID = b"supervisor"

type ReceivedMessages = list[tuple[bytes, Message]]
"""Pairs of a sender's identity and its message."""


def format_worker_identity(pid: int) -> bytes:
    """Return the identity of the local worker process `pid`."""
    return str(pid).encode()


class MessageTransport(Protocol):
    """Carries messages in their generic form, so that a proxy can forward them without decoding them."""

    def receive_messages(self, timeout_s: float) -> ReceivedMessages:
        """Wait up to `timeout_s` for a message, and return all that have arrived."""

    def send_message(self, recipient: bytes, message: Message) -> bool:
        """Send `message` to `recipient`. Return False if that is a worker which has disconnected."""


class LocalTransport:
    """The `MessageTransport` between processes on this computer."""

    def __init__(self, config: ProcessConfig, control_channel: ControlChannel) -> None:
        self._control_channel = control_channel
        self._worker_socket = create_socket(zmq.ROUTER)
        self._worker_socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._worker_socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._worker_socket.bind(config.work_address)
        self._recorder_socket = create_socket(zmq.DEALER)
        # The queue is unlimited, because a scan can find samples faster than the recorder commits them.
        self._recorder_socket.setsockopt(zmq.SNDHWM, 0)
        self._recorder_socket.connect(config.recorder_address)
        self._poller = zmq.Poller()
        self.register_socket(self._worker_socket)
        self.register_socket(self._recorder_socket)

    def register_socket(self, socket: Socket) -> None:
        """Make `receive_messages` stop waiting when `socket` is readable."""
        self._poller.register(socket, zmq.POLLIN)

    def receive_messages(self, timeout_s: float) -> ReceivedMessages:
        """Send a heartbeat, wait up to `timeout_s` for a message, and return all that have arrived."""
        send_heartbeat()
        self._poller.poll(int(1000 * timeout_s))
        messages = list(iter_waiting_messages(self._worker_socket))
        messages += [(RECORDER_ID, message) for _, message in iter_waiting_messages(self._recorder_socket)]
        messages += [(SUPERVISOR_ID, command.to_message()) for command in self._control_channel.receive_commands()]
        return messages

    def send_message(self, recipient: bytes, message: Message) -> bool:
        """Send `message` to `recipient`. Return False if that is a worker which has disconnected."""
        if recipient == SUPERVISOR_ID:
            if report := decode_message(message):
                self._control_channel.send_report(report)
        elif recipient == RECORDER_ID:
            send_message(self._recorder_socket, message)
        else:
            try:
                send_message(self._worker_socket, message, recipient)
            except zmq.ZMQError:
                return False
        return True
