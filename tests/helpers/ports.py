"""Find TCP ports for test servers."""

import socket


def find_free_port():
    """Return a loopback port that nothing listens on at present."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
