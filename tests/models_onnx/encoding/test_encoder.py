"""Embedding crops with the shipped encoders. No test depends on their weights."""

import json
import shutil

import cv2
import numpy as np
import pytest
from pydantic import ValidationError

from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import ModelError
from meltline_imaging.preprocessing.aligned import align_crops, orient_crops
from meltline_imaging.preprocessing.descriptors import DESCRIPTOR_NAMES, compute_crop_descriptors
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.manifest import DESCRIPTOR_COUNT, EncoderModel, EncoderSpec
from meltline_models.encoding.preprocessing import build_tier_inputs
from meltline_models.encoding.selection import PARTICLE_ENCODER, SLIDE_ENCODER, select_encoder
from meltline_models.model_set import ModelSet, describe_model, open_model
from meltline_models.onnx_session import load_session

pytestmark = pytest.mark.unit

EMPTY_CROP = np.empty((0, 0), np.uint8)
parametrize_encoders = pytest.mark.parametrize("name", [PARTICLE_ENCODER, SLIDE_ENCODER])


def draw_ellipse(length_px, padding_px=5, colour=(60, 60, 60), background=(200, 200, 200)):
    side_px = length_px + 2 * padding_px
    image = np.full((side_px, side_px, 3), background, np.uint8)
    return cv2.ellipse(image, (side_px // 2, side_px // 2), (length_px // 2, length_px // 4), 30, 0, 360, colour, -1)


def load_encoder(name):
    model = EncoderModel.open(name)
    return Encoder(model.directory, model.spec, "cpu")


def get_descriptors(image):
    (values,) = compute_crop_descriptors(orient_crops(CropBuffer.from_images([image])))
    return dict(zip(DESCRIPTOR_NAMES, values.tolist(), strict=True))


@parametrize_encoders
def test_embeddings_do_not_depend_on_batch(name):
    encoder = load_encoder(name)
    images = [draw_ellipse(90), EMPTY_CROP, draw_ellipse(8), draw_ellipse(30)[:, :, 0], np.zeros((1, 1), np.uint8)]
    embeddings = encoder(CropBuffer.from_images(images))
    assert embeddings.dtype == np.int8
    assert embeddings.shape == (len(images), encoder.spec.dimensions)
    assert embeddings.any(axis=1).tolist() == [True, False, True, True, True]
    assert (embeddings == np.concatenate([encoder(CropBuffer.from_images([image])) for image in images])).all()
    assert encoder(CropBuffer.from_images([])).shape == (0, encoder.spec.dimensions)


def test_many_crops_keep_their_order():
    encoder = load_encoder(PARTICLE_ENCODER)
    images = [draw_ellipse(length_px) for length_px in (6, 8, 10, 12, 30, 60)]
    expected = encoder(CropBuffer.from_images(images))
    indices = np.random.default_rng(0).choice(len(images), 6000, p=[0.24] * 4 + [0.02] * 2)
    assert (encoder(CropBuffer.from_images([images[index] for index in indices])) == expected[indices]).all()


def test_embedding_is_the_network_output_followed_by_the_descriptors():
    model = EncoderModel.open(PARTICLE_ENCODER)
    crops = CropBuffer.from_images([draw_ellipse(200, colour=(120, 60, 40))])
    tier = model.spec.tiers[-1]
    views, log_span_px = align_crops(crops, tier.height_px, tier.width_px)
    session = load_session(model.directory / tier.file, "cpu", 1)
    (output,) = session.run(["embedding"], {"view": views, "log_span_px": log_span_px})
    steps = np.hstack([output, compute_crop_descriptors(orient_crops(crops))]) / model.spec.quantisation_step
    assert len(DESCRIPTOR_NAMES) == DESCRIPTOR_COUNT
    assert np.allclose(load_encoder(PARTICLE_ENCODER)(crops), steps.clip(-127, 127), atol=0.501)


def test_tier_follows_particle_length_and_ignores_padding():
    images = [draw_ellipse(80), draw_ellipse(10, padding_px=40), EMPTY_CROP, draw_ellipse(30), draw_ellipse(10)]
    crops = CropBuffer.from_images(images)
    view_shapes = [(16, 24), (32, 48), (64, 96)]
    tier_inputs = build_tier_inputs(orient_crops(crops), [26, 48], view_shapes)
    assert [inputs.rows.tolist() for inputs in tier_inputs] == [[1, 4], [3], [0]]
    for inputs, view_shape in zip(tier_inputs, view_shapes, strict=True):
        expected_views, expected_log_span_px = align_crops(crops.select_rows(inputs.rows), *view_shape)
        assert (inputs.views == expected_views).all()
        assert (inputs.log_span_px == expected_log_span_px).all()


def test_colour_contrasts_describe_the_particle_and_not_the_lamp():
    red = get_descriptors(draw_ellipse(40, colour=(150, 60, 60)))
    assert red["red_contrast"] > 2
    assert red["blue_contrast"] == pytest.approx(0, abs=0.01)
    under_yellow_lamp = get_descriptors(draw_ellipse(40, colour=(100, 90, 60), background=(200, 180, 120)))
    assert under_yellow_lamp["red_contrast"] == pytest.approx(0, abs=0.3)
    assert under_yellow_lamp["blue_contrast"] == pytest.approx(0, abs=0.3)


def test_grey_crop_has_the_descriptors_of_its_rgb_copy():
    image = draw_ellipse(40)
    assert get_descriptors(image[:, :, 0]) == pytest.approx(get_descriptors(image))


def test_descriptors_follow_size_and_contrast():
    small = get_descriptors(draw_ellipse(20, colour=(150, 150, 150)))
    large = get_descriptors(draw_ellipse(60, colour=(20, 20, 20)))
    assert all(small[name] < large[name] for name in ("log_length", "log_breadth", "log_area"))
    assert all(small[name] > large[name] for name in ("mean_contrast", "min_contrast"))


@pytest.mark.parametrize(
    ("image", "options", "expected_name"),
    [
        (draw_ellipse(100), {}, SLIDE_ENCODER),
        (draw_ellipse(100), {"features": np.full((1, 34), np.nan)}, SLIDE_ENCODER),
        (draw_ellipse(100), {"features": np.ones((1, 34))}, PARTICLE_ENCODER),
        (draw_ellipse(100), {"is_slide": False}, PARTICLE_ENCODER),
        (draw_ellipse(100)[:, :, 0], {}, PARTICLE_ENCODER),
        (draw_ellipse(20), {}, PARTICLE_ENCODER),
        (draw_ellipse(20)[:, :, 0], {"is_slide": True}, SLIDE_ENCODER),
        (EMPTY_CROP, {}, PARTICLE_ENCODER),
    ],
)
def test_encoder_selection(image, options, expected_name):
    assert select_encoder(CropBuffer.from_images([image]), **options).spec.name == expected_name


@pytest.mark.parametrize("limits_px", [[26], [None, None], [48, 26, None], [26, 26, None]])
def test_invalid_tier_limits_are_refused(limits_px):
    fields = EncoderModel.open(PARTICLE_ENCODER).spec.model_dump()
    fields["tiers"] = [fields["tiers"][0] | {"max_length_px": limit_px} for limit_px in limits_px]
    with pytest.raises(ValidationError, match="max_length_px must increase"):
        EncoderSpec.model_validate(fields)


def test_hash_covers_the_quantisation_step_but_not_the_name():
    spec = EncoderModel.open(PARTICLE_ENCODER).spec
    assert spec.model_copy(update={"name": "other"}).sha256 == spec.sha256
    assert spec.model_copy(update={"quantisation_step": 7.0}).sha256 != spec.sha256


def test_network_that_does_not_match_the_manifest_is_refused(tmp_path):
    directory = shutil.copytree(EncoderModel.open(PARTICLE_ENCODER).directory, tmp_path / "encoder")
    fields = json.loads((directory / "manifest.json").read_text())
    fields["encoder"]["dimensions"] += 1
    (directory / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match="does not match the manifest"):
        load_encoder(directory)


@parametrize_encoders
def test_encoder_is_described_but_cannot_label_a_run(name):
    assert describe_model(open_model(name).manifest)[0].startswith(f"{name}: an encoder")
    with pytest.raises(ModelError, match="is an encoder, which has no classes"):
        ModelSet.open([name])
    with pytest.raises(ModelError, match="is an encoder, which has no classes"):
        ClassifierModel.open(name)
