"""Write the archive of runs that release 0.3.0 recorded with its shipped models. All data in it are simulated.

Run this in a checkout of that release:

    python -m tests.compatibility.write_shipped_archive tests/compatibility/release_0_3.tar.xz

`release_0_3.tar.xz` was written by commit 646d2c0. Never write it again.
"""

import shutil
import sys
import time
from pathlib import Path

import meltline
from meltline_models.model_directory import MANIFEST_FILE_NAME, SHIPPED_MODELS_DIRECTORY
from meltline_simulators.flowcam.camera import FlowCamOptics, FlowCellScene
from meltline_simulators.melt_line.ice_core import SimulatedIceCore
from meltline_simulators.melt_line.simulator import LineSimulator
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from tests.compatibility.write_archive import kill_process_tree, write_archive
from tests.helpers.commands import run_command, start_command
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until
from tests.helpers.reviewer import ScriptedReviewer, get_particle_ids
from tests.helpers.run_files import read_live_summary
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run

SHIPPED_ARCHIVE_DIRECTORY = Path("/tmp/meltline-release-0-3")
"""Run files store the absolute paths of their inputs, so the tests unpack the archive here."""
SHIPPED_MODEL_NAMES = ("flowcam-general", "icecore-sim", "pollen-detector")


def run_checked_command(*arguments):
    """Run `meltline` in the archive directory, and assert that it succeeds."""
    result = run_command(*arguments, cwd=SHIPPED_ARCHIVE_DIRECTORY)
    assert result.returncode == 0, result.stderr


def write_sample(model_name, sample_name, seed):
    """Add one sample to the input directory of `model_name`, at a pixel size that the model knows."""
    directory = SHIPPED_ARCHIVE_DIRECTORY / "inputs" / model_name / sample_name
    if model_name == "pollen-detector":
        simulate_slide(directory, (512, 512), "ndpi", SimulatedScanner(0.6, 3, 7), seed=seed, tile_px=512)
    elif model_name == "flowcam-general":
        simulate_run(directory, 8, scene=FlowCellScene(optics=FlowCamOptics(320, 240, um_per_px=1.6)), seed=seed)
    else:
        simulate_run(directory, 12, seed=seed)


def save_particles(run_path, name):
    """Save the rows that this release reads from `run_path`."""
    meltline.open_run(run_path).particles.to_parquet(SHIPPED_ARCHIVE_DIRECTORY / "expected" / f"{name}.parquet")


def write_model_runs(model_name):
    """Write a sealed and a crashed run of one sample, each with three reviews. A second sample stays unrecorded."""
    input_directory = SHIPPED_ARCHIVE_DIRECTORY / "inputs" / model_name
    sealed_path = SHIPPED_ARCHIVE_DIRECTORY / f"{model_name}.sealed.h5"
    crashed_path = SHIPPED_ARCHIVE_DIRECTORY / f"{model_name}.crashed.h5"
    write_sample(model_name, "first", seed=4)
    run_checked_command("process", input_directory, "-o", sealed_path, "--model", model_name)
    particle_count = meltline.open_run(sealed_path).summary()["particles"]
    with start_command(
        "watch", input_directory, "-o", crashed_path, "--no-dashboard", "--model", model_name
    ) as process:
        wait_until(lambda: read_live_summary(crashed_path)["particles"] == particle_count, 300)
        time.sleep(3)
        kill_process_tree(process)
    for run_path in (sealed_path, crashed_path):
        reviewer = ScriptedReviewer(run_path)
        reviewer.submit_labels(get_particle_ids(reviewer.fetch_page(order="recorded"))[:3], "shard")
        save_particles(run_path, run_path.stem)
    write_sample(model_name, "second", seed=5)


def write_calibrations():
    """Write a blank calibration and the recovery of one class, both measured with `icecore-sim`."""
    for seed in range(3):
        scene = FlowCellScene(0.3, optics=SMALL_OPTICS)
        simulate_run(SHIPPED_ARCHIVE_DIRECTORY / "scratch" / str(seed), 30, scene=scene, seed=seed)
    run_checked_command("process", "scratch", "-o", "blanks.h5", "--model", "icecore-sim")
    run_checked_command("calibrate", "blanks", "blanks.h5", "--all-blanks", "-o", "calibrations")
    dust = meltline.open_run(SHIPPED_ARCHIVE_DIRECTORY / "icecore-sim.sealed.h5").summary()["classes"]["dust"]
    reference_path = SHIPPED_ARCHIVE_DIRECTORY / "scratch" / "reference.csv"
    reference_path.write_text(f"sample,mass_ppb\nfirst,{1.25 * dust['mass_concentration_ng_ml']}\n")
    options = ["--class", "dust", "-o", "calibrations"]
    run_checked_command("calibrate", "recovery", "icecore-sim.sealed.h5", reference_path, *options)
    shutil.rmtree(SHIPPED_ARCHIVE_DIRECTORY / "scratch")


def write_crashed_line():
    """Kill a melt line in the middle of a melt, and let its camera continue for a moment."""
    ice = SimulatedIceCore(stick_count=1, stick_length_mm=60, tephra_position_mm=25)
    with (
        LineSimulator(SHIPPED_ARCHIVE_DIRECTORY / "line", ice, clock_speed=5, frames_per_s=1) as simulator,
        start_line(simulator.settings_path) as line,
    ):
        line.send_command("state", state="sample")
        wait_until(lambda: read_live_summary(line.list_run_files()[0])["particles"] > 10, 300)
        kill_process_tree(line.process)
        time.sleep(4)
    save_particles(line.list_run_files()[0], "line")
    shutil.rmtree(SHIPPED_ARCHIVE_DIRECTORY / "line" / "ports")


def copy_models():
    """Copy the directory of `icecore-sim`, as a user would before upgrading, and the other models' manifests."""
    for model_name in SHIPPED_MODEL_NAMES:
        model_directory = SHIPPED_ARCHIVE_DIRECTORY / "models" / model_name
        model_directory.mkdir(parents=True)
        pattern = "*" if model_name == "icecore-sim" else MANIFEST_FILE_NAME
        for path in (SHIPPED_MODELS_DIRECTORY / model_name).glob(pattern):
            shutil.copy(path, model_directory)


if __name__ == "__main__":
    (SHIPPED_ARCHIVE_DIRECTORY / "expected").mkdir(parents=True)
    copy_models()
    for shipped_name in SHIPPED_MODEL_NAMES:
        write_model_runs(shipped_name)
    write_calibrations()
    write_crashed_line()
    write_archive(sys.argv[1], SHIPPED_ARCHIVE_DIRECTORY)
    shutil.rmtree(SHIPPED_ARCHIVE_DIRECTORY)
