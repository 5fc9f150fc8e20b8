"""Fuzzes the parsers of FlowCam lists, FlowCam outlines and serial device replies.

Valid input must round-trip. Corrupt input must give usable values or raise one of meltline's error types.
"""

import contextlib
import itertools
import math
import re
from functools import partial
from typing import override

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meltline_core.errors import DeviceError, InputError, SettingsError
from meltline_core.settings.line import DeviceSettings
from meltline_drivers.flowcam.edg_file import OutlineReader
from meltline_drivers.flowcam.reader import ListReader
from meltline_drivers.flowcam.rows import ListRows
from meltline_drivers.line import new_era
from meltline_drivers.line.device import Pump
from meltline_drivers.line.registry import create_devices
from meltline_drivers.line.serial_connection import SerialConnection
from meltline_imaging.collage import rasterise_edg_outlines
from meltline_simulators.emulators.vici import ViciEmulator
from tests.helpers.emulated_devices import PUMP_CASES, SENSOR_CASES
from tests.helpers.file_corruption import BYTE_EDITS, corrupt_bytes

LIST_HEADER = "017\nnum-fields|5\nid|int32\nabd_diameter|double\ncal_const|double\nsrc_image|int32\ntimestamp|string\n"
FIRST_ROW_TIME_S = 1715875981.25
"""The first timestamp that `format_list` writes, 2024-05-16 16:13:01.250, in seconds since 1970."""

CHAIN_CODE_STEPS = [(1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1)]
"""The (x, y) step of each chain code in an `.edg` file, from 1 to 8."""
OUTLINE_PARTICLE_ID = 7
CROP_ORIGIN_PX = (100, 200)
CROP_SHAPE = (24, 24)

MAX_REPLY_INDEX = 20
LAST_NUMBER_PATTERN = re.compile(rb"[\d.]+(?=[^\d.]*$)")
BOUNDARY_NUMBERS = (b".", b"x", b"0", b"9" * 12, b"9" * 5000)
DEVICE_CASES = [
    *((driver_name, *pump_case) for driver_name, pump_case in PUMP_CASES.items()),
    *(sensor_case[:3] for sensor_case in SENSOR_CASES),
    ("vici", lambda: ViciEmulator(position_count=10), {}),
]
"""Tuples of the driver name, a function that creates its emulator, and the driver's options."""


@pytest.fixture(scope="module")
def temporary_directory(tmp_path_factory):
    """Return a directory for all examples. Hypothesis does not allow function-scoped fixtures such as `tmp_path`."""
    return tmp_path_factory.mktemp("parsers")


def format_list(diameters_um):
    """Return the text of a `.lst` file with a row for each diameter, at intervals of 1 s."""
    rows = (
        f"{row_id}|{diameter_um!r}|0.5|{2 * row_id}|2024-05-16 16:13:{row_id:02}.250\n"
        for row_id, diameter_um in enumerate(diameters_um, 1)
    )
    return LIST_HEADER + "".join(rows)


@given(
    diameters_um=st.lists(st.floats(0.25, 4000, width=32), min_size=1, max_size=9),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    partial_lengths=st.lists(st.integers(0, 600), max_size=5),
)
def test_list_written_in_arbitrary_chunks_gives_each_row_once(
    temporary_directory, diameters_um, line_ending, partial_lengths
):
    content = format_list(diameters_um).replace("\n", line_ending).encode()
    reader = ListReader(temporary_directory / "a.lst")
    row_groups = []
    for length in sorted(partial_lengths):
        reader.path.write_bytes(content[:length])
        row_groups += reader.read_block(is_final=False)
    reader.path.write_bytes(content)
    row_groups += reader.read_block(is_final=True)

    rows = np.concatenate([row_group.particles for row_group in row_groups])
    assert rows["diameter_abd_um"].tolist() == diameters_um
    assert rows["instrument_time_s"].tolist() == [FIRST_ROW_TIME_S + row_index for row_index in range(len(rows))]
    assert not reader.error_messages
    assert not reader.missing_row_count


@settings(max_examples=200)
@given(edits=BYTE_EDITS)
def test_each_row_of_corrupt_list_is_valid_or_has_rejection_reason(temporary_directory, edits):
    reader = ListReader(temporary_directory / "a.lst")
    reader.path.write_bytes(corrupt_bytes(format_list([1.5, 2.25, 30.0]).encode(), edits))
    with contextlib.suppress(InputError):
        row_groups = reader.read_block(is_final=True)
        assert sum(row_group.stop - row_group.start for row_group in row_groups) == reader.row_count
        assert reader.missing_row_count >= 0
        for row_group in row_groups:
            if isinstance(row_group, ListRows):
                assert (row_group.particles["diameter_abd_um"] >= 0).all()
            else:
                assert row_group.reason


def format_outline(points):
    """Return the `.edg` line of the closed contour `points`, an array of (x, y) with shape (N, 2)."""
    steps = np.roll(points, -1, axis=0) - points
    chain_codes = "".join(str(CHAIN_CODE_STEPS.index(tuple(step)) + 1) for step in steps)
    start_x, start_y = points[0]
    return f"{OUTLINE_PARTICLE_ID},{len(chain_codes)},{start_x},{start_y},{chain_codes}\r\n"


