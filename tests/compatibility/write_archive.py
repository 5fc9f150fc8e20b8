"""Write the archive of stored files that the compatibility tests open. All data in it are simulated.

The archive must be written by the release whose format it pins, so run this in a checkout of that release:

    python -m tests.compatibility.write_archive tests/fixtures/format_1.tar.xz

`format_1.tar.xz` was written by commit 602fe60. Never write it again; add an archive for a new format version.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import time
from pathlib import Path

import meltline
from meltline_simulators.flowcam.camera import FlowCamOptics, FlowCellScene
from meltline_simulators.flowcam.populations import ParticlePopulation
from meltline_simulators.melt_line.ice_core import SimulatedIceCore
from meltline_simulators.melt_line.simulator import LineSimulator
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from tests.helpers.commands import list_child_processes, run_command, start_command
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until
from tests.helpers.reviewer import ScriptedReviewer, get_particle_ids, review_field
from tests.helpers.run_files import read_live_summary
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run

ARCHIVE_DIRECTORY = Path("/tmp/meltline-format-1")
"""Run files store the absolute paths of their inputs, so the tests unpack the archive here."""


def run_checked_command(*arguments):
    """Run `meltline` in the archive directory, and assert that it succeeds."""
    result = run_command(*arguments, cwd=ARCHIVE_DIRECTORY)
    assert result.returncode == 0, result.stderr


def kill_process_tree(process):
    """Stop and then kill `process` and its children, so that none of them can react."""
    members = [process, *list_child_processes(process)]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for member in members:
            os.kill(member.pid, signal_number)


def write_model():
    """Train a small classifier into a model directory."""
    run_checked_command("simulate", "labelled", "labelled", "--per-class", 40)
    options = ["--network", "fast", "--no-teacher", "--epochs", 4]
    run_checked_command("train", "classifier", "labelled", "-o", "model", *options)
    shutil.rmtree(ARCHIVE_DIRECTORY / "labelled")


def write_flow_input(directory, seed):
    """Write one sample in each of the FlowCam's forms, and a directory of plain images."""
    simulate_run(directory / "listed", 20, seed=seed, particles_per_collage=20)
    simulate_run(directory / "exported", 4, "export", seed=seed + 1)
    simulate_run(
        directory / "raw", 3, "frames", FlowCellScene(optics=FlowCamOptics(width_px=320, height_px=240)), seed=seed + 2
    )
    simulate_run(directory / "images", 2, "export", seed=seed + 3)
    for table in [*directory.glob("images/*.csv"), *directory.glob("images/*.ctx"), *directory.glob("images/*.txt")]:
        if table.name != "SIMULATED.txt":
            table.unlink()


def write_flow_run():
    """Record a FlowCam run with a sample sheet, and review it."""
    write_flow_input(ARCHIVE_DIRECTORY / "flow", seed=0)
    (ARCHIVE_DIRECTORY / "sheet.csv").write_text(
        "sample,role,depth_top_m,depth_bottom_m,volume_before_ml,volume_after_ml\n"
        "listed,sample,10,10.2,30,0.5\nexported,replicate,10,10.2,1,20\nraw,blank,,,,\nimages,sample,11,11.2,,\n"
    )
    run_checked_command("process", "flow", "-o", "flow.h5", "--model", "model", "--sample-sheet", "sheet.csv")
    first_reviewer = ScriptedReviewer(ARCHIVE_DIRECTORY / "flow.h5")
    second_reviewer = ScriptedReviewer(None, "Bo", first_reviewer.session)
    particle_ids = get_particle_ids(first_reviewer.fetch_page(order="recorded"))
    first_reviewer.submit_labels(particle_ids[:6], "dust", note="first pass")
    first_reviewer.submit_labels(particle_ids[6:8], "shard", "maybe")
    second_reviewer.submit_labels(particle_ids[:2], "dust", "no")
    second_reviewer.submit_labels(particle_ids[8:9], "camp")
    second_reviewer.submit_request("undo")
    commonest_class = meltline.open_run(ARCHIVE_DIRECTORY / "flow.h5").particles.class_name.mode()[0]
    first_reviewer.submit_request("audit", choice={"class_name": commonest_class}, size=5)


def write_crashed_run():
    """Kill `watch` while it has recorded one part of its input, and then add the rest."""
    write_flow_input(ARCHIVE_DIRECTORY / "crashed", seed=10)
    (ARCHIVE_DIRECTORY / "crashed" / "listed" / "stray.lst").write_text("not a list\n")
    output = ARCHIVE_DIRECTORY / "crashed.h5"
    options = ["--model", ARCHIVE_DIRECTORY / "model"]
    run_command("process", ARCHIVE_DIRECTORY / "crashed", "-o", ARCHIVE_DIRECTORY / "count.h5", *options)
    expected = meltline.open_run(ARCHIVE_DIRECTORY / "count.h5").summary()
    (ARCHIVE_DIRECTORY / "count.h5").unlink()
    with start_command("watch", ARCHIVE_DIRECTORY / "crashed", "-o", output, "--no-dashboard", *options) as process:
        wait_until(lambda: read_live_summary(output)["particles"] == expected["particles"], 300)
        time.sleep(5)
        kill_process_tree(process)
    simulate_run(ARCHIVE_DIRECTORY / "crashed" / "later", 8, seed=20)
    run_command("process", ARCHIVE_DIRECTORY / "crashed", "-o", ARCHIVE_DIRECTORY / "uninterrupted.h5", *options)


