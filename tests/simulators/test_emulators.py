"""Test each emulator against its protocol's literal bytes, and the transports that serve emulators."""

import os
import random
import threading
import time

import psutil
import pytest
import serial

from meltline_simulators.emulators.abakus import AbakusEmulator
from meltline_simulators.emulators.cavro import CavroEmulator
from meltline_simulators.emulators.dimetix import DimetixEmulator
from meltline_simulators.emulators.ismatec import IpcEmulator, RegloIccEmulator
from meltline_simulators.emulators.new_era import Ne1000Emulator
from meltline_simulators.emulators.qsb import QsbEmulator
from meltline_simulators.emulators.sensirion import Scc1Emulator
from meltline_simulators.emulators.transport import PtyEmulatorTransport, TcpEmulatorTransport
from meltline_simulators.emulators.vici import ViciEmulator

IDLE = b"/0`\x03\r\n"
BUSY = b"/0@\x03\r\n"
"""IDLE and BUSY are a Cavro pump's status replies without an error."""


class MutableValue:
    """A value that the test sets and an emulator reads: the time, a flow, a distance."""

    def __init__(self, value=0.0):
        self.value = value

    def __call__(self):
        return self.value


@pytest.fixture
def clock():
    return MutableValue()


def assert_replies(emulator, *exchanges):
    """Send each request one byte at a time, because a serial line may split it anywhere, and check its reply."""
    for request, expected in exchanges:
        replies = [reply for byte in request for reply in emulator.receive_bytes(bytes([byte]))]
        assert replies == ([expected] if expected else []), request


def expect_ismatec_success(*requests):
    """Return a (request, reply) pair for each request, with Ismatec's acknowledgement as the reply."""
    return [(request + b"\r", b"*") for request in requests]


def build_basic_mode_exchanges(*exchanges):
    """Return the (request, reply) pairs with the framing of the NE-1000's Basic mode, at address 0."""
    return [(request + b"\r", b"\x0200" + reply + b"\x03") for request, reply in exchanges]


def test_reglo_icc_transcript(clock):
    pump = RegloIccEmulator(clock=clock)
    assert_replies(
        pump, (b"1~\r", b"0\r\n"), (b"2H\r", None), (b"1xA\r\n", b"4\r\n"), (b"1x!\r", b"2\r\n"), (b"1Z\r", b"#")
    )
    assert_replies(pump, *expect_ismatec_success(b"1~1", b"2M", b"2K", b"2+0013", b"2S002400", b"2xT00000300"))
    assert_replies(pump, (b"2+\r", b"0.13 mm\r\n"), (b"2?\r", b"0.110 ml/min\r\n"), (b"1?\r", b"3.600 ml/min\r\n"))
    assert_replies(pump, (b"2S\r", b"24.00\r\n"), (b"2xT\r", b"300\r\n"), (b"2xD\r", b"K\r\n"), (b"2xM\r", b"M\r\n"))
    assert_replies(
        pump, (b"2f1500+0\r", b"1500E+0\r\n"), (b"2H\r", b"-"), (b"2xe\r", b"R 1100E-1\r\n"), (b"2+0077\r", b"#")
    )
    assert_replies(pump, (b"2f2000-2\r", b"2000E-2\r\n"), (b"2f\r", b"2000E-2\r\n"), (b"2H\r", b"*"), (b"1E\r", b"+"))
    assert (pump.get_flow_ml_min(1), pump.get_flow_ml_min(2)) == (0, -0.02)
    assert_replies(pump, (b"0I\r", b"*"), (b"1E\r", b"-"), (b"10\r", b"*"), (b"1~\r", b"0\r\n"))


def test_reglo_icc_defaults_to_shared_addressing_and_rpm_setpoint(clock):
    pump = RegloIccEmulator(clock=clock)
    assert_replies(
        pump, (b"1f1000+0\r", b"1000E+0\r\n"), *expect_ismatec_success(b"1S005000", b"1N", b"1xT00000300", b"1H")
    )
    assert [pump.get_flow_ml_min(channel) for channel in (1, 4)] == [1.8, 1.8]
    pump.press_stop()
    assert (pump.get_flow_ml_min(), pump.poll_unsolicited()) == (0, [])


