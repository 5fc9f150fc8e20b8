"""`RowFileFormat` with minimal plug-ins: copies, invalid content, suffixes and stuck particles."""

import errno
import math
import os

import cv2
import h5py
import numpy as np
import pytest

from meltline_core.errors import PipelineError
from meltline_drivers.formats import registry, row_file_source
from meltline_drivers.formats.row_files import ImageRow, RowFileFormat, SampleContent
from tests.helpers.in_process_watch import SETTLE_TIME_S, record_finished_input, record_steps


class StackFormat(RowFileFormat):
    """Reads a file with one image seed in each byte."""

    kind = "test-stack"
    file_description = "a stack"
    suffixes = (".stack",)

    def read_sample(self, paths):
        seeds = paths[self.suffixes[0]].read_bytes()
        rows = [ImageRow(draw_particle(seed), index) for index, seed in enumerate(seeds)]
        return SampleContent(rows, volume_ml=1.0)


def draw_particle(seed):
    image = np.random.default_rng(seed).integers(198, 203, (40, 40), np.uint8)
    return cv2.circle(image, (20, 20), 8, 60, thickness=-1)


@pytest.fixture(autouse=True)
def install_format(monkeypatch):
    formats = (StackFormat, *registry._load_input_formats())
    monkeypatch.setattr(registry, "_load_input_formats", lambda: formats)


@pytest.fixture
def write_file(tmp_path):
    def write_bytes(name, content):
        path = tmp_path / "input" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(content))
        return path

    return write_bytes


@pytest.fixture
def record_input(tmp_path):
    return lambda: record_finished_input(tmp_path / "input", tmp_path / "run.h5")


def get_row_counts(run):
    return sorted(sample["particles"] for sample in run.summary()["samples"])


def encode_tiff():
    return cv2.imencode(".tif", draw_particle(0))[1].tobytes()


@pytest.mark.parametrize("second_name", ["a/b.stack", "b/b.stack"])
@pytest.mark.parametrize(
    ("second_seeds", "expected_counts"),
    [
        ([0, 20, 21], [3, 10]),
        ([0, 1, 2, 3, 4, 20], [6, 10]),
        ([*range(9), 20], [10, 10]),
        ([*range(9), 20, 21], [10, 11]),
        (range(3), [10]),
        (range(6), [10]),
        (range(10), [10]),
        (range(11), [11]),
    ],
)
def test_sample_is_a_copy_only_if_all_shared_rows_are_equal(
    write_file, record_input, monkeypatch, second_name, second_seeds, expected_counts
):
    monkeypatch.setattr(row_file_source, "MAX_ROWS_PER_ITEM", 4)
    write_file("a/a.stack", range(10))
    write_file(second_name, second_seeds)
    run = record_input()
    assert get_row_counts(run) == expected_counts
    assert run.rejections.empty


def test_possible_partial_copy_is_rejected_until_its_original_is_restored(write_file, record_input):
    original_path = write_file("a.stack", range(5))
    record_input()
    original_path.unlink()
    write_file("b.stack", [0, 9])
    run = record_input()
    assert get_row_counts(run) == [5]
    (reason,) = run.rejections.reason
    assert "may be a partial copy of input/a" in reason
    write_file("a.stack", range(5))
    assert get_row_counts(record_input()) == [2, 5]


def test_blanks_with_one_name_each_count_once(write_file, record_input, tmp_path):
    for name in ("day1/blank.stack", "day2/blank.stack"):
        os.utime(write_file(name, []), (1e9, 1e9))
    assert [sample["imaged_volume_ml"] for sample in record_input().summary()["samples"]] == [1, 1]
    (tmp_path / "input" / "day1").rename(tmp_path / "input" / "moved")
    assert get_row_counts(record_input()) == [0, 0]
    (tmp_path / "input" / "day2" / "blank.stack").unlink()
    write_file("day3/blank.stack", [])
    assert get_row_counts(record_input()) == [0, 0, 0]


def test_os_error_of_a_parser_rejects_only_its_sample(write_file, record_input, monkeypatch):
    def read_sample(self, paths):
        with h5py.File(paths[".stack"]) as file:
            return SampleContent([ImageRow(file["image"][:])])

    monkeypatch.setattr(StackFormat, "read_sample", read_sample)
    valid_path = write_file("b.stack", [])
    with h5py.File(valid_path, "w") as file:
        file["image"] = draw_particle(0)
    write_file("a.stack", valid_path.read_bytes()[:1000])
    run = record_input()
    assert get_row_counts(run) == [1]
    (reason,) = run.rejections.reason
    assert "a.stack cannot be read" in reason
    assert "truncated" in reason


def test_storage_error_is_not_a_rejection(write_file, record_input, monkeypatch):
    def read_sample(self, paths):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(StackFormat, "read_sample", read_sample)
    write_file("a.stack", [0])
    with pytest.raises(PipelineError, match="Input/output error"):
        record_input()


