"""The measure of the camera's focus: the median edge gradient of consecutive particles.

A particle's edge gradient measures the change of intensity across its outline, and falls as the image blurs.
"""

import numpy as np
from numpy.typing import ArrayLike

FOCUS_PARTICLE_COUNT = 300
"""The number of consecutive particles in one measurement."""


def compute_focus(edge_gradients: ArrayLike) -> float | None:
    """Return the median of `edge_gradients` without NaNs, or None if none is finite."""
    gradients = np.asarray(edge_gradients)
    if not np.isfinite(gradients).any():
        return None
    return float(np.nanmedian(gradients))


def compute_focus_ratio(current_focus: float | None, baseline_focus: float | None) -> float | None:
    """Return `current_focus / baseline_focus`, or None if either is unknown or the baseline is zero."""
    if current_focus is None or not baseline_focus:
        return None
    return current_focus / baseline_focus
