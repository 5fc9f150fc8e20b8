"""Write the slide encoder's model directory."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.types import Array, Columns, Image
from meltline_imaging.preprocessing.resized import resize_crops
from meltline_models.encoding.manifest import DESCRIPTOR_COUNT, EncoderManifest, EncoderSpec, EncoderTier
from meltline_models.encoding.selection import SLIDE_ENCODER
from meltline_models.model_directory import TrainingDataInfo, compute_file_sha256
from meltline_models.onnx_session import load_session
from meltline_models.training.backbones import create_backbone
from meltline_models.training.slide_encoder.network import (
    NETWORK_DIMENSIONS,
    VIEW_SIDE_PX,
    Weights,
    build_slide_network,
)
from meltline_models.training.slide_encoder.whitening import fit_pose_whitening

_BACKBONE_NAME = "vit_small_patch14_dinov2.lvd142m"
_NETWORK_FILE_NAME = "network.onnx"
_POSE_COUNT = 3
_ZOOM_RANGE = (0.88, 1.08)
_MAX_SHIFT_FRACTION = 0.03
_WHITENING_RANK = 512
_WHITENING_SHRINKAGE = 3.0
_QUANTISATION_STEP = 1 / 20


def load_dinov2_weights() -> Weights:
    """Return the parameters of DINOv2-small, with position embeddings for `VIEW_SIDE_PX`."""
    backbone = create_backbone(_BACKBONE_NAME, img_size=VIEW_SIDE_PX)
    return {name: values.numpy() for name, values in backbone.state_dict().items()}


def build_slide_encoder(
    weights: Weights,
    images: Sequence[Image],
    training_data: TrainingDataInfo,
    output_directory: Path,
    on_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Write the encoder, with its whitening fitted on `images`. `on_progress` receives the number that are done."""
    with open_atomic_output(output_directory) as directory:
        directory.mkdir()
        network_path = directory / _NETWORK_FILE_NAME
        network_path.write_bytes(build_slide_network(weights, None))
        features = _compute_pose_features(network_path, images, on_progress)
        whitening = fit_pose_whitening(features, _WHITENING_RANK, _WHITENING_SHRINKAGE)
        network_path.write_bytes(build_slide_network(weights, whitening))
        sha256 = compute_file_sha256(network_path)
        spec = EncoderSpec(
            name=SLIDE_ENCODER,
            method="padded",
            dimensions=NETWORK_DIMENSIONS + DESCRIPTOR_COUNT,
            quantisation_step=_QUANTISATION_STEP,
            tiers=(EncoderTier(file=network_path.name, sha256=sha256, height_px=VIEW_SIDE_PX, width_px=VIEW_SIDE_PX),),
        )
        recipe = "the first 11 blocks of DINOv2-small, int8, pooled over the particle and whitened against its pose"
        EncoderManifest(name=spec.name, recipe=recipe, encoder=spec, training_data=training_data).save(directory)


def _compute_pose_features(network_path: Path, images: Sequence[Image], on_progress: Callable[[int], None]) -> Array:
    """Return the network's output for random poses of each image, with shape (images, poses, dimensions)."""
    session = load_session(network_path, "cpu", thread_count=0)
    rng = np.random.default_rng(0)
    features = np.empty((len(images), _POSE_COUNT, NETWORK_DIMENSIONS), np.float32)
    for image_index, image in enumerate(images):
        (view,) = resize_crops(CropBuffer.from_images([image]), 3, VIEW_SIDE_PX, VIEW_SIDE_PX, keep_aspect_ratio=True)
        for pose_index in range(_POSE_COUNT):
            posed_view = _apply_random_pose(view, rng)
            inputs: Columns = {"view": posed_view[None], "log_span_px": np.zeros((1, 2), np.float32)}
            features[image_index, pose_index] = session.run(["embedding"], inputs)[0]
        on_progress(image_index + 1)
    return features


def _apply_random_pose(view: Image, rng: np.random.Generator) -> Image:
    """Return `view`, of shape (channels, side, side), with a random reflection, rotation, zoom and shift."""
    if rng.random() < 0.5:
        view = view[:, ::-1]
    centre_px = (VIEW_SIDE_PX - 1) / 2
    matrix: Array = cv2.getRotationMatrix2D((centre_px, centre_px), rng.uniform(0, 360), rng.uniform(*_ZOOM_RANGE))
    matrix[:, 2] += VIEW_SIDE_PX * rng.uniform(-_MAX_SHIFT_FRACTION, _MAX_SHIFT_FRACTION, 2)
    size = (VIEW_SIDE_PX, VIEW_SIDE_PX)
    return np.stack([cv2.warpAffine(channel, matrix, size, borderMode=cv2.BORDER_REPLICATE) for channel in view])
