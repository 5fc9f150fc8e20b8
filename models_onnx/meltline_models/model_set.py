"""Open models of any task, and group those that one run uses. Importing this module does not load ONNX Runtime.

A detector finds grains on a slide, and an outliner segments each one inside its box. A classifier labels particles. A
quality model is a classifier that filters out poorly segmented objects.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from meltline_core.errors import ModelError
from meltline_core.settings.base import ComputeDevice
from meltline_models.classification.manifest import ClassifierManifest, ClassifierModel
from meltline_models.classification.quality import combine_manifests, is_quality_model
from meltline_models.detection.manifest import DetectorManifest, DetectorModel, OutlinerModel
from meltline_models.encoding.manifest import EncoderManifest, EncoderModel, summarise_encoder
from meltline_models.model_directory import BaseManifest, ModelDirectory, create_encoder_error, read_model_task

if TYPE_CHECKING:
    from meltline_models.classification.classifier import Classifier
    from meltline_models.classification.two_stage import TwoStageClassifier

_MODEL_CLASS_BY_TASK: dict[str, type[ModelDirectory[Any]]] = {
    "classifier": ClassifierModel,
    "detector": DetectorModel,
    "outliner": OutlinerModel,
    "encoder": EncoderModel,
}


@dataclass(frozen=True)
class ModelSet:
    """The models of one run, at most one for each role."""

    classifier: ClassifierModel | None = None
    detector: DetectorModel | None = None
    outliner: OutlinerModel | None = None
    quality: ClassifierModel | None = None
    """A quality model that runs before `classifier`. Without another classifier, it is stored as `classifier`."""

    @classmethod
    def open(cls, names_or_directories: Iterable[str | Path]) -> Self:
        """Open each model and assign it to its role. The same model may be listed more than once."""
        model_by_role: dict[str, Any] = {}
        for model in map(open_model, names_or_directories):
            if isinstance(model, EncoderModel):
                raise create_encoder_error(model.manifest.name)
            role = _get_role(model)
            first_model = model_by_role.setdefault(role, model)
            if first_model.sha256 != model.sha256:
                raise ModelError(
                    f"a run takes one {role} (got {first_model.manifest.name} and {model.manifest.name}); "
                    "process the input once for each, into separate run files"
                )
        if "outliner" in model_by_role and "detector" not in model_by_role:
            raise ModelError("an outliner needs the boxes of a detector; give a detector too")
        if "classifier" not in model_by_role and "quality" in model_by_role:
            model_by_role["classifier"] = model_by_role.pop("quality")
        return cls(**model_by_role)

    @property
    def models(self) -> list[ModelDirectory[Any]]:
        """The models that are present, in the order detector, quality, classifier, outliner."""
        return [model for model in (self.detector, self.quality, self.classifier, self.outliner) if model]

    @property
    def combined_classifier(self) -> ClassifierModel | None:
        """`quality` and `classifier` described as one model. For inference use `create_classifier`."""
        if not (self.classifier and self.quality):
            return self.classifier
        manifest = combine_manifests(self.quality.manifest, self.classifier.manifest)
        return ClassifierModel(self.classifier.directory, manifest)

    def create_classifier(self, device: ComputeDevice, thread_count: int = 1) -> Classifier | TwoStageClassifier:
        """Load the networks of `classifier`, which must be present, and those of `quality`."""
        from meltline_models.classification.classifier import Classifier
        from meltline_models.classification.two_stage import TwoStageClassifier

        assert self.classifier
        if self.quality:
            return TwoStageClassifier(self.quality, self.classifier, device, thread_count)
        return Classifier(self.classifier, device, thread_count)


def open_model(name_or_directory: str | Path) -> ModelDirectory[Any]:
    """Open a shipped model or a model directory with the class for its task."""
    return _MODEL_CLASS_BY_TASK[read_model_task(name_or_directory)].open(name_or_directory)


def describe_model(manifest: BaseManifest) -> list[str]:
    """Return a title line, followed by lines on the model's training and scores."""
    from meltline_models.classification.model_card import summarise_classifier
    from meltline_models.detection.model_card import summarise_detector

    if isinstance(manifest, ClassifierManifest):
        return summarise_classifier(manifest)
    if isinstance(manifest, DetectorManifest):
        return summarise_detector(manifest)
    if isinstance(manifest, EncoderManifest):
        return summarise_encoder(manifest)
    return [f"{manifest.name}: an {manifest.task}", manifest.recipe]


def _get_role(model: ModelDirectory[Any]) -> str:
    if isinstance(model, ClassifierModel) and is_quality_model(model.manifest):
        return "quality"
    return str(model.manifest.task)
