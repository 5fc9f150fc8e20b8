"""Start a review server, and operate its page in a browser."""

import contextlib

from playwright.sync_api import expect

from tests.helpers.browser import open_browser_page
from tests.helpers.commands import start_command
from tests.helpers.ports import find_free_port


def sign_in_reviewer(page, url, name="Ada"):
    """Open `url` as the reviewer `name`, and return `page` once it shows the first particles."""
    page.goto(url)
    page.get_by_role("dialog").get_by_role("combobox").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#cards figure").first).to_be_visible()
    return page


def start_review_server(run_path, port):
    """Return a context manager that runs `meltline review` on `port`."""
    return start_command("review", run_path, "--port", port)


@contextlib.contextmanager
def open_review_page(run_path):
    """Start a review server for `run_path`, and yield its page, signed in as Ada."""
    port = find_free_port()
    with start_review_server(run_path, port) as process, open_browser_page() as page:
        process.stderr.readline()
        yield sign_in_reviewer(page, f"http://127.0.0.1:{port}")


def wait_for_page_state(page, condition):
    """Wait until the JavaScript expression `condition` is true; it may use `queue` and `session` of state.js."""
    state_module = page.evaluate_handle("() => import('/static/review/state.js')")
    page.wait_for_function(f"({{ queue, session }}) => {condition}", arg=state_module)
