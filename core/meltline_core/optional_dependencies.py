"""Checks that the packages of an optional feature are installed, with the command that installs them if not."""

from dataclasses import dataclass
from importlib.util import find_spec
from string.templatelib import Template

from meltline_core.errors import MeltlineError, SettingsError


@dataclass(frozen=True)
class OptionalFeature:
    """A feature that depends on an extra of the `meltline` distribution."""

    description: str
    """The subject of the error message."""
    extra_name: str
    module_names: tuple[str, ...]
    """The top-level modules of the extra that the feature imports."""


_TRAINING_MODULES = ("onnxscript", "timm", "torch")

DASK_CLUSTER = OptionalFeature("a scheduler", "cluster", ("distributed",))
SLIDEIO_READER = OptionalFeature("a VSI or CZI file", "slides", ("slideio",))
LIF_READER = OptionalFeature("a LIF file", "slides", ("liffile",))
MIXTURE_MODEL = OptionalFeature("a mixture", "stats", ("arviz_stats", "jax", "numpyro"))
MODEL_TRAINING = OptionalFeature("training", "train", _TRAINING_MODULES)
CHECKPOINT_IMPORT = OptionalFeature("importing a checkpoint", "train", _TRAINING_MODULES)
SAM_IMPORT = OptionalFeature("importing SAM 2", "train", (*_TRAINING_MODULES, "transformers"))


def is_feature_available(feature: OptionalFeature) -> bool:
    """Return whether every module of `feature` is installed."""
    return all(map(find_spec, feature.module_names))


def require_feature(
    feature: OptionalFeature, error_type: type[MeltlineError] = SettingsError, alternative: Template | None = None
) -> None:
    """Raise `error_type` with the code `missing_extra` unless `feature` is available.

    `alternative` says what the user can do without the extra.
    """
    if is_feature_available(feature):
        return
    extra = feature.extra_name
    commands = f"pip install '.[{extra}]' in a clone, or pip install 'meltline[{extra}] @ git+URL'"
    message = t"{feature.description} needs the extra '{extra}': run {commands}"
    if alternative:
        message += t"; or " + alternative
    raise error_type(message, code="missing_extra")
