"""Tests of the set of integer ranges."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltline_core.range_set import RangeSet

pytestmark = pytest.mark.unit


@given(st.lists(st.tuples(st.integers(-20, 60), st.integers(1, 9))))
def test_range_set_has_same_members_as_builtin_set(spans):
    range_set = RangeSet((start, start + length) for start, length in spans)
    members = {value for start, length in spans for value in range(start, start + length)}
    probes = np.arange(-25, 75)
    expected = [value in members for value in probes.tolist()]
    assert [value in range_set for value in probes.tolist()] == expected
    assert RangeSet(range_set.to_array().tolist()).contains_values(probes).tolist() == expected
