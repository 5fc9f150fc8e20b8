"""Test teaching on the review page in Chromium, during a live `watch` in an installation without extras."""

import shutil
import signal
import subprocess
import sys
from collections import Counter

import pandas as pd
import pytest
from playwright.sync_api import expect

import meltline
from tests.helpers.browser import open_browser_page
from tests.helpers.commands import list_child_processes, start_command, stop_command
from tests.helpers.in_process_pipeline import record_in_process
from tests.helpers.polling import wait_until
from tests.helpers.ports import find_free_port
from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY
from tests.helpers.review_page import open_review_page, sign_in_reviewer, wait_for_page_state
from tests.helpers.run_files import read_live_summary
from tests.helpers.simulated_flowcam import simulate_run
from tests.helpers.skip_markers import needs_program
from tests.helpers.without_extras import hide_extras

pytestmark = [needs_program("chromium"), pytest.mark.slow]
PROTIST_DIRECTORY = FLOWCAM_DATA_DIRECTORY / "vickot-vs4.19-runs"
READ_TILE_IDS_SCRIPT = """groups => groups.map(
    group => [...group.querySelectorAll("[data-particle]")].map(tile => Number(tile.dataset.particle))
)"""


def list_input_directories(tmp_path):
    """Return three real runs, or three simulated ones if those are absent."""
    if PROTIST_DIRECTORY.is_dir():
        return sorted(path for path in PROTIST_DIRECTORY.iterdir() if path.is_dir())
    return [simulate_run(tmp_path / f"ice-{seed}", 100, seed=seed) for seed in range(3)]


def read_true_classes(particles):
    """Return one of three classes by particle id: the data set's own, or for simulated particles its size tercile."""
    if PROTIST_DIRECTORY.is_dir():
        table = pd.read_csv(PROTIST_DIRECTORY / "initial_data_preparation.csv")
        class_by_source = table.set_index(["Image File", "Particle ID"])["Class"].to_dict()
        class_names = [class_by_source[row.source_file, row.source_id] for row in particles.itertuples()]
    else:
        class_names = pd.qcut(particles.diameter_abd_um.rank(method="first"), 3, ["fine", "<b>medium</b>", "coarse"])
    return dict(zip(particles.particle_id, class_names, strict=True))


def label_classes_in_groups(page, true_classes):
    """Name each class in the two groups that show most of it, leaving out other tiles. Return the labels."""
    page.get_by_role("button", name="Show groups").click()
    groups = page.locator(".group")
    expect(groups.first).to_be_visible()
    group_count = groups.count()
    groups.filter(has=page.locator("button:text-is('Split'):enabled")).last.get_by_text("Split").click()
    expect(groups).to_have_count(group_count + 2)
    page.get_by_text("Undo split").click()
    tile_ids_by_group = groups.evaluate_all(READ_TILE_IDS_SCRIPT)
    labels = {}
    excluded_ids = set()
    for class_name in sorted(set(true_classes.values())):
        match_counts = Counter(
            index
            for index, tile_ids in enumerate(tile_ids_by_group)
            for particle_id in tile_ids
            if true_classes[particle_id] == class_name
        )
        for group_index, match_count in match_counts.most_common(2):
            group = groups.nth(group_index)
            for particle_id in set(tile_ids_by_group[group_index]) - labels.keys():
                is_match = true_classes[particle_id] == class_name
                if is_match == (particle_id in excluded_ids):
                    group.locator(f"[data-particle='{particle_id}']").dispatch_event("click")
                    excluded_ids ^= {particle_id}
                if is_match:
                    labels[particle_id] = class_name
            group.get_by_label("Class").fill(class_name)
            page.keyboard.press("Enter")
            expect(group.locator(".namings")).to_contain_text(f"{match_count} are {class_name}")
    page.get_by_role("button", name="Done").click()
    return labels


def read_summary_counts(run_path):
    classes = meltline.open_run(run_path).summary()["classes"]
    return {name: row["counted"] for name, row in classes.items() if row["counted"]}


def read_table_counts(page, table_selector):
    rows = page.locator(f"{table_selector} [data-class]").evaluate_all(
        "rows => rows.map(row => [row.dataset.class, row.querySelector('.count').textContent])"
    )
    return {name: int(text.replace(",", "")) for name, text in rows if text not in ("–", "0")}


