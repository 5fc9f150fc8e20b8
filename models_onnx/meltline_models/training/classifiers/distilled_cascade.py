"""The architecture "fast": a cascade of two small convolutional students, distilled from DINOv2.

The small student classifies every particle, and the large one runs only on the least confident. DINOv2, a pretrained
image encoder, is the teacher. The parent is the existing model that a fine-tuning starts from.
"""

import torch
from torch import Tensor

from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.manifest import ClassifierModel, Preprocessing
from meltline_models.classification.preprocessing import UNPORTABLE_FEATURE_NAMES, build_network_inputs
from meltline_models.classification.training_config import build_stage
from meltline_models.training.classifiers.context import FLOAT32_DIRECTORY_NAME, TrainingContext, TrainingResult
from meltline_models.training.classifiers.distillation_loop import DistillationTrainer
from meltline_models.training.classifiers.teacher import (
    TeacherOutputs,
    compute_teacher_features,
    compute_teacher_outputs,
)
from meltline_models.training.classifiers.warm_start import load_student_from_onnx
from meltline_models.training.device import DEVICE
from meltline_models.training.export import export_classifier

SMALL_STUDENT_FILE_NAME = "quick.onnx"
_LARGE_STUDENT_FILE_NAME = "careful.onnx"
_STAGE_DEFERRAL_FRACTIONS = (0.16, 0.05)
"""The fractions of the validation images that continue to the second stage and to the third."""
_DEFAULT_EPOCH_COUNT = 40
_MIN_FINE_TUNING_EPOCHS = 10
_MIN_FINE_TUNING_STEPS = 100
_BATCH_NORM_SAMPLE_SIZE = 256
_SHORTEST_SPAN_QUANTILE = 0.001


def train_distilled_cascade(train_set: LabelledDataset, context: TrainingContext) -> TrainingResult:
    """Train both students, from the teacher's outputs, from the parent's weights, or from the labels alone."""
    config = context.config
    preprocessing = Preprocessing()
    feature_names = [name for name in context.list_measured_features(train_set) if name not in UNPORTABLE_FEATURE_NAMES]
    scaling = context.resolve_feature_scaling(train_set, feature_names, use_asinh=True)
    inputs = build_network_inputs(train_set.crops, train_set.features, preprocessing, scaling)
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    labels = torch.from_numpy(train_set.labels)

    teacher_outputs = None
    if config.use_pretrained and not config.parent:
        teacher_outputs = _load_teacher_outputs(train_set, tensors["log_span_px"], context)
    context.set_seed()
    trainer = DistillationTrainer(
        tensors, labels, len(train_set.classes), teacher_outputs, is_fine_tuning=config.parent is not None
    )
    default_epoch_count = _DEFAULT_EPOCH_COUNT
    if config.parent:
        default_epoch_count = max(_MIN_FINE_TUNING_EPOCHS, _MIN_FINE_TUNING_STEPS // trainer.batch_count)
        _load_parent_weights(trainer, config.parent, context.map_classes_to_parent(train_set), tensors["view"])
    epoch_count = config.epoch_count or default_epoch_count
    context.run_training(trainer, epoch_count, f"{epoch_count}-epochs")

    directory = context.create_subdirectory(FLOAT32_DIRECTORY_NAME)
    small_path = directory / SMALL_STUDENT_FILE_NAME
    large_path = directory / _LARGE_STUDENT_FILE_NAME
    export_classifier(trainer.small_student, inputs, small_path)
    export_classifier(trainer.large_student, inputs, large_path)
    teacher_description = "distilled from DINOv2-small" if teacher_outputs else "no teacher"
    manifest = context.build_manifest(
        train_set,
        recipe=f"the fast network, {epoch_count} epochs, {teacher_description}",
        preprocessing=preprocessing,
        features=scaling,
        stages=[
            build_stage(small_path, mirror="none", weight=1.0),
            build_stage(large_path, mirror="both", weight=2.0),
            build_stage(large_path, mirror="none", weight=2.0),
        ],
        shortest_span_px=round(float(tensors["log_span_px"][:, 0].exp().quantile(_SHORTEST_SPAN_QUANTILE)), 1),
    )
    return TrainingResult(
        ClassifierModel(directory, manifest),
        quantisation_inputs=inputs,
        stage_deferral_fractions=_STAGE_DEFERRAL_FRACTIONS,
    )


def _load_teacher_outputs(train_set: LabelledDataset, log_span_px: Tensor, context: TrainingContext) -> TeacherOutputs:
    def compute_tensors() -> dict[str, Tensor]:
        features = compute_teacher_features(train_set.crops, context.report_progress)
        labels = torch.from_numpy(train_set.labels)
        outputs = compute_teacher_outputs(features, log_span_px, labels, len(train_set.classes))
        return {"features": outputs.features, "probabilities": outputs.probabilities}

    return TeacherOutputs(**context.load_or_compute("teacher", compute_tensors))


def _load_parent_weights(
    trainer: DistillationTrainer, parent: ClassifierModel, parent_class_indices: list[int | None], views: Tensor
) -> None:
    sample_views = views[torch.randperm(len(views))[:_BATCH_NORM_SAMPLE_SIZE]].to(DEVICE)
    for student, file_name in (
        (trainer.small_student, SMALL_STUDENT_FILE_NAME),
        (trainer.large_student, _LARGE_STUDENT_FILE_NAME),
    ):
        load_student_from_onnx(student, parent.directory / file_name, parent_class_indices, sample_views)
