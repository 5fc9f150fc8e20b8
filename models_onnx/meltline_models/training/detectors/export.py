"""Export a detector's network to an ONNX file that accepts any input size.

A member is one network of a detector's ensemble: the general one, or an optional expert for small grains.
"""

from pathlib import Path

import numpy as np

from meltline_models.detection.architectures import get_architecture_spec
from meltline_models.detection.manifest import DetectorManifest, EnsembleMember
from meltline_models.model_directory import compute_file_sha256
from meltline_models.training.detectors.network import DetectorNetwork
from meltline_models.training.export import export_and_verify

GENERAL_MEMBER_FILE_NAME = "general.onnx"
PLACEHOLDER_MEMBER = EnsembleMember(file=GENERAL_MEMBER_FILE_NAME, sha256="")
"""The member of a manifest whose network is not exported yet."""
_TRACING_SIZE_PX = (96, 128)
_VERIFICATION_SIZE_PX = (192, 160)


def export_member(network: DetectorNetwork, manifest: DetectorManifest, output_path: Path) -> EnsembleMember:
    """Export `network`, verify it at another size than the traced one, and return its uncalibrated manifest entry."""
    blank_view = get_architecture_spec(manifest).build_views([np.zeros((8, 8), np.uint8)])[0]
    channel_count = blank_view.shape[2]
    rng = np.random.default_rng(0)
    tracing_inputs = {"stack": rng.random((1, channel_count, *_TRACING_SIZE_PX), np.float32)}
    verification_inputs = {"stack": rng.random((1, channel_count, *_VERIFICATION_SIZE_PX), np.float32)}
    output_names = list(network.output_names)
    dynamic_axes = {"stack": {2: "height", 3: "width"}}
    dynamic_axes |= {name: network.get_dynamic_axes(name) for name in output_names}
    export_and_verify(network, tracing_inputs, verification_inputs, output_names, dynamic_axes, output_path)
    return EnsembleMember(file=output_path.name, sha256=compute_file_sha256(output_path))
