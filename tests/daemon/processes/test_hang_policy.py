"""The timeouts after which a child process counts as hung. The clock and the process states are simulated.

A provider call is a call into ONNX Runtime's execution provider, such as CUDA.
"""

import os
import signal
from types import SimpleNamespace
from typing import NamedTuple

import psutil
import pytest

from meltline.pipeline.worker_failures import is_input_suspect
from meltline.processes import hang_policy, liveness
from meltline.processes.control_messages import ExitReport
from meltline.processes.hang_policy import HangPolicy
from meltline.processes.liveness import HeartbeatMonitor, ProcessSample
from meltline.processes.process_group import ChildProcess
from meltline_core import heartbeat
from meltline_core.settings.pipeline import PipelineSettings
from tests.helpers.polling import wait_until

STALL_TIMEOUT_S = 60
STEP_S = 0.5
MAX_SIMULATED_S = 2000


class SchedulerState(NamedTuple):
    """A process's status, CPU usage and context switches per step, as the operating system reports them."""

    status: str
    cpu_fraction: float
    switches_per_step: int


SCHEDULER_STATES = {
    "computing": SchedulerState(psutil.STATUS_RUNNING, 1.0, 1),
    "waiting for a CPU": SchedulerState(psutil.STATUS_RUNNING, 0.02, 1),
    "deadlocked": SchedulerState(psutil.STATUS_SLEEPING, 0.0, 0),
    "reading from a slow share": SchedulerState(psutil.STATUS_DISK_SLEEP, 0.0, 1),
    "reading from a hung share": SchedulerState(psutil.STATUS_DISK_SLEEP, 0.0, 0),
}


class SimulatedChild(ChildProcess):
    """A `ChildProcess` with a real heartbeat pipe, but without an operating system process."""

    def __init__(self, monkeypatch, role):
        self.role = role
        self.sample = ProcessSample(0.0, psutil.STATUS_RUNNING, 0, 0.0)
        for module in (liveness, hang_policy):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.sample.time_s))
        monkeypatch.setattr(ProcessSample, "from_pid", lambda _: self.sample)
        self.heartbeat = HeartbeatMonitor()
        monkeypatch.setattr(heartbeat, "_descriptor", self.heartbeat.write_descriptor)
        monkeypatch.setattr(heartbeat, "_next_heartbeat_s", 0.0)

    def advance_clock(self, state, duration_s):
        scheduler_state = SCHEDULER_STATES[state]
        self.sample = ProcessSample(
            time_s=self.sample.time_s + duration_s,
            status=scheduler_state.status,
            context_switch_count=self.sample.context_switch_count + scheduler_state.switches_per_step,
            cpu_s=self.sample.cpu_s + scheduler_state.cpu_fraction * duration_s,
        )

    def measure_timeout_s(self, policy, state, is_stopping=False):
        """Return the simulated time in `state` until `policy` reports a hang, which is at most MAX_SIMULATED_S."""
        started_s = self.sample.time_s
        while not policy.is_hung(self, is_stopping) and self.sample.time_s - started_s < MAX_SIMULATED_S:
            self.advance_clock(state, STEP_S)
        return self.sample.time_s - started_s


@pytest.fixture
def create_child(monkeypatch):
    monitors = []

    def create_simulated_child(role):
        child = SimulatedChild(monkeypatch, role)
        monitors.append(child.heartbeat)
        return child

    yield create_simulated_child
    for monitor in monitors:
        os.close(monitor.write_descriptor)
        monitor.close()


@pytest.mark.parametrize(
    ("role", "state", "expected_s"),
    [
        ("worker", "computing", 60),
        ("worker", "deadlocked", 60),
        ("worker", "waiting for a CPU", 600),
        ("recorder", "computing", 600),
        ("recorder", "deadlocked", 60),
        ("source", "reading from a slow share", 600),
        ("source", "reading from a hung share", 60),
    ],
)
def test_timeout_depends_on_role_and_scheduler_state(create_child, role, state, expected_s):
    child = create_child(role)
    heartbeat.send_heartbeat()
    assert child.measure_timeout_s(HangPolicy(STALL_TIMEOUT_S), state) == pytest.approx(expected_s, abs=2)


def test_worker_compiling_for_cuda_at_startup_has_busy_timeout(create_child):
    child = create_child("worker")
    with heartbeat.mark_provider_call():
        pass
    with heartbeat.mark_provider_call():
        assert child.measure_timeout_s(HangPolicy(STALL_TIMEOUT_S), "computing") == pytest.approx(600, abs=2)


def test_time_while_supervisor_is_suspended_is_not_counted(create_child):
    child = create_child("recorder")
    policy = HangPolicy(STALL_TIMEOUT_S)
    heartbeat.send_heartbeat()
    for duration_s in (STEP_S, 8 * 3600):
        child.advance_clock("deadlocked", duration_s)
        assert not policy.is_hung(child, is_stopping=False)
    assert policy.update_alarms([child]) == []


@pytest.mark.parametrize(("is_stopping", "expected_s"), [(False, 240), (True, 30)])
def test_replacement_doubles_timeout_until_stop_request(create_child, is_stopping, expected_s):
    child = create_child("recorder")
    policy = HangPolicy(STALL_TIMEOUT_S)
    heartbeat.send_heartbeat()
    for _ in range(2):
        policy.record_hang(child)
    assert child.measure_timeout_s(policy, "deadlocked", is_stopping) == pytest.approx(expected_s, abs=2)


@pytest.mark.parametrize(("signal_number", "is_provider_failure"), [(signal.SIGKILL, False), (signal.SIGUSR1, True)])
def test_sigkill_during_provider_call_is_not_provider_failure(signal_number, is_provider_failure):
    """SIGUSR1 simulates a crash without a core dump."""
    worker = ChildProcess("worker", PipelineSettings(), ())
    os.kill(worker.pid, signal_number)
    wait_until(lambda: worker.read_reports() == [ExitReport()])
    worker.kill()
    worker.heartbeat.is_in_provider_call = True
    assert is_input_suspect(worker) != is_provider_failure
