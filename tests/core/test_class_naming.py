"""Every display name, group and class name denotes one thing, and stays valid when the classes change."""

import re

import pytest

from meltline_core.errors import SettingsError
from meltline_core.schema.class_naming import ClassNaming

pytestmark = pytest.mark.unit

CLASSES = ("camp", "dust", "grim")
NAMING = ClassNaming(
    CLASSES, {"camp": "Campanian tephra", "grim": "Grímsvötn tephra"}, {"camp": "tephra", "grim": "tephra"}
)


@pytest.mark.parametrize(
    ("text", "expected_classes"),
    [
        ("CAMP", ("camp",)),
        (" campanian  TEPHRA", ("camp",)),
        ("GRI\u0301MSVO\u0308TN tephra", ("grim",)),
        ("Tephra", ("camp", "grim")),
    ],
)
def test_class_display_name_and_group_resolve_in_any_letter_case(text, expected_classes):
    assert NAMING.resolve_classes([text]) == expected_classes


def test_unknown_name_error_lists_classes_and_groups():
    with pytest.raises(SettingsError, match=r"no class 'ash'; .*camp \(Campanian tephra\), dust.*groups are tephra"):
        NAMING.resolve_classes(["ash"])


def test_value_of_class_overrides_value_of_its_group_in_either_order():
    for value_by_text in ({"grim": 2.8, "tephra": 2.4}, {"tephra": 2.4, "grim": 2.8}):
        assert NAMING.resolve_class_keys(value_by_text) == {"camp": 2.4, "grim": 2.8}


@pytest.mark.parametrize(
    ("display_names", "groups", "expected_message"),
    [
        ({}, {"camp": "Dust"}, "the group 'Dust' has the name of the class dust"),
        ({"grim": "Ash"}, {"camp": "ash"}, "the group 'ash' has the name of the class grim (Ash)"),
        ({}, {"camp": "Unknown"}, "the group of 'camp' is 'Unknown', which is reserved"),
        ({"camp": "(ALL)"}, {}, "which is reserved"),
        ({"camp": "Ash", "grim": "ASH"}, {}, "'camp' and 'grim' have the same display name"),
        ({"camp": "Grim"}, {}, "is the name of another class"),
        ({"ash": "Ash"}, {}, "there is no class 'ash'"),
        ({}, {"camp": "ash", "grim": "Ash"}, "differ only in case"),
        ({"camp": " "}, {}, "is empty"),
        ({"camp": "a\x1b[2J"}, {}, "control character"),
        ({"camp": "a" * 101}, {}, "the limit is 100"),
    ],
)
def test_ambiguous_or_invalid_name_is_rejected(display_names, groups, expected_message):
    with pytest.raises(ValueError, match=re.escape(expected_message)):
        ClassNaming(CLASSES, display_names, groups).check_names()


def test_derived_model_keeps_names_of_remaining_classes():
    naming = NAMING.apply_to_classes(("Camp", "diatom"))
    assert naming.manifest_fields == {"display_names": {"Camp": "Campanian tephra"}, "groups": {"Camp": "tephra"}}


def test_new_class_with_name_of_group_joins_it_and_trigger_still_selects_all_members():
    assert NAMING.add_classes(["Tephra", "diatom"]).resolve_classes(["tephra"]) == ("camp", "grim", "Tephra")
    naming = NAMING.apply_to_classes((*CLASSES, "tephra"))
    naming.check_names()
    assert naming.classes_by_group == {"all tephra": ("camp", "grim", "tephra")}
    assert naming.find_trigger_name("tephra") == "all tephra"
    assert naming.find_trigger_name("camp") == "camp"
