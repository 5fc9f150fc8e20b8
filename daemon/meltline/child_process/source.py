"""The entry point of the source process, which reads the input and distributes it to the workers.

The workers are local processes or those of a Dask cluster. If the FlowCam's own computer reads the input, this process
only forwards that computer's messages.
"""

from meltline.pipeline.messages import ReadyReport
from meltline.pipeline.source import run_source
from meltline.pipeline.transport import LocalTransport
from meltline.processes.control_channel import ControlChannel
from meltline.processes.process_config import ProcessConfig
from meltline_drivers.formats.registry import list_input_formats


def run_source_process(config: ProcessConfig, control_channel: ControlChannel) -> None:
    """Select the transport that `config` specifies, and run the source on it."""
    local_transport = LocalTransport(config, control_channel)
    line_config = config.job.line
    flowcam_settings = line_config.settings.flowcam if line_config else None
    if flowcam_settings and flowcam_settings.listen:
        from meltline.remote.server import forward_remote_messages

        forward_remote_messages(config, flowcam_settings, local_transport)
    elif config.scheduler is not None:
        from meltline.cluster.connection import connect_to_scheduler
        from meltline.cluster.transport import ClusterTransport

        with connect_to_scheduler(config.scheduler) as client:
            run_source(config, ClusterTransport(config, local_transport, client))
    else:
        control_channel.send_report(ReadyReport())
        list_input_formats()  # Import them while the recorder opens the run file.
        run_source(config, local_transport, sends_previews=bool(config.line_address))
