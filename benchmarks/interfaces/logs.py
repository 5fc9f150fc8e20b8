"""Time the commands that read a finished melt log, on a real log whose rows of ice are repeated."""

import numpy as np
import pandas as pd

from benchmarks.interfaces.timing import WORKSPACE, Group, Timings, create_workspace, time_commands
from tests.helpers.real_data import MOUNT_BROWN_DIRECTORY

_REPLAY_SETTINGS = """
ice.top_m = 100
devices.log = { driver = "log", path = "log.dat" }
tubes."log.conductivity_us_cm" = [{ delay_s = 37 }]
"""
_BLANK_ROW_COUNT = 100


def measure_timings(row_count: int) -> Timings:
    """Yield the timings for a log of `row_count` rows."""
    create_workspace()
    _build_log(row_count).to_csv(WORKSPACE / "log.dat", sep="\t", index=False)
    (WORKSPACE / "line.toml").write_text(_REPLAY_SETTINGS)
    yield from time_commands(
        "depth log.dat --top-m 100 -o out.csv",
        "init out.toml --from-log log.dat",
        "replay line.toml -o run.h5",
        "calibrate delay run.h5 log.conductivity_us_cm --within-s 75 -o out",
    )


def _build_log(row_count: int) -> pd.DataFrame:
    """Return the blank water before the real log's ice, followed by its rows of ice as often as needed."""
    real_log = pd.read_csv(next(MOUNT_BROWN_DIRECTORY.glob("*_depth_processing.dat")), sep="\t")
    ice_rows = np.flatnonzero(real_log["MQ/SPLE"] == 1)
    blank_rows = np.arange(ice_rows[0])[-_BLANK_ROW_COUNT:]
    log = real_log.dropna(axis=1, how="all").iloc[np.r_[blank_rows, np.resize(ice_rows, row_count - len(blank_rows))]]
    return log.assign(Epoch_time=log["Epoch_time"].iloc[0] + np.arange(row_count))


GROUP = Group(measure_timings, "real rows", (1000, 15_000, 150_000))
