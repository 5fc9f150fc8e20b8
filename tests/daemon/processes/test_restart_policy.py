"""The limits, delays and alarms of `RestartPolicy`, on a simulated clock."""

import pytest

from meltline.processes.restart_policy import RestartPolicy

pytestmark = pytest.mark.unit


class FakeClock:
    def __init__(self):
        self.now_s = 100.0

    def __call__(self):
        return self.now_s


@pytest.fixture
def clock():
    return FakeClock()


def test_default_policy_restarts_immediately_and_indefinitely(clock):
    policy = RestartPolicy(clock=clock)
    for _ in range(1000):
        policy.record_failure()
    assert policy.is_restart_due
    assert not policy.is_exhausted


@pytest.mark.parametrize(("failure_count", "is_exhausted"), [(0, False), (3, False), (4, True)])
def test_policy_is_exhausted_after_more_than_max_failures(failure_count, is_exhausted):
    policy = RestartPolicy(max_failure_count=3)
    for _ in range(failure_count):
        policy.record_failure()
    assert policy.is_exhausted == is_exhausted


def test_reset_starts_new_failure_count():
    policy = RestartPolicy(max_failure_count=1)
    policy.record_failure()
    policy.reset_failure_count()
    policy.record_failure()
    assert not policy.is_exhausted


@pytest.mark.parametrize(("uptime_s", "is_exhausted"), [(60, True), (61, False)])
def test_failure_after_stable_uptime_starts_new_count(uptime_s, is_exhausted):
    policy = RestartPolicy(max_failure_count=1, stable_uptime_s=60)
    policy.record_failure()
    policy.record_failure(uptime_s)
    assert policy.is_exhausted == is_exhausted


def test_retry_delay_runs_from_failure(clock):
    policy = RestartPolicy(retry_delay_s=5, clock=clock)
    assert policy.is_restart_due
    policy.record_failure(uptime_s=1000)
    clock.now_s += 4
    assert policy.remaining_delay_s == 1
    assert not policy.is_restart_due
    clock.now_s += 1
    assert policy.is_restart_due


@pytest.mark.parametrize(("uptime_s", "expected_delay_s"), [(1, 2), (3, 0), (50, 0)])
def test_min_start_interval_runs_from_previous_start(clock, uptime_s, expected_delay_s):
    policy = RestartPolicy(min_start_interval_s=3, clock=clock)
    policy.record_failure(uptime_s)
    assert policy.remaining_delay_s == expected_delay_s


def test_alarm_expires_after_its_duration(clock):
    policy = RestartPolicy(alarm_duration_s=30, clock=clock)
    assert policy.alarm == ""
    policy.set_alarm("the process was replaced")
    clock.now_s += 29
    assert policy.alarm == "the process was replaced"
    clock.now_s += 1
    assert policy.alarm == ""
