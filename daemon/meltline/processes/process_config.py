"""The roles of child processes, and the configuration that they receive at their start."""

from typing import Literal, Self

from meltline_core.settings.base import FrozenModel
from meltline_results.run_config import RunConfig

ProcessRole = Literal[
    "source",
    "worker",
    "recorder",
    "cuda",
    "devices",
    "dashboard",
    "embedder",
    "job",
    "metadata_reader",
    "summary",
    "slide_images",
]
"""The kinds of child process. `source` reads the input, `worker` analyses it, `recorder` writes the run file,
`cuda` runs the workers' networks on the GPU, `devices` drives a melt line's pumps and valves,
`dashboard` serves the web pages, `embedder` fills the review's embedding cache,
`metadata_reader` reads run files for a library, `job` runs a long task that a page has requested,
`summary` computes the dashboard's summary, and `slide_images` reads scans for the slide viewer."""


class ProcessConfig(FrozenModel):
    """The configuration of a pipeline process or of a melt line's control loop.

    A remote source, which may run another release, receives it as JSON, so the field names are fixed.
    """

    job: RunConfig
    """The configuration that is stored in the run file."""
    output: str
    """The path of the run file or, for a melt line's service and control loop, of the output directory."""
    model_folders: tuple[str, ...]
    """The directory of each model, or its name if it is a shipped model."""
    live: bool
    """Whether the input is still being written."""
    sockets: str = ""
    """The directory of the pipeline's sockets, which only this user can access."""
    epoch: int = 0
    """It increases with each start of a source, so that results of an earlier source's tasks can be dropped."""
    line_address: str = ""
    """The ZeroMQ address at which a melt line's control loop receives particles from the recorder."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers then replace the local ones."""
    scratch: str = ""
    """The directory for data that exceed a worker's memory. If empty, it is the run file's directory."""
    cuda_socket: str = ""
    """The socket of the CUDA server. If it is empty, a worker that uses the GPU starts CUDA itself."""

    @property
    def work_address(self) -> str:
        """The ZeroMQ address at which the source serves workers."""
        return f"ipc://{self.sockets}/work"

    @property
    def recorder_address(self) -> str:
        """The ZeroMQ address at which the recorder receives from the source and the workers."""
        return f"ipc://{self.sockets}/recorder"

    def with_pipeline_settings(self, **overrides: object) -> Self:
        """Return a copy in which `overrides` replace keys of the settings section `pipeline`."""
        settings = self.job.settings.with_overrides(pipeline=overrides)
        return self.model_copy(update={"job": self.job.model_copy(update={"settings": settings})})
