"""ZeroMQ sockets that carry `Message` objects. `meltline.pipeline.messages` defines their contents."""

from collections.abc import Iterator

import zmq

from meltline.pipeline.messages import WorkerConnected
from meltline_core.io.message_codec import Message
from meltline_core.limits import MAX_MESSAGE_PART_BYTES

Socket = zmq.Socket[bytes]

_RECONNECT_INTERVAL_MS = 20


def create_socket(socket_type: int) -> Socket:
    """Create a socket of `socket_type` that limits the message size and discards unsent messages when closed."""
    socket: Socket = zmq.Context.instance().socket(socket_type)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_PART_BYTES)
    socket.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_INTERVAL_MS)
    return socket


def send_message(socket: Socket, message: Message, recipient: bytes | None = None) -> None:
    """Send `message` without copying its buffers. A ROUTER socket needs the identity of the `recipient`."""
    parts = message.to_parts()
    if recipient:
        parts.insert(0, recipient)
    socket.send_multipart(parts, copy=False)


def receive_message(socket: Socket) -> tuple[bytes, Message] | None:
    """Return the next message and its sender's identity, or None if no message is waiting.

    The identity is empty unless `socket` is a ROUTER. The empty probe of a peer that connects is returned as
    `WorkerConnected`.
    """
    try:
        parts = [frame.buffer for frame in socket.recv_multipart(zmq.NOBLOCK, copy=False)]
    except zmq.Again:
        return None
    sender = bytes(parts.pop(0)) if socket.type == zmq.ROUTER else b""
    if len(parts[0]) == 0:
        return sender, WorkerConnected().to_message()
    return sender, Message.from_parts(parts)


def iter_waiting_messages(socket: Socket) -> Iterator[tuple[bytes, Message]]:
    """Yield the results of `receive_message` until no message is waiting."""
    while received := receive_message(socket):
        yield received
