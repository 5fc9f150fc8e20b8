"""Parsing of sample sheets, and their effect on a run's results.

A sample sheet is the user's table of each sample's role (such as replicate or blank), depths, and volumes before and
after dilution or concentration.
"""

import openpyxl
import pytest

import meltline
from meltline_core.errors import SettingsError
from meltline_results.sample_sheet import SheetRow, match_sheet_to_samples, read_sample_sheet
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.simulated_flowcam import simulate_run

EXPECTED_ROW = SheetRow(
    sample="a", role="replicate", depth_top_m=12.5, depth_bottom_m=13, volume_before_ml=40, volume_after_ml=0.5
)


def write_sheet(directory, text):
    path = directory / "sheet.csv"
    path.write_text(text, newline="")
    return path


@pytest.mark.parametrize(
    "text",
    [
        "sample,role,depth_top_m,depth_bottom_m,volume_before_ml,volume_after_ml\na,replicate,12.5,13,40,0.5",
        "\ufeffGRIP 2024\r\n\r\nSample;Role;Top (m);Bottom (m);Volume before;Volume after;Who\r\n"
        ";;\r\na; Replicate ;12,5;13;40;0,5;x\r\n",
        "Sample,Role,Top,Bottom,Before,After\n,,cm,cm,mL,µL\na,Replicate.,1250,1300,40,500\nTotal:,,,,40,500\n",
        "RUN\tTYPE\tDepth top (cm)\tDepth bottom (cm)\tInitial volume (L)\tFinal volume (µL)\n"
        "a\treplicate\t1250\t1300\t0.04\t500\n",
    ],
)
def test_delimiters_units_and_column_aliases_give_the_same_row(tmp_path, text):
    unused_columns = ("Who",) if "Who" in text else ()
    expected_row = EXPECTED_ROW.model_copy(update={"unused_columns": unused_columns})
    assert read_sample_sheet(write_sheet(tmp_path, text)) == (expected_row,)


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("sample,volume_before_ml,volume_after_ml\na,40,", "line 2: give both"),
        ("sample,volume_before_ml,volume_after_ml\na,40,0", "volume_after_ml"),
        ("sample,depth_top_m,depth_bottom_m\na,13,12", "top depth is below"),
        ("sample,depth_top_m,depth_bottom_m\na,12,5,13,5", "more cells than the header"),
        ("sample,role\na,control", "role"),
        ("sample,role,before,after\na,System blank,40,0.5", "line 2: a system blank is not diluted"),
        ("sample,role\na,blank\nA,sample", "listed twice"),
        ("sample,role,dilution\na,blank,10", "'dilution' is not one of"),
        ("core,role\na,blank", "no header with the column sample"),
    ],
)
def test_invalid_sheet_is_rejected_with_the_cause(tmp_path, text, message_pattern):
    with pytest.raises(SettingsError, match=message_pattern):
        read_sample_sheet(write_sheet(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("sample,top,bottom,Meltwater (mL),Concentrate (mL)\na,1,2,34,0.5", "'Meltwater"),
        ("sample,before,after,Dilution\na,34,0.5,2", "'Dilution'"),
        ("sample,top,bottom,What\na,1,2,Blank", "'What'"),
        ("sample,role,Upper (m),Lower (m)\na,sample,1,2", "'Upper"),
        ('sample,role,notes\na,sample,"5 cm\nb,blank,', "quotation mark"),
        ("sample;before;after\na;1.000;2", "thousands point"),
        ("sample,role\n", "no rows"),
    ],
)
def test_ambiguous_or_incomplete_sheet_is_rejected(tmp_path, text, message_pattern):
    with pytest.raises(SettingsError, match=message_pattern):
        read_sample_sheet(write_sheet(tmp_path, text))


def test_formula_without_cached_value_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["sample", "volume_before_ml", "volume_after_ml"])
    workbook.active.append(["a", "=10*3", "=1/2"])
    workbook.save(tmp_path / "sheet.xlsx")
    with pytest.raises(SettingsError, match="formula in cell B2 has no stored value"):
        read_sample_sheet(tmp_path / "sheet.xlsx")


def test_sample_names_match_after_unicode_normalisation():
    row = SheetRow(sample="Prøve\xa0é 1")
    assert match_sheet_to_samples([row], ["other", "day/prøve e\u0301 1"]) == ([None, row], [])


def test_example_sheet_is_valid():
    sheet = read_sample_sheet(REPOSITORY_ROOT / "examples" / "samples.csv")
    assert [row.role for row in sheet] == ["sample", "replicate", "sample", "procedural_blank", "blank"]


def test_depths_volumes_and_roles_are_applied(record_run, tmp_path):
    input_directory = tmp_path / "input"
    for seed, name in enumerate("abc"):
        simulate_run(input_directory / "day 1" / name, 20, seed=seed)
    sheet_path = write_sheet(
        tmp_path,
        "sample,role,top,bottom,volume before,volume after\n"
        "A,,10,11,40,0.5\nb,replicate,10,11,40,0.5\nc,blank\nd,blank\n",
    )
    concentration_factor = 40 / 0.5
    run_without_sheet = record_run(input_directory)
    run = record_run(input_directory, sheet=sheet_path)
    summary_without_sheet = run_without_sheet.summary()
    summary = run.summary()

    first_per_ml, second_per_ml, _ = (sample["concentration_per_ml"] for sample in summary_without_sheet["samples"])
    assert summary["samples"][0]["concentration_per_ml"] == pytest.approx(first_per_ml / concentration_factor)
    assert summary["raw_concentration_per_ml"] == summary_without_sheet["raw_concentration_per_ml"]

    (depth,) = summary["depths"]
    assert depth["samples"] == ["day 1/a", "day 1/b"]
    pooled_per_ml = (first_per_ml + second_per_ml) / 2 / concentration_factor
    assert depth["concentration_per_ml"] == pytest.approx(pooled_per_ml)
    assert summary["concentration_per_ml"] == pytest.approx(pooled_per_ml)
    assert run.particles.groupby("sample").depth_m.first().fillna(-1).tolist() == [10.5, 10.5, -1]
    assert summary["notes"] == ["the sample sheet's 'd' fits no sample"]
    assert meltline.open_run(run_without_sheet.path, sample_sheet=sheet_path).summary()["depths"] == summary["depths"]
