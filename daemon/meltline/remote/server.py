"""The daemon's proxy for a source on another computer, which forwards messages in both directions over CURVE.

A source is the process that reads the input. CURVE is ZeroMQ's public-key encryption and authentication.
"""

import time
from collections import deque
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from meltline.pipeline.messages import (
    AbandonCommand,
    AlarmReport,
    FinishedReport,
    ReadyReport,
    RestartRequest,
    StopCommand,
)
from meltline.pipeline.protocol import Socket, create_socket
from meltline.pipeline.transport import SUPERVISOR_ID, LocalTransport
from meltline.processes.process_config import ProcessConfig
from meltline.remote.curve_keys import ALLOWED_KEYS_DIRECTORY_NAME, load_key_pair
from meltline.remote.messages import RemoteConfig
from meltline_core.errors import SettingsError
from meltline_core.io.message_codec import Message, TypedMessage
from meltline_core.settings.line import FlowCamSettings

_POLL_TIMEOUT_S = 0.05
_SOURCE_TIMEOUT_S = 5.0


def forward_remote_messages(
    config: ProcessConfig, flowcam_settings: FlowCamSettings, transport: LocalTransport
) -> None:
    """Listen at `flowcam_settings.listen`, and connect the first authorised source to `transport`.

    Return when another connection replaces that one, or after a stop request if no source is responding.
    """
    _SourceProxy(config, flowcam_settings, transport).forward_messages()


class _SourceProxy:
    def __init__(self, config: ProcessConfig, flowcam_settings: FlowCamSettings, transport: LocalTransport) -> None:
        self._transport = transport
        self._listen_address = flowcam_settings.listen
        self._socket = _bind_curve_socket(flowcam_settings)
        transport.register_socket(self._socket)
        self._source_identity = b""
        self._outgoing_messages = deque([(SUPERVISOR_ID, RemoteConfig(config).to_message())])
        """The messages for the source, with their senders. They accumulate until it connects."""
        self._last_received_s = time.monotonic()
        self._is_stopping = False
        self._alarm_text = ""

    def forward_messages(self) -> None:
        self._send_report(ReadyReport())
        while True:
            self._queue_local_messages()
            if not self._forward_from_source():
                # The source has reconnected and lost its state, so the supervisor must start a new proxy for it.
                self._send_report(RestartRequest())
                return
            self._forward_to_source()
            is_silent = time.monotonic() - self._last_received_s > _SOURCE_TIMEOUT_S
            if self._is_stopping and (is_silent or not self._source_identity):
                self._send_report(FinishedReport())
                return
            self._update_alarm(is_silent)

    def _queue_local_messages(self) -> None:
        for sender, message in self._transport.receive_messages(_POLL_TIMEOUT_S):
            if message.kind in (StopCommand.kind, AbandonCommand.kind):
                self._is_stopping = True
            self._outgoing_messages.append((sender, message))

    def _forward_from_source(self) -> bool:
        """Forward the source's waiting messages. Return False on a message from a second connection."""
        while self._socket.poll(0):
            identity, recipient, *parts = self._socket.recv_multipart()
            if not self._source_identity:
                self._source_identity = identity
            if identity != self._source_identity:
                return False
            self._last_received_s = time.monotonic()
            if parts:
                self._transport.send_message(recipient, Message.from_parts(parts))
        return True

    def _forward_to_source(self) -> None:
        while self._source_identity and self._outgoing_messages:
            sender, message = self._outgoing_messages.popleft()
            self._socket.send_multipart([self._source_identity, sender, *message.to_parts()])

    def _update_alarm(self, is_silent: bool) -> None:
        alarm_text = f"no source is connected to {self._listen_address}; waiting for it" if is_silent else ""
        if alarm_text != self._alarm_text:
            self._alarm_text = alarm_text
            self._send_report(AlarmReport(alarm_text))

    def _send_report(self, report: TypedMessage) -> None:
        self._transport.send_message(SUPERVISOR_ID, report.to_message())


def _bind_curve_socket(flowcam_settings: FlowCamSettings) -> Socket:
    keys_directory = Path(flowcam_settings.keys)
    # Without an authenticator, CURVE encrypts but accepts any client that has the daemon's public key.
    authenticator = ThreadAuthenticator(zmq.Context.instance())
    authenticator.start()
    authenticator.configure_curve(location=keys_directory / ALLOWED_KEYS_DIRECTORY_NAME)
    socket = create_socket(zmq.ROUTER)
    socket.curve_publickey, socket.curve_secretkey = load_key_pair(keys_directory / "daemon.key_secret")
    socket.curve_server = True
    try:
        socket.bind(str(flowcam_settings.listen))
    except zmq.ZMQError as error:
        raise SettingsError(f"flowcam.listen: {flowcam_settings.listen}: {zmq.strerror(error.errno or 0)}") from error
    return socket
