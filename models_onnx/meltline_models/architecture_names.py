"""The names of the network architectures, for manifests and the command line, which must not import PyTorch.

tests/models_onnx/training/test_registries.py checks that the registries have exactly these names.
"""

from typing import Literal

ClassifierArchitecture = Literal["auto", "linear", "fast", "few", "paper", "image", "cloud", "fusion"]
"""The keys of the registry in `training.classifiers.registry`, "linear", which needs no PyTorch, and "auto"."""

BoxDetectorArchitecture = Literal["fast", "feng", "multifocal"]
"""The detectors that return boxes without outlines."""

DetectorArchitecture = Literal[BoxDetectorArchitecture, "segmenter"]
"""The keys of the registries in `detection.architectures` and `training.detectors.registry`."""
