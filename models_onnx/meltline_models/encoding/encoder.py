"""Run an encoder on particle crops.

A crop is the image of one particle, and its view is a network's image input. A tier is the network for one range of
particle lengths.
"""

from pathlib import Path

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import ModelError
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array
from meltline_imaging.preprocessing.aligned import OrientedCrops, orient_crops
from meltline_imaging.preprocessing.descriptors import compute_crop_descriptors
from meltline_imaging.preprocessing.resized import resize_crops
from meltline_models.encoding.manifest import EncoderSpec, EncoderTier
from meltline_models.encoding.preprocessing import TierInputs, assign_tiers, build_tier_inputs
from meltline_models.execution_providers import join_providers
from meltline_models.onnx_session import load_session

_MAX_VIEW_PIXELS_PER_CHUNK = 1 << 24
_MAX_INT8 = 127


class Encoder:
    """The loaded networks of an encoder. Call it to embed crops."""

    def __init__(
        self, directory: Path, spec: EncoderSpec, device: ComputeDevice = "auto", thread_count: int = 1
    ) -> None:
        self.spec = spec
        self._networks = [_TierNetwork(directory, spec, tier, device, thread_count) for tier in spec.tiers]
        self._view_shapes = [(tier.height_px, tier.width_px) for tier in spec.tiers]
        self._chunk_size = _MAX_VIEW_PIXELS_PER_CHUNK // max(height * width for height, width in self._view_shapes)

    @property
    def provider(self) -> str:
        """The active execution providers, as the run file stores them."""
        return join_providers(network.provider for network in self._networks)

    def __call__(self, crops: CropBuffer) -> Array:
        """Return int8 embeddings of shape (crops, `spec.dimensions`), with zeros for a crop without pixels.

        No row depends on the other crops.
        """
        if len(crops) <= self._chunk_size:
            return self._embed_chunk(crops)
        starts = range(0, len(crops), self._chunk_size)
        chunks = (crops.slice_rows(slice(start, start + self._chunk_size)) for start in starts)
        return np.concatenate([self._embed_chunk(chunk) for chunk in chunks])

    def _embed_chunk(self, crops: CropBuffer) -> Array:
        oriented_crops = orient_crops(crops)
        network_dimensions = self.spec.network_dimensions
        embeddings = np.zeros((len(crops), self.spec.dimensions), np.float32)
        for network, inputs in zip(self._networks, self._build_inputs(oriented_crops), strict=True):
            if len(inputs.rows):
                embeddings[inputs.rows, :network_dimensions] = network(inputs)
        embeddings[:, network_dimensions:] = compute_crop_descriptors(oriented_crops)
        embeddings /= np.float32(self.spec.quantisation_step)
        np.rint(embeddings, out=embeddings)
        return embeddings.clip(-_MAX_INT8, _MAX_INT8, out=embeddings).astype(np.int8)

    def _build_inputs(self, oriented_crops: OrientedCrops) -> list[TierInputs]:
        if self.spec.method == "aligned":
            return build_tier_inputs(oriented_crops, self.spec.length_limits_px, self._view_shapes)
        tier_indices = assign_tiers(oriented_crops, self.spec.length_limits_px)
        tier_inputs = []
        for tier_index, (height, width) in enumerate(self._view_shapes):
            rows = np.flatnonzero(tier_indices == tier_index)
            crops = oriented_crops.crops.select_rows(rows)
            views = resize_crops(crops, 3, height, width, keep_aspect_ratio=True)
            log_span_px = np.log(-np.sort(-crops.shapes[:, :2])).astype(np.float32)
            tier_inputs.append(TierInputs(rows, views, log_span_px))
        return tier_inputs


class _TierNetwork:
    """The ONNX session of one tier."""

    def __init__(
        self, directory: Path, spec: EncoderSpec, tier: EncoderTier, device: ComputeDevice, thread_count: int
    ) -> None:
        path = directory / tier.file
        self._session = load_session(path, device, thread_count)
        shape_by_input = {node.name: node.shape for node in self._session.get_inputs()}
        shape_by_output = {node.name: node.shape for node in self._session.get_outputs()}
        view_shape = [1 if spec.method == "aligned" else 3, tier.height_px, tier.width_px]
        if (
            shape_by_input.keys() - {"log_span_px"} != {"view"}
            or not _matches_row_shape(shape_by_input["view"], view_shape)
            or not _matches_row_shape(shape_by_output.get("embedding", []), [spec.network_dimensions])
        ):
            raise ModelError(
                f"{path} does not match the manifest: expected the input view with rows of shape {view_shape} and the "
                f"output embedding with {spec.network_dimensions} columns (got {shape_by_input} and {shape_by_output})"
            )
        self._input_names = list(shape_by_input)

    @property
    def provider(self) -> str:
        """The active execution provider."""
        return self._session.provider

    def __call__(self, inputs: TierInputs) -> Array:
        """Return the float embedding of each row of `inputs`, which has at least one."""
        columns = {"view": inputs.views, "log_span_px": inputs.log_span_px}
        return self._session.run_rows(["embedding"], {name: columns[name] for name in self._input_names})["embedding"]


def _matches_row_shape(shape: list[int | str | None], row_shape: list[int]) -> bool:
    """Return whether an ONNX `shape`, which may have dynamic axes, admits a batch of rows of `row_shape`."""
    if len(shape) != len(row_shape) + 1:
        return False
    sizes = zip(shape[1:], row_shape, strict=True)
    return all(size == expected_size for size, expected_size in sizes if isinstance(size, int))
