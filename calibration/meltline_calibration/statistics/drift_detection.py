"""Detection of data drift: images that differ from a model's training distribution.

An image's novelty is the fraction of the model's held-out images that are more similar to its training images. An image
is scored if it has a novelty, and is an outlier if that exceeds `OUTLIER_NOVELTY_THRESHOLD`.
"""

import numpy as np

from meltline_core.types import Array

OUTLIER_NOVELTY_THRESHOLD = 0.9
"""10 % of the model's held-out images have a novelty above this."""
MIN_SCORED_COUNT = 50
"""The minimum number of images for an alarm."""
MIN_SCORED_COUNT_PER_BIN = 10
"""The minimum for a drift test of one bin, which disables its corrected counts. False alarms are then 1 in 7,000."""
_ALARM_OUTLIER_FRACTION = 0.5
_RECOVERY_OUTLIER_FRACTION = 0.4
_WINDOW_PARTICLE_COUNT = 500


def has_drifted(outlier_count: float, scored_count: float, min_scored_count: int = MIN_SCORED_COUNT) -> bool:
    """Return whether at least `min_scored_count` images were scored and more than half are outliers."""
    return scored_count >= min_scored_count and outlier_count > _ALARM_OUTLIER_FRACTION * scored_count


class DriftDetector:
    """A drift alarm with hysteresis over a sliding window of the most recent particles."""

    def __init__(self) -> None:
        self._is_outlier: Array = np.empty(0, bool)
        self._is_alarm_active = False

    def add_novelty_scores(self, novelty_scores: Array) -> None:
        """Append the finite `novelty_scores` to the window and update the alarm."""
        is_new_outlier = novelty_scores[np.isfinite(novelty_scores)] > OUTLIER_NOVELTY_THRESHOLD
        self._is_outlier = np.concatenate([self._is_outlier, is_new_outlier])[-_WINDOW_PARTICLE_COUNT:]
        stays_active = self._is_alarm_active and self._is_outlier.mean() > _RECOVERY_OUTLIER_FRACTION
        self._is_alarm_active = bool(stays_active or has_drifted(self._is_outlier.sum(), len(self._is_outlier)))

    @property
    def outlier_fraction(self) -> float | None:
        """The fraction of outliers in the window, or None if it has fewer than `MIN_SCORED_COUNT` particles."""
        return float(self._is_outlier.mean()) if len(self._is_outlier) >= MIN_SCORED_COUNT else None

    @property
    def alarm_message(self) -> str:
        """The text of the alarm, or '' if it is not active."""
        if not self._is_alarm_active:
            return ""
        return "most of the latest particles are unlike the model's training images; check the focus, lamp and model"
