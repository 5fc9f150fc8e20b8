"""Summarise a run: its results for each sample, for each depth, and for all samples together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meltline_core.user_message import UserMessage
from meltline_results.ages.summary import AgeSummaryBuilder
from meltline_results.aggregation.grouping import pool_counts
from meltline_results.aggregation.histogram import ParticleHistogram
from meltline_results.aggregation.samples import RunSamples, SampleData
from meltline_results.aggregation.statistics import CountsWithVolume
from meltline_results.depth.registry import read_depth_model
from meltline_results.dust.summary import summarise_dust
from meltline_results.exclusions.summary import list_exclusion_notes, summarise_exclusions
from meltline_results.merge.summary import summarise_record
from meltline_results.modalities.registry import create_modality
from meltline_results.model_cards import DetectorCard
from meltline_results.replicates.summary import RunReplicates, summarise_replicates
from meltline_results.reviews.count_audit import find_count_audit, summarise_count_audit
from meltline_results.reviews.counts import ReviewedParticles, summarise_audits
from meltline_results.reviews.state import ReviewState
from meltline_results.run_config import RunConfig
from meltline_results.storage.reader import RunFileReader
from meltline_results.storage.run_totals import compute_pooled_volume_ml
from meltline_results.summary_notes import list_run_notes, list_sample_notes
from meltline_results.summary_records import (
    DepthSummary,
    GroupSummary,
    ItemCounts,
    Pooling,
    RawCounts,
    RejectedFile,
    RunReview,
    RunSummary,
    SampleReview,
    SampleSummary,
)

_MAX_LISTED_REJECTIONS = 1000


def summarise_run(reader: RunFileReader, config: RunConfig, reviews: ReviewState) -> RunSummary:
    """Return the summary of an open run. `config` may differ from the file's in result settings and sample sheet."""
    return _SummaryBuilder(reader, config, reviews).build_summary()


def list_rejections(reader: RunFileReader, row_slice: slice | None = None) -> list[RejectedFile]:
    """Return the rejected files in `row_slice` of the rejection table, or all of them, sorted."""
    item_indices = reader.read_column("rejections", "item", row_slice).tolist()
    reasons = reader.read_strings("rejections", "reason", row_slice)
    rejections = []
    for item_index, reason in zip(item_indices, reasons, strict=True):
        item_slice = slice(item_index, item_index + 1)
        sample = reader.samples[reader.read_column("items", "sample", item_slice)[0]]
        (file_name,) = reader.read_strings("items", "name", item_slice)
        rejections.append(RejectedFile(sample.name, file_name, reason))
    return sorted(rejections)


