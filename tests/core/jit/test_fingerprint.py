"""A kernel's fingerprint changes with everything that Numba freezes into its machine code, and with nothing else."""

import sys
import types

import pytest

from meltline_core.jit.fingerprint import compute_fingerprint

pytestmark = pytest.mark.unit

DEPENDENCY_SOURCE = """
from enum import IntEnum
from typing import NamedTuple
import numpy as np
from meltline_core.jit import compile_kernel

OFFSET = 10
ATTRIBUTE = 0.5
UNUSED = 77
_WEIGHTS = np.array([0] * 2000 + [11] + [0] * 2000)
_LIMITS = (np.float32(12), 13)

class Column(IntEnum):
    AREA = 14

class Point(NamedTuple):
    x: float
    y: float

@compile_kernel
def compute_weight(index, factor=15):
    def add_limit(value):
        return value + _LIMITS[0]
    return add_limit(_WEIGHTS[index] * factor) + Point(1.0, 2.0).x + 16
"""
KERNEL_SOURCE = """
import kernel_dependency
from kernel_dependency import OFFSET, Column, compute_weight

def compute_total(index):
    return compute_weight(index) + OFFSET + kernel_dependency.ATTRIBUTE + Column.AREA
"""


@pytest.fixture
def fingerprint_with_dependency(monkeypatch):
    def compute_with_source(dependency_source):
        dependency = types.ModuleType("kernel_dependency")
        monkeypatch.setitem(sys.modules, dependency.__name__, dependency)
        exec(dependency_source, vars(dependency))
        namespace = {"__name__": "kernel_module"}
        exec(KERNEL_SOURCE, namespace)
        return compute_fingerprint(namespace["compute_total"], context=())

    return compute_with_source


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("OFFSET = 10", "OFFSET = 20"),
        ("OFFSET = 10", "OFFSET = 10.0"),
        ("ATTRIBUTE = 0.5", "ATTRIBUTE = 0.25"),
        ("[11]", "[21]"),
        ("float32(12)", "float64(12)"),
        ("AREA = 14", "AREA = 24"),
        ("factor=15", "factor=25"),
        ("+ 16", "- 16"),
        ("2.0)", "3.0)"),
        ("value + _LIMITS", "value * _LIMITS"),
        ("x: float\n    y: float", "y: float\n    x: float"),
    ],
)
def test_change_in_another_module_changes_fingerprint(fingerprint_with_dependency, original, replacement):
    changed_source = DEPENDENCY_SOURCE.replace(original, replacement)
    assert fingerprint_with_dependency(changed_source) != fingerprint_with_dependency(DEPENDENCY_SOURCE)


def test_comments_and_unused_constants_do_not_change_fingerprint(fingerprint_with_dependency):
    changed_source = "# A comment.\n" + DEPENDENCY_SOURCE.replace("UNUSED = 77", "UNUSED = 78")
    assert fingerprint_with_dependency(changed_source) == fingerprint_with_dependency(DEPENDENCY_SOURCE)
