"""The architecture names that manifests and the command line accept are exactly those in the registries."""

from typing import get_args

import pytest

from meltline_models.architecture_names import BoxDetectorArchitecture, ClassifierArchitecture, DetectorArchitecture
from meltline_models.detection.architectures import ARCHITECTURE_SPECS


def test_detector_names_match_inference_registry():
    assert set(get_args(DetectorArchitecture)) == set(ARCHITECTURE_SPECS)
    box_detectors = {name for name, spec in ARCHITECTURE_SPECS.items() if not spec.has_outlines}
    assert set(get_args(BoxDetectorArchitecture)) == box_detectors


def test_detector_names_match_training_registry():
    pytest.importorskip("torch", reason="training needs the 'train' extra")
    from meltline_models.training.detectors.registry import NETWORK_CLASSES

    assert set(get_args(DetectorArchitecture)) == set(NETWORK_CLASSES)


def test_classifier_names_match_registry_and_have_distinct_onnx_files():
    pytest.importorskip("torch", reason="training needs the 'train' extra")
    from meltline_models.training.classifiers.registry import CLASSIFIER_SPECS

    assert set(get_args(ClassifierArchitecture)) == {"auto", "linear", *CLASSIFIER_SPECS}
    assert len({spec.onnx_file_name for spec in CLASSIFIER_SPECS.values()}) == len(CLASSIFIER_SPECS)
