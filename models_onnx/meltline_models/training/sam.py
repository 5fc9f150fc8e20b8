"""Export SAM 2 as an outliner model: one ONNX file that maps an image and a point to three candidate masks.

SAM 2 is Meta's Segment Anything Model 2. An outliner segments the grain inside a detector's box.
"""

from pathlib import Path
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from meltline_core.errors import ModelError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.types import Columns
from meltline_models.detection.manifest import OutlinerManifest, OutlinerModel
from meltline_models.model_directory import ModelFile, TrainingDataInfo, compute_file_sha256
from meltline_models.training.backbones import limit_hub_timeout
from meltline_models.training.export import export_and_verify

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_BACKBONE_STRIDES_PX = (4, 8, 16)
_CREDIT = "SAM 2, by Ravi et al. 2024 (Meta), which has seen no pollen"


class _PointPromptedSam(nn.Module):
    def __init__(self, sam: nn.Module) -> None:
        super().__init__()
        self.sam = sam

    @override
    def forward(self, image: Tensor, point: Tensor) -> tuple[Tensor]:
        mean = torch.tensor(_IMAGENET_MEAN).view(1, 3, 1, 1)
        deviation = torch.tensor(_IMAGENET_STD).view(1, 3, 1, 1)
        foreground_label = torch.ones(1, 1, 1, dtype=torch.int32)
        return (self.sam((image - mean) / deviation, input_points=point, input_labels=foreground_label).pred_masks,)


def import_sam(name_or_directory: str, output_directory: Path, side_px: int) -> OutlinerModel:
    """Export SAM 2 from the hub or a directory, for square inputs of `side_px`.

    It was trained at 1,024 px, but crops are far smaller, and its run time is proportional to the pixel count.
    """
    sam = _load_sam(name_or_directory, side_px)
    rng = np.random.default_rng(0)
    tracing_inputs = _generate_inputs(rng, side_px)
    verification_inputs = _generate_inputs(rng, side_px)
    with open_atomic_output(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        onnx_path = temporary_directory / "sam.onnx"
        export_and_verify(_PointPromptedSam(sam), tracing_inputs, verification_inputs, ["masks"], {}, onnx_path)
        manifest = OutlinerManifest(
            name=temporary_directory.name,
            recipe=f"{Path(name_or_directory).name} at {side_px} px",
            network=ModelFile(file=onnx_path.name, sha256=compute_file_sha256(onnx_path)),
            side_px=side_px,
            training_data=TrainingDataInfo(credit=_CREDIT, licence="Apache-2.0", simulated=False, images=0),
        )
        manifest.save(temporary_directory)
    return OutlinerModel.open(output_directory.resolve())


def _load_sam(name_or_directory: str, side_px: int) -> nn.Module:
    import transformers

    limit_hub_timeout()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.Sam2Config.from_pretrained(name_or_directory)
        config.prompt_encoder_config.image_size = side_px
        config.vision_config.backbone_feature_sizes = [[side_px // stride] * 2 for stride in _BACKBONE_STRIDES_PX]
        sam: nn.Module = transformers.Sam2Model.from_pretrained(
            name_or_directory, config=config, attn_implementation="eager"
        )
    except Exception as error:  # The hub's client, the network and the disk raise unrelated exception types.
        raise ModelError(
            f"the weights of {name_or_directory} could not be loaded ({type(error).__name__})",
            code="weights_download_failed",
        ) from error
    return sam


def _generate_inputs(rng: np.random.Generator, side_px: int) -> Columns:
    return {
        "image": rng.random((1, 3, side_px, side_px), np.float32),
        "point": rng.random((1, 1, 1, 2), np.float32) * side_px,
    }
