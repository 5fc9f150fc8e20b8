"""Tests number parsing in FlowCam summaries. VisualSpreadsheet writes volumes without a thousands separator."""

import pytest

from meltline_drivers.flowcam.summary import read_summary


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a_summary.csv", "Count,20  of  20\nParticles / ml,7\nSample Volume Imaged ml,2.903\n"),
        ("a_summary.csv", "Count;20\nParticles / ml;7\nSample Volume Imaged ml;2,903\n"),
        ("a_summary.csv", 'Count,20\nSample Volume Imaged ml,"2,903"\n'),
        ("a_run_summary.txt", "Run:\n\tFluid Volume Imaged: 2.903 ml\n\tParticle Count: 20\n"),
    ],
)
def test_separator_before_three_digits_in_volume_is_decimal_separator(tmp_path, file_name, text):
    path = tmp_path / file_name
    path.write_text(text)
    summary = read_summary(path)
    assert summary.particle_count == 20
    assert summary.volume_ml == 2.903
