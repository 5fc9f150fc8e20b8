"""A command that needs PyTorch reports which extra installs it."""

import sys

import pytest
from typer.testing import CliRunner

from meltline.cli.app import app
from meltline_core.errors import SettingsError


@pytest.mark.parametrize(
    "command",
    [
        "train classifier in --network fast",
        "train classifier in --epochs 3",
        "train classifier in --from icecore-sim",
        "train detector in",
        "train segmenter in",
        "models sam2",
        "models import net.pth",
    ],
)
def test_missing_dependency_error_names_extra(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "net.pth").touch()
    with pytest.raises(SettingsError, match="needs the extra 'train'"):
        CliRunner().invoke(app, [*command.split(), "-o", "out"], catch_exceptions=False)
    assert not (tmp_path / "out").exists()
