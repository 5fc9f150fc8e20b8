"""A table sets the display names and groups of a model's classes, and leaves the model's hash unchanged."""

import re

import pytest

from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.errors import InputError, SettingsError
from meltline_core.schema.class_naming import ClassNaming
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.naming_table import read_naming_table
from tests.helpers.commands import run_command

NAMING = ClassNaming(("camp", "grim", "total"), {"grim": "Grímsvötn"}, {"grim": "ash"})


def write_table(directory, text):
    path = directory / "names.csv"
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("text", "expected_display_names", "expected_groups"),
    [
        (
            "Class;Display name;Group\nCAMP;Campanian, Y-5;Ash\n",
            {"camp": "Campanian, Y-5", "grim": "Grímsvötn"},
            {"camp": "Ash", "grim": "Ash"},
        ),
        ("class,group\ngrímsvötn,\ntotal,rest\n", {"grim": "Grímsvötn"}, {"total": "rest"}),
        ("class,group\ntotal,Ash.\n", {"grim": "Grímsvötn"}, {"grim": "ash", "total": "ash"}),
        ('display_name\tclass\n"=<b>""x"""\tgrim\n', {"grim": '=<b>"x"'}, {"grim": "ash"}),
    ],
)
def test_table_changes_only_its_rows_and_columns(tmp_path, text, expected_display_names, expected_groups):
    naming = read_naming_table(write_table(tmp_path, text), NAMING)
    assert naming.manifest_fields == {"display_names": expected_display_names, "groups": expected_groups}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("class,group\ncamp,ash\nkatla,ash\n", "names.csv, line 3: there is no class 'katla'"),
        ("class,group\ncamp,ash\nCamp,glass\n", "line 3: line 2 gives 'camp' another display name or group"),
        ("class,group\ncamp,grim\n", "names.csv: the group 'grim' has the name of the class"),
        ("class,colour\ncamp,red\n", "has no column 'display name' or 'group'"),
    ],
)
def test_invalid_table_is_rejected_with_its_location(tmp_path, text, expected_message):
    with pytest.raises(SettingsError, match=re.escape(expected_message)):
        read_naming_table(write_table(tmp_path, text), NAMING)


def test_command_copies_model_with_new_names_and_same_hash(tmp_path):
    table_path = write_table(tmp_path, "class,display name,group\ndust,Loess,minerals\n")
    result = run_command("models", "names", "icecore-sim", table_path, "-o", tmp_path / "named")
    assert re.search(r"^dust +Loess +minerals$", result.stdout, re.MULTILINE), result.stderr
    model = ClassifierModel.open(tmp_path / "named")
    assert model.manifest.naming.resolve_classes(["minerals", "loess"]) == ("dust",)
    assert model.sha256 == ClassifierModel.open("icecore-sim").sha256


def test_training_takes_table_and_next_model_inherits_its_names(labelled_directory, tmp_path):
    table_path = write_table(tmp_path, "class,display name,group\ncamp,Y-5,ash\ngrim,,ash\nqrob,Oak,oaks\nqsub,,oaks\n")
    options = ("--network", "linear", "--skip", "cont", "--skip", "corylus")
    first_options = ("--max-per-class", 15, "--names", table_path, "--density", "ASH=2.3", "-o", tmp_path / "first")
    result = run_command("train", "classifier", labelled_directory, *options, *first_options)
    assert result.returncode == 0, result.stderr
    assert ClassifierModel.open(tmp_path / "first").manifest.density_g_cm3 == {"camp": 2.3, "grim": 2.3}
    second_options = ("--from", tmp_path / "first", "--max-per-class", 20, "--skip", "Oaks", "-o", tmp_path / "second")
    result = run_command("train", "classifier", labelled_directory, *options, *second_options)
    assert result.returncode == 0, result.stderr
    naming = ClassifierModel.open(tmp_path / "second").manifest.naming
    assert naming == ClassNaming(("camp", "dust", "grim"), {"camp": "Y-5"}, {"camp": "ash", "grim": "ash"})


@pytest.mark.parametrize(
    ("skipped_name", "expected_classes"),
    [
        ("ash", ("camp", "dust", "qrob")),
        ("Oaks", ("ash", "camp", "dust")),
        ("Y-5", ("ash", "dust", "qrob")),
    ],
    ids=["class named like a group", "group with an absent member", "display name"],
)
def test_skipped_name_is_a_class_of_the_data_before_a_name_of_the_model(
    skipped_name, expected_classes, labelled_directory, tmp_path
):
    for class_name, source_name in {"ash": "grim", "camp": "camp", "dust": "dust", "qrob": "qrob"}.items():
        (tmp_path / class_name).mkdir()
        (labelled_directory / source_name / "00000.png").copy_into(tmp_path / class_name)
    groups = {"camp": "ash", "grim": "ash", "qrob": "oaks", "qsub": "oaks"}
    naming = ClassNaming(tuple(groups), {"camp": "Y-5"}, groups)
    assert read_labelled_dataset(tmp_path, excluded_classes=[skipped_name], naming=naming).classes == expected_classes
    with pytest.raises(InputError, match="has no class 'qsub'"):
        read_labelled_dataset(tmp_path, excluded_classes=["qsub"], naming=naming)
