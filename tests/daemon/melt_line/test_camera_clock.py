"""Tests of the measured offset of the FlowCam's clock across a restart of the line or of its source process."""

import pytest

from meltline.melt_line.camera_monitor import CameraMonitor
from meltline.pipeline.messages import CameraPreview
from meltline_core.schema.particle_columns import create_particle_rows
from tests.helpers.stepped_line import MELT_SAMPLE, SteppedLine


def send_preview(line, camera_monitor, ahead_s, frame_number=1, age_s=0):
    """Pass `camera_monitor` a frame whose timestamp is `ahead_s` ahead of the line's clock."""
    preview = CameraPreview(
        epoch=0,
        sample=MELT_SAMPLE,
        frame_number=frame_number,
        instrument_time_s=line.clock() + ahead_s,
        age_s=age_s,
        particles=create_particle_rows(0),
    )
    camera_monitor.handle_preview(preview)


@pytest.mark.parametrize(
    ("downtime_s", "clock_state", "apparent_ahead_s", "expected_ahead_s"),
    [
        pytest.param(100, None, 440, 500, id="frame written 60 s late"),
        pytest.param(100, None, -3100, -3100, id="camera clock set back"),
        pytest.param(100, None, 4100, 4100, id="camera clock set forward"),
        pytest.param(100, "after a reboot", 440, 440, id="line clock reset"),
        pytest.param(2000, None, 440, 440, id="stored offset expired"),
    ],
)
def test_restart_distinguishes_late_frames_from_clock_step(
    tmp_path, downtime_s, clock_state, apparent_ahead_s, expected_ahead_s
):
    line = SteppedLine(tmp_path)
    send_preview(line, CameraMonitor(line.journal), ahead_s=500)
    line.kill_loop()
    line.clock.now_s += downtime_s
    line.clock.state = clock_state
    line.start_loop()
    send_preview(line, CameraMonitor(line.journal), apparent_ahead_s)
    clock_events = line.stop_loop().history.get_events("camera_clock")
    assert clock_events[-1]["ahead_s"] == expected_ahead_s


def test_frames_reread_by_restarted_source_do_not_change_offset(tmp_path):
    line = SteppedLine(tmp_path)
    camera_monitor = CameraMonitor(line.journal)
    send_preview(line, camera_monitor, ahead_s=500, frame_number=100)
    line.clock.now_s += 70
    send_preview(line, camera_monitor, ahead_s=420, frame_number=60, age_s=None)
    send_preview(line, camera_monitor, ahead_s=440, frame_number=140)
    clock_events = line.stop_loop().history.get_events("camera_clock")
    assert {event["ahead_s"] for event in clock_events} == {500}
