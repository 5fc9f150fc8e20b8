"""`meltline source` reads input on another computer, and sends it to a melt line with ZeroMQ's CURVE encryption.

Here both run on one computer, and connect on the loopback interface.
"""

import shutil
import socket
import time

import pytest

from meltline.remote.curve_keys import SOURCE_KEYS_DIRECTORY_NAME
from tests.helpers.commands import list_child_processes, run_command, start_command, stop_command
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until
from tests.helpers.simulated_flowcam import simulate_run


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def generate_source_keys(keys_directory):
    assert run_command("keys", keys_directory).returncode == 0
    return keys_directory / SOURCE_KEYS_DIRECTORY_NAME


@pytest.mark.slow
def test_remote_source_needs_authorised_key_and_loses_no_particle(record_run, run_directory, tmp_path):
    address = find_free_address()
    input_directory = run_directory.parent
    line_directory = tmp_path / "lab"
    line_directory.mkdir()
    authorised_keys = generate_source_keys(line_directory / "keys")
    unauthorised_keys = generate_source_keys(tmp_path / "unauthorised")
    shutil.copy(authorised_keys / "daemon.key", unauthorised_keys)
    settings_path = line_directory / "line.toml"
    settings_path.write_text(f'flowcam.listen = "{address}"\ntubes.flowcam = []')

    def start_source(keys_directory):
        return start_command("source", input_directory, "--to", address, "--keys", keys_directory)

    with start_line(settings_path) as line:

        def has_all_particles():
            return line.open_latest_run().summary()["particles"] == len(record_run(input_directory).particles)

        with start_source(unauthorised_keys) as unauthorised_source:
            assert "does not accept this key" in unauthorised_source.stderr.readline()
            time.sleep(0.5)
            assert line.open_latest_run().summary()["items"]["seen"] == 0
        with start_source(authorised_keys):
            wait_until(has_all_particles)
            list_child_processes(line.process, "recorder")[0].kill()
            simulate_run(input_directory / "raw", 30, "frames", seed=1)
            wait_until(has_all_particles)
        simulate_run(input_directory / "later", 30, seed=2)
        with start_source(authorised_keys):
            wait_until(has_all_particles)
            stop_command(line.process)
    expected_ids = record_run(input_directory).particles.particle_id.tolist()
    assert line.open_latest_run().particles.particle_id.tolist() == expected_ids
