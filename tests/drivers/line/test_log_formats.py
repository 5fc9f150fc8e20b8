"""Tests of the `log` driver on local times, on series of files, and on the formats of LabVIEW and DEDALO."""

import os
from datetime import UTC, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from meltline_core.errors import DeviceError
from meltline_drivers.line.log_file import LogFile
from meltline_drivers.line.log_options import LogOptions
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.unit


DEDALO_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data" / "cfa" / "eurocold-dedalo"
TIMEZONE = "Europe/Copenhagen"
AUTUMN_CHANGE_S = datetime(2026, 10, 25, 1, tzinfo=UTC).timestamp()
SPRING_CHANGE_S = datetime(2026, 3, 29, 1, tzinfo=UTC).timestamp()


def open_log(path, is_finished=True, **options):
    default_options = {"time": "Time", "columns": {"position_counts": "Encoder"}}
    return LogFile(LogOptions(path=str(path), **default_options | options), is_finished)


def format_local_log(utc_times_s):
    rows = (f"{datetime.fromtimestamp(time_s, ZoneInfo(TIMEZONE)):%Y-%m-%d %H:%M:%S},1\n" for time_s in utc_times_s)
    return "Time,Encoder\n" + "".join(rows)


def read_times_in_chunks(path, content, chunk_bytes, **options):
    """Grow the file chunk by chunk, resume from the bookmark with a new reader each time, and return all times."""
    bookmark = {}
    times_s = []
    for file_size in [*range(0, len(content), chunk_bytes), len(content)]:
        path.write_bytes(content[:file_size])
        rows = open_log(path, is_finished=False, **options).rows_after(bookmark)
        bookmark = rows.bookmark
        times_s += rows.own_times_s.tolist()
        assert not rows.problems
    return times_s


@pytest.mark.parametrize(
    ("change_s", "start_offset_s", "stop_offset_s"),
    [
        (AUTUMN_CHANGE_S, -5400, 5400),
        (AUTUMN_CHANGE_S, -600, 600),
        (AUTUMN_CHANGE_S, 600, 5400),
        (SPRING_CHANGE_S, -600, 600),
    ],
)
def test_local_times_are_converted_to_utc_across_clock_change(tmp_path, change_s, start_offset_s, stop_offset_s):
    expected_s = change_s + np.arange(start_offset_s, stop_offset_s, 5)
    (tmp_path / "log.csv").write_text(format_local_log(expected_s))
    rows = open_log(tmp_path / "log.csv", timezone=TIMEZONE).rows_after({})
    assert rows.own_times_s.tolist() == expected_s.tolist()


def test_repeated_hour_is_resolved_in_growing_log(tmp_path):
    expected_s = (AUTUMN_CHANGE_S + np.arange(-3900, 3900, 300)).tolist()
    content = format_local_log(expected_s).encode()
    assert read_times_in_chunks(tmp_path / "log", content, 50, timezone=TIMEZONE) == expected_s


def test_repeated_hour_is_resolved_across_files(tmp_path):
    expected_s = AUTUMN_CHANGE_S + np.arange(-3900, 3900, 300)
    reader = open_log(tmp_path / "*.csv", is_finished=False, timezone=TIMEZONE)
    bookmark = {}
    times_s = []
    for file_index, file_times_s in enumerate(np.split(expected_s, [1, 13, 25])):
        (tmp_path / f"{file_index}.csv").write_text(format_local_log(file_times_s))
        rows = reader.rows_after(bookmark)
        bookmark = rows.bookmark
        times_s += rows.own_times_s.tolist()
    assert times_s == expected_s.tolist()


def test_files_that_start_in_repeated_hour_are_ordered_by_modification_time(tmp_path):
    bookmark = {}
    times_s = []
    for start_s in (AUTUMN_CHANGE_S - 600, AUTUMN_CHANGE_S, AUTUMN_CHANGE_S + 600):
        path = tmp_path / f"log_{start_s:.0f}.csv"
        path.write_text(format_local_log(start_s + np.arange(0, 600, 60)))
        os.utime(path, (start_s + 600, start_s + 600))
        rows = open_log(tmp_path / "log_*.csv", is_finished=False, timezone=TIMEZONE).rows_after(bookmark)
        bookmark = rows.bookmark
        times_s += rows.own_times_s.tolist()
    assert times_s == (AUTUMN_CHANGE_S + np.arange(-600, 1200, 60)).tolist()


