"""The user's choices for a classifier that is trained or imported. This module does not import PyTorch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from meltline_core.errors import SettingsError
from meltline_core.schema.class_naming import ClassNaming
from meltline_core.types import Array
from meltline_core.validation_errors import format_validation_error
from meltline_models import DEFAULT_KEEP_FRACTION
from meltline_models.architecture_names import ClassifierArchitecture
from meltline_models.classification.manifest import CascadeStage, ClassifierManifest, ClassifierModel
from meltline_models.encoding.manifest import EncoderModel
from meltline_models.model_directory import TrainingDataInfo, compute_file_sha256

_MAX_DENSITY_G_CM3 = 100


@dataclass(frozen=True)
class ModelMetadata:
    """Manifest values that cannot be derived from the training images."""

    um_per_px: float | None = None
    um_per_px_tolerance: float = 0.1
    """The fraction by which an input's pixel size may lie outside the range of the training data."""
    um_per_px_range: tuple[float, float] | None = None
    """The minimum and maximum pixel size, which replace those derived from `um_per_px` or the training data."""
    density_g_cm3: dict[str, float] = field(default_factory=dict)
    default_density_g_cm3: float | None = None
    credit: str = "not stated"
    licence: str = "not stated"
    display_names: dict[str, str] | None = None
    """The display name by class name. If this and `groups` are None, a parent model's are inherited."""
    groups: dict[str, str] | None = None
    """The group name by class name."""

    def with_naming(self, naming: ClassNaming) -> ModelMetadata:
        """Return a copy with the display names and groups of `naming`."""
        return replace(self, **naming.manifest_fields)

    def resolve_naming(self, classes: tuple[str, ...], parent: ClassifierModel | None = None) -> ClassNaming:
        """Return the naming of `classes`: the one that is set here, or else that of `parent`.

        Raise `SettingsError` for an invalid name.
        """
        if parent and self.display_names is None and self.groups is None:
            return parent.manifest.naming.apply_to_classes(classes)
        naming = ClassNaming(classes, self.display_names or {}, self.groups or {})
        try:
            naming.check_names()
        except ValueError as error:
            raise SettingsError(str(error), code="invalid_class_naming") from error
        return naming

    def resolve_densities(self, classes: tuple[str, ...]) -> dict[str, float]:
        """Return the density of each class that has one. Raise `SettingsError` for an invalid class or density."""
        densities: dict[str, float] = {}
        if self.default_density_g_cm3 is not None:
            densities = dict.fromkeys(classes, self.default_density_g_cm3)
        naming = self._apply_naming(classes)
        unknown_densities = {
            text: density for text, density in self.density_g_cm3.items() if not naming.find_class_or_group(text)
        }
        densities |= unknown_densities or naming.resolve_class_keys(self.density_g_cm3)
        for name, density in densities.items():
            if name not in classes or not 0 < density < _MAX_DENSITY_G_CM3:
                raise SettingsError(
                    f"invalid density {name}={density:g}; expected a class ({', '.join(classes)}) "
                    f"and a value between 0 and {_MAX_DENSITY_G_CM3} g/cm³"
                )
        return densities

    def build_manifest(
        self,
        classes: tuple[str, ...],
        um_per_px: Array | None = None,
        is_simulated: bool = False,
        image_count: int = 0,
        parent: ClassifierModel | None = None,
        **manifest_fields: Any,
    ) -> ClassifierManifest:
        """Return a validated manifest. `um_per_px` holds the pixel sizes that the training data record, if any."""
        if parent:
            is_simulated = is_simulated and parent.manifest.training_data.simulated
            manifest_fields["recipe"] += f", from {parent.manifest.name}"
        training_data = TrainingDataInfo(
            credit=self.credit, licence=self.licence, simulated=is_simulated, images=image_count
        )
        try:
            return ClassifierManifest(
                classes=classes,
                **self._apply_naming(classes).manifest_fields,
                um_per_px_range=self._compute_pixel_size_range(um_per_px),
                density_g_cm3=self.resolve_densities(classes),
                training_data=training_data,
                **manifest_fields,
            )
        except ValidationError as error:
            raise SettingsError(format_validation_error(error)) from error

    def _apply_naming(self, classes: tuple[str, ...]) -> ClassNaming:
        """Return the names by `classes`, whose letter case can be a parent model's and not the data set's."""
        display_names = self.display_names or {}
        groups = self.groups or {}
        return ClassNaming(tuple(display_names | groups), display_names, groups).apply_to_classes(classes)

    def _compute_pixel_size_range(self, recorded_um_per_px: Array | None) -> tuple[float, float] | None:
        if self.um_per_px_range:
            return self.um_per_px_range
        if self.um_per_px:
            pixel_sizes = np.array([self.um_per_px], float)
        elif recorded_um_per_px is not None:
            pixel_sizes = np.array(recorded_um_per_px, float)
        else:
            return None
        pixel_sizes = pixel_sizes[np.isfinite(pixel_sizes)]
        if not len(pixel_sizes):
            return None
        tolerance = self.um_per_px_tolerance
        return round(pixel_sizes.min() * (1 - tolerance), 4), round(pixel_sizes.max() * (1 + tolerance), 4)


@dataclass(frozen=True)
class ClassifierTrainingConfig:
    """The parameters of `train_classifier`."""

    architecture: ClassifierArchitecture = "auto"
    epoch_count: int | None = None
    """None selects the architecture's default."""
    use_pretrained: bool = True
    """Whether to download pretrained weights, for a teacher or for initialisation."""
    use_features: bool = True
    """Whether the network may take the particles' measurements in addition to their images."""
    max_per_class: int = 8000
    keep_fraction: float = DEFAULT_KEEP_FRACTION
    """The fraction of held-out images that the calibrated model does not label `unknown`."""
    seed: int = 0
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    parent: ClassifierModel | None = None
    """The model to fine-tune."""
    dataset_names: tuple[str, ...] = ()
    """The names that the lineage records for the training data."""
    is_full_size: bool = False
    """Whether "image", "cloud" or "fusion" is trained at its published size instead of the compact one."""
    encoder: EncoderModel | None = None
    """The encoder of a "linear" classifier. None selects the parent's, or a shipped one that suits the images."""


def build_stage(onnx_path: Path, **stage_fields: Any) -> CascadeStage:
    """Return the cascade stage for an ONNX file. Its output type is logits unless `stage_fields` sets `gives`."""
    default_fields = {"file": onnx_path.name, "sha256": compute_file_sha256(onnx_path), "gives": "logits"}
    return CascadeStage.model_validate(default_fields | stage_fields)
