"""Turn the trained tiers into an encoder's ONNX files: choose the embedding's axes, export, and quantise to int8."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from meltline_models.encoding.manifest import DESCRIPTOR_COUNT, EncoderSpec, EncoderTier
from meltline_models.model_directory import compute_file_sha256
from meltline_models.training.distillation.encoder_network import TIER_DESIGNS, TierNetwork
from meltline_models.training.distillation.encoder_training import TEACHER_COMPONENT_COUNT
from meltline_models.training.distillation.view_sampling import ViewSet
from meltline_models.training.export import export_and_verify, quantise_to_int8

_CALIBRATION_VIEW_COUNT = 1024
_QUANTISATION_STEP = 1 / 24
"""An int8 embedding then covers five standard deviations to each side."""
_LOGIT_VARIANCE_FRACTION = 0.15
"""The share of the embedding's variance that the class logits get. The teacher's components get the remainder."""


def export_encoder(
    name: str, networks: Sequence[TierNetwork], view_sets: Sequence[ViewSet], directory: Path
) -> EncoderSpec:
    """Write one file for each tier into `directory`. `view_sets` are examples of each tier's input."""
    examples = [ViewSet(*(tensor[:_CALIBRATION_VIEW_COUNT] for tensor in view_set)) for view_set in view_sets]
    with torch.no_grad():
        outputs = torch.cat(
            [
                network(example.views, example.log_span_px)[0]
                for network, example in zip(networks, examples, strict=True)
            ]
        )
    matrix = _compute_embedding_axes(outputs)

    tiers = []
    for design, network, example in zip(TIER_DESIGNS, networks, examples, strict=True):
        network.transform_output(outputs.mean(0), matrix)
        path = directory / f"{design.name}.onnx"
        _export_tier(network, example, path)
        tiers.append(
            EncoderTier(
                file=path.name,
                sha256=compute_file_sha256(path),
                height_px=design.preprocessing.height_px,
                width_px=design.preprocessing.width_px,
                max_length_px=None if design is TIER_DESIGNS[-1] else design.length_range_px[1],
            )
        )
    dimensions = matrix.shape[1] + DESCRIPTOR_COUNT
    return EncoderSpec(name=name, dimensions=dimensions, quantisation_step=_QUANTISATION_STEP, tiers=tuple(tiers))


def _compute_embedding_axes(outputs: Tensor) -> Tensor:
    """Return the matrix from centred `outputs` to an embedding whose columns each have a variance near 1.

    A random rotation evens out the columns without changing distances, so int8 suits them all alike.
    """
    column_count = outputs.shape[1]
    variances = outputs.var(0)
    scales = torch.empty(column_count)
    teacher_columns = slice(TEACHER_COMPONENT_COUNT)
    logit_columns = slice(TEACHER_COMPONENT_COUNT, None)
    scales[teacher_columns] = (1 - _LOGIT_VARIANCE_FRACTION) * column_count / variances[teacher_columns].sum()
    scales[logit_columns] = _LOGIT_VARIANCE_FRACTION * column_count / variances[logit_columns].sum()
    random_matrix = torch.randn(column_count, column_count, generator=torch.Generator().manual_seed(0))
    rotation: Tensor = torch.linalg.qr(random_matrix).Q
    return scales.sqrt()[:, None] * rotation


def _export_tier(network: TierNetwork, example: ViewSet, path: Path) -> None:
    inputs = {"view": example.views.numpy(), "log_span_px": example.log_span_px.numpy()}
    tracing_inputs = {name: values[:2] for name, values in inputs.items()}
    verification_inputs = {name: values[:8] for name, values in inputs.items()}
    dynamic_axes = {name: {0: "crops"} for name in (*inputs, "embedding")}
    with tempfile.TemporaryDirectory() as temporary_directory:
        float_path = Path(temporary_directory, path.name)
        export_and_verify(network, tracing_inputs, verification_inputs, ["embedding"], dynamic_axes, float_path)
        quantise_to_int8(float_path, inputs, path)
