"""Tests of messages that refer to settings, and of errors that carry them between processes."""

import copy
import pickle

import pytest
from pydantic import TypeAdapter

from meltline_core.errors import ErrorRecord, InputError, MeltlineError, OutputError, SettingsError
from meltline_core.user_message import CommandOption, Setting, UserMessage, join_messages

pytestmark = pytest.mark.unit


def format_in_brackets(setting):
    return f"<{setting.name}>"


def test_template_is_formatted_like_an_f_string():
    name = "a"
    assert UserMessage(t"{name!r} has {1234.5:,.0f} rows and {3} columns") == "'a' has 1,234 rows and 3 columns"


def test_wrapped_error_keeps_its_settings():
    cause = InputError(t"no pixel size; give {Setting('um_per_px')} or {Setting('images_are', 'fields')}")
    error = SettingsError(t"slide.tif: {cause}", code="missing_pixel_size")
    assert str(error) == "slide.tif: no pixel size; give um_per_px or images_are='fields'"
    assert error.message.render(format_in_brackets) == "slide.tif: no pixel size; give <um_per_px> or <images_are>"
    assert (error.code, error.settings) == ("missing_pixel_size", ("um_per_px", "images_are"))
    assert cause.code == "invalid_input"


def test_joined_messages_keep_their_settings():
    message = join_messages(", ", ["plain", Setting("planes"), t"or {Setting('pattern')}"])
    assert message.render(format_in_brackets) == "plain, <planes>, or <pattern>"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
def test_copied_error_keeps_its_code_and_settings(duplicate):
    error = duplicate(InputError(t"give {Setting('planes')}", code="ambiguous"))
    assert (str(error), error.code, error.settings) == ("give planes", "ambiguous", ("planes",))


def test_error_record_survives_json_as_nearest_core_class():
    class CustomError(OutputError):
        default_code = "custom"

    adapter = TypeAdapter(ErrorRecord)
    record = ErrorRecord.from_error(CustomError(t"give {Setting('crops', False)}"))
    error = adapter.validate_json(adapter.dump_json(record)).to_error()
    assert isinstance(error, MeltlineError)
    assert (type(error), error.code, str(error), error.settings) == (
        OutputError,
        "custom",
        "give crops=False",
        ("crops",),
    )


def test_command_option_is_a_flag_in_plain_text():
    message = UserMessage(t"`recompute {CommandOption('melt', '2')} {CommandOption('top_m')}`")
    assert (str(message), message.settings) == ("`recompute --melt 2 --top-m`", ("melt", "top_m"))
