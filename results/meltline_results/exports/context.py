"""The input of every export format: an open run, with the particles and bins that the user selected.

A bin is a sample or a depth range.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meltline_core.errors import SettingsError
from meltline_core.schema.class_names import ALL_CLASSES
from meltline_core.types import Array, Columns, ProgressCallback
from meltline_results.aggregation.binning import BinBuilder
from meltline_results.aggregation.bins import Bins
from meltline_results.aggregation.derived_columns import iter_particle_blocks
from meltline_results.aggregation.sample_volume import compute_sample_volumes
from meltline_results.depth.melt_line import DEPTH_FLAGS
from meltline_results.dust.builder import DustBuilder
from meltline_results.dust.records import DustSizes
from meltline_results.exports.selection import ExportSelection
from meltline_results.exports.time_range import convert_time_range, get_row_times_s
from meltline_results.melt_line.line_record import FLUID_ICE

_ROWS_PER_BLOCK = 20_000


@dataclass(frozen=True)
class ExportContext(BinBuilder):
    """An open run, together with the selection to export from it."""

    selection: ExportSelection
    on_progress: ProgressCallback

    @cached_property
    def volumes_ml(self) -> list[Array]:
        """Each sample's imaged volume, indexed by fluid type (the column `water`)."""
        return [
            self.depth_model.compute_fluid_volumes_ml(self.reader, index, sample_volume)
            for index, sample_volume in enumerate(compute_sample_volumes(self.reader, self.config))
        ]

    @cached_property
    def untimed_selection(self) -> ExportSelection:
        """The selection for results that have no time, with depths or samples in place of any time range."""
        return convert_time_range(self.selection, self.reader, self.depth_model)

    def iter_particles(self, column_names: Iterable[str]) -> Iterator[Columns]:
        """Yield the selected particles, sample by sample, with `column_names`, derived columns and flags.

        Small samples share a block, because each read and each conversion has a fixed cost for every column.
        """
        column_names = list(column_names)
        total_count = int(self.reader.commit["particles"])
        processed_count = 0
        for block in _merge_small_blocks(self._iter_all_particles()):
            selected_indices = np.flatnonzero(self._compute_selection_mask(block))
            for start in range(0, len(selected_indices), _ROWS_PER_BLOCK):
                indices = selected_indices[start : start + _ROWS_PER_BLOCK]
                rows = {name: values[indices] for name, values in block.items()}
                yield rows | self._read_columns([name for name in column_names if name not in rows], rows["row"])
                self.on_progress("particles", processed_count + int(indices[-1]), total_count)
            processed_count += len(block["row"])
            self.on_progress("particles", processed_count, total_count)

    def iter_drawn_particles(self) -> Iterator[Columns]:
        """Yield the selected grains that reviewers drew, with every column of the particle table."""
        for block in self.modality.build_drawn_rows(self.reviews):
            is_selected = self._compute_selection_mask(block)
            if self.selection.sample_names:
                sample_names = np.array([sample.name for sample in self.reader.samples], object)
                is_selected &= np.isin(sample_names[block["sample"]], self.selection.sample_names)
            yield {name: values[is_selected] for name, values in block.items()}

    def select_bins(self, bin_mm: float | None, by_group: bool = False) -> Bins:
        """Return the selected bins. A bin is in the depth range if its middle is.

        A selected group replaces its classes. With `by_group`, every group does.
        """
        builder: BinBuilder = self
        if pooled_groups := self._list_pooled_groups(by_group):
            builder = BinBuilder(
                self.reader, self.config.with_pooled_groups(pooled_groups), self.reviews, bin_yr=self.bin_yr
            )
        bins = builder.build_bins(bin_mm)
        is_selected = self._compute_bin_mask(bins.coordinates)
        class_mask = np.isin(bins.class_names, self.selection.class_names or bins.class_names)
        return bins.select_subset(is_selected, class_mask)

    def iter_dust_sizes(
        self, bin_mm: float | None, by_group: bool = False, pooled: bool = False, ranges_m: Array | None = None
    ) -> Iterator[DustSizes]:
        """Yield the size distributions of the selected bins and classes, for each instrument.

        `ranges_m` replaces `bin_mm`. With `pooled`, the selected bins are combined into one.
        """
        if self.config.is_slide_run:
            raise SettingsError("size distributions and dust statistics are for particles in water, not for slides")
        config = self.config.with_pooled_groups(self.config.naming.classes_by_group if by_group else ())
        builder = BinBuilder(self.reader, config, self.reviews, bin_yr=self.bin_yr)
        bin_counts = builder.count_bins(bin_mm, ranges_m)
        is_selected = self._compute_bin_mask(bin_counts.coordinates)
        for dust in DustBuilder(self.reader, builder.depth_model, bin_counts).iter_sizes(self.selection.class_names):
            selected = dust.select_bins(is_selected)
            yield selected.pool_bins() if pooled else selected

    def _read_columns(self, column_names: list[str], row_indices: Array) -> Columns:
        """Return particle columns at `row_indices`, which need not ascend, because the rows of samples interleave."""
        if (np.diff(row_indices) > 0).all():
            return self.reader.read_rows("particles", column_names, row_indices)
        sorted_indices, ranks = np.unique(row_indices, return_inverse=True)
        columns = self.reader.read_rows("particles", column_names, sorted_indices)
        return {name: values[ranks] for name, values in columns.items()}

    def _compute_bin_mask(self, coordinates: Columns) -> Array:
        is_selected = self.untimed_selection.contains_bins(coordinates)
        return is_selected & self.selection.bin_selection.matches_flags(coordinates, len(is_selected))

    def _list_pooled_groups(self, by_group: bool) -> list[str]:
        naming = self.config.naming
        selected_names = self.selection.class_names
        pooled_groups = [group for group in naming.classes_by_group if by_group or group in selected_names]
        for name in selected_names:
            group = naming.get_pooled_name(name, pooled_groups)
            if group != name:
                raise SettingsError(
                    f"the bins cannot have both the group '{group}' and its class '{name}', "
                    "whose particles would be counted twice; export them separately",
                    code="overlapping_classes",
                )
        return pooled_groups

    def _iter_all_particles(self) -> Iterator[Columns]:
        depth_model = self.depth_model
        for index, sheet_row in enumerate(self.config.match_sheet_rows(self.reader.samples)):
            if not self.selection.contains_sample(self.reader.samples[index].name):
                continue
            for block in iter_particle_blocks(self.reader, index, sheet_row, ["sample", "particle_id"], depth_model):
                yield block | depth_model.compute_flag_columns(block["depth_m"])

    def _compute_selection_mask(self, block: Columns) -> Array:
        selection = self.selection
        flags = block | {"repeat": block["sighting"] > 1, "not_ice": block["water"] != FLUID_ICE}
        is_selected = selection.matches_flags(flags, len(block["particle_id"]))
        if not selection.contains_class(ALL_CLASSES):
            reviewed_ids = [
                outcome.particle_id
                for outcome in self.reviews.outcomes.values()
                if outcome.verdict != "no" and selection.contains_class(outcome.class_name)
            ]
            is_selected_class = np.array(list(map(selection.contains_class, self.config.class_names)))
            is_selected &= is_selected_class[block["class_index"]] | np.isin(block["particle_id"], reviewed_ids)
        # A particle without a depth has no depth flag, but cannot be assumed to be free of the flagged condition.
        if selection.has_depth_range or any(flag in DEPTH_FLAGS for flag in selection.excluded_flags):
            is_selected &= selection.contains_depths(block["depth_m"])
        if selection.has_time_range:
            is_selected &= selection.contains_times(get_row_times_s(block, self.depth_model))
        return is_selected


def _merge_small_blocks(blocks: Iterable[Columns]) -> Iterator[Columns]:
    """Yield the rows of `blocks` in order, with consecutive blocks joined up to `_ROWS_PER_BLOCK` rows."""
    pending_blocks: list[Columns] = []
    pending_row_count = 0
    for block in blocks:
        if pending_blocks and pending_row_count + len(block["row"]) > _ROWS_PER_BLOCK:
            yield _concatenate_blocks(pending_blocks)
            pending_blocks = []
            pending_row_count = 0
        pending_blocks.append(block)
        pending_row_count += len(block["row"])
    if pending_blocks:
        yield _concatenate_blocks(pending_blocks)


def _concatenate_blocks(blocks: list[Columns]) -> Columns:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
