"""The program that every child process runs. `meltline.processes.process_group.ChildProcess` starts it.

The arguments are the logging configuration, the heartbeat pipe's descriptor and the role. The first line on stdin is
the role's configuration. Each role is a function of that configuration and the `ControlChannel`.
"""

import gc
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Literal, assert_never, cast

from meltline.logging_config import configure_child_logging
from meltline.processes.control_channel import ControlChannel
from meltline.processes.control_messages import ErrorReport
from meltline.processes.process_config import ProcessConfig, ProcessRole
from meltline_core.errors import ErrorRecord, MeltlineError
from meltline_core.heartbeat import connect_heartbeat
from meltline_core.jit import load_kernel_runtime

_logger = logging.getLogger("meltline.child_process")

type _WebRole = Literal["dashboard", "embedder", "job", "metadata_reader", "summary", "slide_images"]


def main() -> None:
    """Run the role that the arguments name, report a `MeltlineError` to the parent, and exit."""
    logging_argument, heartbeat_descriptor, role = sys.argv[1:]
    gc.disable()  # Imports create many objects and little garbage.
    connect_heartbeat(int(heartbeat_descriptor))
    configure_child_logging(logging_argument)
    control_channel = ControlChannel()
    try:
        run_role = _load_role(cast(ProcessRole, role), control_channel)
        gc.freeze()
        gc.enable()
        run_role()
    except MeltlineError as error:
        logging.shutdown()
        control_channel.send_report(ErrorReport(ErrorRecord.from_error(error)))
        # Exit inside the handler: the traceback references an HDF5 file, and closing it after a failed write can crash.
        os._exit(0)
    except Exception:
        _logger.exception("the %s process failed", role)
    logging.shutdown()
    os._exit(0)


def _load_role(role: ProcessRole, control_channel: ControlChannel) -> Callable[[], object]:
    """Import only the code of `role`, wait for its configuration, and return the function that runs it."""
    match role:
        case "source":
            from meltline.child_process.source import run_source_process

            return partial(run_source_process, control_channel.receive_config(ProcessConfig), control_channel)
        case "worker":
            from meltline.pipeline.worker import run_worker

            load_kernel_runtime()
            return partial(run_worker, control_channel.receive_config(ProcessConfig), control_channel)
        case "recorder":
            from meltline.child_process.recorder import run_recorder_process

            return partial(run_recorder_process, control_channel.receive_config(ProcessConfig), control_channel)
        case "cuda":
            from meltline_models.cuda.server import serve_networks

            return partial(serve_networks, control_channel.receive_config(ProcessConfig).cuda_socket)
        case "devices":
            from meltline.melt_line.control_loop import run_control_loop

            return partial(run_control_loop, control_channel.receive_config(ProcessConfig), control_channel)
        case _:
            return _load_web_role(role, control_channel)


def _load_web_role(role: _WebRole, control_channel: ControlChannel) -> Callable[[], object]:
    """Return the function that runs the web app's server or one of its background processes."""
    match role:
        case "dashboard":
            from meltline.web.launcher import ServerConfig
            from meltline.web.server import run_server

            return partial(run_server, control_channel.receive_config(ServerConfig), control_channel)
        case "embedder":
            from meltline.embeddings.background import EmbedderConfig, run_embedder

            return partial(run_embedder, control_channel.receive_config(EmbedderConfig), control_channel)
        case "job":
            from meltline.jobs.job_process import run_job
            from meltline.jobs.protocol import JobConfig

            return partial(run_job, control_channel.receive_config(JobConfig), control_channel)
        case "metadata_reader":
            from meltline.web.library.metadata_process import MetadataReaderConfig, run_metadata_reader

            return partial(run_metadata_reader, control_channel.receive_config(MetadataReaderConfig), control_channel)
        case "summary":
            from meltline.web.dashboard.summary_worker import SummaryWorkerConfig, run_summary_worker

            return partial(run_summary_worker, control_channel.receive_config(SummaryWorkerConfig), control_channel)
        case "slide_images":
            from meltline.slide_images.messages import ImageProcessConfig
            from meltline.slide_images.worker import run_image_worker

            return partial(run_image_worker, control_channel.receive_config(ImageProcessConfig))
        case _:
            assert_never(role)


if __name__ == "__main__":
    main()
