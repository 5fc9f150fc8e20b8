"""Test in Chromium a day's review: its filters, several reviewers, disputes, counts, audits and small screens."""

import contextlib
import itertools

import pytest
from playwright.sync_api import expect

import meltline
from tests.helpers.browser import assert_accessible, open_browser_page
from tests.helpers.in_process_pipeline import record_in_process
from tests.helpers.ports import find_free_port
from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY
from tests.helpers.review_page import open_review_page, sign_in_reviewer, start_review_server, wait_for_page_state
from tests.helpers.reviewer import ScriptedReviewer, read_counted_ids
from tests.helpers.skip_markers import needs_program

pytestmark = needs_program("chromium")
PROTIST_DIRECTORY = FLOWCAM_DATA_DIRECTORY / "vickot-vs4.19-runs"
PHONE_VIEWPORT = {"width": 375, "height": 740}
MIN_TOUCH_TARGET_PX = 44
READ_BOXES_SCRIPT = """elements => elements
    .filter(element => element.checkVisibility())
    .map(element => element.getBoundingClientRect().toJSON())"""


@contextlib.contextmanager
def serve_run(run_path):
    """Start a review server for `run_path`, and yield its URL."""
    port = find_free_port()
    with start_review_server(run_path, port) as process:
        process.stderr.readline()
        yield f"http://127.0.0.1:{port}"


def choose_filter(page, **values):
    for name, value in values.items():
        page.locator(f"#choice [name={name}]").select_option(value)
        wait_for_page_state(page, f"queue.pages.length && (queue.filter.{name} ?? '') === '{value}'")


def get_current_id(page):
    return int(page.locator("#cards [aria-current=true]").get_attribute("data-particle"))


def assign_class(page, class_name):
    page.keyboard.press("c")
    page.keyboard.type(f"{class_name}\n")


def assert_accessible_in_both_themes(page):
    for _ in range(2):
        assert_accessible(page)
        page.locator("#theme").dispatch_event("click")


def assert_no_overlap(boxes):
    for first, second in itertools.combinations(boxes, 2):
        overlap_width_px = min(first["right"], second["right"]) - max(first["left"], second["left"])
        overlap_height_px = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
        assert min(overlap_width_px, overlap_height_px) <= 0


def test_own_class_is_found_and_held_particles_can_be_taken(flow_run_path):
    ScriptedReviewer(flow_run_path, "AB").submit_labels(read_counted_ids(flow_run_path, "dust")[:71], "diatom")
    camp_count = len(meltline.open_run(flow_run_path).particles.query("class_name == 'camp'"))
    with open_review_page(flow_run_path) as page:
        choose_filter(page, class_name="diatom")
        page.locator("#show-all").click()
        expect(page.locator("#page-position")).to_have_text("Page 1, 71 in all")
        expect(page.locator("#cards figcaption > span").first).to_have_text("diatom")

        choose_filter(page, class_name="camp", status="open")
        expect(page.locator("#cards figure")).to_have_count(camp_count)
        second_page = sign_in_reviewer(page.context.browser.new_page(), page.url.split("?")[0], "CD")
        choose_filter(second_page, class_name="camp")
        expect(second_page.locator("#queue-notice")).to_contain_text(f"Ada has {camp_count} of these particles open")
        expect(second_page.locator("#no-particles")).to_contain_text("Others are reviewing")
        assert_accessible(second_page)
        second_page.get_by_role("button", name="Take them").click()
        expect(second_page.locator("#cards figure")).to_have_count(camp_count)
        expect(page.locator("#queue-notice")).to_contain_text(f"CD has {camp_count}")
        assert page.errors == []


def test_third_reviewer_settles_disputes_and_the_dashboard_follows(flow_run_path):
    particle_ids = read_counted_ids(flow_run_path, "dust")[:4]
    first = ScriptedReviewer(flow_run_path, "AB")
    second = ScriptedReviewer(flow_run_path, "CD", first.session)
    first.submit_labels(particle_ids, "camp")
    second.submit_labels(particle_ids[:2], "cont", "no")
    second.submit_labels(particle_ids[2:], "grim")
    naming = meltline.open_run(flow_run_path).config.naming
    with serve_run(flow_run_path) as url, open_browser_page() as dashboard:
        dashboard.goto(f"{url}/dashboard#overview")
        card = dashboard.locator("#review-card")
        expect(card).to_contain_text("2 open, 0 settled")
        expect(card).to_contain_text("AB and CD agree on 50 % of 4")
        expect(card.locator("[data-group=tephra] .confirmed")).to_have_text("2")
        assert_accessible(dashboard)

        page = dashboard.context.new_page()
        page.on("pageerror", lambda error: dashboard.errors.append(str(error)))
        sign_in_reviewer(page, f"{url}/{card.get_by_role('link', name='Settle').get_attribute('href')}", "EF")
        expect(page.locator("#page-position")).to_have_text("Page 1, 2 disputed")
        camp_label, grim_label = map(naming.get_display_name, ("camp", "grim"))
        expect(page.locator(".agree span")).to_have_text(
            [f"Agree with AB: {camp_label}, yes", f"Agree with CD: {grim_label}, yes"]
        )
        assert_accessible_in_both_themes(page)
        page.locator(".agree").last.click()
        expect(page.locator("#page-position")).to_have_text("Page 1, 1 disputed")
        page.keyboard.press("q")
        expect(page.locator("#page-position")).to_have_text("Page 1, 0 disputed")
        expect(page.locator("#counts [data-group=tephra] .confirmed")).to_have_text("4")
        page.locator("#cards figure").first.click()
        page.get_by_role("button", name="Reopen").click()
        expect(page.locator("#page-position")).to_have_text("Page 1, 1 disputed")

        dashboard.bring_to_front()
        expect(card).to_contain_text("1 open, 1 settled")
        expect(card).to_contain_text("AB and CD agree on 50 % of 4")
        camp = meltline.open_run(flow_run_path).summary()["review"]["classes"]["camp"]
        expect(card.locator("[data-class=camp] .confirmed")).to_have_text("3")
        displayed_per_ml = card.locator("[data-class=camp] .concentration").evaluate("cell => cell.firstChild.data")
        assert float(displayed_per_ml.replace(",", "")) == pytest.approx(camp["confirmed_per_ml"], rel=0.005)
        assert dashboard.errors == []


