"""Typed messages survive serialisation, and keep the kinds and field names that other releases and journals use."""

import numpy as np
import pytest

from meltline.pipeline import messages
from meltline.processes.control_messages import ErrorReport, format_control_line, parse_control_line
from meltline.progress import Progress
from meltline_core.errors import ErrorRecord, PortInUseError
from meltline_core.io.message_codec import Message, decode_message
from meltline_core.range_set import RangeSet
from meltline_core.user_message import Setting

pytestmark = pytest.mark.unit


def send_through_control_channel(report):
    return decode_message(parse_control_line(format_control_line(report)))


@pytest.mark.parametrize(
    ("typed_message", "kind", "fields"),
    [
        (messages.StopCommand(), "stop", {}),
        (messages.AbandonCommand(), "abandon", {}),
        (messages.WorkerExitNotice(7, True), "worker_died", {"pid": 7, "is_suspect": True}),
        (messages.AlarmReport("no share"), "trouble", {"text": "no share"}),
        (messages.FinishedReport(), "finished", {}),
        (messages.WorkerConnected(), "hello", {}),
        (messages.TaskCompleted(1, 2, [0]), "done", {"epoch": 1, "number": 2, "unready": [0]}),
        (messages.ResumeRequest(1), "resume", {"epoch": 1}),
        (messages.SeenCount(1, 40), "seen", {"epoch": 1, "items": 40}),
        (messages.Acknowledgement([[5, 0]], True), "acknowledge", {"items": [[5, 0]], "answers_seen": True}),
    ],
)
def test_messages_of_remote_source_keep_their_serialised_names(typed_message, kind, fields):
    assert typed_message.to_message() == Message(kind, fields)
    assert decode_message(Message(kind, fields)) == typed_message


def test_resume_state_survives_serialisation():
    state = messages.ResumeState([], {-3: RangeSet([(0, 4)])}, np.arange(2), item_count=4)
    message = Message.from_parts(state.to_message().to_parts())
    assert (message.kind, message.fields) == ("state", {"samples": [], "items": 4})
    assert list(message.arrays) == ["-3", "versions"]
    decoded = decode_message(message)
    assert decoded.recorded_ranges[-3].to_array().tolist() == [[0, 4]]
    assert decoded.item_versions.tolist() == [0, 1]


def test_progress_survives_control_channel():
    report = messages.ProgressReport(Progress({"dust": 2}, 0.5, False, 3, 1, 4, drift="drifting"), "disk full")
    assert send_through_control_channel(report) == report


def test_error_keeps_class_code_and_settings_across_control_channel():
    error = PortInUseError(t"file \udcff\n: give {Setting('device', 'auto')}", code="example")
    received_error = send_through_control_channel(ErrorReport(ErrorRecord.from_error(error))).error_record.to_error()
    assert type(received_error) is PortInUseError
    assert received_error.code == "example"
    assert received_error.message.parts == error.message.parts
