"""Tests of locale-tolerant number parsing."""

import pytest

from meltline_core.tabular.number_parsing import detect_decimal_separator, parse_number

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1,5", "1.234,5"], ";", [1.5, 1234.5]),
        (["1,234", "2.5"], "\t", [1234, 2.5]),
        (["1,234"], ";", [1.234]),
        (["1 234.5", "−2", "1.57e+004"], ",", [1234.5, -2, 15700]),
        (["0,5", "1.57e+004", "1\u2019234,5"], ";", [0.5, 15700, 1234.5]),
    ],
)
def test_decimal_and_thousands_separators_are_detected(cells, delimiter, expected):
    assert [parse_number(cell, detect_decimal_separator(cells, delimiter)) for cell in cells] == expected


def test_ambiguous_comma_is_rejected():
    with pytest.raises(ValueError, match="'1,234' could have a decimal comma"):
        detect_decimal_separator(["1,234", "7"], "\t")