def test_mistyped_class_frees_its_key_and_an_audit_stays_open(flow_run_path):
    with open_review_page(flow_run_path) as page:
        class_buttons = page.locator("#classes [data-assign-class]")
        key_count = class_buttons.count()
        assign_class(page, "diatm")
        expect(class_buttons.last).to_have_text(f"diatm{key_count + 1}")
        page.keyboard.press("ArrowLeft")
        assign_class(page, "diatom")
        expect(class_buttons.last).to_have_text(f"diatom{key_count + 1}")
        expect(page.locator("[name=class_name] [value=diatm]")).to_have_count(0)

        choose_filter(page, class_name="dust")
        page.get_by_role("button", name="Ranges").click()
        page.locator("[name=min_diameter_um]").fill("1,5")
        page.get_by_role("button", name="Audit this class").click()
        wait_for_page_state(page, "queue.pages.length && queue.filter.audit")
        for key in "yyr":
            page.keyboard.press(key)
        expect(page.locator("[data-finding=audit]")).to_contain_text("from 1.5 µm")
        expect(page.locator("[data-finding=audit]")).to_contain_text("2 of 100 judged")
        (audit,) = meltline.open_run(flow_run_path).summary()["review"]["audits"]
        assert (audit["reviewed"], audit["drawn"]) == (2, 100)
        expect(page.locator("#cards [data-verdict=yes]")).to_have_count(0)
        expect(page.locator("#page-position")).to_contain_text("left to judge")
        page.reload()
        page.get_by_role("button", name="Leave the audit").click()
        expect(page.locator("#page-position")).to_contain_text("unreviewed")

        page.get_by_role("button", name="Audit the counts").click()
        wait_for_page_state(page, "queue.pages.length && queue.filter.audit")
        for button_name, ready_selector in (
            ("Show groups", ".group"),
            ("Keys", "#keys"),
            ("Any class", "#cancel-prompt"),
        ):
            page.get_by_role("button", name=button_name).click()
            expect(page.locator(ready_selector).first).to_be_visible()
            assert_accessible(page)
            page.keyboard.press("Escape")
        page.keyboard.press("r")
        expect(page.locator("#queue-notice")).to_contain_text("Audit of all counts")
        assert page.errors == []


def test_verdict_on_a_particle_without_a_class_moves_on(flowcam_directories, tmp_path):
    run = record_in_process(flowcam_directories["run"], tmp_path / "run.h5")
    with open_review_page(run.path) as page:
        particle_ids = page.locator("#cards figure").evaluate_all("cards => cards.map(card => +card.dataset.particle)")
        for index, key in enumerate(("Enter", "m", "n")):
            page.keyboard.press(key)
            assert get_current_id(page) == particle_ids[index + 1]
        expect(page.locator("#toast")).to_contain_text("has no class")
        assign_class(page, "diatom")
        expect(page.locator("#saved")).to_have_text("1 reviewed, all saved")
        assert page.errors == []
    assert meltline.open_run(run.path).reviews.particle_id.tolist() == [particle_ids[3]]


@pytest.mark.parametrize("is_real", [False, True], ids=["simulated", "real"])
def test_review_can_be_done_by_touch_on_a_phone(is_real, flow_run_path, tmp_path):
    run_path = flow_run_path
    if is_real:
        if not PROTIST_DIRECTORY.is_dir():
            pytest.skip(f"{PROTIST_DIRECTORY} is absent")
        input_directory = min(path for path in PROTIST_DIRECTORY.iterdir() if path.is_dir())
        run_path = record_in_process(input_directory, tmp_path / "real.h5").path
    with serve_run(run_path) as url, open_browser_page(has_touch=True) as page:
        page.set_viewport_size(PHONE_VIEWPORT)
        sign_in_reviewer(page, url, "Family name, Given name")
        expect(page.locator("#tabs [aria-current]")).to_have_text("Review")
        cards = page.locator("#cards figure")
        page.locator("#selection-mode").tap()
        for index in (0, 1, 2):
            cards.nth(index).tap()
        page.locator("#any-class").tap()
        page.get_by_role("dialog").get_by_role("combobox").fill("diatom")
        page.get_by_role("button", name="OK", exact=True).tap()
        page.locator("#selection-mode").tap()
        expect(page.locator("#counts [data-class=diatom]")).to_be_attached()
        cards.first.tap()
        for button_id in ("verdict-maybe", "verdict-no", "verdict-no", "undo"):
            page.locator(f"#{button_id}").tap()
        page.locator("#verdict-yes").tap()
        wait_for_page_state(page, "session.savedActionCount === 6")

        page.locator("#show-options").tap()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
        assert_no_overlap(page.locator("header > *").evaluate_all(READ_BOXES_SCRIPT))
        control_boxes = page.locator("button:not([hidden]), select, input").evaluate_all(READ_BOXES_SCRIPT)
        assert min(min(box["width"], box["height"]) for box in control_boxes) >= MIN_TOUCH_TARGET_PX
        assert_accessible_in_both_themes(page)
        assert page.errors == []
    assert meltline.open_run(run_path).reviews.query("stands").verdict.tolist() == ["maybe", "no", "yes"]