def test_reglo_icc_sends_status_and_stop_events(clock):
    pump = RegloIccEmulator(clock=clock)
    assert_replies(
        pump,
        *expect_ismatec_success(b"1~1", b"1xE1", b"1M", b"1N", b"1xT00000300"),
        (b"1f1440+0\r", b"1440E+0\r\n"),
        *expect_ismatec_success(b"1H"),
    )
    clock.value = 5
    assert pump.poll_unsolicited() == [b"^U1|A|0000000025|0000000120|0001\r\n"]
    clock.value = 30
    assert (pump.get_flow_ml_min(), pump.poll_unsolicited()) == (0, [b"^X1|A\r\n"])
    assert_replies(pump, *expect_ismatec_success(b"1H", b"1I", b"1H"))
    pump.press_stop()
    assert pump.poll_unsolicited() == [b"^X1|1\r\n"]


@pytest.mark.parametrize("renews_timer", [False, True])
@pytest.mark.parametrize(
    ("emulator_class", "duration_command"), [(RegloIccEmulator, b"1xT00000300"), (IpcEmulator, b"1V0300")]
)
def test_second_start_restarts_ismatec_timer_only_with_renews_timer(
    clock, emulator_class, duration_command, renews_timer
):
    pump = emulator_class(renews_timer=renews_timer, clock=clock)
    assert_replies(pump, *expect_ismatec_success(b"1N", duration_command, b"1H"))
    clock.value = 20
    assert_replies(pump, *expect_ismatec_success(b"1H"))
    clock.value = 40
    assert (pump.get_flow_ml_min() > 0) == renews_timer


def test_ipc_transcript(clock):
    pump = IpcEmulator(23.9, clock=clock)
    assert_replies(
        pump, (b"1#\r", b"IPC 403\r\n"), (b"1(\r", b"0403\r\n"), (b"1!\r", b"23.9 ml/min\r\n"), (b"2H\r", None)
    )
    assert_replies(
        pump,
        (b"1f2000-2\r", b"#"),
        (b"1S002400\r", b"#"),
        *expect_ismatec_success(b"1S00425", b"1+0076", b"1VM045", b"1K", b"1H"),
    )
    assert_replies(pump, (b"1S\r", b"42.5\r\n"), (b"1E\r", b"+"))
    assert pump.get_flow_ml_min() == pytest.approx(-10.1575)
    clock.value = 30
    pump.simulate_overload()
    assert_replies(pump, (b"1E\r", b"#"), (b"1H\r", b"#"), (b"1-\r", b"*"), (b"1E\r", b"-"), (b"1:\r", b"5.079 ml\r\n"))


def test_ne1000_basic_transcript(clock):
    pump = Ne1000Emulator(clock=clock)
    assert_replies(
        pump,
        *build_basic_mode_exchanges((b"0RUN", b"A?R"), (b"0", b"S"), (b"0VER", b"SNE1000V3.923"), (b"0XYZ", b"S?")),
        (b"1\r", None),
    )
    settings = (b"0PHN2", b"0FUNSTP", b"0PHN1", b"0DIA4.699", b"rat 20.00 um", b"0VOL500.0", b"0DIRINF")
    assert_replies(
        pump, *build_basic_mode_exchanges(*((request, b"S") for request in settings), (b"0RAT", b"S20.00UM"))
    )
    assert_replies(
        pump, *build_basic_mode_exchanges((b"0RAT1MM", b"S?OOR"), (b"0RAT20.000UM", b"S?OOR"), (b"0RUN", b"I"))
    )
    assert_replies(pump, *build_basic_mode_exchanges((b"0RAT20UH", b"I?NA"), (b"0DIRWDR", b"I?NA")))
    clock.value = 37.5
    assert pump.get_flow_ml_min() == 0.02
    assert_replies(pump, *build_basic_mode_exchanges((b"0STP", b"P"), (b"0STP", b"S"), (b"0DIS", b"SI12.50W0.000UL")))
    assert_replies(
        pump,
        *build_basic_mode_exchanges((b"0VOL1000", b"S"), (b"0VOL", b"S1000.UL"), (b"0DIRWDR", b"S"), (b"0RUN", b"W")),
    )
    assert pump.get_flow_ml_min() == -0.02
    clock.value += 4000
    assert pump.get_flow_ml_min() == 0
    assert_replies(pump, *build_basic_mode_exchanges((b"0DIS", b"SI12.50W1000.UL"), (b"0RUN", b"W"), (b"0RAT30", b"W")))
    pump.simulate_stall()
    assert_replies(pump, *build_basic_mode_exchanges((b"0", b"A?S"), (b"0RAT", b"P30.00UM")))
    pump.simulate_power_cycle()
    assert_replies(pump, *build_basic_mode_exchanges((b"0", b"A?R"), (b"0RAT", b"S20.00UM")))


