"""A network that the CUDA server runs. Importing this module does not load CUDA."""

import threading
import time
from multiprocessing.connection import Client
from pathlib import Path

from meltline_core.io.message_codec import Message
from meltline_core.types import Columns
from meltline_models.cuda.connection import receive_message, send_message
from meltline_models.execution_providers import CudaError

_SERVER_START_TIMEOUT_S = 60.0
_POLL_INTERVAL_S = 0.01


class RemoteNetwork:
    """The same interface as `CudaNetwork`. The constructor does not wait for the server to load the file."""

    def __init__(self, path: Path, socket_path: str) -> None:
        deadline_s = time.monotonic() + _SERVER_START_TIMEOUT_S
        while not Path(socket_path).exists() and time.monotonic() < deadline_s:
            time.sleep(_POLL_INTERVAL_S)
        self._connection = Client(socket_path, "AF_UNIX")
        self._lock = threading.RLock()
        self._load_reply: Message | None = None
        send_message(self._connection, Message("load", {"path": str(path.absolute())}))

    @property
    def is_exact(self) -> bool:
        """Whether its outputs equal the CPU's, bit for bit. It waits for the server to load the file."""
        return bool(self._wait_until_loaded().fields["is_exact"])

    def is_loaded(self) -> bool:
        """Return whether the server has answered the request to load the file."""
        with self._lock:
            return self._load_reply is not None or self._connection.poll()

    def run(self, inputs: Columns, can_batch: bool) -> Columns:
        """Return all outputs by name. With `can_batch`, the rows may share a batch with other clients' rows."""
        with self._lock:
            self._wait_until_loaded()
            send_message(self._connection, Message("run", {"can_batch": can_batch}, inputs))
            # The received arrays are read-only.
            return {name: values.copy() for name, values in self._receive_reply().arrays.items()}

    def _wait_until_loaded(self) -> Message:
        with self._lock:
            if self._load_reply is None:
                self._load_reply = self._receive_reply()
            return self._load_reply

    def _receive_reply(self) -> Message:
        try:
            reply = receive_message(self._connection)
        except EOFError as error:
            raise CudaError("the process that ran it has exited") from error
        if reply.kind == "failed":
            raise CudaError(reply.fields["cause"])
        return reply
