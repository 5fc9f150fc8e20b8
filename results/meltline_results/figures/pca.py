"""Draw the result of a principal component analysis: scores, loadings and explained variance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # SciPy imports a submodule on first use.
from matplotlib.ticker import MaxNLocator

from meltline_core.errors import SettingsError
from meltline_core.types import Array
from meltline_core.user_message import Setting
from meltline_results import Json
from meltline_results.figures.page import MARGIN_MM, LegendEntry, Page
from meltline_results.figures.panels import AxisSpec, Panel, PanelSpec, add_panel_row, count_columns
from meltline_results.figures.point_labels import draw_point_labels, find_label_boxes
from meltline_results.figures.sample_groups import build_sample_groups
from meltline_results.figures.scales import compute_limits
from meltline_results.figures.style import BLUE, VERMILION
from meltline_results.figures.taxon_names import DisplayNames
from meltline_results.figures.text import Span

_MAX_VARIANCE_BARS = 8
_MAX_LABELLED_POINTS = 200
_MAX_LOADING_LABEL_WIDTH_MM = 22.0
_MAX_LARGE_MARKER_SAMPLES = 300
_THREE_COLUMN_FRACTIONS = (0.39, 0.39, 0.22)
_STACKED_VARIANCE_HEIGHT_MM = 24.0


def draw_pca(
    page: Page, summary: Json, names: DisplayNames, components: Sequence[int], loading_count: int, label_samples: bool
) -> None:
    """Draw the `summary` of `pca` for two `components`, numbered from 1, with the `loading_count` longest loadings."""
    explained_percent = np.array(summary["explained_percent"])
    _validate_options(components, len(explained_percent), loading_count)
    indices = [component - 1 for component in components]
    scores = np.array(summary["scores"])[:, indices]
    loadings = np.array(summary["loadings"])[:, indices]
    taxon_indices = np.argsort(-np.hypot(*loadings.T), kind="stable")[:loading_count]
    loadings = loadings[taxon_indices]
    axis_labels = [f"PC{index + 1} ({explained_percent[index]:.1f} % of variance)" for index in indices]
    loading_title = "Loadings"
    if len(taxon_indices) < len(summary["taxa"]):
        loading_title += f" (the {len(taxon_indices)} largest of {len(summary['taxa']):,})"
    bar_percent = explained_percent[: max(_MAX_VARIANCE_BARS, *components)]
    specs = [
        _build_plane_spec("scores", "Scores", axis_labels, scores, 0.12 if label_samples else 0.05),
        _build_plane_spec("loadings", loading_title, axis_labels, np.vstack([loadings, [0, 0]]), 0.3),
        PanelSpec(
            "variance",
            AxisSpec("Component", (0.4, len(bar_percent) + 0.6)),
            AxisSpec("Explained (%)", compute_limits(bar_percent, includes_zero=True)),
            "Variance",
        ),
    ]
    score_panel, loading_panel, variance_panel = _add_panels(page, specs)
    _draw_scores(page, score_panel, scores, summary["groups"])
    if label_samples:
        _draw_sample_labels(page, score_panel, scores, summary["samples"])
    _draw_loadings(page, loading_panel, loadings, [names.get_label(summary["taxa"][index]) for index in taxon_indices])
    colours = [BLUE if index in indices else "#BBBBBB" for index in range(len(bar_percent))]
    variance_panel.axes.bar(np.arange(len(bar_percent)) + 1, bar_percent, color=colours)
    tick_count = int(variance_panel.box.width // 3.2)
    variance_panel.axes.xaxis.set_major_locator(MaxNLocator(tick_count, integer=True, steps=(1, 2, 5, 10)))


def _validate_options(components: Sequence[int], component_count: int, loading_count: int) -> None:
    if component_count < 2:
        raise SettingsError("the samples vary along only one component; a PCA figure needs three samples and taxa")
    if len(components) != 2 or len(set(components)) != 2 or not set(components) <= set(range(1, component_count + 1)):
        raise SettingsError(
            t"{Setting('components')} must be two different numbers from 1 to {component_count} "
            t"(got {', '.join(map(str, components))})"
        )
    if not 1 <= loading_count <= _MAX_LABELLED_POINTS:
        raise SettingsError(t"{Setting('loadings')} must be from 1 to {_MAX_LABELLED_POINTS} (got {loading_count})")


def _build_plane_spec(name: str, title: str, axis_labels: Sequence[str], points: Array, margin: float) -> PanelSpec:
    padding = margin * np.ptp(points, axis=0).max()
    x, y = (
        AxisSpec(label, (values.min() - padding, values.max() + padding))
        for label, values in zip(axis_labels, points.T, strict=True)
    )
    return PanelSpec(name, x, y, title, has_equal_scales=True)


def _add_panels(page: Page, specs: Sequence[PanelSpec]) -> list[Panel]:
    width_mm = page.right_mm - MARGIN_MM
    column_count = count_columns(page, len(specs), len(specs))
    if column_count == len(specs):
        widths_mm = [fraction * width_mm for fraction in _THREE_COLUMN_FRACTIONS]
        return add_panel_row(page, specs, 0, page.panel_height_mm or 0.75 * widths_mm[0], widths_mm)
    height_mm = page.panel_height_mm or (0.8 * width_mm / 2 if column_count == 2 else 0.7 * width_mm)
    panels = []
    for index in range(0, 2, column_count):
        panels += add_panel_row(page, specs[index : index + column_count], index, height_mm)
    return panels + add_panel_row(page, specs[2:], 2, _STACKED_VARIANCE_HEIGHT_MM, [width_mm / column_count])


def _draw_origin_lines(panel: Panel) -> None:
    panel.axes.axhline(0, color="#CCCCCC", linewidth=0.4, zorder=0)
    panel.axes.axvline(0, color="#CCCCCC", linewidth=0.4, zorder=0)


def _draw_scores(page: Page, panel: Panel, scores: Array, group_names: Sequence[str] | None) -> None:
    _draw_origin_lines(panel)
    groups = build_sample_groups(group_names or [""] * len(scores))
    size_style: dict[str, Any] = (
        {"markersize": 1.8, "markeredgewidth": 0} if len(scores) > _MAX_LARGE_MARKER_SAMPLES else {}
    )
    for group in groups:
        points = scores[group.rows]
        panel.axes.plot(*points.T, label=group.name, **group.marker_style, **size_style)
        if group_names and (hull := _compute_convex_hull(points)) is not None:
            panel.axes.fill(*hull.T, facecolor=(group.colour, 0.12), edgecolor=group.colour, linewidth=0.4)
    if group_names:
        page.add_legend([group.legend_entry for group in groups])


def _compute_convex_hull(points: Array) -> Array | None:
    """Return the corners of the convex hull, or None if `points` enclose no area."""
    try:
        return np.asarray(points[scipy.spatial.ConvexHull(points).vertices])
    except scipy.spatial.QhullError:
        return None


def _draw_sample_labels(page: Page, panel: Panel, scores: Array, sample_names: Sequence[str]) -> None:
    if len(scores) <= _MAX_LABELLED_POINTS:
        blocks = [page.typesetter.wrap_label(name, _MAX_LOADING_LABEL_WIDTH_MM) for name in sample_names]
        if boxes := find_label_boxes(panel, scores, blocks):
            draw_point_labels(page, panel, scores, blocks, boxes)
            return
    raise SettingsError(
        t"the names of {len(scores):,} samples do not fit among their points; choose fewer with {Setting('where')}, "
        t"or a larger {Setting('width')}",
        code="labels_do_not_fit",
    )


def _draw_loadings(page: Page, panel: Panel, loadings: Array, labels: Sequence[list[Span]]) -> None:
    """Draw an arrow for each taxon. If the names do not fit, the arrows get numbers and the names go in a key."""
    _draw_origin_lines(panel)
    arrow_style = {"arrowstyle": "-|>", "color": VERMILION, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
    for loading in loadings:
        panel.axes.annotate("", tuple(loading), (0, 0), arrowprops=arrow_style | {"mutation_scale": 5})
    typesetter = page.typesetter
    max_width_mm = max(_MAX_LOADING_LABEL_WIDTH_MM, *map(typesetter.measure_longest_word_mm, labels))
    blocks = [typesetter.wrap_label(label, max_width_mm) for label in labels]
    boxes = find_label_boxes(panel, loadings, blocks, has_arrows=True)
    if boxes is None:
        blocks = [typesetter.wrap_label(str(index + 1)) for index in range(len(labels))]
        boxes = find_label_boxes(panel, loadings, blocks, has_arrows=True)
        page.add_legend([LegendEntry([Span(f"{index + 1}: "), *label]) for index, label in enumerate(labels)])
    if boxes is None:
        raise SettingsError(
            t"the labels of {len(labels)} loadings do not fit; choose fewer with {Setting('loadings')}, or a larger "
            t"{Setting('width')}",
            code="labels_do_not_fit",
        )
    draw_point_labels(page, panel, loadings, blocks, boxes)
