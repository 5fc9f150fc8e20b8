"""The graphs and batches that run on a GPU. CUDA is mocked, so they run on the CPU provider."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

from meltline_core.crop_buffer import CropBuffer
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.cuda import network
from meltline_models.cuda.batching import RowBatcher
from meltline_models.cuda.float_graph import replace_integer_operators
from meltline_models.cuda.integer_graph import split_integer_graph
from meltline_models.cuda.network import CudaNetwork
from meltline_models.cuda.provider_selection import ProviderSelector
from meltline_models.onnx_session import load_session
from meltline_models.runtime import create_session, run_session
from tests.helpers.mock_cuda import CPU_PROVIDER, CUDA_PROVIDER, install_mock_cuda
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.polling import wait_until

SHIPPED_DIRECTORY = REPOSITORY_ROOT / "models_onnx" / "meltline_models" / "shipped"
QUICK_PATH = SHIPPED_DIRECTORY / "icecore-sim" / "quick.onnx"


def create_crops(count):
    random = np.random.default_rng(0)
    return CropBuffer.from_images([random.integers(0, 255, random.integers(8, 70, 2), np.uint8) for _ in range(count)])


def create_inputs(row_count, view_shape=(1, 48, 64)):
    view = np.random.default_rng(0).integers(0, 255, (row_count, *view_shape), np.uint8)
    return {"view": view, "log_span_px": np.full((row_count, 2), 4, np.float32)}


def write_float_network(path, extra_output=""):
    """Write a convolution and a dense layer. `extra_output` declares one of its tensors as a further output."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 17]>
        classify (float[rows, 1, height, width] image) => (float[rows, 3] logits {extra_output}) {{
            features = Conv <strides = [2, 2]> (image, kernel)
            pooled = GlobalMaxPool(features)
            embedding = Flatten(pooled)
            logits = MatMul(embedding, weights)
            total = ReduceSum <keepdims = 0> (logits)
        }}
    """)
    random = np.random.default_rng(0)
    for name, shape in (("kernel", (4, 1, 3, 3)), ("weights", (4, 3))):
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    onnx.save(model, path)
    return path


def create_images(row_count, side_px=8):
    return {"image": np.random.default_rng(0).random((row_count, 1, side_px, side_px), np.float32)}


def compute_cosine(first, second):
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.mark.parametrize("model_name", ["icecore-general", "flowcam-general", "icecore-sim"])
def test_shipped_classifier_gives_identical_predictions_on_cuda(monkeypatch, model_name):
    model = ClassifierModel.open(model_name)
    crops = create_crops(70)
    expected = Classifier(model, "cpu")(crops)
    input_shapes = install_mock_cuda(monkeypatch.setattr)
    classifier = Classifier(model, "cuda")
    input_shapes.clear()
    predictions = classifier(crops)
    assert classifier.provider == CUDA_PROVIDER
    assert input_shapes
    assert {shape[0] for shape in input_shapes} <= {2, 8, 32}
    for name in ("probabilities", "embeddings", "novelty"):
        np.testing.assert_array_equal(getattr(predictions, name), getattr(expected, name))


def test_auto_device_keeps_small_network_on_cpu_if_gpu_outputs_differ(monkeypatch):
    inputs = create_inputs(20)
    expected = load_session(QUICK_PATH, "cpu", 1).run_rows(["logits"], inputs)
    install_mock_cuda(monkeypatch.setattr, "inexact")
    assert not CudaNetwork(QUICK_PATH).is_exact
    outputs = load_session(QUICK_PATH, "auto", 1).run_rows(["logits"], inputs)
    np.testing.assert_array_equal(outputs["logits"], expected["logits"])


def test_auto_device_does_not_start_cuda_for_little_work(monkeypatch):
    input_shapes = install_mock_cuda(monkeypatch.setattr)
    monkeypatch.setattr("meltline_models.onnx_session._CPU_TIME_BEFORE_LOCAL_CUDA_S", 60)
    load_session(QUICK_PATH, "auto", 1).run_rows(["logits"], create_inputs(20))
    assert input_shapes == []


def test_file_replaced_before_cuda_starts_does_not_change_outputs(monkeypatch, tmp_path, caplog):
    path = shutil.copy(QUICK_PATH, tmp_path / "quick.onnx")
    inputs = create_inputs(20)
    expected = load_session(path, "cpu", 1).run_rows(["embedding"], inputs)
    install_mock_cuda(monkeypatch.setattr)
    session = load_session(path, "auto", 1)
    shutil.copy(QUICK_PATH.with_name("careful.onnx"), path)
    np.testing.assert_array_equal(session.run_rows(["embedding"], inputs)["embedding"], expected["embedding"])
    assert "was replaced while it was in use" in caplog.text


def test_float_network_has_one_batch_size(monkeypatch, tmp_path):
    input_shapes = install_mock_cuda(monkeypatch.setattr)
    session = load_session(write_float_network(tmp_path / "float.onnx"), "cuda", 1)
    for row_count in (1, 5, 33):
        assert len(session.run_rows(["logits"], create_images(row_count))["logits"]) == row_count
    assert [shape[0] for shape in input_shapes] == [32] * 4


def test_many_input_shapes_create_a_bounded_number_of_sessions(monkeypatch, tmp_path):
    install_mock_cuda(monkeypatch.setattr)
    providers = []

    def record_session(model, provider):
        providers.append(provider)
        return create_session(model, provider)

    monkeypatch.setattr(network, "create_session", record_session)
    cuda_network = CudaNetwork(write_float_network(tmp_path / "float.onnx"))
    for side_px in range(8, 28):
        assert cuda_network.run(create_images(1, side_px), can_batch=False)["logits"].shape == (1, 3)
    assert providers == [CUDA_PROVIDER] * 6


def test_output_without_rows_makes_cpu_take_over(monkeypatch, tmp_path):
    path = write_float_network(tmp_path / "float.onnx", ", float total")
    expected = load_session(path, "cpu", 1).run_rows(["logits"], create_images(5))
    install_mock_cuda(monkeypatch.setattr)
    monkeypatch.setattr("meltline_models.onnx_session._MAX_SMALL_NETWORK_BYTES", 0)
    session = load_session(path, "auto", 1)
    np.testing.assert_array_equal(session.run_rows(["logits"], create_images(5))["logits"], expected["logits"])
    assert session.provider == CPU_PROVIDER


def test_dynamically_quantised_convolution_runs_on_cuda(monkeypatch, tmp_path):
    float_path = write_float_network(tmp_path / "float.onnx")
    quantize_dynamic(float_path, tmp_path / "dynamic.onnx")
    assert "ConvInteger" in {node.op_type for node in onnx.load(tmp_path / "dynamic.onnx").graph.node}
    expected = load_session(float_path, "cpu", 1).run_rows(["logits"], create_images(5))
    install_mock_cuda(monkeypatch.setattr)
    outputs = load_session(tmp_path / "dynamic.onnx", "cuda", 1).run_rows(["logits"], create_images(5))
    np.testing.assert_allclose(outputs["logits"], expected["logits"], atol=0.1)


def test_branched_network_has_no_integer_graph():
    assert split_integer_graph(onnx.load(SHIPPED_DIRECTORY / "pollen-detector" / "general.onnx")) is None


@pytest.mark.parametrize(
    ("path", "view_shape"),
    [(QUICK_PATH, (1, 48, 64)), (SHIPPED_DIRECTORY / "slide-encoder" / "network.onnx", (3, 168, 168))],
    ids=["static", "dynamic"],
)
def test_float_graph_has_only_operators_that_cuda_runs(path, view_shape):
    model = onnx.load(path)
    replace_integer_operators(model)
    constant_names = {tensor.name for tensor in model.graph.initializer}
    assert not {"MatMulInteger", "DynamicQuantizeLinear"} & {node.op_type for node in model.graph.node}
    assert not any(node.op_type == "DequantizeLinear" and node.input[0] in constant_names for node in model.graph.node)
    inputs = create_inputs(1, view_shape)
    expected = run_session(create_session(path, CPU_PROVIDER), inputs)["embedding"]
    actual = run_session(create_session(model.SerializeToString(), CPU_PROVIDER), inputs)["embedding"]
    assert compute_cosine(actual, expected) > 0.99


def test_waiting_callers_share_one_padded_batch():
    batch_sizes = []
    can_finish = threading.Event()

    def run_batch(inputs):
        batch_sizes.append(len(inputs["x"]))
        can_finish.wait()
        return {"y": 2 * inputs["x"]}

    batcher = RowBatcher(run_batch, [4, 16])
    inputs = [100 * index + np.arange(3) for index in range(7)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        futures = []
        for index, values in enumerate(inputs):
            futures.append(pool.submit(batcher.run, {"x": values}))
            wait_until(
                lambda index=index: (
                    len(batch_sizes) + len(batcher._requests) == index + 1 and len(batch_sizes) == min(index + 1, 2)
                )
            )
        can_finish.set()
        assert [future.result()["y"].tolist() for future in futures] == [(2 * values).tolist() for values in inputs]
    assert batch_sizes == [4, 4, 16]


def test_request_larger_than_largest_batch_is_split():
    batcher = RowBatcher(lambda inputs: {"y": inputs["x"] + len(inputs["x"])}, [4, 16])
    assert batcher.run({"x": np.zeros(35, int)})["y"].tolist() == [16] * 32 + [4] * 3


def test_selector_takes_faster_provider_for_each_size_and_retries_slower():
    selector = ProviderSelector()
    providers_by_row_count = {3: [], 500: []}
    for _ in range(130):
        for row_count, providers in providers_by_row_count.items():
            providers.append(selector.select_provider(row_count))
            duration_s = 1e-3 if providers[-1] == CUDA_PROVIDER else row_count * 1e-4
            selector.record_call(providers[-1], row_count, duration_s)
    assert providers_by_row_count[3].count(CUDA_PROVIDER) == 3
    assert providers_by_row_count[500].count(CPU_PROVIDER) == 3
