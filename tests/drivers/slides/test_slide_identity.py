"""A copied directory of tiles is recorded once, and an overwritten one is recorded as a second slide."""

import os
import shutil

import cv2
import numpy as np
import pytest

from tests.helpers.simulated_slides import PIXEL_SIZE_SETTINGS
from tests.helpers.stepped_slide_source import SteppedSlideSource


def write_tiles(directory, seed, column_count=3):
    rng = np.random.default_rng(seed)
    for column in range(column_count):
        (directory / f"{256 * column}x_0y").mkdir(parents=True, exist_ok=True)
        for plane in range(2):
            tile = rng.integers(180, 220, (256, 256, 3), np.uint8)
            cv2.imwrite(str(directory / f"{256 * column}x_0y/{plane}z.png"), tile)


@pytest.fixture
def source(tmp_path):
    source = SteppedSlideSource(tmp_path / "in", instrument=PIXEL_SIZE_SETTINGS)
    write_tiles(source.input_directory / "slide", seed=0)
    for path in (source.input_directory / "slide").rglob("*.png"):
        modified_s = path.stat().st_mtime - 3600
        os.utime(path, (modified_s, modified_s))
    advance_until_stable(source)
    return source


def advance_until_stable(source):
    for _ in range(3):
        source.advance_clock(400)


def count_tiles_by_slide(source):
    return {sample.name: sample.slide.tiles for sample in source.source_state.samples.values() if sample.slide}


def test_copied_tile_directory_is_skipped(source):
    shutil.copytree(source.input_directory / "slide", source.input_directory / "backup")
    advance_until_stable(source)
    assert count_tiles_by_slide(source) == {"slide": 3}
    assert any("copy of slide" in note for sample in source.source_state.samples.values() for note in sample.notes)


def test_overwritten_tiles_are_recorded_as_second_slide(source):
    write_tiles(source.input_directory / "slide", seed=1, column_count=2)
    advance_until_stable(source)
    assert count_tiles_by_slide(source) == {"slide": 3, "slide #2": 2}
    assert source.rejection_reasons == ""


@pytest.mark.parametrize("is_overwritten_before_restart", [False, True])
def test_stale_tiles_are_excluded_from_second_slide_after_restart(source, is_overwritten_before_restart):
    write_tiles(source.input_directory / "slide", seed=1, column_count=2)
    if is_overwritten_before_restart:
        advance_until_stable(source)
    source.restart()
    advance_until_stable(source)
    assert count_tiles_by_slide(source) == {"slide": 3, "slide #2": 2}
    assert source.rejection_reasons == ""


def test_tile_modified_after_reading_is_rejected(source):
    cv2.imwrite(str(source.input_directory / "slide/512x_0y/1z.png"), np.full((256, 256, 3), 90, np.uint8))
    advance_until_stable(source)
    assert count_tiles_by_slide(source) == {"slide": 3}
    assert [name for name, _ in source.rejections] == ["512x_0y/1z.png"]
