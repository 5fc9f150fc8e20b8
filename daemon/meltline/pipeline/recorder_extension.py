"""The hooks through which a melt line extends the recorder, the process that writes the run file."""

from collections.abc import Sequence

from meltline.pipeline.messages import CameraPreview, RecorderInput, ResumeState
from meltline.processes.process_config import ProcessConfig
from meltline_core.io.message_codec import Message
from meltline_results.storage.recorder import RunRecorder


class RecorderExtension:
    """The default hooks, which change nothing and serve a run without a melt line. Subclasses override them."""

    def __init__(self, config: ProcessConfig, run_recorder: RunRecorder) -> None:
        self._config = config
        self._run_recorder = run_recorder

    def extend_resume_state(self, state: ResumeState) -> ResumeState:
        """Return `state` with any other input that the source must not send again."""
        return state

    def handle_preview(self, preview: CameraPreview) -> None:
        """Receive the camera's newest frame before its analysis. The recorder does not store it."""

    def filter_messages(self, messages: list[RecorderInput]) -> list[RecorderInput]:
        """Return the messages to commit now."""
        return messages

    def handle_commit(self, journal_entries: Sequence[Message]) -> None:
        """Receive the entries that the recorder has just committed."""

    def is_copy_due(self) -> bool:
        """Return whether the recorder should call `copy_readings` now."""
        return False

    def copy_readings(self) -> bool:
        """Commit some of the device readings that are not in the run yet, and return whether there were any."""
        return False