def fit_and_apply_model(page, run_path, labels):
    """Check the preview of a model, apply it, and return the counts that the preview, page and summary agree on."""
    page.locator("#teach").click()
    expect(page.locator("#apply-model")).to_be_visible()
    for class_name, label_count in Counter(labels.values()).items():
        cells = page.locator(f"#model-dialog [data-class='{class_name}'] td").all_inner_texts()
        assert cells[:2] == [class_name, str(label_count)]
        assert all(cell.endswith(" %") for cell in cells[2:4])
    previewed_counts = read_table_counts(page, "#model-dialog")
    assert set(read_summary_counts(run_path)) == {"unclassified"}
    page.locator("#apply-model").click()
    expect(page.locator("#model-name")).to_have_text("taught-1")
    assert read_table_counts(page, "#counts") == previewed_counts == read_summary_counts(run_path)
    assert set(labels.values()) <= previewed_counts.keys()
    wait_for_page_state(page, "queue.pages.length && queue.filter.order === 'uncertainty'")
    return previewed_counts


def copy_input(directory, watched_directory, run_path, expected_particles):
    """Copy a run into `watched_directory`, and wait until all of it is recorded."""
    expected_count = max(read_live_summary(run_path)["particles"], 0)
    expected_count += (expected_particles["sample"] == directory.name).sum()
    shutil.copytree(directory, watched_directory / directory.name, copy_function=shutil.copyfile)
    wait_until(lambda: read_live_summary(run_path)["particles"] == expected_count)


def test_model_taught_during_a_live_watch_survives_sigkill(tmp_path, monkeypatch):
    input_directories = list_input_directories(tmp_path)
    expected_particles = record_in_process(input_directories, tmp_path / "reference.h5").particles
    hide_extras(monkeypatch, tmp_path)
    for module in ("torch", "onnxscript", "sklearn", "timm"):
        assert subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True).returncode
    watched_directory = tmp_path / "watched"
    watched_directory.mkdir()
    run_path = tmp_path / "run.h5"
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/review"
    arguments = ("watch", watched_directory, "-o", run_path, "--port", port, "--workers", 1)
    with open_browser_page() as page:
        with start_command(*arguments) as daemon:
            copy_input(input_directories[0], watched_directory, run_path, expected_particles)
            sign_in_reviewer(page, url)
            expect(page.locator("#model-name")).to_have_text("none")
            page.locator("#teach").click()
            expect(page.locator("#model-dialog")).to_contain_text("Too few labels")
            page.keyboard.press("Escape")
            labels = label_classes_in_groups(page, read_true_classes(meltline.open_run(run_path).particles))
            assert len(set(labels.values())) == 3
            previewed_counts = fit_and_apply_model(page, run_path, labels)

            copy_input(input_directories[1], watched_directory, run_path, expected_particles)
            counts_before_kill = read_summary_counts(run_path)
            assert sum(counts_before_kill.values()) > sum(previewed_counts.values())
            assert "unclassified" not in counts_before_kill
            wait_until(lambda: read_table_counts(page, "#counts") == counts_before_kill)
            page.goto("about:blank")  # An open page would log each refused connection as an error.
            for process in (daemon, *list_child_processes(daemon)):
                process.send_signal(signal.SIGKILL)

        with start_command(*arguments) as daemon:
            assert daemon.stderr.readline().startswith("Dashboard")
            wait_until(lambda: page.request.get(f"http://127.0.0.1:{port}/healthz").ok)
            page.goto(url)
            expect(page.locator("#model-name")).to_have_text("taught-1")
            assert read_table_counts(page, "#counts") == counts_before_kill
            copy_input(input_directories[2], watched_directory, run_path, expected_particles)
            assert page.errors == []
            page.goto("about:blank")
            stop_command(daemon)

    run = meltline.open_run(run_path)
    assert run.sealed
    assert dict(zip(run.reviews.particle_id, run.reviews.class_name, strict=True)) == labels
    (model_directory,) = (tmp_path / "run.h5.models").iterdir()
    relabelled_run = record_in_process(input_directories, tmp_path / "relabelled.h5", str(model_directory))
    assert run.particles.class_name.tolist() == relabelled_run.particles.class_name.tolist()


def test_open_page_warns_once_the_line_has_finished_its_file(flow_run_path):
    def mark_rolled_over(route):
        route.fulfill(json=route.fetch().json() | {"is_rolled_over": True})

    with open_review_page(flow_run_path) as page:
        expect(page.locator("#counts")).to_contain_text("Count")
        expect(page.locator("#counts .caution")).to_have_count(0)
        page.route("**/teaching?*", mark_rolled_over)
        expect(page.locator("#counts .caution")).to_contain_text("drives no trigger")
        page.unroute_all(behavior="ignoreErrors")
