"""The CSV writer, compared with PyArrow's own."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from meltline_results.exports.csv import write_csv


@pytest.mark.parametrize("core_count", [1, 5])
def test_csv_has_the_bytes_of_pyarrow_for_any_core_count(tmp_path, monkeypatch, core_count):
    monkeypatch.setattr("os.process_cpu_count", lambda: core_count)
    row_count = 20_000
    rng = np.random.default_rng(0)
    is_null = rng.random(row_count) < 0.2
    table = pa.table(
        {
            'text, "quoted"': pa.array(rng.choice(["", 'a "b"', "c,d\ne", "Ærø"], row_count), mask=is_null),
            "large_string": pa.array(rng.choice(["a,b", 'c"'], row_count), pa.large_string(), is_null),
            "dictionary": pa.array(rng.choice(["a,b", 'c"'], row_count), mask=is_null).dictionary_encode(),
            "float32": pa.array(rng.integers(2**32, size=row_count, dtype="u4").view("f4"), mask=is_null),
            "int64": rng.integers(-(2**62), 2**62, row_count),
            "time": pa.array(rng.integers(2 * 10**15, size=row_count), pa.timestamp("us", "UTC"), is_null),
            "flag": is_null,
            "null": pa.nulls(row_count),
            "float64": pa.array(rng.normal(size=row_count), mask=is_null),
        }
    )
    expected = io.BytesIO()
    pyarrow.csv.write_csv(table, expected)
    assert write_csv([table[:0], table[:9001], table[9001:]], tmp_path / "table.csv") == row_count
    assert (tmp_path / "table.csv").read_bytes() == expected.getvalue()


def test_table_without_columns_gives_empty_file(tmp_path):
    assert write_csv([pa.Table.from_pylist([])], tmp_path / "table.csv") == 0
    assert (tmp_path / "table.csv").read_bytes() == b""
