"""The CURVE key files that authenticate and encrypt the connection between a remote source and the daemon.

CURVE is ZeroMQ's public-key security mechanism. A remote source reads the input on the instrument's computer.
"""

from pathlib import Path
from typing import NamedTuple

from zmq.auth import create_certificates, load_certificate

from meltline_core.errors import OutputError, SettingsError

ALLOWED_KEYS_DIRECTORY_NAME = "allowed"
"""The subdirectory with the public keys of the sources that the daemon accepts."""
SOURCE_KEYS_DIRECTORY_NAME = "for-the-instrument"
"""The subdirectory that the user copies to the instrument's computer."""


class KeyPair(NamedTuple):
    """The keys in one file. `secret_key` is empty for a public key file."""

    public_key: bytes
    secret_key: bytes


def generate_keys(output_directory: Path) -> None:
    """Create `output_directory`, which must not exist, with one key pair for the daemon and one for a source."""
    allowed_directory = output_directory / ALLOWED_KEYS_DIRECTORY_NAME
    source_directory = output_directory / SOURCE_KEYS_DIRECTORY_NAME
    try:
        output_directory.mkdir(mode=0o700, parents=True)
        allowed_directory.mkdir()
        source_directory.mkdir()
        _write_key_files("daemon", secret_directory=output_directory, public_directory=source_directory)
        _write_key_files("source", secret_directory=source_directory, public_directory=allowed_directory)
    except OSError as error:
        raise OutputError(f"{output_directory} cannot be created: {error.strerror}") from error


def load_key_pair(path: Path) -> KeyPair:
    """Read the key file at `path`. Raise SettingsError if it is missing or invalid."""
    try:
        public_key, secret_key = load_certificate(path)
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"{path} is missing or is not a key; `meltline keys` creates the key files", code="invalid_key_file"
        ) from error
    return KeyPair(public_key, secret_key or b"")


def _write_key_files(name: str, secret_directory: Path, public_directory: Path) -> None:
    public_path, secret_path = map(Path, create_certificates(secret_directory, name))
    public_path.replace(public_directory / public_path.name)
    secret_path.chmod(0o600)