@pytest.mark.parametrize("change_s", [AUTUMN_CHANGE_S, SPRING_CHANGE_S])
def test_finished_log_across_clock_change_requires_timezone(tmp_path, change_s):
    (tmp_path / "log.csv").write_text(format_local_log(change_s + np.arange(-600, 600, 5)))
    with pytest.raises(DeviceError, match="set timezone"):
        open_log(tmp_path / "log.csv").rows_after({})


@pytest.mark.parametrize(
    "file_stems",
    [("log_9", "log_10", "log_11"), ("log_30-10-2026", "log_31-10-2026", "log_01-11-2026"), ("c", "b", "a")],
)
@pytest.mark.parametrize("has_absolute_times", [True, False], ids=["absolute", "relative"])
def test_file_series_is_read_in_time_order(tmp_path, file_stems, has_absolute_times):
    def write_file(index):
        start_s = 1_793_000_000 + 100 * index if has_absolute_times else 0
        path = tmp_path / f"{file_stems[index]}.csv"
        path.write_text(f"Time,Encoder\n{start_s},{2 * index}\n{start_s + 1},{2 * index + 1}\n")
        os.utime(path, (1e9 + index, 1e9 + index))

    reader = open_log(tmp_path / "*.csv", is_finished=False)
    write_file(0)
    bookmark = reader.rows_after({}).bookmark
    write_file(2)
    write_file(1)
    assert reader.rows_after(bookmark).values["position_counts"].tolist() == [2, 3, 4, 5]
    assert reader.rows_after({}).values["position_counts"].tolist() == [4, 5]


def test_file_series_continues_after_current_file_is_removed_and_reports_invalid_new_file(tmp_path):
    for index in (8, 9):
        (tmp_path / f"log_{index}.csv").write_text(f"Time,Encoder\n{1_793_000_000 + index},{index}\n")
    reader = open_log(tmp_path / "log_*.csv", is_finished=False)
    bookmark = reader.rows_after({}).bookmark
    (tmp_path / "log_9.csv").unlink()
    (tmp_path / "log_10.csv").write_text("Time,Encoder\n1793000010,10\n")
    rows = reader.rows_after(bookmark)
    assert rows.values["position_counts"].tolist() == [10]
    (tmp_path / "log_11.csv").write_text("Time,Wire\n" + "1793000011,11\n" * 12)
    with pytest.raises(DeviceError, match=r"log_11.*Encoder"):
        reader.rows_after(rows.bookmark)


def test_header_is_found_after_long_comment_block(tmp_path):
    table_text = "Time,Encoder,Comment\n1793000000,7\n1793000001,8,new bag\n"
    (tmp_path / "log.csv").write_text("# a remark\n" * 80 + table_text)
    assert open_log(tmp_path / "log.csv").rows_after({}).values["position_counts"].tolist() == [7, 8]


class Segment(NamedTuple):
    rows: list[str]
    """With `|` as the separator."""
    start_time: str = "02:38:00.5"
    x0: float = 0


def format_labview_file(time_mode, segments, separator="\t", decimal_separator=",", sample_count=1):
    separator_name = "Tab" if separator == "\t" else "Comma"
    lines = [
        "LabVIEW Measurement|",
        "Writer_Version|2",
        f"Separator|{separator_name}",
        f"Time_Pref|{time_mode}",
        "Date|2026/01/08",
        "Time|02:00:00.5",
        "***End_of_Header***|",
    ]
    for segment in segments:
        lines += [
            "|",
            "Channels|2||",
            f"Samples|{sample_count}|{sample_count}|",
            "Date|2026/01/08|2026/01/08|",
            f"Time|{segment.start_time}|{segment.start_time}|",
            f"X0|{segment.x0:.4E}|{segment.x0:.4E}|",
            "Delta_X|1.000000|1.000000|",
            "***End_of_Header***|||",
            "X_Value|Encoder|Flow|Comment",
            *segment.rows,
        ]
    return "".join(f"{line}\r\n" for line in lines).replace(".", decimal_separator).replace("|", separator)


