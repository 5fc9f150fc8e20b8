"""Random count sheets with known totals are read correctly or rejected, and ordinary sheets are rarely rejected.

In an ordinary sheet, every column that is not a taxon has an English name. In an obscure sheet, some of these columns
have names that are not in the reader's vocabulary, so only their values show that they are not taxa.
"""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from meltline import MeltlineError, assemblage

# Half of these names are not in the reader's vocabulary.
TREES = ["Pinus", "Betula", "Quercus", "Alnus", "Tilia", "Myrica", "Celtis", "Ilex", "Hedera", "Taxus", "Nyssa", "Rhus"]
HERBS = ["Poaceae", "Artemisia", "Rumex", "Thalictrum", "Helianthemum", "Galium", "Mentha-type", "Succisa", "Iva"]
MIDGES = ["Chironomus", "Tanytarsus lugens", "Procladius", "Sergentia", "Corynocera", "Cricotopus", "Micropsectra"]
MIDGES += ["Dicrotendipes", "Cladopelma", "Limnophyes", "Psectrocladius", "Ablabesmyia"]
TAXA_OUTSIDE_SUM = ["Sphagnum", "Typha latifolia", "Sporormiella", "Pediastrum", "Pteridium", "Indeterminable"]
COLUMN_NAMES_BY_KIND = {
    "first subtotal": (
        ["Total trees", "Trees", "AP", "Sum trees", "Trees and shrubs"],
        ["Bäume", "Arbres", "Arboles", "Gruppe A"],
    ),
    "second subtotal": (["Total herbs", "Herbs", "NAP", "Herbaceous taxa", "Subtotal 2x"], ["Kräuter", "Hierbas", "B"]),
    "total": (["Total", "Pollen sum", "Sum", "TOT", "Total counted"], ["Alles", "Yhteensä", "Razem"]),
    "marker": (["Lycopodium", "Spike", "Exotic marker", "Lycopodium (counted)", "Control"], ["Stockmarr", "Zusatz"]),
    "age": (["Age (cal BP)", "Age", "Year", "cal yr BP"], ["Wiek", "Ikä"]),
    "measurement": (["LOI", "Weight (g)", "Volume (ml)", "pH", "Concentration"], ["d13C", "Gewicht", "MS"]),
    "concentration": (["Concentration", "Grains per g"], ["Densidade", "Pitoisuus"]),
    "constant": (["Tablets", "Spores added"], ["Sieb", "Chargen"]),
}
"""For each kind of column that is not a taxon, its English names and its obscure names."""
MAX_REJECTED_FRACTION = {False: 0.05, True: 0.9}
"""The fraction of sheets that the reader may reject, by `is_obscure`."""


@dataclass
class Sheet:
    """A generated count sheet, and the values that the reader must get from it."""

    rows: list[list[str]]
    expected: dict[str, np.ndarray]
    """Each sample's percentage of each taxon in the sum."""
    totals: np.ndarray
    """Each sample's sum over the taxa in `expected`."""


def choose_names(rng, names, min_count):
    """Return a random subset of `names` with at least `min_count` members."""
    return [str(name) for name in rng.choice(names, rng.integers(min_count, len(names) + 1), replace=False)]


def draw_taxon_groups(rng, is_pollen):
    """Return two random lists of taxon names: trees and herbs if `is_pollen`, and otherwise midges."""
    trees = ["Pinus", *choose_names(rng, TREES[1:], 2)]
    herbs = choose_names(rng, HERBS, 3)
    if is_pollen:
        return trees, herbs
    return choose_names(rng, MIDGES[:6], 3), choose_names(rng, MIDGES[6:], 3)


def draw_amounts(rng, sample_count, taxon_count):
    """Return random counts of shape (samples, taxa). Some are fractional, as counts of broken specimens are."""
    base_proportions = rng.dirichlet(np.ones(taxon_count))
    amounts = np.array(
        [
            rng.multinomial(rng.integers(150, 600), rng.dirichlet(30 * base_proportions + 0.1))
            for _ in range(sample_count)
        ]
    )
    amounts = amounts.astype(float)
    if rng.random() < 0.4:
        amounts[:, rng.integers(taxon_count)] += rng.choice([0, 0.5], sample_count)
    if rng.random() < 0.3:
        amounts[rng.integers(sample_count), rng.integers(taxon_count)] += rng.choice([0.33, 0.67, 0.25])
    return amounts


