"""The fields that the recipe of `pollen-detector` composes, and its training loop."""

import numpy as np
import pytest

from meltline_core.types import ignore_progress
from meltline_models.detection.manifest import DetectorModel
from recipes.pollen import composition, real_objects
from recipes.pollen.cutouts import Cutout
from recipes.pollen.library import ObjectLibrary, list_drawn_sources, list_real_sources, load_source
from tests.helpers.real_data import SLIDE_DATA_DIRECTORY


@pytest.fixture(scope="module")
def library():
    sources = [load_source(spec, seed) for seed, spec in enumerate(list_drawn_sources(4))]
    return ObjectLibrary(sources, [np.zeros((300, 300), np.float32)])


@pytest.mark.parametrize("length_px", [14, 40, 110])
def test_box_of_pasted_cutout_encloses_its_pixels(length_px):
    mask = np.zeros((90, 120), bool)
    mask[10:50, 5:105] = True
    mask[50:70, 5:30] = True
    cutout = Cutout.from_density(mask.astype(np.float32), mask)
    rng = np.random.default_rng(0)
    for _ in range(10):
        layer = np.zeros((200, 200, 3), np.float32)
        box = composition._add_cutout(rng, layer, cutout, np.array([90.3, 110.6]), length_px, np.eye(3))
        rows, columns = np.nonzero(layer[..., 0] > 0.3)
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.6)


def test_fields_are_seeded_and_their_boxes_lie_inside(library):
    fields = [composition.compose_field(np.random.default_rng(seed), library) for seed in range(20)]
    assert np.array_equal(composition.compose_field(np.random.default_rng(3), library).view, fields[3].view)
    boxes = np.concatenate([field.boxes[field.target_scores > 0] for field in fields])
    assert len(boxes) > 40
    assert boxes.min() >= 0
    assert boxes.max() <= composition.FIELD_SIDE_PX
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    red_to_blue_ratios = [field.view[..., 0].mean() / field.view[..., 2].mean() for field in fields]
    assert min(red_to_blue_ratios) < 0.9
    assert max(red_to_blue_ratios) > 1.1


@pytest.mark.skipif(not (SLIDE_DATA_DIRECTORY / "bazenova-fossil-fields").is_dir(), reason="needs the real slides")
def test_every_real_source_of_grains_has_objects():
    data_directory = SLIDE_DATA_DIRECTORY.parent
    for spec in list_real_sources(data_directory):
        if spec.role in ("grain", "saccate"):
            assert len(spec.load_cutouts()) >= 10
    assert len(real_objects.read_diatom_backgrounds(data_directory)) == 29


@pytest.mark.slow
def test_augmentation_moves_boxes_with_pixels():
    torch = pytest.importorskip("torch", reason="training needs the 'train' extra")
    from recipes.pollen.training import _augment_batch, _Batch

    views = torch.zeros((1, 64, 64, 4), dtype=torch.uint8)
    views[0, 5:15, 20:50] = 255
    batch = _Batch(views, torch.tensor([[[20.0, 5, 50, 15]]]), torch.ones(1, 1))
    distinct_boxes = set()
    for step in range(8):
        augmented = _augment_batch(batch, step)
        rows, columns = np.nonzero(augmented.views[0, 0].numpy())
        assert augmented.boxes[0, 0].tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        distinct_boxes.add(tuple(augmented.boxes[0, 0].tolist()))
    assert len(distinct_boxes) == 8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_only_candidate_with_backbone_rate_changes_its_backbone(library, tmp_path):
    torch = pytest.importorskip("torch", reason="training needs the 'train' extra")
    from recipes.pollen.training import Candidate, TrainingPlan, train_candidates

    candidates = [Candidate(0, tmp_path / "frozen"), Candidate(1e-3, tmp_path / "tuned")]
    initial_directory = DetectorModel.open("pollen-detector").directory
    plan = TrainingPlan(worker_count=1, step_count=2, batch_size=2, initial_directory=initial_directory)
    assert train_candidates(library, candidates, plan, ignore_progress) == 2
    frozen, tuned = (torch.load(candidate.directory / "weights.pt") for candidate in candidates)
    initial = torch.load(initial_directory / "weights.pt")
    assert frozen["trunk.bn1.bias"].equal(initial["trunk.bn1.bias"])
    assert not frozen["head.bias"].equal(initial["head.bias"])
    assert not tuned["trunk.bn1.bias"].equal(initial["trunk.bn1.bias"])
