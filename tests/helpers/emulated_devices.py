"""Emulators paired with the driver options that match them, and an emulator that replays a transcript."""

import time
from collections.abc import Callable
from typing import NamedTuple

from meltline_simulators.emulators.abakus import AbakusEmulator
from meltline_simulators.emulators.cavro import CavroEmulator
from meltline_simulators.emulators.dimetix import DimetixEmulator
from meltline_simulators.emulators.ismatec import IpcEmulator, RegloIccEmulator
from meltline_simulators.emulators.new_era import Ne1000Emulator
from meltline_simulators.emulators.qsb import QsbEmulator
from meltline_simulators.emulators.sensirion import Scc1Emulator


class PumpCase(NamedTuple):
    """A pump emulator's factory, and the options for its driver."""

    create_emulator: Callable
    options: dict


class SensorCase(NamedTuple):
    """A sensor's driver and emulator, and the value that one of its channels must have."""

    driver_name: str
    create_emulator: Callable
    options: dict
    channel: str
    expected_value: float


def read_accelerated_clock():
    """Return a monotonic time in seconds that runs 20 times as fast as real time."""
    return 20 * time.monotonic()


def create_counting_abakus(**options):
    """Return an emulated Abakus particle counter that adds 7 and 3 to its first two size bins on each connection."""
    emulator = AbakusEmulator(**options)
    original_receive_bytes = emulator.receive_bytes

    def receive_bytes(request):
        replies = original_receive_bytes(request)
        if b"C0010" in request:  # `connect` sends this query after it has started the counter.
            emulator.add_particles([7, 3])
        return replies

    emulator.receive_bytes = receive_bytes
    return emulator


PUMP_CASES = {
    "ismatec-icc": PumpCase(RegloIccEmulator, {}),
    "ismatec-ipc": PumpCase(IpcEmulator, {}),
    "ne1000": PumpCase(Ne1000Emulator, {"bore_mm": 14.43}),
    "cavro": PumpCase(lambda: CavroEmulator(syringe_ml=5, clock=read_accelerated_clock), {"syringe_ml": 5}),
}
SENSOR_CASES = [
    SensorCase(
        "sensirion", lambda: Scc1Emulator("sf06", lambda: 1.7, clock=read_accelerated_clock), {}, "flow_ml_min", 1.7
    ),
    SensorCase(
        "sensirion",
        lambda: Scc1Emulator("sf04", lambda: -0.025, counts_per_ml_min=5000, clock=read_accelerated_clock),
        {"family": "sf04", "counts_per_ml_min": 5000},
        "flow_ml_min",
        -0.025,
    ),
    SensorCase("abakus", create_counting_abakus, {}, "size_1.3_um_total", 3),
    SensorCase("abakus", lambda: create_counting_abakus(remote_command="C0000"), {}, "all_total", 10),
    SensorCase("dimetix", lambda: DimetixEmulator(lambda: 810.4), {}, "position_counts", 8104),
    SensorCase("qsb", lambda: QsbEmulator(lambda: 0), {}, "position_counts", 0),
]


class ScriptedEmulator:
    """An emulator that expects the given (request, reply) pairs in order, and is silent after any other request."""

    def __init__(self, *exchanges):
        self.pending_exchanges = list(exchanges)
        self.unmatched_bytes = b""

    def receive_bytes(self, chunk):
        """Return the next reply if `chunk` completes the next expected request."""
        self.unmatched_bytes += chunk
        if not self.pending_exchanges:
            return []
        expected_request, reply = self.pending_exchanges[0]
        if self.unmatched_bytes != expected_request:
            return []
        del self.pending_exchanges[0]
        self.unmatched_bytes = b""
        return [reply]

    def poll_unsolicited(self):
        """Return no messages."""
        return []
