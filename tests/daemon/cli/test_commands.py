"""Run the main commands as subprocesses, and check their output, exit codes and files."""

import os
import subprocess
import sys

import h5py
import pytest

import meltline
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from tests.helpers.commands import run_command, run_json_command, start_command
from tests.helpers.files import list_file_names
from tests.helpers.polling import wait_until
from tests.helpers.run_files import assert_same_rows
from tests.helpers.simulated_flowcam import simulate_run


def test_process_writes_only_its_run_file_and_summary_is_consistent(record_run, run_directory, tmp_path):
    input_mtimes_ns = {path: path.stat().st_mtime_ns for path in run_directory.iterdir()}
    result = run_command("process", run_directory, "-o", tmp_path / "out" / "run.h5", "--model", "icecore-sim")
    assert result.returncode == 0 and "dust" in result.stdout
    assert list_file_names(tmp_path / "out") == ["run.h5"]
    assert {path: path.stat().st_mtime_ns for path in run_directory.iterdir()} == input_mtimes_ns
    summary = run_json_command("summary", tmp_path / "out" / "run.h5", "--by-time", 1)
    assert summary["particles"] == sum(statistics["count"] for statistics in summary["classes"].values()) > 100
    assert summary["raw_concentration_per_ml"] == summary["particles"] / summary["imaged_volume_ml"]
    assert summary["items"]["seen"] == summary["items"]["committed"]
    assert summary["execution_provider"] == Classifier(ClassifierModel.open("icecore-sim")).provider
    assert "(all)" in run_command("summary", tmp_path / "out" / "run.h5", "--by-time", 1).stdout
    assert_same_rows(tmp_path / "out" / "run.h5", record_run(run_directory, model="icecore-sim").path)


def test_rejected_file_is_printed_and_sets_exit_code(run_directory, tmp_path):
    (run_directory / "ice_000001.tif").write_bytes(b"II*\0")
    result = run_command("process", run_directory, "-o", tmp_path / "run.h5")
    assert result.returncode == 1
    assert "Rejected ice/ice_000001.tif: the " in result.stdout and "1 rejected" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("process nowhere -o run.h5", "nowhere does not exist"),
        ("watch nowhere -o run.h5", "nowhere does not exist"),
        ("process empty -o run.h5", "holds no FlowCam"),
        ("process runs -o run.h5 --model nothing", "flowcam-general, icecore-general, icecore-sim"),
        ("process runs -o run.h5 --model icecore-sim", "only simulated particles"),
        ("process runs -o run.h5 --model icecore-sim --model flowcam-general", "one classifier"),
        ("process runs -o runs/ice/ice.ctx/run.h5", "cannot be written"),
        ("process runs -o empty", "is a directory"),
        ("process runs -o runs/ice/truth.json", "never overwritten"),
        ("process runs -o run.h5 --um-per-px 0", "um_per_px"),
        ("process runs -o run.h5 --sample-sheet none.csv", "none.csv"),
        ("summary run.h5", "does not exist"),
        ("recover run.h5", "nothing to recover"),
        ("evaluate flowcam-general empty", "no labelled images"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(run_directory, tmp_path, arguments, expected_message):
    (tmp_path / "empty").mkdir()
    (run_directory / "SIMULATED.txt").unlink()
    result = run_command(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_message in result.stderr
    assert list_file_names(tmp_path) == ["empty", "runs"]


def test_cuda_device_without_gpu_is_an_error(run_directory, tmp_path):
    arguments = ("process", run_directory, "-o", tmp_path / "run.h5", "--model", "icecore-sim", "--device", "cuda")
    result = run_command(*arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "CUDA" in result.stderr
    assert list_file_names(tmp_path) == ["runs"]


def test_simulation_only_model_leaves_real_samples_unclassified(record_run, run_directory):
    (simulate_run(run_directory.parent / "real", 10, seed=1) / "SIMULATED.txt").unlink()
    simulated, real = record_run(run_directory.parent, model="icecore-sim").summary()["samples"]
    assert simulated["classes"]["unclassified"]["count"] == 0
    assert real["classes"]["unclassified"]["count"] == real["particles"] > 0
    assert real["classes"]["dust"]["concentration_per_ml"] is None


def test_same_config_resumes_and_different_config_is_rejected(record_run, run_directory, tmp_path):
    output_path = tmp_path / "run.h5"
    meltline.process(run_directory.parent, output_path)
    simulate_run(run_directory.parent / "later", 20, "frames", seed=1)
    meltline.process(run_directory.parent, output_path)
    assert_same_rows(output_path, record_run(run_directory.parent).path)
    with h5py.File(output_path) as file:
        assert file["volume/imaged_volume_ml"][:].sum() == pytest.approx(file["samples/imaged_volume_ml"][:].sum())
    content = output_path.read_bytes()
    with pytest.raises(meltline.MeltlineError, match="differs in its inputs, model"):
        meltline.process(run_directory, output_path, model="icecore-sim")
    assert output_path.read_bytes() == content


def test_second_writer_of_run_file_is_rejected(run_directory, tmp_path):
    with start_command("watch", run_directory, "-o", tmp_path / "run.h5"):
        wait_until((tmp_path / "run.h5").exists)
        result = run_command("process", run_directory, "-o", tmp_path / "run.h5")
    assert result.returncode == 2 and "another meltline" in result.stderr


def test_escape_sequences_in_names_are_not_printed(run_directory, tmp_path):
    renamed_directory = run_directory.rename(run_directory.with_name(os.fsdecode(b"\x1b[31m[bold]\xe5")))
    (renamed_directory / "ice_000001.tif").write_bytes(b"")
    result = run_command("process", renamed_directory.parent, "-o", tmp_path / "run.h5")
    assert "[bold]" in result.stdout and "\x1b" not in result.stdout
    assert "1 rejected" in result.stdout


@pytest.mark.paced
def test_demo_prints_live_counts_and_keeps_run_file(tmp_path):
    result = run_command("demo", "--seconds", 8, "-o", tmp_path / "demo.h5")
    assert result.returncode == 0 and "dust" in result.stderr and "cut short" in result.stdout
    assert list_file_names(tmp_path) == ["demo.h5"]
    assert meltline.open_run(tmp_path / "demo.h5").particles.depth_m.count() > 150


def test_resume_keeps_omitted_sample_sheet_and_settings(run_directory, tmp_path):
    (tmp_path / "sheet.csv").write_text("sample,Before (mL),After (mL)\nice,34,0.5")
    (tmp_path / "line.toml").write_text("[results]\nmin_diameter_um = 2")
    arguments = ("process", run_directory, "-o", tmp_path / "run.h5")
    first_summary = run_json_command(
        *arguments, "--sample-sheet", tmp_path / "sheet.csv", "--settings", tmp_path / "line.toml"
    )
    assert run_json_command(*arguments) == first_summary
    assert first_summary["concentration_per_ml"] < first_summary["raw_concentration_per_ml"] / 60


def test_app_imports_no_slow_libraries():
    code = "import sys, meltline.cli.app; print(sys.modules.keys() & {'numpy', 'h5py', 'pydantic', 'zmq', 'cv2'})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