def create_sheet(rng, is_obscure):
    """Return a random `Sheet`, with samples in rows or in columns, and with extra columns that are not taxa."""

    def choose_column_name(kind):
        english_names, obscure_names = COLUMN_NAMES_BY_KIND[kind]
        return str(rng.choice(obscure_names if is_obscure and rng.random() < 0.4 else english_names))

    sample_count = int(rng.integers(5, 25))
    is_pollen = rng.random() < 0.7
    first_group, second_group = draw_taxon_groups(rng, is_pollen)
    names = first_group + second_group
    amounts = draw_amounts(rng, sample_count, len(names))
    totals = amounts.sum(axis=1)
    percentages = 100 * amounts / totals[:, None]
    are_percentages = rng.random() < 0.2
    values = percentages.round(2) if are_percentages else amounts
    suffix = " %" if are_percentages and rng.random() < 0.5 else ""
    taxa = [(name + suffix, column) for name, column in zip(names, values.T, strict=True)]
    groups = [taxa[: len(first_group)], taxa[len(first_group) :]]
    subtotals = [
        (choose_column_name(kind), sum(column for _, column in group))
        for group, kind in zip(groups, ("first subtotal", "second subtotal"), strict=True)
    ]
    layout = rng.choice(["plain", "grouped", "alphabetical"], p=[0.35, 0.4, 0.25])
    if layout == "grouped":
        is_subtotal_after_group = rng.random() < 0.7
        for group, subtotal in zip(groups, subtotals, strict=True):
            group.insert(len(group) if is_subtotal_after_group else 0, subtotal)
    columns = groups[0] + groups[1]
    if layout == "alphabetical":
        columns = sorted(taxa, key=lambda taxon: taxon[0]) + subtotals[: rng.integers(1, 3)]
    if is_pollen and not are_percentages:
        columns += [
            (name, rng.poisson(20 * rng.random(), sample_count)) for name in choose_names(rng, TAXA_OUTSIDE_SUM, 0)
        ]
    if rng.random() < 0.6:
        columns.insert(rng.choice([0, len(columns)]), (choose_column_name("total"), totals))
    extra_columns = [
        (choose_column_name("marker"), rng.integers(20, 400, sample_count)),
        (choose_column_name("age"), np.cumsum(rng.integers(30, 300, sample_count))),
        (choose_column_name("measurement"), rng.uniform(0.5, 60, sample_count).round(2)),
        (choose_column_name("concentration"), rng.integers(5_000, 90_000, sample_count)),
        (choose_column_name("constant"), np.full(sample_count, rng.choice([2, 18583]))),
        ("Notes", rng.choice(["", "", "torn", "sandy"], sample_count)),
    ]
    if not are_percentages:
        percent_column_count = rng.choice([1, 2, len(names)])
        extra_columns += [
            (f"{names[index]} %", percentages[:, index].round(1)) for index in range(percent_column_count)
        ]
    for extra_column in extra_columns:
        if rng.random() < 0.4:
            columns.insert(rng.integers(len(columns) + 1), extra_column)
    depths = ("Depth (cm)", np.cumsum(rng.integers(1, 9, sample_count)))
    columns.insert(0, depths if rng.random() < 0.5 else ("Sample", [f"K{row + 1}" for row in range(sample_count)]))
    zero_text = str(rng.choice(["0", ""]))
    rows = [[column_name, *(format_cell(cell, zero_text) for cell in column)] for column_name, column in columns]
    rows = rows if rng.random() < 0.4 else [list(row) for row in zip(*rows, strict=True)]
    expected = {name + suffix: column for name, column in zip(names, percentages.T, strict=True) if column.any()}
    return Sheet(rows, expected, values.sum(axis=1))


def format_cell(cell, zero_text):
    if isinstance(cell, str):
        return cell
    return f"{cell:.8g}" if cell else zero_text


def classify_read_outcome(sheet, path):
    """Write `sheet` to `path`, read it, and return "correct", "wrong" or "rejected"."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(sheet.rows)
    try:
        counts = assemblage.read_counts(path).drop_absent_taxa()
    except MeltlineError:
        return "rejected"
    totals = counts.amounts.sum(axis=1)
    is_correct = sorted(counts.taxa) == sorted(sheet.expected) and totals == pytest.approx(sheet.totals)
    percentages = 100 * counts.amounts.T / totals
    is_correct = is_correct and np.allclose(percentages, [sheet.expected[name] for name in counts.taxa], atol=0.1)
    return "correct" if is_correct else "wrong"


@pytest.mark.parametrize("is_obscure", [False, True])
@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_sheet_is_read_correctly_or_rejected(seeds, is_obscure):
    sheets = {seed: create_sheet(np.random.default_rng([seed, is_obscure]), is_obscure) for seed in seeds}
    outcomes = {seed: classify_read_outcome(sheet, Path(f"{seed}.csv")) for seed, sheet in sheets.items()}
    rejected_fraction = list(outcomes.values()).count("rejected") / len(seeds)
    print(f"{rejected_fraction:.1%} of {len(seeds)} {'obscure' if is_obscure else 'ordinary'} sheets were rejected")
    assert [seed for seed, outcome in outcomes.items() if outcome == "wrong"] == []
    assert rejected_fraction <= MAX_REJECTED_FRACTION[is_obscure]
