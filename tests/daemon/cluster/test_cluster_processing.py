"""A run on a Dask cluster records the same rows as a local run, also when the cluster's processes fail."""

import contextlib
import shutil
import socket

import numpy as np
import pytest
from distributed import Client

import meltline
from meltline.cluster.connection import fetch_worker_thread_counts
from meltline_core.simulation_marker import write_simulation_marker
from meltline_simulators.phytoliths.sectors import SimulatedSector
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from tests.helpers.commands import run_command, start_command
from tests.helpers.dask_cluster import LocalDaskCluster
from tests.helpers.fault_injection import CRASHING_DECODER_CODE, append_crash_marker, inject_code
from tests.helpers.files import list_file_names
from tests.helpers.model_copies import copy_model_with_class_names
from tests.helpers.phytolith_sectors import MICROSCOPE, SECTOR_PLANE_COUNT, build_3d_settings, write_planes
from tests.helpers.polling import wait_until
from tests.helpers.run_files import assert_same_rows, read_committed_count

MODEL_OPTIONS = ("--model", "icecore-sim")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield a cluster of two Dask workers, whose analysis subprocesses abort on an image with the crash marker."""
    directory = tmp_path_factory.mktemp("cluster")
    with contextlib.closing(LocalDaskCluster(directory)) as cluster:
        with pytest.MonkeyPatch.context() as monkeypatch:
            inject_code(monkeypatch, directory, "worker", CRASHING_DECODER_CODE)
            for thread_count in (1, 2):
                cluster.add_worker(thread_count)
        yield cluster


@pytest.fixture
def empty_cluster(tmp_path_factory):
    with contextlib.closing(LocalDaskCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


def has_worker_subprocess(dask_worker):
    return any(child.cmdline()[-1:] == ["worker"] for child in dask_worker.children())


def test_run_survives_loss_of_workers_and_resumes_after_loss_of_scheduler(
    empty_cluster, large_input_directory, reference_run_path, tmp_path
):
    cluster = empty_cluster
    output_path = tmp_path / "run.h5"
    with start_command(
        "process", large_input_directory, "-o", output_path, *MODEL_OPTIONS, "--scheduler", cluster.address
    ) as process:
        assert "has no workers" in process.stderr.readline()
        first_worker = cluster.add_worker()
        wait_until(lambda: read_committed_count(output_path))
        first_worker.kill()
        assert any("has no workers" in line for line in process.stderr)
        previous_count = read_committed_count(output_path)
        cluster.add_worker()
        wait_until(lambda: read_committed_count(output_path) > previous_count + 100)
        cluster.scheduler.kill()
        _, log = process.communicate(timeout=90)
    assert process.returncode == 2
    assert "is lost; run the same command again" in log
    assert "Traceback" not in log
    assert read_committed_count(output_path) < read_committed_count(reference_run_path)
    meltline.process(large_input_directory, output_path, model="icecore-sim")
    assert_same_rows(output_path, reference_run_path)


def test_cluster_records_same_rows_as_local_run_and_leaves_no_subprocess(
    cluster, large_input_directory, reference_run_path, tmp_path
):
    run = meltline.process(large_input_directory, tmp_path / "run.h5", model="icecore-sim", scheduler=cluster.address)
    assert_same_rows(run.path, reference_run_path)
    wait_until(lambda: not any(has_worker_subprocess(dask_worker) for dask_worker in cluster.workers))


def test_only_crashing_item_is_rejected_and_dask_workers_survive(cluster, frame_directory, tmp_path):
    path = frame_directory / "rawfile_000017.tif"
    append_crash_marker(path)
    run = meltline.process(frame_directory, tmp_path / "run.h5", scheduler=cluster.address)
    assert run.rejections.file.tolist() == [path.name]
    assert "crashed" in run.rejections.reason[0]
    assert all(worker.poll() is None for worker in cluster.workers)


def test_recompute_with_detector_records_same_rows_as_local_run(cluster, record_run, tmp_path):
    simulate_slide(tmp_path / "scan", (1536, 1024), "ndpi", SimulatedScanner(0.6, 3, 7), tile_px=512)
    local_run = record_run(tmp_path / "scan", model="pollen-detector")
    options = ("--model", "pollen-detector", "--scheduler", cluster.address)
    assert run_command("recompute", local_run.path, "-o", tmp_path / "cluster.h5", *options).returncode == 0
    assert len(local_run.particles) > 5
    assert_same_rows(tmp_path / "cluster.h5", local_run.path)


def test_3d_sectors_give_same_rows_as_local_run(cluster, record_run, tmp_path):
    rng = np.random.default_rng(2)
    sector = SimulatedSector.generate_random(rng, MICROSCOPE, 420, SECTOR_PLANE_COUNT, ("spheroid psilate",))
    planes = list(sector.render_planes(rng))
    for rotation_count, name in enumerate("abc"):
        rotated_planes = [np.rot90(plane, rotation_count) for plane in planes]
        write_simulation_marker(write_planes(tmp_path / "sectors" / name, rotated_planes))
    local_run = record_run(tmp_path / "sectors", **build_3d_settings())
    run = meltline.process(
        local_run.config.inputs, tmp_path / "run.h5", settings=local_run.config.settings, scheduler=cluster.address
    )
    assert local_run.particles["sample"].nunique() == 3
    assert_same_rows(run.path, local_run.path)


def test_recompute_with_classifier_records_same_rows_as_local_run(cluster, reference_run_path, tmp_path):
    model = copy_model_with_class_names(tmp_path / "other", {"dust": "silt"})
    for name, options in (("local.h5", ()), ("cluster.h5", ("--scheduler", cluster.address))):
        result = run_command("recompute", reference_run_path, "-o", tmp_path / name, "--model", model, *options)
        assert result.returncode == 0, result.stderr
    assert (meltline.open_run(tmp_path / "cluster.h5").particles.class_name == "silt").sum() > 2048
    assert_same_rows(tmp_path / "cluster.h5", tmp_path / "local.h5")


def test_model_that_worker_cannot_open_fails_before_any_file_is_created(empty_cluster, run_directory, tmp_path):
    model = copy_model_with_class_names(tmp_path / "model", {})
    output_path = tmp_path / "out" / "run.h5"
    with start_command(
        "process", run_directory, "-o", output_path, "--model", model, "--scheduler", empty_cluster.address
    ) as process:
        assert "has no workers" in process.stderr.readline()
        shutil.rmtree(model)
        empty_cluster.add_worker()
        _, log = process.communicate(timeout=90)
    assert process.returncode == 2
    assert f"on {socket.gethostname()}, model '{model}'" in log
    assert list_file_names(output_path.parent) == []


def test_file_that_is_unreadable_only_on_cluster_fails_run_and_is_not_rejected(
    cluster, frame_directory, tmp_path, monkeypatch
):
    """The symlink resolves through each process's working directory, like a mount that only some computers have."""
    path = frame_directory / "rawfile_000017.tif"
    path.rename(tmp_path / "mounted.tif")
    path.symlink_to("/proc/self/cwd/mounted.tif")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(meltline.MeltlineError, match=f"on {socket.gethostname()} cannot read .*{path.name}"):
        meltline.process(frame_directory, "run.h5", scheduler=cluster.address)
    assert meltline.process(frame_directory, "run.h5").summary()["items"]["committed"] == 60


def test_paused_worker_does_not_block_run(cluster, frame_directory, tmp_path):
    def set_paused(is_paused, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if is_paused else 0.8

    with Client(cluster.address, set_as_default=False) as client:
        client.wait_for_workers(2)
        paused_addresses = [min(client.nthreads())]
        client.run(set_paused, True, workers=paused_addresses)
        wait_until(lambda: len(fetch_worker_thread_counts(client)) == 1)
        result = run_command("process", frame_directory, "-o", tmp_path / "run.h5", "--scheduler", cluster.address)
        client.run(set_paused, False, workers=paused_addresses)
    assert result.returncode == 0
    assert read_committed_count(tmp_path / "run.h5") == 60


@pytest.mark.parametrize(
    ("address", "expected_message"),
    [("", "is empty"), ("ftp://127.0.0.1:1", "not a scheduler's address"), (8786, "as text")],
)
def test_invalid_scheduler_address_is_reported(run_directory, tmp_path, address, expected_message):
    with pytest.raises(meltline.MeltlineError, match=expected_message):
        meltline.process(run_directory, tmp_path / "run.h5", scheduler=address)
    assert not (tmp_path / "run.h5").exists()
