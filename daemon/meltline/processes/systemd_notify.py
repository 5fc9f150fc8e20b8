"""The sd_notify protocol, through which a service reports its state to systemd."""

import contextlib
import os
import socket

_ABSTRACT_SOCKET_PREFIX = "@"


def notify_systemd(*assignments: str) -> None:
    """Send `assignments`, such as `READY=1`, without blocking. Do nothing unless NOTIFY_SOCKET is set."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith(_ABSTRACT_SOCKET_PREFIX):
        address = "\0" + address.removeprefix(_ABSTRACT_SOCKET_PREFIX)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, contextlib.suppress(OSError):
        notify_socket.setblocking(False)
        notify_socket.sendto("\n".join(assignments).encode(), address)
