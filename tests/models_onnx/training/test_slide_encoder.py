"""Converting DINOv2-small into the slide encoder. The backbone has random weights, so nothing is downloaded."""

import numpy as np
import pytest

from meltline_core.crop_buffer import CropBuffer
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.manifest import EncoderModel
from meltline_models.model_directory import TrainingDataInfo
from meltline_models.onnx_session import load_session

torch = pytest.importorskip("torch", reason="training needs the 'train' extra")

from meltline_models.training.backbones import create_backbone  # noqa: E402
from meltline_models.training.slide_encoder.build import build_slide_encoder  # noqa: E402
from meltline_models.training.slide_encoder.network import build_slide_network  # noqa: E402
from meltline_models.training.slide_encoder.whitening import fit_pose_whitening  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    model = create_backbone("vit_small_patch14_dinov2", pretrained=False, img_size=168, init_values=0.5).eval()
    return model.requires_grad_(False)


def get_weights(backbone):
    return {name: values.numpy() for name, values in backbone.state_dict().items()}


def create_images(image_count):
    blocks = np.random.default_rng(0).integers(0, 256, (image_count, 3, 3, 3), np.uint8)
    return blocks.repeat(56, axis=1).repeat(56, axis=2)


def test_class_token_matches_pytorch(backbone, tmp_path):
    path = tmp_path / "network.onnx"
    path.write_bytes(build_slide_network(get_weights(backbone), None))
    view = np.ascontiguousarray(create_images(1).transpose(0, 3, 1, 2))
    (output,) = load_session(path, "cpu", 1).run(None, {"view": view, "log_span_px": np.zeros((1, 2), np.float32)})

    mean, deviation = (torch.tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    levels = (torch.from_numpy(view) / 255 - mean) / deviation
    ((_, prefix_tokens),) = backbone.get_intermediate_layers(levels, [10], return_prefix_tokens=True, norm=True)
    assert np.corrcoef(output[0, -384:], prefix_tokens[0, 0].numpy())[0, 1] > 0.995


def test_built_directory_is_an_encoder(backbone, tmp_path):
    images = list(create_images(4))
    training_data = TrainingDataInfo(credit="random blocks", licence="none", simulated=True, images=len(images))
    build_slide_encoder(get_weights(backbone), images, training_data, tmp_path / "encoder")
    model = EncoderModel.open(tmp_path / "encoder")
    embeddings = Encoder(model.directory, model.spec, "cpu")(CropBuffer.from_images(images))
    assert len(np.unique(embeddings[:, : model.spec.network_dimensions], axis=0)) == len(images)


def test_whitening_attenuates_only_the_direction_that_varies_with_pose():
    rng = np.random.default_rng(0)
    features = np.repeat(rng.normal(size=(200, 1, 20)), 3, axis=1)
    features[:, :, 7] = rng.normal(size=(200, 3))
    whitening = fit_pose_whitening(features, rank=5, shrinkage=2.5)
    assert abs(whitening.directions[7, -1]) == pytest.approx(1)
    assert whitening.attenuations == pytest.approx([0, 0, 0, 0, 2 / 3], abs=1e-6)
