"""Tests that `watch` records a FlowCam's directory during a run exactly as `process` does afterwards."""

import random
import shutil
import signal
import time

import pytest

from tests.helpers.commands import run_json_command, start_command, stop_command
from tests.helpers.polling import wait_until
from tests.helpers.real_data import list_complete_real_runs
from tests.helpers.run_files import assert_same_rows, read_live_summary
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run
from tests.helpers.skip_markers import needs_real_flowcam_data


@pytest.fixture
def watched_directory(tmp_path):
    directory = tmp_path / "watched"
    directory.mkdir()
    return directory


@pytest.fixture
def settings_path(tmp_path):
    return tmp_path / "line.toml"


@pytest.mark.parametrize("form", ["run", "frames", "export"])
def test_delayed_writes_give_same_rows_as_finished_directory(record_run, watched_directory, output_path, form):
    particle_counts = []

    def sample_particle_count(frame_index):
        if frame_index % 10 == 0:
            particle_counts.append(read_live_summary(output_path)["particles"])

    with start_command("watch", watched_directory, "-o", output_path, "--model", "icecore-sim") as process:
        wait_until(output_path.exists)
        run_directory = watched_directory / "ice"
        simulate_run(run_directory, 130, form, pace_fps=22, delay_writes=True, after_frame=sample_particle_count)
        stop_command(process, signal.SIGTERM)
    assert process.returncode == 0
    assert particle_counts == sorted(particle_counts)
    assert len(set(particle_counts)) > 2
    assert_same_rows(output_path, record_run(watched_directory, model="icecore-sim").path)


