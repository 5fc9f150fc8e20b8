"""Define the small simulated slide, and compare its detections with the ground truth."""

import numpy as np

from meltline_imaging.boxes import match_boxes

DETECTOR_NAME = "pollen-detector"
UM_PER_PX = 0.6
SLIDE_SIZE_PX = (1536, 1024)
TILE_PX = 512
SLIDE_PLANE_COUNT = 3
PIXEL_SIZE_SETTINGS = {"um_per_px": UM_PER_PX}


def compute_particle_boxes(particles):
    """Return the (left, top, right, bottom) box of each row of `particles`, in pixels."""
    half_sizes = particles[["box_width_px", "box_height_px"]].to_numpy() / 2
    centres = particles[["x_px", "y_px"]].to_numpy()
    return np.hstack([centres - half_sizes, centres + half_sizes])


def assert_grains_detected(run, scan):
    """Assert that `run` covers all of `scan`, with a recall of at least 0.9 and a precision of at least 0.7."""
    true_boxes = np.array([box for _, box in scan.grains])
    is_match = (
        match_boxes(compute_particle_boxes(run.particles), run.particles.detection_score.to_numpy(), true_boxes, 0.5)
        >= 0
    )
    assert is_match.sum() >= 0.9 * len(true_boxes) and is_match.mean() >= 0.7
    assert run.summary()["samples"][0]["slide"]["complete"]
