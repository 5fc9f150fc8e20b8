"""Serve an emulator on a pseudo-terminal or a TCP port, with injectable disconnections and reply faults."""

import math
import os
import select
import socket
import termios
import threading
import time
import tty
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol, Self, get_args, override

ReplyFault = Literal["split", "late", "garbled", "missing"]
"""How a reply is sent wrongly: in several chunks, after `late_reply_delay_s`, with one corrupt byte, or not at all."""

_POLL_INTERVAL_S = 0.01
"""The interval at which an idle emulator's timers are polled. Requests are handled immediately."""
_SPLIT_CHUNK_COUNT = 4
_CHUNK_GAP_S = 0.02
_MAX_RECORDED_BYTES = 65536
_MAX_PENDING_CHUNKS = 4096


class Emulator(Protocol):
    """A device's protocol, without any I/O."""

    def receive_bytes(self, data: bytes) -> list[bytes]:
        """Consume `data`, which may end mid-request, and return a complete reply to each request that has one."""

    def poll_unsolicited(self) -> list[bytes]:
        """Process expired timers, and return the messages that the device sends without a request."""


class EmulatorTransport(ABC):
    """A context manager that serves `emulator` at `port` from a background thread, which holds `lock` to use it."""

    port: str

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.lock = threading.RLock()
        self.late_reply_delay_s = 0.7
        self._received = bytearray()
        self._reply_count = 0
        self._is_connected = False
        self._faults: dict[int, ReplyFault] = {}
        self._outgoing: deque[tuple[float, bytes]] = deque(maxlen=_MAX_PENDING_CHUNKS)
        """The unsent chunks in order, each with the `time.monotonic()` value at which it is due."""
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        self.connect_cable()
        self._stop_event.clear()
        self._thread = threading.Thread(
            target=self._serve_requests, name=f"transport-{type(self.emulator).__name__}", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(5)
        self.disconnect_cable()

    @property
    def received_bytes(self) -> bytes:
        """The most recent bytes from clients, up to `_MAX_RECORDED_BYTES`."""
        with self.lock:
            return bytes(self._received)

    def connect_cable(self) -> None:
        """Open the port if it is closed, and discard unsent replies."""
        with self.lock:
            if not self._is_connected:
                self._open_port()
                self._outgoing.clear()
                self._is_connected = True

    def disconnect_cable(self) -> None:
        """Close the port. The emulator keeps its state, and its timers continue."""
        with self.lock:
            if self._is_connected:
                self._is_connected = False
                self._close_port()

    def inject_fault(self, kind: ReplyFault, reply_count: int = 1, skip_count: int = 0) -> None:
        """Apply a fault to `reply_count` replies, after `skip_count` normal ones. Unsolicited messages do not count."""
        if kind not in get_args(ReplyFault):
            raise ValueError(f"invalid fault kind {kind!r}; expected one of {', '.join(get_args(ReplyFault))}")
        with self.lock:
            first_index = self._reply_count + skip_count
            self._faults.update(dict.fromkeys(range(first_index, first_index + reply_count), kind))

    def _serve_requests(self) -> None:
        while not self._stop_event.is_set():
            # Unlike select, poll tolerates a descriptor that `disconnect_cable` closes concurrently.
            poller = select.poll()
            with self.lock:
                self._process_io()
                for descriptor in self._list_descriptors() if self._is_connected else []:
                    poller.register(descriptor, select.POLLIN)
                wait_s = self._outgoing[0][0] - time.monotonic() if self._outgoing else _POLL_INTERVAL_S
            poller.poll(1000 * min(max(wait_s, 0), _POLL_INTERVAL_S))

    def _process_io(self) -> None:
        data = self._read_bytes() if self._is_connected else b""
        self._received += data
        del self._received[:-_MAX_RECORDED_BYTES]
        self._outgoing.extend((0, message) for message in self.emulator.poll_unsolicited())
        for reply in self.emulator.receive_bytes(data) if data else []:
            self._enqueue_reply(reply, self._faults.pop(self._reply_count, None))
            self._reply_count += 1
        # A serial line preserves order, so a late reply delays all later ones.
        while self._outgoing and self._outgoing[0][0] <= time.monotonic():
            _, chunk = self._outgoing.popleft()
            if self._is_connected:
                # There is no flow control, so bytes that the client does not read are lost.
                with suppress(BlockingIOError, ConnectionError):
                    self._write_bytes(chunk)

    def _enqueue_reply(self, reply: bytes, fault: ReplyFault | None) -> None:
        now_s = time.monotonic()
        match fault:
            case "split":
                start_s = max(now_s, self._outgoing[-1][0]) if self._outgoing else now_s
                chunk_size = math.ceil(len(reply) / _SPLIT_CHUNK_COUNT)
                for chunk_index, offset in enumerate(range(0, len(reply), chunk_size)):
                    self._outgoing.append((start_s + chunk_index * _CHUNK_GAP_S, reply[offset : offset + chunk_size]))
            case "garbled":
                index = len(reply) // 2
                corrupt_byte = b"\xf8" if reply[index] != 0xF8 else b"\xf0"
                self._outgoing.append((now_s, reply[:index] + corrupt_byte + reply[index + 1 :]))
            case "late":
                self._outgoing.append((now_s + self.late_reply_delay_s, reply))
            case "missing":
                pass
            case None:
                self._outgoing.append((now_s, reply))

    @abstractmethod
    def _open_port(self) -> None: ...

    @abstractmethod
    def _close_port(self) -> None: ...

    @abstractmethod
    def _list_descriptors(self) -> list[int]: ...

    @abstractmethod
    def _read_bytes(self) -> bytes:
        """Return the available bytes, without blocking."""

    @abstractmethod
    def _write_bytes(self, data: bytes) -> None: ...


class PtyEmulatorTransport(EmulatorTransport):
    """A pseudo-terminal with a stable name, `symlink_path`, like the udev name of a USB adapter."""

    def __init__(self, emulator: Emulator, symlink_path: Path) -> None:
        super().__init__(emulator)
        self._symlink_path = symlink_path
        self.port = str(symlink_path)

    @override
    def _open_port(self) -> None:
        # Keep the client's end open here too. Otherwise the terminal hangs up whenever a client closes it.
        self._device_descriptor, self._client_descriptor = os.openpty()
        try:
            tty.setraw(self._client_descriptor)
            os.set_blocking(self._device_descriptor, False)
            if self._symlink_path.is_symlink():
                self._symlink_path.unlink()
            self._symlink_path.symlink_to(os.ttyname(self._client_descriptor))
        except OSError:
            os.close(self._device_descriptor)
            os.close(self._client_descriptor)
            raise

    @override
    def _close_port(self) -> None:
        self._symlink_path.unlink(missing_ok=True)
        os.close(self._device_descriptor)
        os.close(self._client_descriptor)

    @override
    def _list_descriptors(self) -> list[int]:
        return [self._device_descriptor]

    @override
    def _read_bytes(self) -> bytes:
        try:
            return os.read(self._device_descriptor, 4096)
        except BlockingIOError:
            return b""
        finally:
            self._toggle_termios_flags()

    @override
    def _write_bytes(self, data: bytes) -> None:
        os.write(self._device_descriptor, data)

    def _toggle_termios_flags(self) -> None:
        """Let clients configure 7E1, which libc rejects on a pseudo-terminal unless another setting changes too.

        Clients always set CLOCAL, which has no effect here, so clear it again. Toggle HUPCL, which has none either, so
        that a client in the middle of its call still detects a change.
        """
        settings = termios.tcgetattr(self._client_descriptor)
        if settings[tty.CFLAG] & termios.CLOCAL:
            settings[tty.CFLAG] ^= termios.CLOCAL | termios.HUPCL
            termios.tcsetattr(self._client_descriptor, termios.TCSANOW, settings)


class TcpEmulatorTransport(EmulatorTransport):
    """A serial-to-Ethernet adapter. `port` is set on entry, and a new client replaces the previous one."""

    def __init__(self, emulator: Emulator) -> None:
        super().__init__(emulator)
        self._port_number = 0
        self._client: socket.socket | None = None

    @override
    def _open_port(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", self._port_number))
        self._listener.setblocking(False)
        self._port_number = self._listener.getsockname()[1]
        self.port = f"socket://127.0.0.1:{self._port_number}"

    @override
    def _close_port(self) -> None:
        self._close_client()
        # Without a shutdown, the port stays bound until the serving thread's poll returns.
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @override
    def _list_descriptors(self) -> list[int]:
        return [endpoint.fileno() for endpoint in (self._listener, self._client) if endpoint]

    @override
    def _read_bytes(self) -> bytes:
        # Drain the current client before accepting another, because its final request is often a stop command.
        if self._client:
            with suppress(BlockingIOError):
                with suppress(ConnectionError):
                    if data := self._client.recv(4096):
                        return data
                self._close_client()
        with suppress(BlockingIOError, ConnectionError):
            client, _ = self._listener.accept()
            self._close_client()
            self._client = client
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return b""

    @override
    def _write_bytes(self, data: bytes) -> None:
        if self._client:
            self._client.send(data)

    def _close_client(self) -> None:
        if self._client:
            self._client.close()
            self._client = None
