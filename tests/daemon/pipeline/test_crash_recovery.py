"""After a crash of any process or a failed write, the recorded rows equal those of an undisturbed run.

The supervisor is the command's own process. Its children are the source, which reads the input, the workers, which
analyse it, and the recorder, which writes each result to the journal and then to the run file.
"""

import contextlib
import os
import random
import resource
import signal
import subprocess
import time

import psutil
import pytest

import meltline
from tests.helpers.commands import list_child_processes, run_command, start_command, stop_command
from tests.helpers.fault_injection import CRASHING_DECODER_CODE, append_crash_marker, inject_code
from tests.helpers.files import list_file_names, write_pipeline_settings
from tests.helpers.polling import wait_until
from tests.helpers.run_files import assert_same_rows, read_committed_count, read_live_summary
from tests.helpers.simulated_flowcam import simulate_run

MODEL_OPTIONS = ("--model", "icecore-sim")
DELAYED_COMPLETION_CODE = """
    import meltline.pipeline.worker as worker
    send_message = worker.send_message
    delayed_messages = []
    def send_with_delay(socket, message):
        delayed_messages.append((socket, message))
        if message.kind == worker.TaskCompleted.kind:
            # If another task is waiting, this task's two messages are sent only after that task.
            retained_count = 2 if socket.poll(50) else 0
            while len(delayed_messages) > retained_count:
                send_message(*delayed_messages.pop(0))
    worker.send_message = send_with_delay
"""


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture
def process_arguments(large_input_directory, output_path):
    return ("process", large_input_directory, "-o", output_path, *MODEL_OPTIONS)


@pytest.fixture
def small_disk(tmp_path):
    """Yield the mount point of a 120 MB file system, or skip the test if it cannot be mounted."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120m", "none", mount_point], capture_output=True)
    if mount.returncode != 0:
        pytest.skip("mounting a small disk needs root; test_failed_writes_lose_no_rows covers failed writes")
    yield mount_point
    subprocess.run(["umount", "-l", mount_point], check=True)


def fill_disk(mount_point):
    """Use up the free space with one file, and return that file's path."""
    filler_path = mount_point / "filler"
    with contextlib.suppress(OSError), filler_path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    return filler_path


def write_reserve_settings(directory, reserve_mb):
    settings_path = directory / "line.toml"
    settings_path.write_text(f"[storage]\nreserve_mb = {reserve_mb}\n[pipeline]\nworkers = 1")
    return settings_path


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_exit(processes):
    wait_until(lambda: not any(map(is_alive, processes)))


def wait_for_commit_or_exit(process, output_path, previous_count):
    wait_until(lambda: read_committed_count(output_path) > previous_count or process.poll() is not None)


def assert_contains_only_complete_files(partial_path, complete_path):
    """Assert that each input file that the partial run has started is in it exactly once, with all its particles."""
    columns = ["particle_id", "sample", "source_file", "class_name"]
    partial = meltline.open_run(partial_path).particles[columns]
    complete = meltline.open_run(complete_path).particles[columns]
    started_files = set(zip(partial["sample"], partial.source_file, strict=True))
    expected = [row for row in complete.itertuples(index=False) if (row.sample, row.source_file) in started_files]
    assert sorted(partial.itertuples(index=False)) == sorted(expected)


@pytest.mark.parametrize("role", ["source", "worker", "recorder"])
def test_killed_child_is_replaced(process_arguments, output_path, reference_run_path, role):
    rng = random.Random(role)
    kill_count = 0
    with start_command(*process_arguments) as process:
        while process.poll() is None and kill_count < 4:
            wait_for_commit_or_exit(process, output_path, read_committed_count(output_path))
            time.sleep(rng.uniform(0, 0.05))
            if children := list_child_processes(process, role):
                kill_processes(rng.sample(children, 1))
                kill_count += 1
        _, log = process.communicate(timeout=120)
    assert process.returncode == 0, log
    assert kill_count > 0
    assert_same_rows(output_path, reference_run_path)


@pytest.mark.slow
def test_run_resumes_after_supervisor_is_killed_at_any_time(process_arguments, output_path, reference_run_path):
    rng = random.Random(4)
    journal_path = output_path.with_name("run.h5.journal")
    for attempt in range(8):
        waits_for_commit = attempt % 2 == 1
        kills_children = attempt % 4 < 2
        with start_command(*process_arguments) as process:
            previous_count = read_committed_count(output_path)
            wait_until(lambda: journal_path.exists() or process.poll() is not None)
            if waits_for_commit:
                wait_for_commit_or_exit(process, output_path, previous_count)
            max_delay_s = 0.1 if waits_for_commit or not previous_count else 1.5
            time.sleep(rng.uniform(0, max_delay_s))
            children = list_child_processes(process)
            if kills_children:
                kill_processes(children)
            process.kill()
            wait_for_exit(children)
        if output_path.exists():
            item_counts = read_live_summary(output_path)["items"]
            assert previous_count <= item_counts["committed"] <= read_committed_count(reference_run_path)
            assert item_counts["rejected"] == 0
            assert_contains_only_complete_files(output_path, reference_run_path)
    assert run_command(*process_arguments).returncode == 0
    assert_same_rows(output_path, reference_run_path)
    assert list_file_names(output_path.parent) == ["run.h5"]


