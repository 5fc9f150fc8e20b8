"""Hides the packages of all extras from child processes, as in an installation that has none."""

import os

HIDDEN_MODULES = (
    "arviz_stats",
    "dask",
    "distributed",
    "huggingface_hub",
    "jax",
    "liffile",
    "numpyro",
    "onnxscript",
    "sklearn",
    "slideio",
    "timm",
    "torch",
    "torchvision",
    "transformers",
)
_SITECUSTOMIZE_SOURCE = f"""
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = staticmethod(
    lambda name, *arguments: None if name in {HIDDEN_MODULES!r} else find_spec(name, *arguments)
)
"""


def hide_extras(monkeypatch, directory):
    """Make `HIDDEN_MODULES` impossible to find or import in every later Python process. `directory` must exist."""
    (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
