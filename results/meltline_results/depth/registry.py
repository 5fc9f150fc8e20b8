"""Select a run's depth model: the source of its times and depths, which is a melt line or a sample sheet."""

from meltline_results.depth.base import DepthModel
from meltline_results.depth.sample_sheet import SampleSheetDepthModel
from meltline_results.melt_line.readings import LineHistory
from meltline_results.run_config import RunConfig
from meltline_results.storage.reader import RunFileReader


def get_depth_model_class(config: RunConfig) -> type[DepthModel]:
    """Return the melt line's model if the run has a line, and otherwise the sample sheet's."""
    if not config.line:
        return SampleSheetDepthModel
    from meltline_results.depth.melt_line import MeltLineDepthModel  # It loads SciPy and the summary's records.

    return MeltLineDepthModel


def read_depth_model(reader: RunFileReader, config: RunConfig) -> DepthModel:
    """Return the depth model of an open run. It stays valid after `reader` is closed."""
    return get_depth_model_class(config).from_history(config, lambda: LineHistory.from_reader(reader))
