"""Tests of the focus ratio, which is the input of the `focus` alarm."""

from types import SimpleNamespace

import numpy as np

from meltline.melt_line.camera_monitor import CameraMonitor
from meltline.melt_line.focus_metric import FOCUS_PARTICLE_COUNT
from meltline_core.schema.particle_columns import create_particle_rows
from meltline_results.melt_line.readings import LineHistory


def add_particles(camera_monitor, particle_count, edge_gradient):
    particles = create_particle_rows(particle_count)
    particles["edge_gradient"] = edge_gradient
    camera_monitor.update_focus_and_drift(particles)


def test_focus_ratio_is_relative_to_first_particles_of_core():
    stored_state = {}
    line_record = SimpleNamespace(history=LineHistory())
    journal = SimpleNamespace(
        get_state=stored_state.get,
        set_state=stored_state.__setitem__,
        clock=lambda: 0.0,
        build_line_record=lambda: line_record,
    )
    camera_monitor = CameraMonitor(journal)

    add_particles(camera_monitor, FOCUS_PARTICLE_COUNT - 1, edge_gradient=80)
    assert camera_monitor.focus_ratio is None
    add_particles(camera_monitor, 5, edge_gradient=np.nan)
    assert camera_monitor.focus_ratio is None
    add_particles(camera_monitor, 1, edge_gradient=80)
    assert camera_monitor.focus_ratio == 1
    assert stored_state == {"focus": 80}

    add_particles(camera_monitor, FOCUS_PARTICLE_COUNT, edge_gradient=40)
    assert camera_monitor.focus_ratio == 0.5

    camera_monitor.reset_focus_baseline()
    assert camera_monitor.focus_ratio is None
    add_particles(camera_monitor, FOCUS_PARTICLE_COUNT, edge_gradient=40)
    assert camera_monitor.focus_ratio == 1
