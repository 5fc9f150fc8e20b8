"""A `SteppedSource` for slides that a detector searches.

A window is the part of a slide that one work item searches.
"""

from tests.helpers.simulated_slides import DETECTOR_NAME
from tests.helpers.stepped_source import SteppedSource

_FIRST_POLL_DELAY_S = 1.5
"""Longer than the scanner's interval between listings."""


class SteppedSlideSource(SteppedSource):
    """Collects the windows of the slides in `input_directory`."""

    def __init__(self, input_directory, **sections):
        super().__init__(input_directory, [DETECTOR_NAME], **sections)

    def advance_clock(self, duration_s):
        """Poll twice: early, so that the scanner sees the present files, and at the end of `duration_s`."""
        self._poll_after(_FIRST_POLL_DELAY_S)
        self._poll_after(duration_s - _FIRST_POLL_DELAY_S)

    @property
    def windows(self):
        """All windows that were dispatched."""
        return [window for work in self.work_groups for window in work.windows]

    @property
    def rejection_reasons(self):
        """The reasons of all rejected items, as one string."""
        return " | ".join(item.reason for work in self.work_groups for item in work.items if item.reason)