def test_invalid_content_rejects_only_its_sample(write_file, record_input, monkeypatch):
    image = draw_particle(0)
    cases = [
        ("returned a list", []),
        ("not iterable", SampleContent(None)),
        ("row 0 is a ndarray", SampleContent([image])),
        ("image of row 0 is a list", SampleContent([ImageRow([[1]])])),
        ("dtype float64", SampleContent([ImageRow(image / 2)])),
        ("shape (40,)", SampleContent([ImageRow(image[0])])),
        ("source_id of row 0 is 'x1'", SampleContent([ImageRow(image, "x1")])),
        ("source_id of row 0 is 1.5", SampleContent([ImageRow(image, 1.5)])),
        (f"source_id of row 0 is {2**63}", SampleContent([ImageRow(image, 2**63)])),
        ("instrument_time_s of row 0 is None", SampleContent([ImageRow(image, 1, None)])),
        ("instrument_time_s of row 0 is inf", SampleContent([ImageRow(image, 1, math.inf)])),
        ("not a valid number", SampleContent([ImageRow(image, 1, np.timedelta64(1, "s"))])),
        ("frame of row 0 is -2", SampleContent([ImageRow(image, frame=-2)])),
        ("left_px of row 0 is '3'", SampleContent([ImageRow(image, left_px="3")])),
        ("volume_ml is -1", SampleContent([], volume_ml=-1)),
        ("volume_ml is nan", SampleContent([], volume_ml=math.nan)),
        ("um_per_px is '1'", SampleContent([], um_per_px="1")),
        ("utc_offset_s is nan", SampleContent([], utc_offset_s=math.nan)),
        ("notes is 'text'", SampleContent([], notes="text")),
        ("note is 1", SampleContent([], notes=(1,))),
        ("no_volume_reason is None", SampleContent([], no_volume_reason=None)),
        ("unique_id is 7", SampleContent([], unique_id=7)),
    ]
    contents = [content for _, content in cases]
    contents.append(SampleContent(iter([ImageRow(image, np.uint8(1))]), volume_ml=np.float32(2), notes=["text"]))
    monkeypatch.setattr(StackFormat, "read_sample", lambda self, paths: contents[int(paths[".stack"].stem)])
    for index in range(len(contents)):
        write_file(f"{index:02}.stack", [])
    run = record_input()
    assert [(sample["particles"], sample["imaged_volume_ml"]) for sample in run.summary()["samples"]] == [(1, 2)]
    for (expected_reason, _), reason in zip(cases, run.rejections.reason, strict=True):
        assert expected_reason in reason


@pytest.mark.parametrize("suffixes", [(".raw.gz",), (".raw.gz", ".gz"), (".meta", ".tif"), (".stack.tif",)])
def test_compound_and_image_suffixes_are_read(write_file, record_input, monkeypatch, suffixes):
    monkeypatch.setattr(StackFormat, "suffixes", suffixes)
    StackFormat.check_definition()
    for suffix in suffixes:
        write_file(f"stacks/a.1{suffix}", range(3))
    write_file("images/plain.tif", encode_tiff())
    run = record_input()
    counts_by_name = {sample["name"]: sample["particles"] for sample in run.summary()["samples"]}
    assert counts_by_name == {"stacks/a.1": 3, "images": 1}
    assert run.rejections.empty


def test_sample_whose_image_was_recorded_before_its_other_file_is_rejected(write_file, monkeypatch, tmp_path):
    monkeypatch.setattr(StackFormat, "suffixes", (".meta", ".tif"))
    write_file("a.tif", encode_tiff())

    def generate_steps():
        yield SETTLE_TIME_S
        write_file("a.meta", range(3))
        yield SETTLE_TIME_S

    run = record_steps(tmp_path / "input", tmp_path / "run.h5", generate_steps())
    assert get_row_counts(run) == [1]
    (reason,) = run.rejections.reason
    assert "a.tif had been recorded as a plain image" in reason


@pytest.mark.parametrize("suffixes", [".stack", (), (".STACK",), (".tif",)])
def test_invalid_suffixes_are_refused(monkeypatch, suffixes):
    monkeypatch.setattr(StackFormat, "suffixes", suffixes)
    with pytest.raises(ValueError, match="suffixes"):
        StackFormat.check_definition()


def test_particle_at_a_fixed_position_is_flagged_as_stuck_and_kept(write_file, record_input, monkeypatch):
    rows = []
    for frame in range(4):
        # The crop's edge varies, while the particle stays at x = 120.
        rows.append(ImageRow(draw_particle(frame)[:, 2 * frame :], frame=frame, left_px=100 + 2 * frame, top_px=50))
        rows.append(ImageRow(draw_particle(frame), frame=frame, left_px=200 + 40 * frame, top_px=50))
    monkeypatch.setattr(StackFormat, "read_sample", lambda self, paths: SampleContent(rows, volume_ml=1))
    write_file("a.stack", [])
    particles = record_input().particles
    assert particles.stuck.tolist() == [False, False, *[True, False] * 3]
    assert particles.weight.sum() == 5
