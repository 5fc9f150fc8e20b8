"""Rounding a convolution's weights with error feedback, before it is quantised."""

import numpy as np
import pytest

from meltline_models.onnx_session import load_session

torch = pytest.importorskip("torch", reason="training needs the 'train' extra")


def test_rounded_weights_survive_quantisation_and_beat_nearest_rounding(tmp_path):
    import onnx

    from meltline_models.training.export import export_and_verify, quantise_with_batches
    from meltline_models.training.weight_rounding import round_convolution_weights

    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(4, 8, 3, stride=2, padding=1)
    smooth_images = torch.nn.functional.interpolate(torch.rand(9, 4, 4, 4), scale_factor=8, mode="bilinear")
    test_batch, *batches = ({"stack": image[None].numpy()} for image in smooth_images)
    export_and_verify(convolution, batches[0], batches[1], ["maps"], {}, tmp_path / "float.onnx")
    round_convolution_weights(tmp_path / "float.onnx", batches, (), tmp_path / "rounded.onnx")
    quantise_with_batches(tmp_path / "rounded.onnx", batches, tmp_path / "int8.onnx")

    def read_constants(name):
        return {
            tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(tmp_path / name).graph.initializer
        }

    quantised = read_constants("int8.onnx")
    steps = quantised["weight_scale"].reshape(-1, 1, 1, 1)
    np.testing.assert_allclose(
        quantised["weight_quantized"] * steps, read_constants("rounded.onnx")["weight"], atol=1e-6
    )

    with torch.no_grad():
        expected = convolution(smooth_images[:1]).numpy()
        convolution.weight.copy_(torch.from_numpy(np.round(convolution.weight.numpy() / steps) * steps))
        nearest_error = np.abs(convolution(smooth_images[:1]).numpy() - expected).mean()
    (actual,) = load_session(tmp_path / "rounded.onnx", "cpu", 1).run(None, test_batch)
    assert np.abs(actual - expected).mean() < nearest_error / 2
