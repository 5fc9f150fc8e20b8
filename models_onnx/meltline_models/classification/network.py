"""Adapt one ONNX classifier network to the inputs that `build_network_inputs` produces."""

from pathlib import Path

import numpy as np

from meltline_core.errors import ModelError
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array, Columns
from meltline_models.onnx_session import load_session

_SUPPORTED_INPUT_NAMES = {"view", "log_span_px", "features", "points", "near", "far", "log_points"}


class ClassifierNetwork:
    """One ONNX file of a classifier. Its 4-dimensional input is the image; the other inputs are matched by name."""

    def __init__(self, path: Path, device: ComputeDevice = "cpu", thread_count: int = 1) -> None:
        self._session = load_session(path, device, thread_count)
        inputs = self._session.get_inputs()
        image_inputs = [node for node in inputs if len(node.shape) == 4]
        self._source_by_input_name = {node.name: "view" if node in image_inputs else node.name for node in inputs}
        has_main_input = len(image_inputs) == 1 or "points" in self._source_by_input_name
        if not has_main_input or not _SUPPORTED_INPUT_NAMES.issuperset(self._source_by_input_name.values()):
            raise ModelError(
                f"{path} takes {', '.join(self._source_by_input_name)}; "
                f"meltline can supply one image and {', '.join(sorted(_SUPPORTED_INPUT_NAMES - {'view'}))}"
            )
        main_input = (image_inputs or inputs)[0]
        self.view_shape: list[int | None] = [size if isinstance(size, int) else None for size in main_input.shape]
        """The shape of the image input, with None for a dynamic axis."""
        self.has_uint8_input: bool = main_input.type == "tensor(uint8)"

        output_names = [node.name for node in self._session.get_outputs()]
        self._output_names = output_names[:1]
        if "embedding" in output_names[1:]:
            self._output_names.append("embedding")

    @property
    def provider(self) -> str:
        """The active execution provider."""
        return self._session.provider

    def __call__(self, inputs: Columns) -> tuple[Array, Array]:
        """Return the first output and the embedding, which may have no columns, for one or more rows."""
        row_count = len(inputs["view"])
        session_inputs = {name: inputs[source] for name, source in self._source_by_input_name.items()}
        outputs = self._session.run_rows(self._output_names, session_inputs)
        embeddings = outputs["embedding"] if len(self._output_names) > 1 else np.empty((row_count, 0))
        return outputs[self._output_names[0]].reshape(row_count, -1), embeddings
