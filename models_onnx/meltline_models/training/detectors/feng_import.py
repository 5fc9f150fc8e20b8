"""Create a model directory from a checkpoint of paleopollen, the pollen detector of Feng et al."""

from pathlib import Path

import torch

from meltline_core.errors import ModelError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.schema.slides import WorkingScale
from meltline_models.detection.circle_decoding import FENG_GRAIN_PX
from meltline_models.detection.manifest import DetectorManifest, DetectorModel
from meltline_models.model_directory import TrainingDataInfo
from meltline_models.training.detectors.export import GENERAL_MEMBER_FILE_NAME, PLACEHOLDER_MEMBER, export_member
from meltline_models.training.detectors.registry import build_detector_network
from meltline_models.training.weights import load_checkpoint, save_weights

_FENG_THRESHOLD = 0.2


def is_feng_checkpoint(weights: dict[str, torch.Tensor]) -> bool:
    """Return whether `weights` has the layer names of the authors' network."""
    return "encoder.encoder.conv1.weight" in weights


def import_feng_checkpoint(
    checkpoint_path: Path, output_directory: Path, um_per_px: float | None, credit: str, licence: str
) -> DetectorModel:
    """Export the checkpoint. With `um_per_px` None, the model never rescales images, like the authors' tool."""
    manifest = DetectorManifest(
        name=output_directory.resolve().name,
        method="feng",
        decoder="paleopollen",
        scale=WorkingScale(um_per_px=um_per_px, grain_px=FENG_GRAIN_PX),
        members=(PLACEHOLDER_MEMBER,),
        threshold=_FENG_THRESHOLD,
        training_data=TrainingDataInfo(credit=credit, licence=licence, simulated=False, images=0),
        recipe=f"the network of Feng et al., from {checkpoint_path.name}",
    )
    network = build_detector_network(manifest, pretrained=False)
    try:
        network.load_state_dict(load_checkpoint(checkpoint_path))
    except RuntimeError as error:
        raise ModelError(f"{checkpoint_path} does not contain the network of Feng et al. for nine planes") from error
    with open_atomic_output(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        save_weights(network, temporary_directory)
        member = export_member(network, manifest, temporary_directory / GENERAL_MEMBER_FILE_NAME)
        manifest.model_copy(update={"members": (member,)}).save(temporary_directory)
    return DetectorModel.open(output_directory.resolve())