def replay_list_and_collages(source_directory, target_directory, rng):
    """Write the list in chunks of random size, and each collage in two steps after the rows that refer to it."""
    target_directory.mkdir()
    list_path = next(source_directory.glob("*.lst"))
    list_bytes = list_path.read_bytes()
    collage_paths = sorted(source_directory.glob(f"{list_path.stem}_0*.tif"))
    with (target_directory / list_path.name).open("wb", buffering=0) as list_file:
        while list_file.tell() < len(list_bytes):
            offset = list_file.tell()
            chunk_size = rng.randrange(len(list_bytes) // 15)
            list_file.write(list_bytes[offset : offset + chunk_size])
            while collage_paths and find_last_reference(list_bytes, collage_paths[0]) < list_file.tell():
                collage_path = collage_paths.pop(0)
                (target_directory / collage_path.name).write_bytes(collage_path.read_bytes()[:5000])
                time.sleep(0.03)
                shutil.copyfile(collage_path, target_directory / collage_path.name)
            time.sleep(0.02)


def find_last_reference(list_bytes, collage_path):
    """Return the byte offset at which the list last names the collage, or the collage of a binary mask."""
    return list_bytes.rfind(collage_path.name.replace("_bin", "").encode())


def copy_missing_files(source_directory, target_directory):
    for source_path in source_directory.iterdir():
        if not (target_directory / source_path.name).exists():
            shutil.copyfile(source_path, target_directory / source_path.name)


def wait_for_sample(output_path, **expected_fields):
    """Wait until the live summary has a sample with `expected_fields`, and return that sample."""

    def find_sample():
        samples = read_live_summary(output_path)["samples"]
        return next((sample for sample in samples if expected_fields.items() <= sample.items()), None)

    return wait_until(find_sample)


@needs_real_flowcam_data
@pytest.mark.slow
def test_provisional_volume_of_replayed_real_runs_converges_to_vendor_volume(
    record_run, watched_directory, settings_path, tmp_path
):
    """The first run of each instrument takes its VolumeCF from the settings, and later ones from the previous run."""
    station_40, *vickot_runs = list_complete_real_runs()
    for output_name, source_directories, instrument_settings in (
        ("station", [station_40], "flow_cell_depth_um = 100\nvolume_cf = 0.8415\nregion_px = [0, 0, 1291, 963]"),
        ("first", vickot_runs[:1], "flow_cell_depth_um = 100\nvolume_cf = 0.8677\nregion_px = [1, 1, 1278, 958]"),
        ("later", vickot_runs[1:], ""),
    ):
        settings_path.write_text(f"[instrument]\n{instrument_settings}")
        output_path = tmp_path / f"{output_name}.h5"
        with start_command("watch", watched_directory, "-o", output_path, "--settings", settings_path) as process:
            wait_until(output_path.exists)
            for source_directory in source_directories:
                vendor_summary = record_run(source_directory).summary()
                vendor_volume_ml = vendor_summary["imaged_volume_ml"]
                sample_fields = {"name": source_directory.name, "particles": vendor_summary["particles"]}
                target_directory = watched_directory / source_directory.name

                replay_list_and_collages(source_directory, target_directory, random.Random(0))
                live_volume_ml = wait_for_sample(output_path, **sample_fields, provisional=True)["imaged_volume_ml"]
                print(f"{source_directory.name}: live / vendor {live_volume_ml / vendor_volume_ml:.4f}")
                assert live_volume_ml == pytest.approx(vendor_volume_ml, rel=0.02)

                copy_missing_files(source_directory, target_directory)
                # The sample has the summary file's rounded volume until the .ctx file has been read too.
                wait_for_sample(output_path, **sample_fields, provisional=False, imaged_volume_ml=vendor_volume_ml)
            stop_command(process)
        assert_same_rows(output_path, record_run(watched_directory).path)


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_network_share_without_events_is_fully_recorded_despite_outage(
    record_run, watched_directory, output_path, settings_path, tmp_path, leaves_mount_point
):
    """A symbolic link simulates the network share, because filesystem events are not reported through it."""
    remote_directory = tmp_path / "remote"
    remote_directory.mkdir()
    mount_path = watched_directory / "share"
    mount_path.symlink_to(remote_directory)
    settings_path.write_text("[pipeline]\npatience_s = 1.5")

    def simulate_outage(frame_index):
        if frame_index == 50:
            mount_path.unlink()
            if leaves_mount_point:
                mount_path.mkdir()
        elif frame_index == 120:
            if leaves_mount_point:
                mount_path.rmdir()
            mount_path.symlink_to(remote_directory)

    with start_command("watch", watched_directory, "-o", output_path, "--settings", settings_path) as process:
        wait_until(output_path.exists)
        simulate_run(remote_directory / "ice", 150, pace_fps=22, delay_writes=True, after_frame=simulate_outage)
        reference_run = record_run(watched_directory)
        wait_until(lambda: read_live_summary(output_path)["particles"] == len(reference_run.particles))
        stop_command(process)
    assert_same_rows(output_path, reference_run.path)


def test_corrupt_file_is_rejected_after_timeout(frame_directory, output_path, settings_path):
    (frame_directory / "rawfile_000020.tif").write_bytes(b"II*\0")
    settings_path.write_text("[pipeline]\npatience_s = 3")
    with start_command("watch", frame_directory, "-o", output_path, "--settings", settings_path) as process:
        wait_until(lambda: read_live_summary(output_path)["items"]["committed"] == 59)
        wait_until(lambda: read_live_summary(output_path)["items"]["rejected"] == 1)
        stdout, _ = stop_command(process)
    assert "rawfile_000020.tif" in stdout


def test_partly_written_file_stays_pending_and_is_processed_on_resume(
    record_run, frame_directory, output_path, tmp_path
):
    last_frame_path = frame_directory / "rawfile_000059.tif"
    complete_copy_path = shutil.copy2(last_frame_path, tmp_path)
    last_frame_path.write_bytes(last_frame_path.read_bytes()[:1000])
    with start_command("watch", frame_directory, "-o", output_path) as process:
        wait_until(output_path.exists)
        stop_command(process)
    summary = run_json_command("summary", output_path)
    assert summary["items"] == {"seen": 60, "committed": 59, "rejected": 0, "pending": 1}
    assert summary["imaged_volume_ml"] == pytest.approx(59 * SMALL_OPTICS.frame_volume_ml)

    shutil.copy2(complete_copy_path, last_frame_path)
    assert run_json_command("process", frame_directory, "-o", output_path)["items"]["committed"] == 60
    assert_same_rows(output_path, record_run(frame_directory).path)


def test_renamed_run_is_not_counted_twice(record_run, run_directory, output_path):
    expected_particle_count = len(record_run(run_directory).particles)
    with start_command("watch", run_directory.parent, "-o", output_path) as process:
        wait_until(lambda: read_live_summary(output_path)["items"]["committed"] >= 5)
        run_directory.rename(run_directory.with_name("ice, bag 12"))
        stop_command(process)
    assert read_live_summary(output_path)["particles"] == expected_particle_count