def test_ne1000_safe_transcript(clock):
    pump = Ne1000Emulator(clock=clock)
    heartbeat = bytes.fromhex("02 05 30 36 53 03")
    stopped_reply = bytes.fromhex("02 07 30 30 53 AA A6 03")
    timeout_alarm = bytes.fromhex("02 09 30 30 41 3F 54 05 40 03")
    assert_replies(
        pump,
        (bytes.fromhex("02 09 30 53 41 46 30 59 AD 03"), b"\x0200A?R\x03"),
        *build_basic_mode_exchanges((b"0RUN", b"I")),
    )
    assert pump.receive_bytes(bytes.fromhex("02 09 30 53 41 46 35 09 08 03"))[0][:5] == b"\x02\x0700I"
    clock.value = 4
    pump.receive_bytes(heartbeat)
    clock.value = 8
    assert_replies(pump, (b"0STP\r", None))
    assert b"?COM" in pump.receive_bytes(bytes.fromhex("02 05 30 36 54 03"))[0]
    assert pump.get_flow_ml_min() == 1
    clock.value = 9
    assert (pump.get_flow_ml_min(), pump.poll_unsolicited(), pump.poll_unsolicited()) == (0, [timeout_alarm], [])
    assert_replies(pump, (heartbeat, timeout_alarm), (heartbeat[:3], None))
    clock.value = 10
    assert_replies(pump, (heartbeat, stopped_reply))
    pump.simulate_power_cycle()
    clock.value = 100
    assert [alarm[2:-3] for alarm in pump.poll_unsolicited() + pump.receive_bytes(heartbeat)] == [b"00A?R"] * 2
    assert_replies(pump, (bytes.fromhex("02 08 53 41 46 30 55 43 03"), b"\x0200S\x03"))


def test_cavro_executes_command_sequence_over_time(clock):
    pump = CavroEmulator(clock=clock)
    assert_replies(pump, (b"/1ZR\r", IDLE), (b"/1Q\r", BUSY), (b"/2Q\r", None))
    clock.value = 1
    assert_replies(pump, (b"/1IV200A3000R\r", IDLE))
    clock.value = 16.25
    assert (pump.valve, pump.get_flow_ml_min()) == ("i", pytest.approx(-2))
    assert_replies(pump, (b"/1?\r", b"/0@1500\x03\r\n"), (b"/1A0R\r", b"/0O\x03\r\n"), (b"/1V100R\r", BUSY))
    assert pump.get_flow_ml_min() == pytest.approx(-1)
    clock.value = 46.25
    assert_replies(pump, (b"/1?\r", b"/0`3000\x03\r\n"), (b"/1OD3000\r", IDLE), (b"/1Q\r", IDLE), (b"/1R\r", IDLE))
    clock.value = 76.5
    assert (pump.valve, pump.get_flow_ml_min()) == ("o", pytest.approx(1))
    assert_replies(
        pump, (b"/_T\r", None), (b"/1?\r", b"/0`1500\x03\r\n"), (b"/1N1R\r", IDLE), (b"/1?\r", b"/0`12000\x03\r\n")
    )


def test_cavro_reports_error_codes(clock):
    def assert_framed_replies(*exchanges):
        assert_replies(pump, *((b"/1" + request + b"\r", b"/0" + reply + b"\x03\r\n") for request, reply in exchanges))

    pump = CavroEmulator(clock=clock)
    assert_framed_replies((b"?19", b"`0"), (b"A10R", b"g"), (b"Q", b"g"), (b"ZBR", b"`"))
    clock.value = 1
    assert_framed_replies(
        (b"?6", b"`b"), (b"A10R", b"k"), (b"tR", b"b"), (b"IA3001R", b"c"), (b"V4R", b"c"), (b"Q", b"`")
    )
    assert_framed_replies((b"IA3000R", b"`"))
    clock.value = 2
    pump.simulate_overload()
    assert pump.get_flow_ml_min() == 0
    assert_framed_replies((b"Q", b"i"), (b"A0R", b"i"), (b"ZR", b"`"), (b"Q", b"@"))


