"""Create a model directory from a third-party ONNX classifier, including one that MISO exported.

MISO is the training library of the ParticleTrieur particle classification program.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import numpy as np
from pydantic import ValidationError

from meltline_core.errors import ModelError, SettingsError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.io.text_files import read_text_file
from meltline_core.user_message import Setting
from meltline_core.validation_errors import format_validation_error
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel, Preprocessing
from meltline_models.classification.network import ClassifierNetwork
from meltline_models.classification.preprocessing import normalise_view
from meltline_models.classification.training_config import ModelMetadata, build_stage

MISO_INFO_FILE_NAME = "network_info.xml"
_MISO_DEFAULT_SCALING = ["255", "0", "1"]
_ONNX_FILE_NAME = "model.onnx"


@dataclass(frozen=True)
class OnnxImportSpec:
    """The classes and preprocessing of an ONNX file. It stores neither, and a wrong guess would mislabel silently."""

    path: Path
    classes: tuple[str, ...]
    method: Literal["stretched", "padded"]
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] | None = None
    """If set, the network takes (level - mean) / deviation as floats, for levels from 0 to 255."""
    side_px: int | None = None
    """The input's height and width, used where the ONNX file leaves them dynamic."""
    is_grey: bool = False


def is_miso_model(path: Path) -> bool:
    """Return whether `path` is a directory, an XML file, or a file beside `network_info.xml`."""
    return path.is_dir() or path.suffix.lower() == ".xml" or path.with_name(MISO_INFO_FILE_NAME).exists()


def read_miso_spec(path: Path) -> OnnxImportSpec:
    """Read the spec of a MISO model, given its directory or either of its files.

    MISO pads an image with the median of its border, and divides levels by 255.
    """
    info_path = _resolve_miso_info_path(path)
    try:
        root = ElementTree.fromstring(read_text_file(info_path, ModelError))
    except ElementTree.ParseError as error:
        raise ModelError(f"{info_path} is not XML ({error})") from error
    classes = tuple((code.text or "").strip() for code in root.iterfind("labels/label/code"))
    if root.tag != "network" or not classes:
        raise ModelError(f"{info_path} is not a MISO network description: it has no labels")
    scaling = [(parameter.text or "").strip().removesuffix(".0") for parameter in root.iterfind("prepro/params/param")]
    if scaling and scaling != _MISO_DEFAULT_SCALING:
        raise ModelError(
            t"{info_path} scales images by {', '.join(scaling)}; "
            t"import its ONNX file with {Setting('mean')} and {Setting('deviation')}"
        )
    onnx_path = info_path.with_name(_ONNX_FILE_NAME)
    if not onnx_path.is_file():
        raise ModelError(
            f"there is no {_ONNX_FILE_NAME} beside {info_path}; MISO writes both files to its directory model_onnx"
        )
    return OnnxImportSpec(onnx_path, classes, "padded", deviation=(255,))


def import_onnx_classifier(spec: OnnxImportSpec, output_directory: Path, metadata: ModelMetadata) -> ClassifierModel:
    """Copy the ONNX file to `output_directory`, and write a manifest for it."""
    with open_atomic_output(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        preprocessing = _build_preprocessing(spec, ClassifierNetwork(spec.path))
        onnx_path = shutil.copyfile(spec.path, temporary_directory / _ONNX_FILE_NAME)
        manifest = metadata.build_manifest(
            spec.classes,
            name=temporary_directory.name,
            preprocessing=preprocessing,
            stages=[build_stage(onnx_path, gives=_detect_output_type(onnx_path, preprocessing, spec))],
            recipe=f"imported from {spec.path.name}",
        )
        # Loading the classifier validates the network against the manifest.
        Classifier(ClassifierModel(temporary_directory, manifest), "cpu")
        manifest.save(temporary_directory)
    return ClassifierModel.open(output_directory.resolve())


def _resolve_miso_info_path(path: Path) -> Path:
    if path.suffix.lower() == ".xml":
        return path
    directory = path if path.is_dir() else path.parent
    return directory / MISO_INFO_FILE_NAME


def _build_preprocessing(spec: OnnxImportSpec, network: ClassifierNetwork) -> Preprocessing:
    if len(network.view_shape) != 4:
        raise ModelError(f"{spec.path} has no image input, so it cannot be imported")
    channels_last = network.view_shape[1] not in (1, 3)
    if channels_last:
        _, height_px, width_px, channel_count = network.view_shape
    else:
        _, channel_count, height_px, width_px = network.view_shape
    height_px = height_px or spec.side_px
    width_px = width_px or spec.side_px
    if not (height_px and width_px):
        raise SettingsError(t"{spec.path} takes images of any size; give its training size with {Setting('side_px')}")
    if network.has_uint8_input and spec.deviation:
        raise SettingsError(t"{spec.path} takes uint8 input, so {Setting('deviation')} does not apply")
    if not network.has_uint8_input and not spec.deviation:
        raise SettingsError(
            t"{spec.path} takes float input; give its scaling of the levels 0 to 255 "
            t"with {Setting('mean')} and {Setting('deviation')} (255 for 0 to 1)"
        )
    try:
        return Preprocessing.model_validate(
            {
                "method": spec.method,
                "height_px": height_px,
                "width_px": width_px,
                "channels": channel_count,
                "is_grey": spec.is_grey or channel_count == 1,
                "channels_last": channels_last,
                "mean": spec.mean,
                "deviation": spec.deviation,
            }
        )
    except ValidationError as error:
        raise ModelError(f"{spec.path}: {format_validation_error(error)}") from error


def _detect_output_type(onnx_path: Path, preprocessing: Preprocessing, spec: OnnxImportSpec) -> str:
    """Return "probabilities" or "logits", from the network's output for a random image."""
    view_shape = (1, preprocessing.channels, preprocessing.height_px, preprocessing.width_px)
    view = np.random.default_rng(0).integers(256, size=view_shape, dtype=np.uint8)
    try:
        inputs = {"view": normalise_view(view, preprocessing), "log_span_px": np.ones((1, 2), np.float32)}
        scores, _ = ClassifierNetwork(onnx_path)(inputs)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        raise ModelError(
            t"{spec.path} does not run on an image alone, or stores weights in another file ({error})"
        ) from error
    if scores.shape[1] != len(spec.classes):
        raise ModelError(f"{spec.path} returns {scores.shape[1]} classes, but {len(spec.classes)} are named")
    is_distribution = scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3
    return "probabilities" if is_distribution else "logits"
