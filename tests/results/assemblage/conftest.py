"""Fixtures for the assemblage tests."""

import pytest


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    """Isolate the current directory, to which a table with an ambiguous column writes a roles file."""
    monkeypatch.chdir(tmp_path)
