"""Compute the statistics of classes, groups and all particles from counts with their volumes.

Concentrations refer to original water: the sample before any dilution. A gross concentration is as measured, and
`net_concentration` corrects it for blanks and recovery.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from meltline_calibration.sizes.distribution import NG_PER_UM3_AT_1_G_CM3
from meltline_core.schema.class_names import ALL_CLASSES
from meltline_results.aggregation.blanks import BLANK_QUANTITIES
from meltline_results.aggregation.corrected_counts import CorrectionRequest, compute_corrected_statistics
from meltline_results.aggregation.counting import compute_mean_densities
from meltline_results.aggregation.gross_statistics import ParticleSelection, compute_gross_statistics
from meltline_results.aggregation.histogram import ParticleHistogram
from meltline_results.aggregation.net_concentration import NetCalibration, compute_net_concentration
from meltline_results.aggregation.statistics import CountsWithVolume
from meltline_results.aggregation.statistics_records import ParticleStatistics
from meltline_results.run_config import RunConfig

type StatisticsByName = dict[str, ParticleStatistics]

_BATCH_SIZE = 64
"""The number of counts that are computed together. It amortises NumPy's overhead per call, and bounds the memory."""


class StatisticsCalculator:
    """Computes the statistics of named sets of classes, and of all particles. A set is one class or a group."""

    def __init__(self, config: RunConfig, class_indices_by_name: Mapping[str, Sequence[int]]) -> None:
        self._config = config
        self._class_indices_by_name = class_indices_by_name
        self._names = (*class_indices_by_name, ALL_CLASSES)
        self._densities_g_cm3 = np.array(config.densities_g_cm3)
        self._ng_per_cubed_um = {
            name: np.pi / 6 * float(self._densities_g_cm3[list(indices)].max()) * NG_PER_UM3_AT_1_G_CM3
            for name, indices in {**class_indices_by_name, ALL_CLASSES: range(len(config.class_names))}.items()
        }
        self._net_calibrations = {
            name: [NetCalibration.from_config(quantity, name, config) for quantity in BLANK_QUANTITIES]
            for name in (self._names if config.calibrations else ())
        }

    def compute_statistics(self, counts: CountsWithVolume) -> StatisticsByName:
        """Return the statistics of each set, then those of all particles under `ALL_CLASSES`."""
        return self._compute_batch([counts])[0]

    def iter_statistics(self, all_counts: Iterable[CountsWithVolume]) -> Iterator[StatisticsByName]:
        """Yield `compute_statistics` of each of `all_counts`, several times faster than separate calls."""
        for batch in batched(all_counts, _BATCH_SIZE, strict=False):
            yield from self._compute_batch(batch)

    def _compute_batch(self, batch: Sequence[CountsWithVolume]) -> list[StatisticsByName]:
        selections = [selection for counts in batch for selection in self._iter_selections(counts)]
        gross_rows = batched(compute_gross_statistics(selections), len(self._names), strict=True)
        results = []
        requests = []
        request_results = []
        for counts, gross_row in zip(batch, gross_rows, strict=True):
            statistics_by_name = {
                name: self._apply_calibrations(statistics, name, counts)
                for name, statistics in zip(self._names, gross_row, strict=True)
            }
            results.append(statistics_by_name)
            for request in self._iter_correction_requests(counts, statistics_by_name):
                requests.append(request)
                request_results.append(statistics_by_name)
        corrections = compute_corrected_statistics(requests, self._config.model)
        for statistics_by_name, corrected_by_name in zip(request_results, corrections, strict=True):
            for name, corrected in corrected_by_name.items():
                statistics_by_name[name].corrected = corrected
        return results

    def _iter_selections(self, counts: CountsWithVolume) -> Iterator[ParticleSelection]:
        """Yield the particles of each of `_names`. The mass limits assume the highest density of its classes."""
        sums = counts.histogram.sums
        largest_observed_um = float((sums["diameters_um"] / np.maximum(sums["sightings"], 1)).max(initial=0))
        largest_allowed_um = self._config.settings.results.max_diameter_um or np.inf
        mean_weight = _compute_mean_weight(counts.class_histogram)
        for name, ng_per_cubed_um in self._ng_per_cubed_um.items():
            histogram, volume_ml = counts.select_classes(self._class_indices_by_name.get(name), self._config)
            densities_g_cm3 = self._densities_g_cm3
            if name == ALL_CLASSES:
                class_volumes_um3 = histogram.sum_by_class("volume_um3", len(densities_g_cm3))
                densities_g_cm3 = compute_mean_densities(densities_g_cm3, class_volumes_um3)
            elif volume_ml and not np.count_nonzero(histogram.sums["number"]):
                # The upper limit of an empty class assumes that one more particle would have had the mean weight.
                volume_ml /= mean_weight
            observed_ng = ng_per_cubed_um * largest_observed_um**3
            allowed_ng = ng_per_cubed_um * largest_allowed_um**3
            yield ParticleSelection(histogram, volume_ml, densities_g_cm3, observed_ng, allowed_ng)

    def _iter_correction_requests(
        self, counts: CountsWithVolume, statistics_by_name: StatisticsByName
    ) -> Iterator[CorrectionRequest]:
        """Request each class's correction from the counts of all classes in the water in which it is not excluded.

        A group has no correction if its members are excluded in different water.
        """
        if not (counts.is_correctable and (counts.has_labelled_volume or counts.histogram.class_indices.any())):
            return
        class_names = self._config.class_names
        excluded = counts.excluded
        shared_volumes_ml = {}
        for name, class_indices in self._class_indices_by_name.items():
            members = [class_names[index] for index in class_indices]
            volume_ml = statistics_by_name[name].effective_volume_ml
            if excluded.is_any_missing(members):
                continue
            if excluded.confidence_counts.keys().isdisjoint(members):
                shared_volumes_ml[name] = volume_ml
                continue
            member_counts = [excluded.confidence_counts.get(member, 0) for member in members]
            if all(np.array_equal(other_counts, member_counts[0]) for other_counts in member_counts):
                yield CorrectionRequest(counts.histogram, {name: volume_ml}, member_counts[0])
        if shared_volumes_ml:
            yield CorrectionRequest(counts.histogram, shared_volumes_ml)

    def _apply_calibrations(
        self, statistics: ParticleStatistics, name: str, counts: CountsWithVolume
    ) -> ParticleStatistics:
        """Remove a mass that is unknown, and add the values that need a blank or recovery calibration."""
        if counts.has_unsized_sample:
            statistics = replace(statistics, mass_concentration_ng_ml=None, mass_concentration_interval_ng_ml=None)
        if not self._net_calibrations:
            return statistics
        if name == ALL_CLASSES:
            dilution = counts.imaged_ml / (counts.volume_ml or 1)
        else:
            index = self._class_indices_by_name[name][0]
            dilution = float(counts.class_imaged_ml[index] / (counts.class_volumes_ml[index] or 1))
        number_calibration, mass_calibration = self._net_calibrations[name]
        is_prepared = counts.is_prepared
        number = compute_net_concentration(statistics.concentration_per_ml, number_calibration, dilution, is_prepared)
        mass = compute_net_concentration(statistics.mass_concentration_ng_ml, mass_calibration, dilution, is_prepared)
        return replace(
            statistics,
            net_concentration_per_ml=number.value,
            detection_limit_per_ml=number.detection_limit,
            below_detection_limit=number.is_below_limit,
            net_mass_concentration_ng_ml=mass.value,
            mass_detection_limit_ng_ml=mass.detection_limit,
            mass_below_detection_limit=mass.is_below_limit,
        )


def compute_total_statistics(counts: CountsWithVolume, config: RunConfig) -> ParticleStatistics:
    """Return the statistics of all particles together."""
    return StatisticsCalculator(config, {}).compute_statistics(counts)[ALL_CLASSES]


def _compute_mean_weight(histogram: ParticleHistogram) -> float:
    """Return the mean weight of a counted particle in `histogram`, or 1 if there is none."""
    sums = histogram.sums
    particle_count = float(sums["counted"][sums["number"] > 0].sum())
    return histogram.sum_field("number") / max(particle_count, 1) or 1.0
