"""Tests of the `log` driver on plain tables: dialects, time formats, growing files and invalid rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltline_core.errors import DeviceError
from meltline_drivers.line.log_file import LogFile
from meltline_drivers.line.log_options import LogOptions

pytestmark = pytest.mark.unit


VALID_LOG = "Time,Encoder,Flow\n1571710072.5,100.5,1.7\n1571710073.5,90,1.6\n1571710074.5,80,NaN\n"
DEFAULT_OPTIONS = {"time": "Time", "columns": {"position_counts": "Encoder", "flow_ml_min": "Flow"}}


def replace_times(time_texts):
    """Return `VALID_LOG` with its three times replaced by `time_texts`."""
    text = VALID_LOG
    for old_text, new_text in zip(("1571710072.5", "1571710073.5", "1571710074.5"), time_texts, strict=True):
        text = text.replace(old_text, new_text)
    return text


def format_times(template):
    """Return `VALID_LOG` with each time replaced by `template`, whose field is the last digit of the seconds."""
    return replace_times([template.format(digit) for digit in (2, 3, 4)])


def open_log(path, is_finished=True, **options):
    return LogFile(LogOptions(path=str(path), **DEFAULT_OPTIONS | options), is_finished)


LOG_VARIANTS = {
    "plain": (VALID_LOG, {}),
    "CR line ends": (VALID_LOG.replace("\n", "\r").rstrip(), {}),
    "BOM, title, semicolons and empty rows": (
        "\ufeffRun 224\r\n\r\n" + VALID_LOG.replace(",", ";").replace(".", ",").replace("\n", "\r\n;;\r\n").upper(),
        {},
    ),
    "tabs, comment and repeated header": (
        VALID_LOG.replace(",", "\t").replace("Flow", "Flow\t") + "# the end\nTime\tEncoder\tFlow\n",
        {},
    ),
    "LabVIEW seconds": (format_times("365455487{}.5"), {}),
    "ISO 8601": (format_times("2019-10-22T02:07:5{}.5"), {}),
    "date and time columns": (
        format_times("22/10/2019,10:07:5{}.5").replace("Time", "Date,Time"),
        {"time": ["Date", "Time"], "timezone": "Australia/Perth"},
    ),
    "Unix milliseconds": (format_times("157171007{}500"), {}),
    "UTC offset overrides timezone": (format_times("2019-10-22T02:07:5{}.5Z"), {"timezone": "Australia/Perth"}),
    "Danish time": (format_times("22-10-2019 04.07.5{}.5"), {"timezone": "Europe/Copenhagen"}),
    "two-digit year": (format_times("22.10.19 2:07:5{}.5 a.m."), {"date_order": "day-first"}),
    "serial date": (replace_times([f"{43760 + (7672.5 + index) / 86400:.10f}" for index in range(3)]), {}),
    "serial date and time columns": (
        format_times("43760,02:07:5{}.5").replace("Time", "Date,Time"),
        {"time": ["Date", "Time"]},
    ),
}


@pytest.mark.parametrize(("text", "options"), LOG_VARIANTS.values(), ids=LOG_VARIANTS)
def test_log_variants_give_identical_rows(tmp_path, text, options):
    (tmp_path / "log").write_text(text, newline="")
    rows = open_log(tmp_path / "log", **options).rows_after({})
    assert rows.own_times_s.tolist() == [1571710072.5, 1571710073.5, 1571710074.5]
    assert not rows.problems
    assert rows.values["position_counts"].tolist() == [100.5, 90, 80]
    np.testing.assert_equal(rows.values["flow_ml_min"], [1.7, 1.6, np.nan])


def test_elapsed_seconds_are_not_parsed_as_serial_dates(tmp_path):
    (tmp_path / "log").write_text(format_times("4376{}.5"))
    assert open_log(tmp_path / "log").rows_after({}).own_times_s.tolist() == [43762.5, 43763.5, 43764.5]


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_equals_matches_non_ascii_text_in_any_encoding(tmp_path, encoding):
    (tmp_path / "log").write_text("Time,Valve\n1,Prøve\n2,Vand\n3, PRØVE.\n", encoding)
    rows = open_log(tmp_path / "log", columns={"sample": {"heading": "Valve", "equals": "prøve"}}).rows_after({})
    assert rows.values["sample"].tolist() == [1, 0, 1]


@given(st.lists(st.integers(0, len(VALID_LOG) + 4), max_size=6))
def test_growing_log_returns_each_row_once_when_resumed_at_any_size(tmp_path_factory, file_sizes):
    path = tmp_path_factory.getbasetemp() / "growing"
    content = VALID_LOG.replace("\n", "\r\n").encode()
    bookmark = {}
    position_counts = []
    for file_size in [*sorted(file_sizes), len(content)]:
        path.write_bytes(content[:file_size])
        rows = open_log(path, is_finished=False).rows_after(bookmark)
        bookmark = rows.bookmark
        position_counts.extend(rows.values.get("position_counts", ()))
    assert position_counts == [100.5, 90, 80]


def test_reading_continues_without_duplicates_in_replaced_file_and_next_file(tmp_path):
    (tmp_path / "1.csv").write_text(VALID_LOG.replace("15717", "15716"))
    (tmp_path / "2.csv").write_text(VALID_LOG)
    reader = open_log(tmp_path / "*.csv", is_finished=False)
    first_rows = reader.rows_after({})
    assert len(first_rows.own_times_s) == 3
    (tmp_path / "2.csv").write_text("saved again\n" + VALID_LOG + "1571710075.5,70,1")
    (tmp_path / "3.csv").write_text("Flow,Time,Encoder\n1,1571710076.5,60\n")
    assert reader.rows_after(first_rows.bookmark).values["position_counts"].tolist() == [70, 60]


def test_invalid_rows_are_reported_by_line_and_valid_rows_are_kept(tmp_path):
    (tmp_path / "log").write_text(VALID_LOG + "1571710075.5,70\nlater,60,1\n1571710077.5,oops,1\n")
    rows = open_log(tmp_path / "log").rows_after({})
    assert [problem.split(":")[0] for problem in rows.problems] == ["log, line 5", "log, line 6", "log, line 7"]
    np.testing.assert_equal(rows.values["position_counts"], [100.5, 90, 80, np.nan])


def test_error_names_missing_column(tmp_path):
    (tmp_path / "log").write_text(VALID_LOG.replace("Encoder", "Wire"))
    with pytest.raises(DeviceError, match="no header with the column Encoder"):
        open_log(tmp_path / "log").rows_after({})


def test_row_with_outlying_time_is_skipped_and_reported(tmp_path):
    (tmp_path / "log").write_text(VALID_LOG.replace("1571710073.5", "1571") + "1571710075.5,70,1\n")
    rows = open_log(tmp_path / "log").rows_after({})
    assert rows.values["position_counts"].tolist() == [100.5, 80, 70]
    assert "line 3" in rows.problems[0]


def test_ambiguous_dates_require_date_order(tmp_path):
    path = tmp_path / "log"
    path.write_text("Time,Encoder,Flow\n" + "".join(f"04/10/2019 00:00:0{second},1,1\n" for second in range(6)))
    with pytest.raises(DeviceError, match="set date_order"):
        open_log(path, is_finished=False).rows_after({})
    assert open_log(path, date_order="day-first").rows_after({}).own_times_s[0] == 1570147200
