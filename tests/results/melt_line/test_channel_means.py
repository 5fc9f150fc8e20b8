"""Channels that are read at the same times get the depths of their own tubes."""

import numpy as np

from tests.helpers.melt_logs import DELAY_S, SINGLE_CORE, replay_settings, simulate_melt_log, write_logs

_SETTINGS = f"""
    tubes."log.first" = [{{ delay_s = {DELAY_S} }}]
    tubes."log.second" = [{{ delay_s = {DELAY_S} }}]
    tubes."log.third" = [{{ delay_s = {2 * DELAY_S} }}]
    [devices.log]
    driver = "log"
    path = "logs"
    time = "Time"
    columns = {{ position_counts = "Encoder", sample = "Ice", first = "A", second = "B", third = "C" }}
"""


def test_channels_of_one_log_with_different_delays_have_means_at_their_true_depths(tmp_path):
    log = simulate_melt_log()
    for column, delay_s in {"A": DELAY_S, "B": DELAY_S, "C": 2 * DELAY_S}.items():
        log[column] = log.head_depth_m.shift(delay_s).fillna(0).round(6)
    write_logs(tmp_path, {"melt.csv": log})
    bins = replay_settings(tmp_path, SINGLE_CORE, _SETTINGS).bins(20)
    middles_m = (bins.depth_top_m + bins.depth_bottom_m) / 2
    for channel in ("log.first", "log.second", "log.third"):
        assert np.nanmedian(abs(bins[channel] - middles_m)) < 0.002
