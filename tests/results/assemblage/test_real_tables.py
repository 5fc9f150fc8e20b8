"""`assemblage` reads unmodified, published count tables, and reproduces their totals and published results.

The tables are optional data outside the repository. Jandhala and the Indus sites are phytolith counts by Lancelotti.
ILR is the isometric log-ratio transform, and tidypaleo is an R package.
"""

import numpy as np
import pandas as pd
import pytest

from meltline import MeltlineError, assemblage
from meltline_core.tabular.cell_grid import read_cell_grid
from tests.helpers.commands import run_json_command
from tests.helpers.real_data import MICROFOSSIL_DATA_DIRECTORY, MILLET_LEAF_TABLE_PATH
from tests.helpers.skip_markers import needs_real_tables

pytestmark = needs_real_tables
LANCELOTTI_DIRECTORY = MICROFOSSIL_DATA_DIRECTORY / "lancelotti-phytolith-counts"
JANDHALA_PATH = LANCELOTTI_DIRECTORY / "Lancelotti2015_VHA" / "datasets" / "Jandhala_dataset.xlsx"


def test_ilr_and_components_match_r_package():
    summary = run_json_command(
        "assemblage", "pca", MICROFOSSIL_DATA_DIRECTORY / "compositions-reference" / "sa.groups5.csv"
    )
    expected = pd.read_csv(MICROFOSSIL_DATA_DIRECTORY / "compositions-reference" / "sa.groups5_ilr_expected.csv")
    assert summary["standard_deviations"] == pytest.approx([2.8682301, 2.6308756, 0.56478717, 0.45327390], abs=1e-7)
    assert abs(summary["ilr"] - expected.to_numpy()).max() <= 0.0005


@pytest.mark.parametrize(("options", "beaverskin_zone_starts"), [({}, [1, 7, 14]), ({"zones": 2}, [1, 7])])
def test_keji_lake_zones_match_tidypaleo(options, beaverskin_zone_starts):
    counts = assemblage.read_counts(MICROFOSSIL_DATA_DIRECTORY / "tidypaleo-keji-diatoms" / "keji_lakes_plottable.csv")
    cores = assemblage.composition(counts, **options).summary["cores"]
    zone_starts_by_core = {core["name"]: [zone["first_sample"] for zone in core["zones"]] for core in cores}
    assert zone_starts_by_core == {"Beaverskin Lake": beaverskin_zone_starts, "Peskawa Lake": [1, 6]}


def test_millet_leaf_counts_exclude_measurements_and_subtotals():
    table = (
        pd.read_csv(MILLET_LEAF_TABLE_PATH)
        .loc[:, "Trichomes":"Polylobate"]
        .drop(columns=["BulliformTOT", "ElongateTOT"])
    )
    counts = assemblage.read_counts(MILLET_LEAF_TABLE_PATH)
    assert counts.taxa == list(table) and (counts.amounts == table.to_numpy()).all()


@pytest.mark.parametrize(("name", "sample_count"), [("FileS1.1-Modern.csv", 40), ("FileS1.2-Archaeological.csv", 64)])
def test_percentages_are_detected_when_sum_is_not_100(name, sample_count):
    counts = assemblage.read_counts(MILLET_LEAF_TABLE_PATH.with_name(name))
    assert (counts.values, counts.amounts.shape) == ("percentages", (sample_count, 10))


def test_jandhala_taxa_sum_to_total_column():
    path = JANDHALA_PATH.with_suffix(".Morphotypes.csv")
    totals = pd.read_csv(path).Total.tolist()
    for counts in (assemblage.read_counts(path), assemblage.read_counts(JANDHALA_PATH, sheet="Morphotypes")):
        assert counts.amounts.sum(axis=1).tolist() == totals and counts.left_out["Unidentified"] == "not identified"


@pytest.mark.parametrize("sheet", ["ID_floor", "ID_fireplaces", "jan.all.counts"])
def test_sheets_with_double_counting_are_rejected(sheet):
    with pytest.raises(MeltlineError) as raised:
        assemblage.read_counts(JANDHALA_PATH, sheet=sheet)
    assert {"taxa", "cells"} & set(raised.value.settings)


