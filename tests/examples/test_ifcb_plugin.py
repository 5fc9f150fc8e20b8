"""The Imaging FlowCytobot plug-in, installed as a separate package, and the `RowFileFormat` that it builds on."""

import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import cv2
import numpy as np
import pandas as pd
import pytest

import meltline
from meltline_core.errors import InputError
from meltline_core.settings.pipeline import Settings
from meltline_drivers.formats import registry, row_file_source
from tests.helpers.commands import run_command, start_command, stop_command
from tests.helpers.in_process_watch import KILL_STEP, SETTLE_TIME_S, record_finished_input, record_steps
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.polling import wait_until
from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY
from tests.helpers.run_files import assert_same_rows, read_live_summary

IFCB_DATA_DIRECTORY = FLOWCAM_DATA_DIRECTORY.parent / "ifcb"
BIN_NAME = "D20240102T030405_IFCB001"
OTHER_BIN_NAME = "D20240102T033000_IFCB001"
HEADER = "runTime: 1212\ninhibitTime: 12\nsyringeSize: 5\nsyringeSamplingSpeed: 25\nrunSampleFast: False\n"
HEADER_VOLUME_ML = 4.0

needs_real_bins = pytest.mark.skipif(not IFCB_DATA_DIRECTORY.is_dir(), reason="the real IFCB bins are absent")


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    source_directory = shutil.copytree(REPOSITORY_ROOT / "examples" / "meltline-ifcb", directory / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source_directory], check=True, timeout=120)
    return directory / "site"


