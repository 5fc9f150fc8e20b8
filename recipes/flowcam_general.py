"""Rebuild `flowcam-general`: the "fast" cascade, distilled from DINOv2-small on LifeWatch's plankton."""

from pathlib import Path

from meltline_models.classification.training_config import ClassifierTrainingConfig, ModelMetadata
from meltline_models.training.classifiers.train import train_classifier
from recipes.open_images import LIFEWATCH_CREDIT, read_lifewatch
from recipes.progress import ProgressPrinter


def build_model(data_directory: Path, output_directory: Path) -> None:
    """Train, calibrate and score the model."""
    metadata = ModelMetadata(um_per_px=1.6, um_per_px_tolerance=0.25, credit=LIFEWATCH_CREDIT, licence="CC BY 4.0")
    config = ClassifierTrainingConfig(architecture="fast", epoch_count=80, metadata=metadata)
    train_classifier(read_lifewatch(data_directory), output_directory, config, ProgressPrinter())