def create_mask_and_edg_content(discs):
    """Return the hole-free union of `discs`, each (x, y, radius), and an `.edg` file that contains its outlines."""
    mask = np.zeros(CROP_SHAPE, np.uint8)
    for x, y, radius in discs:
        cv2.circle(mask, (x, y), radius, 1, cv2.FILLED)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    filled_mask = cv2.drawContours(mask, contours, -1, 1, cv2.FILLED)
    outlines = "".join(format_outline(contour[:, 0] + CROP_ORIGIN_PX) for contour in contours)
    previous_outline = f"{OUTLINE_PARTICLE_ID - 1},2,0,0,15\r\n"
    next_outline = f"{OUTLINE_PARTICLE_ID + 1},2,0,0,15\r\n"
    return filled_mask, (previous_outline + outlines + next_outline).encode()


def decode_edg_mask(directory, content):
    """Write `content` to an `.edg` file in `directory`, and return the mask of OUTLINE_PARTICLE_ID."""
    path = directory / "a.edg"
    path.write_bytes(content)
    particle_ids = np.array([OUTLINE_PARTICLE_ID])
    outlines = OutlineReader(path).read_outlines(particle_ids)
    crop_rectangles = np.array([[*CROP_ORIGIN_PX, *CROP_SHAPE]])
    return rasterise_edg_outlines(outlines.tobytes(), particle_ids, crop_rectangles)[0]


@given(discs=st.lists(st.tuples(st.integers(5, 18), st.integers(5, 18), st.integers(1, 5)), min_size=1, max_size=4))
def test_outline_decodes_to_original_mask(temporary_directory, discs):
    expected_mask, content = create_mask_and_edg_content(discs)
    np.testing.assert_equal(decode_edg_mask(temporary_directory, content), expected_mask)


@settings(max_examples=200)
@given(edits=BYTE_EDITS)
def test_corrupt_outline_gives_crop_sized_or_empty_mask(temporary_directory, edits):
    _, content = create_mask_and_edg_content([(9, 9, 3)])
    mask = decode_edg_mask(temporary_directory, corrupt_bytes(content, edits))
    assert mask.shape in (CROP_SHAPE, (0, 0))


class CorruptingConnection(SerialConnection):
    """An in-memory connection to `emulator` that applies `corrupt_reply` to the reply at `corrupt_reply_index`."""

    def __init__(self, emulator, corrupt_reply_index, corrupt_reply):
        super().__init__("test", 9600)
        self._emulator = emulator
        self._corrupt_reply_index = corrupt_reply_index
        self._corrupt_reply = corrupt_reply
        self._reply_indices = itertools.count()
        self._pending_reply = b""

    @override
    def write_request(self, request):
        self._pending_reply = b"".join(self._emulator.receive_bytes(request))

    @override
    def _read_reply(self, parse_reply, timeout_s):
        received = self._pending_reply
        self._pending_reply = b""
        if next(self._reply_indices) == self._corrupt_reply_index:
            received = self._corrupt_reply(received)
        if not received:
            return None, received
        return parse_reply(received), received


def corrupt_ne1000_payload(corrupt_payload, frame):
    """Corrupt the payload of `frame` and recompute its checksum. An invalid checksum would not reach the parser."""
    address = frame[2:4]
    payload = corrupt_payload(frame[4:-3])
    return new_era._encode_frame(address + payload[:200])


def assert_readings_are_finite(driver):
    assert all(map(math.isfinite, driver.read().values()))


@pytest.mark.parametrize(
    ("driver_name", "create_emulator", "options"), DEVICE_CASES, ids=[driver_name for driver_name, *_ in DEVICE_CASES]
)
def test_corrupt_reply_gives_finite_readings_or_meltline_error(driver_name, create_emulator, options):
    (device,) = create_devices({"device": DeviceSettings(driver=driver_name, port="unopened", **options)}).values()

    def check_corrupt_reply(reply_index, corrupt_reply):
        if driver_name == "ne1000":
            corrupt_reply = partial(corrupt_ne1000_payload, corrupt_reply)
        connection = CorruptingConnection(create_emulator(), reply_index, corrupt_reply)
        driver = type(device.driver)(device.options, connection)
        with contextlib.suppress(DeviceError, SettingsError):
            driver.connect()
            assert_readings_are_finite(driver)
            if isinstance(driver, Pump):
                driver.set_flow(0.5)
                assert_readings_are_finite(driver)

    @given(reply_index=st.integers(0, MAX_REPLY_INDEX), edits=BYTE_EDITS)
    def check_random_edits(reply_index, edits):
        check_corrupt_reply(reply_index, partial(corrupt_bytes, edits=edits))

    check_random_edits()
    for reply_index, number in itertools.product(range(MAX_REPLY_INDEX), BOUNDARY_NUMBERS):
        check_corrupt_reply(reply_index, partial(LAST_NUMBER_PATTERN.sub, number))