@pytest.mark.parametrize(
    ("options", "move", "query", "reply_before", "reply_after"),
    [
        ({}, b"GOB\r", b"CP\r", b"CPA\r", b"CPB\r"),
        ({"long_replies": True}, b"CC\r", b"CP\r", b'Position is "A"\r', b'Position is "B"\r'),
        ({"position_count": 10}, b"GO04\r", b"CP\r", b"CP01\r", b"CP04\r"),
        ({"position_count": 10, "long_replies": True}, b"CW4\r", b"CP\r", b"Position is  = 1\r", b"Position is  = 4\r"),
        ({"device_id": "3"}, b"3TO\r", b"3CP\r", b"3CPA\r", b"3CPB\r"),
    ],
)
def test_vici_move_has_no_reply_and_completes_after_delay(clock, options, move, query, reply_before, reply_after):
    valve = ViciEmulator(**options, clock=clock)
    assert_replies(valve, (move, None), (query, reply_before), (b"7CP\r", None))
    clock.value = 1
    assert_replies(valve, (query, reply_after))
    assert valve.poll_unsolicited() == []


def test_vici_reports_moves_and_jams(clock):
    assert_replies(
        ViciEmulator(10), (b"NP\r", b"NP10\r"), (b"GO11\r", b"Bad command\r"), (b"LG1\r", None), (b"NP\r", b"NP = 10\r")
    )
    valve = ViciEmulator(echoes_moves=False, clock=clock)
    assert_replies(valve, (b"DT2000\r", None), (b"IFM1\r", b"IFM1\r"), (b"TT\r", None))
    clock.value = 1
    assert (valve.position, valve.poll_unsolicited()) == ("B", [])
    clock.value = 3
    assert valve.poll_unsolicited() == [b"CPA\r"]
    valve.simulate_jam()
    assert_replies(valve, (b"GOB\r", None))
    clock.value = 4
    assert (valve.position, valve.poll_unsolicited()) == ("A", [b"CPA\r"])


def test_sf04_replies_match_captured_frames(clock):
    flow = MutableValue(0.025)
    read_request = bytes.fromhex("7E 00 35 01 00 C9 7E")
    meter = Scc1Emulator("sf04", flow, counts_per_ml_min=5000, clock=clock)
    assert_replies(meter, (read_request, bytes.fromhex("7E 00 35 00 00 CA 7E")))
    assert_replies(meter, (bytes.fromhex("7E 00 33 02 00 64 66 7E"), bytes.fromhex("7E 00 33 00 00 CC 7E")))
    clock.value = 0.15
    assert_replies(meter, (read_request, bytes.fromhex("7E 00 35 00 02 00 7D 5D 4B 7E")))
    clock.value = 0.25
    flow.value = 0.0252
    assert_replies(meter, (read_request, bytes.fromhex("7E 00 35 00 02 00 7D 5E 4A 7E")))


def test_sf06_transcript(clock):
    def assert_framed_replies(*exchanges):
        assert_replies(
            meter,
            *(
                (bytes.fromhex(f"7E 00 {request} 7E"), bytes.fromhex(f"7E 00 {reply} 7E"))
                for request, reply in exchanges
            ),
        )

    meter = Scc1Emulator("sf06", lambda: -1, lambda: True, clock=clock)
    assert_framed_replies(("24 01 03 D7", "24 00 00 DB"), ("53 02 36 08 6C", "53 00 06 01 F4 08 45 00 00 64"))
    assert_framed_replies(("33 04 00 64 36 08 26", "33 00 00 CC"))
    clock.value = 0.15
    assert_framed_replies(("35 01 03 C6", "35 00 06 FE 0C 0F A0 00 01 0A"))
    assert_framed_replies(("36 01 03 C5", "36 00 0E 00 00 00 00 00 00 00 03 FE 0C 0F A0 00 01 FE"))
    assert_framed_replies(("34 00 CB", "34 00 00 CB"), ("35 01 03 C6", "35 00 00 CA"))
    assert_framed_replies(
        ("34 00 CC", "34 05 00 C6"), ("7D 31 00 EE", "7D 31 02 00 EC"), ("33 02 00 64 66", "33 01 00 CB")
    )