@pytest.fixture
def plugin_environment(plugin_directory):
    python_path = os.pathsep.join(filter(None, [str(plugin_directory), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": python_path}


@pytest.fixture
def installed_plugin(plugin_directory, monkeypatch):
    monkeypatch.syspath_prepend(plugin_directory)
    registry._load_input_formats.cache_clear()
    yield
    registry._load_input_formats.cache_clear()


@pytest.fixture
def input_directory(tmp_path, installed_plugin):
    (tmp_path / "bins").mkdir()
    return tmp_path / "bins"


def draw_particle(roi_number, seed):
    image = np.random.default_rng([seed, roi_number]).integers(198, 203, (40, 48 + roi_number), np.uint8)
    return cv2.circle(image, (24, 20), 8, 60, thickness=-1)


def write_bin(directory, image_count, name=BIN_NAME, header=HEADER, seed=0):
    """Write a bin whose first trigger has no image, so that its ROI numbers start at 2."""
    images = [np.empty((0, 0), np.uint8), *(draw_particle(index + 2, seed) for index in range(image_count))]
    lines = []
    offset = 0
    for roi_number, image in enumerate(images, start=1):
        height, width = image.shape
        fields = [roi_number, roi_number * 1.5, *[0] * 11, 50 * roi_number, 300, width, height, offset, *[0] * 6]
        lines.append(",".join(map(str, fields)) + "\n")
        offset += image.size
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.hdr").write_text(header)
    (directory / f"{name}.adc").write_text("".join(lines))
    (directory / f"{name}.roi").write_bytes(b"".join(image.tobytes() for image in images))


def get_sample_summaries(run):
    return {sample["name"].rpartition("/")[2]: sample for sample in run.summary()["samples"]}


def read_feature_roi_numbers():
    paths = sorted(IFCB_DATA_DIRECTORY.glob("ifcb-smhi/features/*/*_fea_v2.csv"))
    assert len(paths) == 4
    return {path.name.removesuffix("_fea_v2.csv"): pd.read_csv(path).roi_number.tolist() for path in paths}


def get_roi_numbers(run):
    groups = run.particles.groupby("sample", observed=True).source_id
    return {name.rpartition("/")[2]: sorted(source_ids) for name, source_ids in groups}


@needs_real_bins
def test_process_and_watch_record_the_rois_of_the_real_feature_tables(plugin_environment, tmp_path):
    bin_directory = IFCB_DATA_DIRECTORY / "ifcb-smhi" / "data"
    expected_roi_numbers = read_feature_roi_numbers()
    result = run_command("process", bin_directory, "-o", tmp_path / "process.h5", env=plugin_environment)
    assert result.returncode == 0, result.stderr
    run = meltline.open_run(tmp_path / "process.h5")
    assert get_roi_numbers(run) == expected_roi_numbers
    assert run.particles.groupby("sample", observed=True).stuck.sum().tolist() == [0, 0, 148, 90]
    volume_ml = get_sample_summaries(run)["D20220522T003051_IFCB134"]["imaged_volume_ml"]
    assert volume_ml == pytest.approx(0.25 * (715.6575 - 0.15215) / 60)

    watched_directory = tmp_path / "data"
    output_path = tmp_path / "watch.h5"
    watched_directory.mkdir()
    with start_command("watch", watched_directory, "-o", output_path, env=plugin_environment) as process:
        wait_until(output_path.exists)
        for path in bin_directory.rglob("*.*"):
            copy_path = watched_directory / path.relative_to(bin_directory)
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy_path)
        wait_until(lambda: read_live_summary(output_path)["particles"] == len(run.particles))
        stop_command(process)
    assert process.returncode == 0
    assert_same_rows(output_path, run.path)


@needs_real_bins
@pytest.mark.usefixtures("installed_plugin")
def test_real_bins_that_state_no_flow_rate_get_no_volume(record_run):
    run = record_run(IFCB_DATA_DIRECTORY / "ifcb-whoi")
    samples = get_sample_summaries(run)
    assert {name: sample["particles"] for name, sample in samples.items()} == {
        "D20130526T095207_IFCB013": 19,
        "IFCB5_2012_028_081515": 6,
    }
    assert [sample["imaged_volume_ml"] for sample in samples.values()] == [None, None]
    assert run.rejections.empty


def test_run_file_of_plugin_opens_without_plugin(plugin_environment, tmp_path):
    write_bin(tmp_path / "bins", 3)
    arguments = ["process", tmp_path / "bins", "-o", tmp_path / "run.h5", "--um-per-px", 0.5]
    assert "holds no FlowCam runs" in run_command(*arguments).stderr
    result = run_command(*arguments, env=plugin_environment)
    assert result.returncode == 0, result.stderr
    run = meltline.open_run(tmp_path / "run.h5")
    particles = run.particles
    start_time_s = datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC).timestamp()
    assert particles.source_id.tolist() == [2, 3, 4]
    assert (particles.instrument_time_s - start_time_s).tolist() == [3, 4.5, 6]
    assert particles.area_px2.tolist() == pytest.approx([np.pi * 8**2] * 3, rel=0.05)
    assert particles.diameter_abd_um.notna().all()
    assert particles.frame.tolist() == [2, 3, 4]
    assert particles.box_left_px.tolist() == [100, 150, 200]
    assert particles.x_px.tolist() == pytest.approx([124, 174, 224], abs=1)
    assert particles.y_px.tolist() == pytest.approx([320] * 3, abs=1)
    assert (run.crop(particles.particle_id[1]) == draw_particle(3, seed=0)).all()
    assert get_sample_summaries(run)[BIN_NAME]["imaged_volume_ml"] == pytest.approx(HEADER_VOLUME_ML)
    for name in ("table.csv", "report.html"):
        run.export(tmp_path / name)


def test_unstated_volume_and_pixel_size_stay_unknown(input_directory, record_run):
    write_bin(input_directory, 2, header="runTime: 1212\ninhibitTime: 12\n")
    write_bin(input_directory, 2, OTHER_BIN_NAME, HEADER.replace("False", "True"), seed=1)
    run = record_run(input_directory)
    samples = get_sample_summaries(run).values()
    assert [(sample["imaged_volume_ml"], sample["um_per_px"]) for sample in samples] == [(None, None)] * 2
    assert len(run.particles) == 4
    assert run.particles.diameter_abd_um.isna().all()


def test_volume_does_not_scale_with_corrected_pixel_size(input_directory, record_run, tmp_path):
    write_bin(input_directory, 2)
    run = record_run(input_directory, instrument={"um_per_px": 0.5})
    result = run_command("recompute", run.path, "-o", tmp_path / "new.h5", "--um-per-px", 1)
    assert result.returncode == 0, result.stderr
    sample = get_sample_summaries(meltline.open_run(tmp_path / "new.h5"))[BIN_NAME]
    assert (sample["um_per_px"], sample["imaged_volume_ml"]) == (1, pytest.approx(HEADER_VOLUME_ML))


def test_bin_without_images_counts_its_volume(input_directory, record_run):
    write_bin(input_directory, 0)
    sample = get_sample_summaries(record_run(input_directory))[BIN_NAME]
    assert (sample["particles"], sample["imaged_volume_ml"]) == (0, pytest.approx(HEADER_VOLUME_ML))


@pytest.mark.parametrize(
    ("suffix", "corrupt_content", "expected_reason"),
    [
        (".roi", lambda content: content[:-1], "line 4 needs bytes"),
        (".adc", lambda content: content[:-30], "line 4 is truncated: it has"),
        (".adc", lambda content: b"".join(content.splitlines(keepends=True)[:-1]), "it is truncated"),
        (".hdr", lambda content: content + b"roiCount: 4\n", "roiCount 4"),
        (".hdr", lambda content: content.replace(b"1212", b"soon"), "ValueError"),
        (".hdr", None, "has no .hdr file"),
    ],
)
def test_corrupt_bin_is_rejected_and_others_are_recorded(
    input_directory, record_run, suffix, corrupt_content, expected_reason
):
    write_bin(input_directory, 3)
    write_bin(input_directory, 2, OTHER_BIN_NAME, seed=1)
    path = input_directory / f"{BIN_NAME}{suffix}"
    if corrupt_content:
        path.write_bytes(corrupt_content(path.read_bytes()))
    else:
        path.unlink()
    run = record_run(input_directory)
    assert get_roi_numbers(run) == {OTHER_BIN_NAME: [2, 3]}
    (reason,) = run.rejections.reason
    assert expected_reason in reason


def test_copied_and_moved_bins_are_counted_once(input_directory, tmp_path):
    for subdirectory in ("a", "b"):
        write_bin(input_directory / subdirectory, 3)
        write_bin(input_directory / subdirectory, 0, OTHER_BIN_NAME)
    summary = record_finished_input(input_directory, tmp_path / "run.h5").summary()
    assert [sample["particles"] for sample in summary["samples"]] == [3, 0]
    assert sum("the same content is recorded" in note for note in summary["notes"]) == 2
    (input_directory / "a").rename(input_directory / "c")
    summary = record_finished_input(input_directory, tmp_path / "run.h5").summary()
    assert [sample["particles"] for sample in summary["samples"]] == [3, 0]


@pytest.mark.parametrize("truncated_directory", ["a", "b"])
@pytest.mark.parametrize("image_count", [0, 3])
def test_copy_with_complete_header_gives_the_volume(input_directory, tmp_path, truncated_directory, image_count):
    header = HEADER.removeprefix("runTime: 1212\n") + "runTime: 1212\n"
    for subdirectory in ("a", "b"):
        write_bin(input_directory / subdirectory, image_count, header=header)
    os.truncate(input_directory / truncated_directory / f"{BIN_NAME}.hdr", len(header) - 2)
    for _ in range(2):
        (sample,) = record_finished_input(input_directory, tmp_path / "run.h5").summary()["samples"]
        assert (sample["particles"], sample["imaged_volume_ml"]) == (image_count, pytest.approx(HEADER_VOLUME_ML))


def test_bin_with_altered_name_is_skipped_with_the_reason(input_directory, tmp_path):
    write_bin(input_directory, 1)
    write_bin(input_directory, 1, f"{BIN_NAME} (1)")
    (note,) = record_finished_input(input_directory, tmp_path / "run.h5").summary()["notes"]
    assert f"{BIN_NAME} (1).adc" in note
    assert "other text beside the name of an IFCB bin" in note


def test_growing_bin_gives_the_rows_of_the_finished_bin(input_directory, record_run, tmp_path, monkeypatch):
    monkeypatch.setattr(row_file_source, "MAX_ROWS_PER_ITEM", 2)

    def generate_steps():
        write_bin(input_directory, 3, header="")
        yield SETTLE_TIME_S
        write_bin(input_directory, 7, header="")
        os.truncate(input_directory / f"{BIN_NAME}.roi", 100)
        yield 3
        yield KILL_STEP
        write_bin(input_directory, 7)
        yield SETTLE_TIME_S

    run = record_steps(input_directory, tmp_path / "run.h5", generate_steps())
    assert run.rejections.empty
    assert get_roi_numbers(run) == {BIN_NAME: list(range(2, 9))}
    assert get_sample_summaries(run)[BIN_NAME]["imaged_volume_ml"] == pytest.approx(HEADER_VOLUME_ML)
    assert_same_rows(run.path, record_run(input_directory).path)


def test_incomplete_bin_is_pending_at_the_stop(input_directory, tmp_path):
    write_bin(input_directory, 3)
    os.truncate(input_directory / f"{BIN_NAME}.roi", 100)
    run = record_steps(input_directory, tmp_path / "run.h5", [3])
    assert run.rejections.empty
    assert any(f"{BIN_NAME}.adc is pending" in note for note in run.summary()["notes"])


def test_changed_rows_are_rejected_and_not_recorded_again(input_directory, tmp_path):
    write_bin(input_directory, 3)
    record_finished_input(input_directory, tmp_path / "run.h5")
    write_bin(input_directory, 4, seed=1)
    run = record_finished_input(input_directory, tmp_path / "run.h5")
    assert len(run.particles) == 3
    (reason,) = run.rejections.reason
    assert "changed after they had been recorded" in reason


def test_formats_share_a_directory_and_a_selected_file_reads_only_its_bin(input_directory, record_run):
    write_bin(input_directory, 3)
    write_bin(input_directory, 2, OTHER_BIN_NAME, seed=1)
    cv2.imwrite(str(input_directory / "particle.png"), draw_particle(1, seed=2))
    assert len(record_run(input_directory).particles) == 6
    assert get_roi_numbers(record_run(input_directory / f"{OTHER_BIN_NAME}.roi")) == {OTHER_BIN_NAME: [2, 3]}


def test_bins_are_refused_as_slides(input_directory, tmp_path):
    write_bin(input_directory, 1)
    with pytest.raises(InputError, match="is an Imaging FlowCytobot's file"):
        meltline.process(
            input_directory, tmp_path / "run.h5", settings=Settings().with_overrides(slides={"in_3d": True})
        )


@pytest.mark.usefixtures("installed_plugin")
def test_broken_plugin_is_skipped_with_a_warning(tmp_path, monkeypatch, caplog):
    metadata_directory = tmp_path / "broken-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[meltline.formats]\nbroken = missing_module:Format\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = [format_class.__name__ for format_class in registry.list_input_formats("particles")]
    assert names == ["IfcbFormat", "FlowCamFormat", "ImageDirectoryFormat"]
    assert "the input format 'broken' (missing_module:Format) cannot be loaded" in caplog.text
