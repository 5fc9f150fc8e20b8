"""Start the process that runs the networks of all local workers on the GPU."""

from meltline.processes.process_config import ProcessConfig
from meltline.processes.process_group import ProcessGroup
from meltline_models import execution_providers


def start_cuda_server(config: ProcessConfig, process_group: ProcessGroup) -> ProcessConfig:
    """Start the CUDA server if the run could use a GPU, and return the configuration for the workers.

    The server is never restarted. If it exits or hangs, its clients handle that like any other failure of CUDA.
    """
    has_local_networks = bool(config.model_folders) and not config.scheduler
    if not has_local_networks or config.job.settings.pipeline.device == "cpu":
        return config
    if not execution_providers.has_nvidia_driver():
        return config
    config = config.model_copy(update={"cuda_socket": f"{config.sockets}/cuda"})
    process_group.start_child("cuda", config)
    return config