@pytest.mark.parametrize(("enter_command", "leave_command"), [(b"C0001", b"C0000"), (b"C0000", b"C0001")])
def test_abakus_transcript(enter_command, leave_command):
    counter = AbakusEmulator(enter_command.decode())
    assert_replies(
        counter,
        (leave_command + b"\r", leave_command + b"\x06"),
        (b"C0005\r", b"C0005\x15"),
        (b"C0099\r", b"C0099\x15"),
    )
    assert counter.receive_bytes(enter_command + b"\r")[0].endswith(b"\x06")
    assert_replies(counter, (b"C0005\r", b"C0005\x06"), (b"U0004\n", b"U0004 00005307\x06"))
    counter.add_particles([100, 2])
    counter.add_particles([43])
    assert_replies(counter, (b"C0006\r", b"C0006\x06"), (b"C0010\r", b"C0010 00000001\x06"))
    counter.add_particles([1])
    (reply,) = counter.receive_bytes(b"C12\r\n")
    assert reply.startswith(b"C0012 00000010 00000143 00000013 00000002 ")
    assert len(reply) == 582
    assert_replies(counter, (b"C0009\r", b"C0009\x06"))
    assert counter.receive_bytes(b"C0012\r")[0].startswith(b"C0012 00000010 00000000 ")
    counter.simulate_power_cycle()
    assert_replies(counter, (b"C0012\r", b"C0012\x15"))


def test_dimetix_transcript(clock):
    def assert_framed_replies(*exchanges):
        assert_replies(laser, *((b"s0" + request + b"\r\n", b"g0" + reply + b"\r\n") for request, reply in exchanges))

    distance = MutableValue(810.4)
    laser = DimetixEmulator(distance, clock=clock)
    assert_framed_replies(
        (b"g", b"g+00008104"), (b"o", b"?"), (b"t", b"t-00000028"), (b"z", b"@E203"), (b"f+5", b"@E211")
    )
    assert_framed_replies((b"f+500", b"f?"), (b"q", b"q+00008104+1"), (b"q", b"q+00008104+0"), (b"g", b"@E212"))
    clock.value = 1
    distance.value = None
    assert_framed_replies((b"q", b"@E255+2"), (b"c", b"?"), (b"q", b"@E210+0"), (b"g", b"@E255"))
    distance.value = 810.4
    assert_replies(laser, (b"s1g\r\n", None), (b"s0h+200\r\n", None))
    assert (laser.poll_unsolicited(), laser.poll_unsolicited()) == ([b"g0h+00008104\r\n"], [])
    laser.simulate_power_cycle()
    clock.value = 2
    assert laser.poll_unsolicited() == [b"g0?\r\n"]


def test_qsb_transcript(clock):
    counts = MutableValue(1001)
    counter = QsbEmulator(counts, clock=clock)
    assert_replies(counter, (b"R0E\r", b"r 0E 00000001 !\r\n"), (b"R7F\n", b"x 7F 00000000 !\r\n"))
    clock.value = 1
    assert_replies(
        counter, (b"W15F\r\n", b"w 15 0000000F 00000200 !\r\n"), (b"W0303\r\n", b"w 03 00000003 00000200 !\r\n")
    )
    assert_replies(
        counter, (b"W092\r\n", b"w 09 00000002 00000200 !\r\n"), (b"W15FF\r\n", b"e 15 00000000 00000200 !\r\n")
    )
    clock.value = 2
    counts.value = 1001 + 0x6E51
    assert_replies(counter, (b"R0E\r\n", b"r 0E 00006E51 00000400 !\r\n"))
    assert counter.receive_bytes(b"W0C200\r\nW0B0\r\nS0E\r\n")[-1] == b"s 0E 00006E51 00000400 !\r\n"
    clock.value = 3
    counts.value = 1000
    assert (counter.poll_unsolicited(), counter.poll_unsolicited()) == ([b"s 0E FFFFFFFF 00000600 !\r\n"], [])
    counter.simulate_power_cycle()
    counts.value = 999
    assert counter.poll_unsolicited() == [b"QSB-D  0E!\r\n"]
    assert_replies(counter, (b"R0E\r", b"r 0E 000001F3 !\r\n"))