@pytest.mark.slow
def test_truncated_run_file_is_rebuilt_from_journal(large_input_directory, output_path, reference_run_path):
    with start_command("watch", large_input_directory, "-o", output_path, *MODEL_OPTIONS):
        wait_until(lambda: read_committed_count(output_path) == read_committed_count(reference_run_path))
    os.truncate(output_path, output_path.stat().st_size // 2)
    assert run_command("recover", output_path).returncode == 0
    assert_same_rows(output_path, reference_run_path)
    assert meltline.open_run(output_path).sealed


def test_interrupted_run_is_sealed_and_resumes(process_arguments, output_path, reference_run_path):
    with start_command(*process_arguments, "--workers", 1, start_new_session=True) as process:
        wait_until(lambda: read_committed_count(output_path))
        os.killpg(process.pid, signal.SIGINT)
        _, log = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "run the same command again" in log
    assert list_file_names(output_path.parent) == ["run.h5"]
    assert read_committed_count(output_path) < read_committed_count(reference_run_path)
    assert run_command(*process_arguments).returncode == 0
    assert_same_rows(output_path, reference_run_path)


@pytest.mark.slow
def test_suspended_worker_is_replaced(process_arguments, output_path, reference_run_path, tmp_path):
    settings_path = write_pipeline_settings(tmp_path, stall_s=3, workers=2)
    with start_command(*process_arguments, "--settings", settings_path) as process:
        wait_until(lambda: read_committed_count(output_path))
        worker = list_child_processes(process, "worker")[0]
        worker.suspend()
        process.communicate(timeout=120)
    assert process.returncode == 0
    assert not is_alive(worker)
    assert_same_rows(output_path, reference_run_path)


@pytest.mark.slow
def test_item_that_repeatedly_crashes_workers_is_rejected(
    record_run, run_directory, output_path, tmp_path, monkeypatch
):
    input_directory = run_directory.parent
    frame_directory = simulate_run(input_directory / "raw", 40, "frames")
    all_particles = record_run(input_directory).particles
    append_crash_marker(frame_directory / "rawfile_000017.tif")
    append_crash_marker(run_directory / "ice_000002.tif")
    inject_code(monkeypatch, tmp_path, "worker", CRASHING_DECODER_CODE)
    assert run_command("process", input_directory, "-o", output_path, cwd=tmp_path).returncode == 1
    run = meltline.open_run(output_path)
    assert run.rejections.file.tolist() == ["ice_000002.tif", "rawfile_000017.tif"]
    assert run.rejections.reason.str.contains("crashed or stalled a worker").all()
    expected_ids = all_particles.particle_id[all_particles.source_file != "rawfile_000017.tif"]
    assert run.particles.particle_id.tolist() == expected_ids.tolist()


@pytest.mark.slow
def test_valid_item_is_not_rejected_when_next_item_crashes_worker(frame_directory, output_path, tmp_path, monkeypatch):
    """The worker's `TaskCompleted` is delayed, as on a busy computer, and is lost in the crash."""
    crashing_path = frame_directory / "rawfile_000018.tif"
    append_crash_marker(crashing_path)
    inject_code(monkeypatch, tmp_path, "worker", CRASHING_DECODER_CODE + DELAYED_COMPLETION_CODE)
    assert run_command("process", frame_directory, "-o", output_path, "--workers", 1, cwd=tmp_path).returncode == 1
    assert meltline.open_run(output_path).rejections.file.tolist() == [crashing_path.name]


@pytest.mark.slow
@pytest.mark.parametrize("max_file_bytes", [1_500_000, 6_000_000])
def test_failed_writes_lose_no_rows(process_arguments, output_path, reference_run_path, max_file_bytes):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    result = run_command(*process_arguments, preexec_fn=limit_file_size)
    assert result.returncode == 2
    assert "cannot be written" in result.stderr
    assert "Traceback" not in result.stderr
    assert run_command(*process_arguments).returncode == 0
    assert_same_rows(output_path, reference_run_path)


@pytest.mark.slow
@pytest.mark.parametrize("reserve_mb", [0, 5])
def test_full_disk_stops_process_and_loses_no_rows(
    large_input_directory, reference_run_path, tmp_path, small_disk, reserve_mb
):
    output_path = small_disk / "run.h5"
    settings_path = write_reserve_settings(tmp_path, reserve_mb)
    arguments = ("process", large_input_directory, "-o", output_path, *MODEL_OPTIONS, "--settings", settings_path)
    with start_command(*arguments) as process:
        wait_until(lambda: read_committed_count(output_path))
        filler_path = fill_disk(small_disk)
        _, log = process.communicate(timeout=60)
    assert process.returncode == 2
    assert "Nothing is lost" in log
    assert "Traceback" not in log
    filler_path.unlink()
    assert run_command(*arguments).returncode == 0
    assert_same_rows(output_path, reference_run_path)


@pytest.mark.slow
@pytest.mark.parametrize("reserve_mb", [0, 5])
def test_watch_waits_for_disk_space(large_input_directory, reference_run_path, tmp_path, small_disk, reserve_mb):
    output_path = small_disk / "run.h5"
    settings_path = write_reserve_settings(tmp_path, reserve_mb)
    arguments = ("watch", large_input_directory, "-o", output_path, *MODEL_OPTIONS, "--settings", settings_path)
    with start_command(*arguments) as process:
        wait_until(lambda: read_committed_count(output_path))
        filler_path = fill_disk(small_disk)
        assert any("waiting for space" in line for line in process.stderr)
        filler_path.unlink()
        wait_until(lambda: read_committed_count(output_path) == read_committed_count(reference_run_path))
        stop_command(process)
    assert_same_rows(output_path, reference_run_path)