LABVIEW_EPOCH_OFFSET_S = 2_082_844_800
LABVIEW_START_S = datetime(2026, 1, 8, 1, 38, tzinfo=UTC).timestamp() + 0.5
ABSOLUTE_ROWS = [f"{LABVIEW_START_S + LABVIEW_EPOCH_OFFSET_S + index:.3f}|1.00{index}|1.700" for index in range(4)]
RELATIVE_ROWS = [f"{index}.000|1.00{index}|1.700" for index in range(4)]
ROWS_WITHOUT_X = [f"|1.00{index}|1.700" for index in range(4)]
LABVIEW_FILES = {
    "comment": format_labview_file("Absolute", [Segment([ABSOLUTE_ROWS[0] + "|ice on", *ABSOLUTE_ROWS[1:]])]),
    "commas": format_labview_file("Absolute", [Segment(ABSOLUTE_ROWS)], separator=",", decimal_separator="."),
    "relative": format_labview_file("Relative", [Segment(RELATIVE_ROWS)]),
    "segments": format_labview_file(
        "Relative", [Segment(RELATIVE_ROWS[:2]), Segment(RELATIVE_ROWS[2:], start_time="02:38:02.5", x0=2)]
    ),
    "segments with one start": format_labview_file(
        "Relative", [Segment(RELATIVE_ROWS[:2]), Segment(RELATIVE_ROWS[2:], x0=2)]
    ),
    "no X column": format_labview_file("Relative", [Segment(ROWS_WITHOUT_X)], sample_count=4),
}


@pytest.mark.parametrize("text", LABVIEW_FILES.values(), ids=LABVIEW_FILES)
def test_labview_file_is_parsed_as_its_header_declares(tmp_path, text):
    expected_s = [LABVIEW_START_S + index for index in range(4)]
    options = {"time": "X_Value", "timezone": TIMEZONE}
    assert read_times_in_chunks(tmp_path / "log.lvm", text.encode(), 37, **options) == expected_s
    rows = open_log(tmp_path / "log.lvm", **options).rows_after({})
    assert rows.values["position_counts"].tolist() == [1.0, 1.001, 1.002, 1.003]
    assert not rows.problems


def test_labview_rows_without_time_are_rejected(tmp_path):
    (tmp_path / "log.lvm").write_text(format_labview_file("Relative", [Segment(ROWS_WITHOUT_X)]))
    with pytest.raises(DeviceError, match="no X_Value"):
        open_log(tmp_path / "log.lvm", time="X_Value").rows_after({})


def test_dedalo_file_gives_channels_of_abakus_driver_in_size_order(tmp_path):
    path = tmp_path / "core_00-00-10.txt"
    path.write_text(
        "ABAKUS LASER SENSOR ----- PARTICLE SIZE DISTRIBUTION DATA\n\nNoise levels and calibration:\n"
        "\t\t1) 1.8 µm\t--->\t0.0\nDate and starting time:\t\t\t04-03-2024_23-59-00.40\n\n______\n\n"
        "Index\tDuration [s]\tLaser diode voltage[mV]\t\tRAM-buffer voltage [mV]\t\t8.0\t\t9.0\t\t10.0\t\t0.0\t\t\n"
        "______\n\n0\t\t0.9\t\t\t5100.0\t\t\t2800.0\t\t\t4.0\t\t3.0\t\t2.0\t\t1.0\t\t\n"
        "2\t\t0.9\t\t\t5101.0\t\t\t2800.0\t\t\t9.0\t\t5.0\t\t2.0\t\t1.0\t\t"
    )
    rows = LogFile(LogOptions(path=str(path), timezone="Europe/Rome"), is_finished=True).rows_after({})
    start_s = datetime(2024, 3, 4, 23, 0, 10, tzinfo=UTC).timestamp()
    assert rows.own_times_s.tolist() == [start_s + 1, start_s + 3]
    assert not rows.problems
    assert [(channel, values.tolist()) for channel, values in rows.values.items()] == [
        ("size_8_um_total", [4, 9]),
        ("size_9_um_total", [3, 5]),
        ("size_10_um_total", [2, 2]),
        ("size_11_um_total", [1, 1]),
        ("all_total", [10, 17]),
        ("laser_mv", [5100, 5101]),
    ]


@pytest.mark.skipif(not DEDALO_DIRECTORY.is_dir(), reason=f"the real Abakus files are not in {DEDALO_DIRECTORY}")
def test_real_dedalo_file_is_parsed():
    rows = LogFile(LogOptions(path=str(DEDALO_DIRECTORY / "test_14-23-53.txt")), is_finished=True).rows_after({})
    assert rows.values["all_total"].tolist() == [22, 35, 55, 68]
    assert not rows.problems
    assert list(rows.values)[30:32] == ["size_10_um_total", "size_10.3_um_total"]
