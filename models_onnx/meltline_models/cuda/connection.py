"""The messages between the CUDA server and its clients, on a stream socket.

Unlike ZeroMQ, such a socket tells each side at once that the other has exited.
"""

from multiprocessing.connection import Connection

from meltline_core.io.message_codec import Message


def send_message(connection: Connection, message: Message) -> None:
    """Send the number of parts of `message`, and then each part."""
    parts = message.to_parts()
    connection.send_bytes(bytes([len(parts)]))
    for part in parts:
        connection.send_bytes(part)


def receive_message(connection: Connection) -> Message:
    """Wait for the next message. Raise `EOFError` or `OSError` if the other side has exited."""
    (part_count,) = connection.recv_bytes()
    return Message.from_parts([connection.recv_bytes() for _ in range(part_count)])