def test_suggested_options_resolve_jandhala_floor_sheet():
    options = {"sheet": "ID_floor", "taxa": "LC Psilate:Conductive tissue"}
    with pytest.raises(MeltlineError, match="'Bilobate' is the sum of SC Bilobate 1"):
        assemblage.read_counts(JANDHALA_PATH, **options)
    counts = assemblage.read_counts(JANDHALA_PATH, ignore="Bilobate", **options)
    # The sheet's subtotal rows, and the rows that belong to no group.
    rows = np.array([9, 24, *range(25, 32), 38, 44]) - 1
    assert (
        counts.amounts.sum(axis=1) == np.nansum(read_cell_grid(JANDHALA_PATH, "ID_floor").numbers[rows, 3:29], axis=0)
    ).all()


def test_proposed_roles_reproduce_total_of_indus_sheet():
    path = LANCELOTTI_DIRECTORY / "Lancelotti2018_PLOS" / "Phytoliths_all-sites.ods"
    with pytest.raises(MeltlineError, match="'Silica skeleton smooth' is not part of 'TOT'"):
        assemblage.read_counts(path, sheet="dung ref coll", write_roles="roles.csv")
    counts = assemblage.read_counts(path, sheet="dung ref coll", roles="roles.csv")
    totals = counts.amounts.sum(axis=1) + counts.outside_sum["Undetermined"]
    assert totals.tolist() == read_cell_grid(path, "dung ref coll").numbers[38, 2:13].tolist()


@pytest.mark.parametrize(
    ("sheet", "header_row", "total_row", "sample_count", "expected_error"),
    [
        ("dung ref coll", 2, 39, 11, "'Silica skeleton smooth' is not part of 'TOT'"),
        ("Harappa", 6, 43, 16, "'Silica skeleton psilate' is not part of 'TOT'"),
        ("Kanmer", 3, 39, 16, None),
        ("Shikarpur", 2, 41, 16, None),
        ("Alamgirpur", 4, 43, 16, None),
    ],
)
def test_only_block_of_counts_is_read_from_each_indus_sheet(sheet, header_row, total_row, sample_count, expected_error):
    path = LANCELOTTI_DIRECTORY / "Lancelotti2018_PLOS" / "Phytoliths_all-sites.ods"
    count_block = read_cell_grid(path, sheet).numbers[header_row : total_row - 1, 2 : 2 + sample_count]
    if expected_error:  # These sheets' own totals disagree with their cells.
        with pytest.raises(MeltlineError, match=expected_error):
            assemblage.read_counts(path, sheet=sheet, include="Undetermined")
    counts = assemblage.read_counts(path, sheet=sheet, include="Undetermined", ignore="tot*" if expected_error else ())
    assert counts.amounts.sum(axis=1).tolist() == np.nansum(count_block, axis=0).tolist()


def test_cumulative_counts_are_detected():
    path = LANCELOTTI_DIRECTORY / "Zurro2015counting" / "final.txt"
    with pytest.raises(MeltlineError, match="cumulative=True"):
        assemblage.read_counts(path)
    assert assemblage.read_counts(path, cumulative=False).amounts.shape == (321, 32)
    # Its names suggest 37 samples, but 1-250M114 is a typo for 1-250M14.
    assert len(assemblage.read_counts(path, cumulative=True).samples) == 36


def test_unnamed_depth_column_of_abernethy_table_is_not_a_taxon():
    path = MICROFOSSIL_DATA_DIRECTORY / "rioja-abernethy" / "aber_spec.csv"
    summary = assemblage.composition(assemblage.read_counts(path)).summary
    assert (summary["values"], len(summary["taxa"])) == ("percentages", 36)
    assert summary["notes"][-1].settings == ("depth",)
    assert assemblage.read_counts(path, depth="names").depths[[0, -1]].tolist() == [300, 550]


def test_tilia_file_excludes_ages_and_marker():
    counts = assemblage.read_counts(MICROFOSSIL_DATA_DIRECTORY / "neotoma-crystal-lake" / "crystal.tlx")
    assert (len(counts.taxa), counts.depths[-1], counts.depth_unit, counts.amounts[0].sum()) == (13, 185, "cm", 190)
    # The file puts these in the group UNID.
    assert {name: amounts[0] for name, amounts in counts.outside_sum.items()} == {"Other plants": 10}
