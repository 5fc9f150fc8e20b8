"""Wait for a condition that another process or thread brings about."""

import time


def wait_until(condition, timeout_s=90):
    """Return the first true result of calling `condition`, or fail after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"condition not met within timeout_s={timeout_s}"
        time.sleep(0.02)
    return value
