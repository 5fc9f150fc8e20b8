"""Test that a list's fingerprint parses few rows if they are in chronological order, and more otherwise."""

from datetime import datetime, timedelta
from unittest import mock

import pytest

from meltline_drivers.flowcam import reader
from meltline_drivers.flowcam.list_fingerprint import ListFingerprint

ROW_COUNT = 5000


@pytest.mark.parametrize(("swapped_index", "max_parsed_count"), [(0, 300), (500, 3000)])
def test_span_covers_earliest_sampled_row(tmp_path, swapped_index, max_parsed_count):
    times = [datetime(2024, 1, 1) + timedelta(seconds=index) for index in range(ROW_COUNT)]
    times[0], times[swapped_index] = times[swapped_index], times[0]
    lines = [f"{number},2.5,{time.isoformat()},{'x' * 100}\n" for number, time in enumerate(times, 1)]
    path = tmp_path / "run.csv"
    path.write_text("".join(["Particle ID,Diameter (ABD),Timestamp,Remark\n", *lines]))
    with mock.patch.object(reader, "parse_rows", wraps=reader.parse_rows) as parse_rows:
        start_s, end_s = ListFingerprint.from_file(path, is_final=True).span_s
    assert end_s - start_s == ROW_COUNT
    assert sum(len(call.args[0]) for call in parse_rows.call_args_list) <= max_parsed_count
