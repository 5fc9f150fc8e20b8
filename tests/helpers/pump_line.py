"""A minimal melt line of two emulated pumps without watchdogs, which keep running until they get a stop command."""

import contextlib

from meltline.melt_line.command_socket import LineNotRunningError, send_command
from meltline.melt_line.commands import StateCommand, StatusCommand
from meltline_simulators.emulators.ismatec import IpcEmulator, RegloIccEmulator
from meltline_simulators.emulators.transport import PtyEmulatorTransport
from tests.helpers.commands import start_command
from tests.helpers.polling import wait_until
from tests.helpers.ports import find_free_port

PUMP_LINE_SETTINGS = """
[line]
folder = "output"

[devices.first]
driver = "ismatec-icc"
port = "first"
channel = 2

[devices.second]
driver = "ismatec-ipc"
port = "second"

[states]
prime = { pumps = { first = 2.4, second = 1.5 } }
sample = { pumps = { first = 2.4, second = 1.5 } }

[alarms]
low_disk_mb = 0
"""


class PumpLine:
    """The settings file, output directory and pump emulators of the line in `directory`."""

    def __init__(self, directory, transports):
        self.directory = directory
        self.transports = transports
        self.settings_path = directory / "line.toml"
        self.output_directory = directory / "output"
        self.settings_path.write_text(PUMP_LINE_SETTINGS)
        self.url = ""

    def get_running_pumps(self):
        """Return the names of the pumps whose emulator has a flow."""
        flows_ml_min = {
            "first": self.transports["first"].emulator.get_flow_ml_min(2),
            "second": self.transports["second"].emulator.get_flow_ml_min(),
        }
        return {name for name, flow_ml_min in flows_ml_min.items() if flow_ml_min}

    def start_pumps_at_keypad(self):
        """Start both emulators directly, without any traffic on their ports."""
        with self.transports["first"].lock, self.transports["second"].lock:
            self.transports["first"].emulator.receive_bytes(b"1~1\r2M\r2f2400+0\r2H\r")
            self.transports["second"].emulator.receive_bytes(b"1L\r1S00200\r1H\r")
        assert self.get_running_pumps() == {"first", "second"}

    def start_priming(self):
        """Enter the state `prime`, and wait until both pumps run and have confirmed it."""
        send_command(self.output_directory, StateCommand(state="prime"))
        wait_until(lambda: len(self.get_running_pumps()) == 2 and not self.get_status()["unconfirmed_pumps"])

    def get_status(self):
        """Return the status as JSON, or None if the line does not respond."""
        with contextlib.suppress(LineNotRunningError):
            return send_command(self.output_directory, StatusCommand()).to_json()
        return None

    def get_alarm_texts(self):
        """Return the texts of all active alarms as one string, which is empty if the line does not respond."""
        status = self.get_status()
        if status is None:
            return ""
        return " ".join(alarm["text"] for alarm in status["alarms"])

    def read_log(self):
        """Return the text of the line's log file."""
        return (self.output_directory / "meltline.log").read_text()

    @contextlib.contextmanager
    def start_service(self, *arguments, with_dashboard=False, environment=None):
        """Yield the process of `meltline run` once it records. It leads its own process group, as under a shell."""
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments += ("--port", port) if with_dashboard else ("--no-dashboard",)
        with start_command("run", self.settings_path, *arguments, process_group=0, env=environment) as process:

            def is_recording():
                assert process.poll() is None, process.stderr.read()
                return any(self.output_directory.glob("*.h5")) and self.get_status()

            wait_until(is_recording)
            yield process


@contextlib.contextmanager
def create_pump_line(directory):
    """Start the two emulators on pseudo-terminals in `directory`, and yield their `PumpLine`."""
    with (
        PtyEmulatorTransport(RegloIccEmulator(), directory / "first") as first_transport,
        PtyEmulatorTransport(IpcEmulator(), directory / "second") as second_transport,
    ):
        yield PumpLine(directory, {"first": first_transport, "second": second_transport})
