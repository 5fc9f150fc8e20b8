"""The exact bytes that each driver sends, checked against literal transcripts that no emulator logic affects."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.helpers.emulated_devices import ScriptedEmulator

pytestmark = pytest.mark.unit


class Transcript(NamedTuple):
    driver_name: str
    options: dict
    call_driver: Callable
    """Called with the driver after `connect`."""
    expected_result: object
    exchanges: list[tuple[bytes, bytes]]
    """The requests and replies of `connect`, followed by those of `call_driver`."""


def decode_hex_exchange(request_hex, reply_hex):
    return bytes.fromhex(request_hex), bytes.fromhex(reply_hex)


TRANSCRIPTS = [
    Transcript(
        driver_name="ismatec-icc",
        options={"bore_mm": 0.13},
        call_driver=lambda pump: pump.set_flow(0.02),
        expected_result=None,
        exchanges=[
            (b"1~1\r", b"*"),
            (b"1xE0\r", b"*"),
            (b"1xA\r", b"4\r\n"),
            (b"1#\r", b"REGLO ICC 0208 306\r\n"),
            (b"1+\r", b"0.76 mm\r\n"),
            (b"1+0013\r", b"*"),
            (b"1+\r", b"0.13 mm\r\n"),
            (b"1!\r", b"0.138 ml/min\r\n"),
            (b"1M\r", b"^X1|A\r\n*"),
            (b"1f2000-2\r", b"2000E-2\r\n"),
            (b"1J\r", b"*"),
            (b"1H\r", b"*"),
            (b"1E\r", b"+"),
        ],
    ),
    Transcript(
        driver_name="ismatec-ipc",
        options={"direction": "anticlockwise"},
        call_driver=lambda pump: pump.set_flow(10.16),
        expected_result=None,
        exchanges=[
            (b"1#\r", b"IPC 403\r\n"),
            (b"1!\r", b" 23.9 ml/min\r\n"),
            (b"1L\r", b"*"),
            (b"1S00425\r", b"*"),
            (b"1S\r", b"42.5\r\n"),
            (b"1K\r", b"*"),
            (b"1H\r", b"*"),
            (b"1E\r", b"+"),
        ],
    ),
    Transcript(
        driver_name="ne1000",
        options={"bore_mm": 4.699},
        call_driver=lambda pump: pump.is_running(),
        expected_result=False,
        exchanges=[
            decode_hex_exchange("02 09 30 53 41 46 35 09 08 03", "02 09 30 30 41 3F 54 05 40 03"),
            decode_hex_exchange("02 09 30 53 41 46 35 09 08 03", "02 07 30 30 53 AA A6 03"),
            (b"\x02\x080VER\x48\x09\x03", bytes.fromhex("02 07 30 30 53 AA A6 03")),
        ],
    ),
    Transcript(
        driver_name="cavro",
        options={"syringe_ml": 1, "model": "xcalibur"},
        call_driver=lambda pump: pump.set_flow(2),
        expected_result=None,
        exchanges=[
            (b"/1Q\r", b"/0`\x03\r\n"),
            (b"/1Q\r", b"/0`\x03\r\n"),
            (b"/1?\r", b"/0`1500\x03\r\n"),
            (b"/1OV200A0R\r", b"/0`\x03\r\n"),
            (b"/1Q\r", b"/0@\x03\r\n"),
        ],
    ),
    Transcript(
        driver_name="vici",
        options={},
        call_driver=lambda valve: valve.read(),
        expected_result={"port": 4},
        exchanges=[(b"CP\r", b"\0Position is  = 4\r"), (b"NP\r", b"NP = 10\r"), (b"CP\r", b"CP04\r")],
    ),
    Transcript(
        driver_name="sensirion",
        options={"family": "sf04", "counts_per_ml_min": 5000},
        call_driver=lambda meter: meter.read(),
        expected_result=pytest.approx({"flow_ml_min": 0.025}),
        exchanges=[
            decode_hex_exchange("7E 00 34 00 CB 7E", "7E 00 34 00 00 CB 7E"),
            decode_hex_exchange("7E 00 24 01 00 DA 7E", "7E 00 24 00 00 DB 7E"),
            decode_hex_exchange("7E 00 24 00 DB 7E", "7E 00 24 00 01 00 DA 7E"),
            decode_hex_exchange("7E 00 33 02 00 64 66 7E", "7E 00 33 00 00 CC 7E"),
            decode_hex_exchange("7E 00 35 01 00 C9 7E", "7E 00 35 00 02 00 7D 5D 4B 7E"),
        ],
    ),
    Transcript(
        driver_name="abakus",
        options={},
        call_driver=lambda counter: counter.read(),
        expected_result={"size_1_um_total": 143, "size_1.3_um_total": 2, "all_total": 145, "laser_mv": 5307},
        exchanges=[
            (b"C0001\r", b"C0001\x06"),
            (b"C0005\r", b"C0005\x06"),
            (b"C0010\r", b"C0010 00000001\x06"),
            (b"X0003\r", b"X0003 A.2.96 06/11/01\x06"),
            (b"C0012\r", b"C0012 00000010 00000143 00000013 00000002\x06"),
            (b"U0004\r", b"U0004 00005307\x06"),
        ],
    ),
    Transcript(
        driver_name="dimetix",
        options={},
        call_driver=lambda laser: laser.read(),
        expected_result={"position_counts": 8104},
        exchanges=[(b"s0c\r\n", b"g0?\r\n"), (b"s0g\r\n", b"g0g+00008104\r\n")],
    ),
    Transcript(
        driver_name="qsb",
        options={},
        call_driver=lambda encoder: encoder.read(),
        expected_result={"position_counts": 0x6E51},
        exchanges=[
            (b"W150F\r\n", b"QSB-D  0E!\r\nw 15 0000000F 00000200 !\r\n"),
            (b"W0303\r\n", b"w 03 00000003 00000201 !\r\n"),
            (b"R14\r\n", b"r 14 00001028 00000202 !\r\n"),
            (b"R0E\r\n", b"r 0E 00006E51 00000400 !\r\n"),
            (b"R03\r\n", b"r 03 00000003 00000401 !\r\n"),
        ],
    ),
]


@pytest.mark.parametrize("transcript", TRANSCRIPTS, ids=lambda transcript: transcript.driver_name)
def test_driver_sends_exact_requests_of_transcript(connect_driver, transcript):
    emulator = ScriptedEmulator(*transcript.exchanges)
    driver, _ = connect_driver(transcript.driver_name, emulator, **transcript.options)
    assert transcript.call_driver(driver) == transcript.expected_result
    assert emulator.pending_exchanges == []
    assert emulator.unmatched_bytes == b""
