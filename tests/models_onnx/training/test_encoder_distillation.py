"""The distillation of the particle encoder, at a tiny size."""

import cv2
import numpy as np
import pytest

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import ignore_progress
from meltline_models.encoding.encoder import Encoder

pytest.importorskip("torch", reason="training needs the 'train' extra")

import torch

from meltline_models.training.distillation import (
    encoder_export,
    encoder_training,
)
from meltline_models.training.distillation.crop_augmentation import CropAugmenter
from meltline_models.training.distillation.feature_projection import FeatureProjection
from meltline_models.training.distillation.parallel_map import generate_chunks
from meltline_models.training.distillation.view_sampling import measure_lengths_px, mirror_randomly

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")


def draw_particle(label, length_px):
    """Return a dark disc for label 0, and a dark bar for label 1."""
    side_px = length_px + 12
    image = np.full((side_px, side_px), 200, np.uint8)
    semi_axes_px = (length_px // 2, max(length_px // (10 if label else 2), 1))
    return cv2.ellipse(image, (side_px // 2, side_px // 2), semi_axes_px, 0, 0, 360, 60, -1)


def test_augmenter_returns_a_grey_image_for_any_small_input():
    rng = np.random.default_rng(0)
    augment = CropAugmenter(rng)
    for index in range(500):
        image, clutter = (
            rng.integers(0, 256, (*rng.integers(1, 20, 2), *(3,) * (index % 2)), dtype=np.uint8) for _ in range(2)
        )
        variant = augment(image, rng.uniform(0.05, 1.5), clutter)
        assert variant.ndim == 2
        assert variant.dtype == np.uint8
        assert variant.size


def test_augmenter_scales_the_particle():
    augment = CropAugmenter(np.random.default_rng(0))
    variants = [augment(draw_particle(0, 100), 0.5) for _ in range(50)]
    alignment_margin_px = 7
    assert np.median(measure_lengths_px(variants)) - alignment_margin_px == pytest.approx(50, abs=4)


def test_generated_chunks_depend_on_the_seed_alone():
    def draw_number(rng):
        return rng.random()

    expected = [draw_number(rng) for rng in np.random.default_rng(3).spawn(5)]
    assert generate_chunks(draw_number, 5, 3, "drawing", ignore_progress) == expected


def test_mirroring_gives_all_four_orientations():
    torch.manual_seed(0)
    views = torch.tensor([[1, 2], [3, 4]]).expand(100, 1, 2, 2)
    orientations = {tuple(view.flatten().tolist()) for view in mirror_randomly(views)}
    assert orientations == {(1, 2, 3, 4), (2, 1, 4, 3), (3, 4, 1, 2), (4, 3, 2, 1)}


def test_projection_keeps_the_latent_factors():
    torch.manual_seed(0)
    factors = torch.randn(500, 2)
    features = factors @ torch.randn(2, 40) + 5 + 0.01 * torch.randn(500, 40)
    components = FeatureProjection.fit(features, 2)(features)
    centred_factors = factors - factors.mean(0)
    reconstruction = components @ torch.linalg.lstsq(components, centred_factors).solution
    assert torch.allclose(reconstruction, centred_factors, atol=0.05)
    assert float(components.std()) == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_distilled_encoder_separates_shapes_in_every_tier(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_training, "_BATCH_SIZE", 16)
    for module in (encoder_training, encoder_export):
        monkeypatch.setattr(module, "TEACHER_COMPONENT_COUNT", 4)
    labels = np.tile([0, 1], 4)
    images = [draw_particle(label, length_px) for label, length_px in zip(labels, range(40, 120, 10), strict=True)]
    training_set = encoder_training.EncoderTrainingSet(images, np.ones(len(images)), labels[:, None])

    view_sets = encoder_training.sample_tier_views(training_set, ignore_progress, budget_fraction=0.001)
    networks = encoder_training.train_tiers(training_set, view_sets, ignore_progress, budget_fraction=0.01)
    spec = encoder_export.export_encoder("shapes", networks, view_sets, tmp_path)

    encoder = Encoder(tmp_path, spec, "cpu")
    for length_px in (16, 34, 70):
        crops = [draw_particle(label, length_px + change_px) for label in (0, 1) for change_px in (0, 2)]
        disc, other_disc, bar, other_bar = encoder(CropBuffer.from_images(crops))[:, : spec.network_dimensions] * 1.0
        within_class_distance = max(np.linalg.norm(disc - other_disc), np.linalg.norm(bar - other_bar))
        assert within_class_distance < np.linalg.norm(disc - bar)
