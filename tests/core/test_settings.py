"""Tests of loading and validating settings files."""

import pytest

from meltline_core.errors import SettingsError
from meltline_core.settings.pipeline import Settings
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[instrument]\num_per_pixel = 1", "instrument.um_per_pixel: unknown key"),
        ("[instrument]\num_per_px = -1", "instrument.um_per_px"),
        ("[instrument]\num_per_px = nan", "instrument.um_per_px"),
        ("[instrument]\ntimezone = 'Oslo'", "Europe/Oslo"),
        ("[results]\nmin_diameter_um = 5\nmax_diameter_um = 2", r"max_diameter_um \(2\) must be greater"),
        ("[instrument", "line.toml"),
        ("[instrument]\num_per_px = 0,27", "line 2.*decimal point"),
        ("[instrument]\num_per_px = 0.27 µm", "number alone"),
        ("[instrument]\ntimezone = Europe/Oslo", "between quotation marks"),
        ("[instrument]\ntimezone = “UTC”", "curly"),
        ('[dashboard]\ntoken_file = "C:\\lab"', "single quotes"),
        ("[dashboard]\nenabled = False", "lower case"),
    ],
)
def test_invalid_settings_error_names_key_or_remedy(tmp_path, text, expected_message):
    (tmp_path / "line.toml").write_text(text)
    with pytest.raises(SettingsError, match=expected_message):
        Settings.from_file(tmp_path / "line.toml")


def test_example_settings_file_is_valid():
    assert Settings.from_file(REPOSITORY_ROOT / "examples" / "flowcam.toml").instrument.volume_cf == 0.85
