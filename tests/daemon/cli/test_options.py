"""Options reach the settings that they override, and messages refer only to settings that exist."""

import ast
import importlib
import typing
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

from meltline.cli import options
from meltline.cli.app import app
from meltline.cli.output.messages import format_message, get_setting_flag
from meltline.package_names import PACKAGE_NAMES
from meltline_core.settings.line import LineSettings
from meltline_core.settings.pipeline import Settings
from meltline_core.user_message import Setting, UserMessage

pytestmark = pytest.mark.unit


ROOT_COMMAND = typer.main.get_command(app)
OVERRIDE_CASES = [
    ("--um-per-px 0.5", "instrument.um_per_px", 0.5),
    ("--flow-cell-depth-um 80", "instrument.flow_cell_depth_um", 80),
    ("--volume-cf 0.9", "instrument.volume_cf", 0.9),
    ("--timezone Europe/Oslo", "instrument.timezone", "Europe/Oslo"),
    ("--grain-px 40", "slides.grain_px", 40),
    ("--threshold 0.3", "slides.threshold", 0.3),
    ("--pattern r{row}c{column}_z{z}.jpg", "slides.pattern", "r{row}c{column}_z{z}.jpg"),
    ("--planes 7", "slides.planes", 7),
    ("--images-are planes", "slides.images_are", "planes"),
    ("--overlap-px 0", "slides.overlap_px", 0),
    ("--3d", "slides.in_3d", True),
    ("--z-step-um 0.75", "slides.z_step_um", 0.75),
    ("--pollen-sum Pinus --pollen-sum Betula", "results.pollen_sum", ("Pinus", "Betula")),
    ("--marker Eucalyptus", "results.marker", "Eucalyptus"),
    ("--workers 2", "pipeline.workers", 2),
    ("--device cpu", "pipeline.device", "cpu"),
    ("--host localhost", "dashboard.host", "localhost"),
    ("--port 0", "dashboard.port", 0),
    ("--token-file token.txt", "dashboard.token_file", "token.txt"),
    ("--no-dashboard", "dashboard.enabled", False),
]
"""Each case is an option with its argument, the settings key that it overrides, and the expected value."""


def load_watch_settings(option_text, settings_path=None):
    """Parse a `watch` command, which has every overriding option, and return the settings that it would use."""
    context = ROOT_COMMAND.commands["watch"].make_context("watch", ["input", "-o", "run.h5", *option_text.split()])
    settings = options.load_settings_with_overrides(settings_path, context)
    return settings.model_copy(update={"dashboard": options.resolve_dashboard_settings(settings, context)})


def collect_flags(command):
    """Return the flags of `command` and of all its subcommands."""
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return flags.union(*map(collect_flags, getattr(command, "commands", {}).values()))


def collect_setting_keys(annotation):
    """Return the dotted keys of all settings models within the type `annotation`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return set().union(*map(collect_setting_keys, typing.get_args(annotation)))
    keys = set(annotation.model_fields)
    for name, field in annotation.model_fields.items():
        keys.update(f"{name}.{key}" for key in collect_setting_keys(field.annotation))
    return keys


def iter_setting_references():
    """Yield the location and the name of each `Setting("name")` in the source."""
    for package_name in PACKAGE_NAMES:
        for path in Path(importlib.import_module(package_name).__file__).parent.rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            if "Setting(" not in source:
                continue
            for node in ast.walk(ast.parse(source)):
                match node:
                    case ast.Call(func=ast.Name(id="Setting" | "CommandOption"), args=[ast.Constant(value=name), *_]):
                        yield f"{path}:{node.lineno}", name


@pytest.mark.parametrize(("option_text", "setting_key", "expected_value"), OVERRIDE_CASES)
def test_option_overrides_only_its_setting(option_text, setting_key, expected_value):
    section_name, key_name = setting_key.split(".")
    expected_values = Settings().model_dump()
    assert expected_values[section_name][key_name] != expected_value
    expected_values[section_name][key_name] = expected_value
    assert load_watch_settings(option_text).model_dump() == expected_values


def test_every_overriding_option_has_a_test_case():
    assert {setting_key for _, setting_key, _ in OVERRIDE_CASES} == set(options.SETTING_KEY_BY_FLAG.values())


@pytest.mark.parametrize("command_name", ["process", "watch", "focus"])
def test_every_option_named_after_a_setting_overrides_it(command_name):
    key_names = [key.partition(".")[2] for key in collect_setting_keys(Settings)]
    setting_flags = collect_flags(ROOT_COMMAND.commands[command_name]) & set(map(get_setting_flag, key_names))
    assert setting_flags
    assert setting_flags <= options.SETTING_KEY_BY_FLAG.keys()


def test_settings_file_applies_where_no_option_is_given(tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text('[instrument]\num_per_px = 2\nvolume_cf = 0.8\n[results]\npollen_sum = ["Pinus"]')
    settings = load_watch_settings("--um-per-px 0.5", settings_path)
    assert settings.instrument.um_per_px == 0.5
    assert settings.instrument.volume_cf == 0.8
    assert settings.results.pollen_sum == ("Pinus",)


def test_every_setting_in_a_message_is_a_flag_or_a_settings_key():
    flags = collect_flags(ROOT_COMMAND)
    setting_keys = collect_setting_keys(LineSettings)
    references = list(iter_setting_references())
    assert len(references) > 30
    unknown_references = [
        (location, name)
        for location, name in references
        if get_setting_flag(name) not in flags and name not in setting_keys
    ]
    assert unknown_references == []


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [
        (Setting("um_per_px"), "--um-per-px"),
        (Setting("in_3d"), "--3d"),
        (Setting("counts", "confirmed"), "--counts confirmed"),
        (Setting("teacher", False), "--no-teacher"),
        (Setting("ice.top_m"), "ice.top_m"),
    ],
)
def test_setting_is_printed_as_its_flag(setting, expected_text):
    assert format_message(UserMessage(t"give {setting}")) == f"give {expected_text}"
