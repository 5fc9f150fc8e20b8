"""The scripted operator of `meltline demo` runs in the service's thread, and so must never block for long."""

import threading
from types import SimpleNamespace

from meltline.cli.commands import demo
from meltline.melt_line.commands import StopCommand
from meltline.progress import Stop
from tests.helpers.polling import wait_until


def test_operator_does_not_block_while_flowcam_finishes(monkeypatch, tmp_path):
    sent_commands = []
    flowcam_finished = threading.Event()
    stop = Stop()
    monkeypatch.setattr(
        "meltline.melt_line.command_socket.send_command", lambda _, command: sent_commands.append(command)
    )
    monkeypatch.setattr(demo, "_FLOWCAM_JOIN_TIMEOUT_S", 0)
    simulator = SimpleNamespace(
        output_directory=tmp_path,
        clock_speed=1,
        melt_head=SimpleNamespace(is_finished=True),
        end_flowcam_run=lambda: flowcam_finished.wait(30),
    )
    operator = demo._DemoOperator(simulator, 120, stop)

    def poll_stop_requests():
        operator.handle_state("idle", is_recording=True)
        return stop.request_count

    assert poll_stop_requests() == 0
    assert sent_commands == []
    flowcam_finished.set()
    wait_until(poll_stop_requests)
    assert sent_commands == [StopCommand()]
    assert stop.request_count == 1
