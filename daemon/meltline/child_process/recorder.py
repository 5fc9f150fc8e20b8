"""The entry point of the recorder process, which writes the run file and, on a melt line, the devices' readings."""

import scipy.spatial  # noqa: F401  # Sealing needs it, and every other process waits for sealing.

from meltline.melt_line.recorder_bridge import RecorderBridge
from meltline.pipeline.recorder import run_recorder
from meltline.pipeline.recorder_extension import RecorderExtension
from meltline.processes.control_channel import ControlChannel
from meltline.processes.process_config import ProcessConfig


def run_recorder_process(config: ProcessConfig, control_channel: ControlChannel) -> None:
    """Select the extension that `config` specifies, and run the recorder with it."""
    extension_class = RecorderBridge if config.line_address else RecorderExtension
    run_recorder(config, control_channel, extension_class)