class _SummaryBuilder:
    def __init__(self, reader: RunFileReader, config: RunConfig, reviews: ReviewState) -> None:
        self._reader = reader
        self._config = config
        self._reviews = reviews
        self._samples = RunSamples(reader, config)
        self._modality = create_modality(self._samples)
        self._depth_model = read_depth_model(reader, config)
        self._depth_results = self._depth_model.summarise_samples(self._samples)
        self._dust = summarise_dust(self._samples, self._depth_model, self._depth_results.counts_by_sample_index)
        reviewed = ReviewedParticles.from_run_file(reader, config, reviews, self._depth_model)
        self._reviewed = reviewed.select_rows(self._depth_model.is_in_sample_statistics(reviewed.rows["water"]))

    def build_summary(self) -> RunSummary:
        reader = self._reader
        config = self._config
        age_builder = AgeSummaryBuilder(self._samples, self._depth_model, self._reviews)
        sample_summaries = self._summarise_samples(self._samples.in_name_order)
        imaged_volume_ml = compute_pooled_volume_ml(
            [summary.raw_counts.imaged_volume_ml for summary in sample_summaries],
            [summary.raw_counts.particles for summary in sample_summaries],
        )
        histogram = ParticleHistogram.merge_all(sample.histogram for sample in self._samples.in_file_order)
        non_blanks = [sample for sample in self._samples.in_file_order if not sample.sheet_row.is_blank]
        pooled_counts = self._pool_counts(non_blanks)
        statistics = _count_all_rows(GroupSummary.from_counts(pooled_counts, config), histogram, config)
        exclusions = summarise_exclusions(self._samples, self._depth_model)
        notes = (
            list_run_notes(self._samples, self._modality, self._depth_model)
            + self._depth_results.notes
            + age_builder.list_notes()
        )
        notes += map(UserMessage, list_exclusion_notes(exclusions, self._depth_model, self._samples))
        replicates = self._summarise_replicates(sample_summaries)
        notes += map(UserMessage, replicates.notes)
        return RunSummary(
            modality=config.modality,
            is_continuous=self._depth_model.is_continuous,
            has_only_channels=config.has_only_channels,
            raw_counts=RawCounts.from_histogram(histogram, imaged_volume_ml),
            provisional=any(summary.sample.provisional for summary in sample_summaries),
            statistics=statistics,
            pooling=self._describe_pooling(non_blanks),
            items=ItemCounts.from_commit(reader.commit),
            rejections=list_rejections(reader, slice(0, min(reader.commit["rejections"], _MAX_LISTED_REJECTIONS))),
            samples=sample_summaries,
            replicates=replicates.groups,
            dust=self._dust.pooled,
            ages=age_builder.build_summary(),
            depths=self._summarise_depths(non_blanks),
            pollen=self._modality.summarise_pollen(non_blanks),
            detector=_get_effective_detector(config),
            review=self._summarise_reviews(non_blanks, statistics, pooled_counts),
            line=self._depth_results.line,
            merged=summarise_record(reader, self._depth_model, find_count_audit(self._reviews, config)),
            calibrations=config.calibrations,
            exclusions=exclusions,
            sample_edits=config.sample_edits or None,
            notes=notes,
            density_g_cm3=dict(zip(config.class_names, config.densities_g_cm3, strict=True)),
            sealed=bool(reader.commit["sealed"]),
            model=config.model,
            execution_provider=reader.execution_provider or None,
            results_settings=config.settings.results,
            naming=config.naming,
        )

    def _get_counts(self, sample: SampleData) -> CountsWithVolume:
        return self._depth_results.counts_by_sample_index[sample.index]

    def _pool_counts(self, samples: Sequence[SampleData]) -> CountsWithVolume:
        return pool_counts(map(self._get_counts, samples), self._config)

    def _summarise_replicates(self, sample_summaries: Sequence[SampleSummary]) -> RunReplicates:
        if self._depth_model.is_continuous:
            return RunReplicates([], [])
        counts_by_name = {sample.metadata.name: self._get_counts(sample) for sample in self._samples.in_file_order}
        return summarise_replicates(sample_summaries, counts_by_name, self._config)

    def _describe_pooling(self, samples: Sequence[SampleData]) -> Pooling | None:
        if self._depth_model.is_continuous or len(samples) < 2:
            return None
        samples = [sample for sample in samples if not sample.volume.is_excluded(self._config)] or samples
        volumes_ml = {sample.metadata.name: self._get_counts(sample).volume_ml or 0.0 for sample in samples}
        return self._modality.describe_pooling(len(samples), volumes_ml)

    def _summarise_samples(self, samples: Sequence[SampleData]) -> list[SampleSummary]:
        all_statistics = GroupSummary.iter_summaries(map(self._get_counts, samples), self._config)
        imaged_water_by_index = self._summarise_imaged_water(samples)
        return [
            self._summarise_sample(sample, statistics, imaged_water_by_index.get(sample.index))
            for sample, statistics in zip(samples, all_statistics, strict=True)
        ]

    def _summarise_sample(
        self, sample: SampleData, statistics: GroupSummary, in_imaged_water: GroupSummary | None
    ) -> SampleSummary:
        counts = self._get_counts(sample)
        reviewed = self._select_reviewed([sample]) if self._reviews.outcomes else None
        details = self._modality.summarise_sample(sample, reviewed)
        review = None
        if reviewed is not None:
            reviewed = reviewed.scale_weights(counts.compute_retained_fractions(self._config))
            review = SampleReview(
                classes=reviewed.summarise_by_class(self._config, statistics.classes, counts.volume_ml),
                groups=reviewed.summarise_by_group(self._config, statistics.classes, counts.volume_ml),
                pollen=details.reviewed_pollen,
            )
        return SampleSummary(
            sample=sample.metadata,
            sheet_row=sample.sheet_row,
            raw_counts=RawCounts.from_histogram(sample.histogram, sample.volume.imaged_ml),
            notes=list_sample_notes(sample, self._modality, self._depth_model) + details.notes,
            statistics=statistics,
            original_volume_ml=counts.volume_ml,
            in_imaged_water=in_imaged_water,
            excluded=counts.excluded.has_exclusions,
            slide=details.slide,
            pollen=details.pollen,
            review=review,
            dust=self._dust.by_sample_index[sample.index],
        )

    def _summarise_imaged_water(self, samples: Sequence[SampleData]) -> dict[int, GroupSummary]:
        """Return the statistics per imaged mL of the samples that have a volume but no known dilution, by index."""
        config = self._config
        samples = [
            sample for sample in samples if sample.volume.imaged_ml and sample.volume.get_dilution(config) is None
        ]
        all_counts = (
            sample.volume.build_imaged_counts(sample.histogram, config, sample.volume.imaged_ml) for sample in samples
        )
        summaries = GroupSummary.iter_summaries(all_counts, config)
        return {sample.index: summary for sample, summary in zip(samples, summaries, strict=True)}

    def _summarise_depths(self, samples: Sequence[SampleData]) -> list[DepthSummary]:
        samples_by_range_m = defaultdict(list)
        for sample in samples:
            row = sample.sheet_row
            if row.depth_top_m is not None and row.depth_bottom_m is not None:
                samples_by_range_m[row.depth_top_m, row.depth_bottom_m].append(sample)
        samples_by_sorted_range_m = dict(sorted(samples_by_range_m.items()))
        all_counts = map(self._pool_counts, samples_by_sorted_range_m.values())
        all_statistics = GroupSummary.iter_summaries(all_counts, self._config)
        return [
            DepthSummary(
                depth_top_m=top_m,
                depth_bottom_m=bottom_m,
                samples=sorted(sample.metadata.name for sample in depth_samples),
                statistics=statistics,
                pollen=self._modality.summarise_pollen(depth_samples),
            )
            for ((top_m, bottom_m), depth_samples), statistics in zip(
                samples_by_sorted_range_m.items(), all_statistics, strict=True
            )
        ]

    def _summarise_reviews(
        self, samples: Sequence[SampleData], statistics: GroupSummary, counts: CountsWithVolume
    ) -> RunReview | None:
        reviews = self._reviews
        if not reviews.actions:
            return None
        reviewed = self._select_reviewed(samples).scale_weights(counts.compute_retained_fractions(self._config))
        return RunReview(
            particles=len(reviews.outcomes),
            disputed=len(reviews.disputed_ids),
            settled=len(reviews.settled_ids),
            classes=reviewed.summarise_by_class(self._config, statistics.classes, counts.volume_ml),
            groups=reviewed.summarise_by_group(self._config, statistics.classes, counts.volume_ml),
            reviewers=reviewed.count_by_reviewer(reviews),
            agreement=reviews.compute_agreement(),
            audits=summarise_audits(reviews, self._config),
            count_audit=summarise_count_audit(reviews, self._config),
            checked_fields=len(reviews.checked_regions),
        )

    def _select_reviewed(self, samples: Sequence[SampleData]) -> ReviewedParticles:
        return self._reviewed.select_rows(np.isin(self._reviewed.rows["sample"], [sample.index for sample in samples]))


def _count_all_rows(statistics: GroupSummary, histogram: ParticleHistogram, config: RunConfig) -> GroupSummary:
    """Take each class's `count` from `histogram`, so that the counts add up to the run's number of particles."""
    classes = {
        name: replace(class_statistics, count=int(histogram.select_class(index).sum_field("rows")))
        for index, (name, class_statistics) in enumerate(statistics.classes.items())
    }
    groups = {
        name: replace(statistics.groups[name], count=int(histogram.select_classes(indices).sum_field("rows")))
        for name, indices in config.class_indices_by_group.items()
    }
    return replace(statistics, classes=classes, groups=groups)


def _get_effective_detector(config: RunConfig) -> DetectorCard | None:
    if config.detector is None:
        return None
    threshold = config.settings.slides.threshold or config.detector.threshold
    return config.detector.model_copy(update={"threshold": threshold})
