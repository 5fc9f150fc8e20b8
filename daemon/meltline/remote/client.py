"""The source that reads an instrument's directory on the instrument's computer, for a daemon on another one.

A source reads the input and assigns it to workers. Here the workers and the run file are on the daemon's computer,
which is reached over ZeroMQ with CURVE encryption.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import zmq

from meltline.pipeline.protocol import create_socket
from meltline.pipeline.source import run_source
from meltline.pipeline.transport import ReceivedMessages
from meltline.processes.process_config import ProcessConfig
from meltline.remote.curve_keys import load_key_pair
from meltline.remote.messages import RemoteConfig
from meltline_core.errors import InputError, SettingsError
from meltline_core.io.message_codec import Message

_HEARTBEAT_INTERVAL_MS = 2000
_HEARTBEAT_TIMEOUT_MS = 5 * _HEARTBEAT_INTERVAL_MS
_HANDSHAKE_TIMEOUT_S = 10.0
_HANDSHAKE_POLL_INTERVAL_S = 0.1
_IDLE_POLL_INTERVAL_S = 1.0
_RECONNECT_DELAY_S = 0.2


class _ConnectionLostError(Exception):
    """Messages in transit may be lost, so both ends must restart from the recorder's state."""


def run_remote_source(
    input_directory: Path, address: str, keys_directory: Path, on_status_message: Callable[[str], None]
) -> NoReturn:
    """Send the input in `input_directory` to the daemon at `address`, and reconnect whenever the connection ends."""
    if not input_directory.is_dir():
        raise InputError(f"{input_directory} is not a directory")
    while True:
        with (
            contextlib.closing(_RemoteTransport(address, keys_directory)) as transport,
            contextlib.suppress(_ConnectionLostError),
        ):
            config = transport.request_config()
            on_status_message(f"connected to {address}")
            run_config = config.job.model_copy(update={"inputs": (str(input_directory.resolve()),)})
            run_source(config.model_copy(update={"job": run_config}), transport, sends_previews=True)
            # The daemon closes the connection once it has received all messages.
            while True:
                transport.receive_messages(_IDLE_POLL_INTERVAL_S)
        on_status_message(f"waiting for {address}, which is unreachable or does not accept this key")
        time.sleep(_RECONNECT_DELAY_S)


class _RemoteTransport:
    """The `MessageTransport` over one CURVE connection. Each message is prefixed with its sender or recipient."""

    def __init__(self, address: str, keys_directory: Path) -> None:
        socket = create_socket(zmq.DEALER)
        socket.curve_publickey, socket.curve_secretkey = load_key_pair(keys_directory / "source.key_secret")
        socket.curve_serverkey = load_key_pair(keys_directory / "daemon.key").public_key
        socket.heartbeat_ivl = _HEARTBEAT_INTERVAL_MS
        socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
        socket.sndhwm = 0
        self._socket = socket
        self._disconnect_monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._buffered_messages: ReceivedMessages = []
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            raise SettingsError(f"'{address}' is not an address such as tcp://192.168.1.20:5560") from error

    def request_config(self) -> ProcessConfig:
        """Announce this source with an empty message, and return the configuration in the daemon's first reply."""
        self._socket.send(b"")
        deadline_s = time.monotonic() + _HANDSHAKE_TIMEOUT_S
        while True:
            if messages := self.receive_messages(_HANDSHAKE_POLL_INTERVAL_S):
                _, config_message = messages[0]
                self._buffered_messages = messages[1:]
                return RemoteConfig.from_message(config_message).config
            if time.monotonic() > deadline_s:
                raise _ConnectionLostError

    def receive_messages(self, timeout_s: float) -> ReceivedMessages:
        messages = self._buffered_messages
        self._buffered_messages = []
        while self._socket.poll(0 if messages else int(1000 * timeout_s)):
            sender, *parts = self._socket.recv_multipart()
            messages.append((sender, Message.from_parts(parts)))
        if self._disconnect_monitor.poll(0):
            raise _ConnectionLostError
        return messages

    def send_message(self, recipient: bytes, message: Message) -> bool:
        self._socket.send_multipart([recipient, *message.to_parts()], copy=False)
        return True

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnect_monitor.close(0)
        self._socket.close()