def write_slide_runs():
    """Record and review a slide, and record a 3D sector."""
    scan = simulate_slide(
        ARCHIVE_DIRECTORY / "slide", (512, 512), "ndpi", SimulatedScanner(0.6, 3, 7), seed=4, tile_px=512
    )
    run_checked_command(
        "process", "slide", "-o", "slide.h5", "--model", "pollen-detector", "--sample-sheet", "slide/samples.csv"
    )
    reviewer = ScriptedReviewer(ARCHIVE_DIRECTORY / "slide.h5")
    field = reviewer.fetch_field(reviewer.session.get_overview()["samples"][0], 0)
    region = {key: field[key] for key in ("sample", "field", "rect")}
    review_field(reviewer, field, scan)
    reviewer.submit_request("draw", **region, box=[2, 2, 22, 22], class_name="Pinus")
    run_checked_command("simulate", "phytoliths", "sector", "--sectors", 1, "--side-px", 640, "--planes", 32)
    run_checked_command("process", "sector", "-o", "sector.h5", "--3d")
    shutil.rmtree(ARCHIVE_DIRECTORY / "sector")


def write_line_runs():
    """Melt one stick into a sealed run file, roll over, and kill the line during the blank that follows."""
    ice = SimulatedIceCore(stick_count=1, stick_length_mm=60, tephra_position_mm=25)
    with (
        LineSimulator(ARCHIVE_DIRECTORY / "line", ice, clock_speed=5, frames_per_s=1) as simulator,
        start_line(simulator.settings_path) as line,
    ):
        line.send_command("state", state="blank")
        time.sleep(10)
        line.send_command("state", state="sample")
        wait_until(lambda: simulator.melt_head.melted_mm > 40)
        line.send_command("mark", mark="joint", note="a note")
        wait_until(lambda: simulator.melt_head.melted_mm >= ice.prepared_length_mm)
        line.send_command("state", state="blank")
        wait_until(lambda: line.send_command("status")["state"] == "blank", 300)
        line.send_command("roll")
        wait_until(
            lambda: len(line.list_run_files()) == 2 and read_live_summary(line.list_run_files()[1])["particles"] > 0,
            300,
        )
        kill_process_tree(line.process)
    shutil.rmtree(ARCHIVE_DIRECTORY / "line" / "ports")


def write_calibrations():
    """Write one calibration of each kind, and a run that uses them."""
    output = ["-o", "calibrations"]
    simulate_run(
        ARCHIVE_DIRECTORY / "scratch/beads",
        60,
        scene=FlowCellScene(2, [ParticlePopulation("dust", 1, 5, 0.01, 1.05)], optics=SMALL_OPTICS),
    )
    run_checked_command("process", "scratch/beads", "-o", "scratch/beads.h5")
    run_checked_command("calibrate", "beads", "scratch/beads.h5", "--diameter-um", 5.2, *output)
    for seed in range(3):
        simulate_run(
            ARCHIVE_DIRECTORY / f"scratch/blanks/{seed}", 30, scene=FlowCellScene(0.3, optics=SMALL_OPTICS), seed=seed
        )
    run_checked_command("process", "scratch/blanks", "-o", "scratch/blanks.h5", "--model", "model")
    run_checked_command("calibrate", "blanks", "scratch/blanks.h5", *output)
    (ARCHIVE_DIRECTORY / "scratch/reference.csv").write_text("sample,mass_ppb\nlisted,2000\n")
    run_checked_command("calibrate", "recovery", "flow.h5", "scratch/reference.csv", *output)
    sealed_run = min(ARCHIVE_DIRECTORY.glob("line/runs/*.h5"))
    run_checked_command("calibrate", "delay", sealed_run, "log.conductivity_us_cm", "--within-s", 75, *output)
    run_checked_command("calibrate", "pump", "line/line.toml", "main", "--ml-min", 2, "--minutes", 1, "--grams", 1.9)
    for calibration in ARCHIVE_DIRECTORY.glob("line/calibrations/*.json"):
        shutil.move(calibration, ARCHIVE_DIRECTORY / "calibrations")
    run_checked_command("recompute", "flow.h5", "-o", "calibrated.h5", "--calibration", "calibrations")
    shutil.rmtree(ARCHIVE_DIRECTORY / "scratch")


def write_expected_values():
    """Save what this release reads from each sealed run file."""
    (ARCHIVE_DIRECTORY / "expected").mkdir()
    for path in [*ARCHIVE_DIRECTORY.glob("*.h5"), *sorted(ARCHIVE_DIRECTORY.glob("line/runs/*.h5"))]:
        run = meltline.open_run(path)
        name = path.stem
        if run.config.line:
            name = "line" if run.sealed else "crashed_line"
        run.particles.to_parquet(ARCHIVE_DIRECTORY / "expected" / f"{name}.particles.parquet")
        run.bins().to_parquet(ARCHIVE_DIRECTORY / "expected" / f"{name}.bins.parquet")
        run.reviews.to_parquet(ARCHIVE_DIRECTORY / "expected" / f"{name}.reviews.parquet")
        (ARCHIVE_DIRECTORY / "expected" / f"{name}.summary.json").write_text(json.dumps(run.summary()))
    (ARCHIVE_DIRECTORY / "uninterrupted.h5").unlink()


def write_archive(archive_path, directory):
    """Pack the regular files of `directory`, without owner names."""

    def select_member(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member if member.isfile() or member.isdir() else None

    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=select_member)


if __name__ == "__main__":
    ARCHIVE_DIRECTORY.mkdir()
    write_line_runs()
    write_model()
    write_flow_run()
    write_crashed_run()
    write_slide_runs()
    write_calibrations()
    write_expected_values()
    write_archive(sys.argv[1], ARCHIVE_DIRECTORY)
    shutil.rmtree(ARCHIVE_DIRECTORY)
