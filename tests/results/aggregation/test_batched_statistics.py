"""The histogram and the statistics of a bin do not depend on the other bins that are computed with it."""

import numpy as np
import pytest

from meltline_calibration.statistics.confusion_correction import estimate_pooled_counts, estimate_true_counts
from meltline_core.settings.pipeline import ResultSettings, Settings
from meltline_results.aggregation.class_statistics import StatisticsCalculator
from meltline_results.aggregation.grouping import pool_counts, sum_histograms_by_group
from meltline_results.aggregation.histogram import ParticleHistogram
from meltline_results.aggregation.statistics import CountsWithVolume
from meltline_results.run_config import RunConfig


def create_rows(rng, row_count, class_count=1, sized_fraction=1.0):
    """Return particle rows with equal weights, so that the percentiles have ties."""
    rows = dict.fromkeys(["stuck", "edge", "out_of_range", "area_px2", "score", "novelty"], np.zeros(row_count, int))
    return rows | {
        "class_index": rng.integers(class_count, size=row_count),
        "frame": np.arange(row_count),
        "weight": np.full(row_count, 1.1),
        "sighting": np.ones(row_count, int),
        "has_pixels": np.ones(row_count, bool),
        "diameter_abd_um": np.where(rng.random(row_count) < sized_fraction, rng.lognormal(1, 0.5, row_count), 0),
    }


def test_group_histograms_equal_those_of_their_own_rows():
    rng = np.random.default_rng(0)
    rows = create_rows(rng, 500, class_count=3, sized_fraction=0.9)
    keys = rng.choice([np.nan, -2, 7, 1e12], 500)
    histograms = sum_histograms_by_group([rows], lambda _: keys, ResultSettings(), 10)
    assert list(histograms) == [-2, 7, 10**12]
    for key, histogram in histograms.items():
        group_rows = {name: values[keys == key] for name, values in rows.items()}
        expected = ParticleHistogram.from_particles(group_rows, ResultSettings(), 10)
        assert np.array_equal(histogram.cell_indices, expected.cell_indices)
        assert np.array_equal(histogram.sums, expected.sums)
    assert sum_histograms_by_group([rows], lambda _: np.full(500, np.nan), ResultSettings()) == {}


def test_batched_statistics_equal_separate_ones():
    rng = np.random.default_rng(0)
    config = RunConfig(inputs=(), model=None, settings=Settings())
    all_counts = []
    for row_count in rng.choice([0, 1, 2, 10, 100], 150):
        rows = create_rows(rng, row_count, sized_fraction=rng.choice([0, 0.5, 1, 1]))
        histogram = ParticleHistogram.from_particles(rows, ResultSettings(), 10)
        volume_ml = rng.choice([None, 0.0, 0.3, 2.0])
        all_counts.append(CountsWithVolume.from_histogram(histogram, volume_ml, class_count=1, is_labelled=False))
    calculator = StatisticsCalculator(config, config.partition)
    assert list(calculator.iter_statistics(all_counts)) == list(map(calculator.compute_statistics, all_counts))


@pytest.mark.parametrize("last_volume_ml", [0.7, None])
def test_pooling_in_batches_equals_adding_one_by_one(monkeypatch, last_volume_ml):
    monkeypatch.setattr("meltline_results.aggregation.histogram._MAX_CELLS_PER_MERGE", 300)
    rng = np.random.default_rng(0)
    config = RunConfig(inputs=(), model=None, settings=Settings())
    all_counts = []
    for volume_ml in [*rng.random(150).tolist(), last_volume_ml]:
        histogram = ParticleHistogram.from_particles(create_rows(rng, 30, sized_fraction=0.9), ResultSettings(), 10)
        all_counts.append(CountsWithVolume.from_histogram(histogram, volume_ml, class_count=1, is_labelled=False))
    pooled = pool_counts(all_counts, config)
    expected = sum(all_counts, CountsWithVolume.create_empty(config))
    assert pooled.histogram.sum_field("rows") == 151 * 30
    assert pooled.histogram.sums.tobytes() == expected.histogram.sums.tobytes()
    assert (pooled.volume_ml, pooled.imaged_ml) == (expected.volume_ml, expected.imaged_ml)
    assert (pooled.volume_ml is None) == (last_volume_ml is None)


def test_batched_corrections_equal_separate_ones():
    rng = np.random.default_rng(0)
    confusion_counts = rng.integers(0, 4, (3, 4, 3)) + 50 * np.eye(3, 4, dtype=int)[..., None]
    predicted_counts = rng.integers(0, 100, (3, 4, 3)) * np.array([1.0, 0.0, 20.0])[:, None, None]

    def estimate_counts(counts):
        classes = estimate_true_counts(counts, confusion_counts)
        return np.concatenate([classes, estimate_pooled_counts(counts, confusion_counts, classes, [[0, 2], [1]])], -1)

    expected = np.stack(list(map(estimate_counts, predicted_counts)), axis=1)
    assert estimate_counts(predicted_counts) == pytest.approx(expected)