@pytest.mark.parametrize(
    ("create_emulator", "prefix", "tokens"),
    [
        (
            lambda clock: RegloIccEmulator(clock=clock),
            b"1",
            b"H xI N O G M P f v S xT xE ~ + xe 0 1 1000+0 0000+0 00000300",
        ),
        (lambda clock: IpcEmulator(clock=clock), b"1", b"H I N O S V VM + : - 0 0300 00425"),
        (lambda clock: Ne1000Emulator(clock=clock), b"0", b"RUN STP PUR RAT VOL DIA DIR DIS PHN WDR UM 0 1 9999 ."),
        (lambda clock: CavroEmulator(clock=clock), b"/1", b"R ZR T Q ? I B A P D V N 0R 1R 300R"),
        (lambda clock: ViciEmulator(clock=clock), b"", b"GO CW TT TO CP IFM LG DT A B 0 1"),
        (lambda clock: Scc1Emulator("sf06", MutableValue(), clock=clock), b"~\0", b"~ } \0 \x01 \x33 \x35 \xca"),
        (lambda clock: AbakusEmulator(), b"C", b"0 1 2 5 12"),
        (lambda clock: DimetixEmulator(MutableValue(), clock=clock), b"s0", b"g q c f+ h h+ 0 500"),
        (lambda clock: QsbEmulator(MutableValue(7), clock=clock), b"", b"R S W W03 W08 W0C 0E 0 F"),
    ],
)
def test_random_requests_raise_no_exception(clock, create_emulator, prefix, tokens):
    emulator = create_emulator(clock)
    rng = random.Random(0)
    for _ in range(2000):
        request = b"".join(rng.choices([*tokens.split(b" "), rng.randbytes(2)], k=rng.randint(1, 3)))
        clock.value += rng.choice([0, 0.1, 10])
        assert all(emulator.receive_bytes(prefix + request + b"\r\n") + emulator.poll_unsolicited())


@pytest.fixture(params=["pty", "tcp"])
def transport(request, tmp_path):
    thread_count = threading.active_count()
    descriptor_count = psutil.Process().num_fds()
    if request.param == "pty":
        transport = PtyEmulatorTransport(IpcEmulator(), tmp_path / "pump")
    else:
        transport = TcpEmulatorTransport(IpcEmulator())
    with transport:
        yield transport
    assert threading.active_count() <= thread_count
    assert psutil.Process().num_fds() <= descriptor_count
    assert not os.path.lexists(tmp_path / "pump")


def send_request(port, request, length):
    port.write(request)
    return port.read(length)


def test_injected_faults_alter_replies(transport):
    with serial.serial_for_url(transport.port, timeout=2) as port:
        transport.late_reply_delay_s = 0.15
        for kind, min_delay_s in ("split", 0.04), ("late", 0.15):
            transport.inject_fault(kind)
            start_s = time.monotonic()
            assert send_request(port, b"1#\r1E\r", 10) == b"IPC 403\r\n-"
            assert time.monotonic() - start_s >= min_delay_s
        transport.inject_fault("garbled", reply_count=2, skip_count=1)
        assert [send_request(port, b"1#\r", 9).isascii() for _ in range(4)] == [True, False, False, True]
        transport.inject_fault("missing")
        assert send_request(port, b"1H\r1E\r", 1) == b"+"
    assert transport.received_bytes.endswith(b"1#\r1H\r1E\r")
    with pytest.raises(ValueError, match="invalid fault kind 'unknown'"):
        transport.inject_fault("unknown")


def test_pump_keeps_running_while_disconnected(transport):
    with serial.serial_for_url(transport.port, timeout=2) as port:
        assert send_request(port, b"1H\r", 1) == b"*"
        transport.disconnect_cable()
        with pytest.raises(serial.SerialException):
            send_request(port, b"1I\r", 1)
    with pytest.raises(serial.SerialException):
        serial.serial_for_url(transport.port)
    assert transport.emulator.get_flow_ml_min() > 0
    transport.connect_cable()
    transport.disconnect_cable()
    transport.connect_cable()
    with serial.serial_for_url(transport.port, timeout=2) as port:
        assert send_request(port, b"1E\r", 1) == b"+"


def test_request_latency_is_below_poll_interval(transport):
    with serial.serial_for_url(transport.port, timeout=2) as port:
        times_s = []
        for _ in range(100):
            start_s = time.monotonic()
            assert send_request(port, b"1E\r", 1) == b"-"
            times_s.append(time.monotonic() - start_s)
    assert sorted(times_s)[50] < 1 / 300


def test_7e1_client_reconnects_and_receives_unsolicited_messages(tmp_path):
    laser = DimetixEmulator(lambda: 810.4)
    with PtyEmulatorTransport(laser, tmp_path / "laser") as transport:
        for _ in range(3):
            with serial.Serial(transport.port, 19200, bytesize=7, parity="E", timeout=2) as port:
                assert send_request(port, b"s0g\r\n", 14) == b"g0g+00008104\r\n"
                with transport.lock:
                    laser.simulate_power_cycle()
                assert port.readline() == b"g0?\r\n"
