"""Slides are read while they are being written, and reading resumes after a restart."""

import shutil
import signal

import pytest

import meltline
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from meltline_simulators.slides.specimen import SlidePreparation
from tests.helpers import in_process_pipeline
from tests.helpers.commands import list_child_processes, run_command, start_command, stop_command
from tests.helpers.polling import wait_until
from tests.helpers.run_files import assert_same_rows, read_live_summary
from tests.helpers.simulated_slides import DETECTOR_NAME, PIXEL_SIZE_SETTINGS
from tests.helpers.stepped_slide_source import SteppedSlideSource


def test_growing_file_is_not_read_until_stable(get_simulated_slide, tmp_path):
    content = (get_simulated_slide("ndpi")[0] / "slide.ndpi").read_bytes()
    source = SteppedSlideSource(tmp_path / "in")
    slide_path = source.input_directory / "slide.ndpi"
    for fraction in (0.2, 0.5, 0.8, 1):
        slide_path.write_bytes(content[: int(fraction * len(content))])
        source.advance_clock(20)
        assert not source.work_groups
        assert source.scanner.pending_count == 1
    source.advance_clock(20)
    assert source.windows
    assert not source.rejection_reasons
    assert not source.scanner.pending_count

    slide_path.write_bytes(content + b"more")
    source.restart()
    source.advance_clock(40)
    assert "it has changed since it was read" in source.rejection_reasons


def test_plane_by_plane_scan_is_not_read_until_it_ends(get_simulated_slide, tmp_path):
    source = SteppedSlideSource(
        tmp_path / "in", instrument=PIXEL_SIZE_SETTINGS, slides={"pattern": "{x}x_{y}y/{z}z.png"}
    )
    for plane in range(3):
        for path in get_simulated_slide("tiles")[0].glob(f"slide/*/{plane}z.png"):
            (source.input_directory / path.parent.name).mkdir(exist_ok=True)
            shutil.copy(path, source.input_directory / path.parent.name)
        source.advance_clock(200)
        assert not source.work_groups
        assert source.scanner.pending_count
    source.advance_clock(200)
    assert {plane_file.plane for window in source.windows for plane_file in window.plane_files} == {0, 1, 2}
    shutil.copytree(source.input_directory / "0x_0y", source.input_directory / "1536x_0y")
    source.advance_clock(10)
    assert "tiles came after it had been taken for complete" in source.rejection_reasons


@pytest.mark.parametrize(("slide_format", "name"), [("ndpi", "slide.ndpi"), ("tiles", "slide")])
def test_renamed_slide_keeps_its_sample(get_simulated_slide, tmp_path, slide_format, name):
    source = SteppedSlideSource(tmp_path / "in")
    shutil.copytree(get_simulated_slide(slide_format)[0], source.input_directory, dirs_exist_ok=True)
    source.advance_clock(40)
    window_count = len(source.windows)
    (source.input_directory / "done").mkdir()
    (source.input_directory / name).rename(source.input_directory / "done" / name.replace("slide", "20 cm"))
    for _ in range(2):
        source.advance_clock(40)
        source.advance_clock(40)
        assert len(source.windows) == window_count > 0
        assert not source.rejection_reasons
        assert ["20 cm" in sample.folder for sample in source.source_state.samples.values()] == [True]
        source.restart()


def test_partly_scanned_slide_is_completed_after_stop_and_restart(get_simulated_slide, tmp_path):
    source = SteppedSlideSource(tmp_path / "in")
    complete_directory = get_simulated_slide("tiles")[0] / "slide"
    shutil.copytree(complete_directory, source.input_directory / "slide", ignore=shutil.ignore_patterns("1024x_*"))
    source.advance_clock(4000)
    source.stop()
    assert source.scanner.pending_count

    shutil.copytree(complete_directory, source.input_directory / "slide", dirs_exist_ok=True)
    source.restart()
    source.advance_clock(5)
    assert [sample.slide.tiles for sample in source.source_state.samples.values()] == [6]
    assert not source.rejection_reasons
    assert not source.scanner.pending_count


def test_directory_replaced_by_zip_remains_one_slide(get_simulated_slide, tmp_path):
    source = SteppedSlideSource(tmp_path / "in")
    slide_directory = source.input_directory / "slide"
    shutil.copytree(get_simulated_slide("tiles")[0] / "slide", slide_directory)
    source.advance_clock(5)
    window_count = len(source.windows)

    shutil.make_archive(slide_directory, "zip", slide_directory)
    shutil.rmtree(slide_directory)
    source.advance_clock(60)
    assert len(source.windows) == window_count > 0
    assert len(source.source_state.samples) == 1
    assert not source.scanner.pending_count


@pytest.mark.slow
def test_grains_are_counted_while_tiles_arrive_and_survive_sigkill(tmp_path):
    preparation = SlidePreparation(grains_per_mm2=15, debris_per_mm2=15, specks_per_mm2=50)
    simulate_slide(tmp_path / "complete", (3072, 4608), "tiles", SimulatedScanner(0.75, 2), preparation, tile_px=512)
    complete_directory = tmp_path / "complete" / "slide"
    tile_directories = sorted(complete_directory.glob("*x_*y"), key=lambda path: int(path.name.split("x")[0]))
    initial_tile_count = len(tile_directories) * 2 // 3
    input_directory = tmp_path / "in"
    slide_directory = input_directory / "slide"
    slide_directory.mkdir(parents=True)
    shutil.copy(complete_directory / "metadata.json", slide_directory)
    run_path = tmp_path / "live.h5"
    command = ("watch", input_directory, "-o", run_path, "--model", DETECTOR_NAME, "--no-dashboard")

    with start_command(*command) as process:
        for tile_directory in tile_directories[:initial_tile_count]:
            shutil.copytree(tile_directory, slide_directory / tile_directory.name)
        wait_until(lambda: read_live_summary(run_path)["particles"] > 0)
        assert not read_live_summary(run_path)["samples"][0]["slide"]["complete"]
        assert read_live_summary(run_path)["items"]["pending"]
        for pipeline_process in (*list_child_processes(process), process):
            pipeline_process.send_signal(signal.SIGKILL)

    for tile_directory in tile_directories[initial_tile_count:]:
        shutil.copytree(tile_directory, slide_directory / tile_directory.name)
    with start_command(*command) as process:
        wait_until(lambda: read_live_summary(run_path)["samples"][0]["slide"]["complete"])
        stop_command(process)
    reference_run = in_process_pipeline.record_in_process(input_directory, tmp_path / "later.h5", DETECTOR_NAME)
    assert_same_rows(run_path, reference_run.path)


@pytest.mark.slow
def test_slow_window_does_not_trigger_stall_timeout(get_simulated_slide, tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text("[pipeline]\nstall_s = 5\n[slides]\ngrain_px = 7\n")
    options = ("--model", DETECTOR_NAME, "--settings", settings_path, "--workers", 1, "--threshold", 0.9)
    result = run_command("process", get_simulated_slide("ndpi")[0], "-o", tmp_path / "run.h5", *options)
    assert result.returncode == 0, result.stderr
    assert meltline.open_run(tmp_path / "run.h5").summary()["samples"][0]["slide"]["complete"]
