"""Imported paleopollen weights are decoded by the rules of the authors' tool.

paleopollen is Feng et al.'s pollen detector. Its network outputs a foreground map and a distance map, which are decoded
to one circle for each grain. A mock network passes drawn maps through unchanged.
"""

import numpy as np
import pytest

from meltline_core.schema.slides import WorkingScale
from meltline_models.detection import detector
from meltline_models.detection.manifest import DetectorManifest, DetectorModel, EnsembleMember
from meltline_models.model_directory import TrainingDataInfo

pytestmark = pytest.mark.unit


SIDE_PX = 1024
MANIFEST = DetectorManifest(
    name="imported",
    method="feng",
    decoder="paleopollen",
    scale=WorkingScale(um_per_px=None, grain_px=130),
    members=(EnsembleMember(file="general.onnx", sha256=""),),
    threshold=0.2,
    training_data=TrainingDataInfo(credit="", licence="", simulated=False, images=0),
    recipe="the network of Feng et al., from best.pth",
)


class MapSession:
    """A mock ONNX session that returns input channel 0 as the foreground map, and channel 1 as the distance map."""

    provider = "CPUExecutionProvider"

    def run(self, _, inputs):
        return inputs["stack"][:, :1], inputs["stack"][:, 1:2]


class EllipseStack:
    """A one-plane stack with both maps of `ellipses`, each (x, y, x_radius, y_radius, probability), in pixels."""

    plane_count = 1

    def __init__(self, ellipses):
        rows, columns = np.mgrid[:SIDE_PX, :SIDE_PX]
        self.image = np.zeros((SIDE_PX, SIDE_PX, 3), np.uint8)
        for x, y, x_radius, y_radius, probability in ellipses:
            radii = np.hypot((columns - x) / x_radius, (rows - y) / y_radius)
            self.image[radii <= 1, 0] = round(255 * probability)
            self.image[radii <= 1, 1] = np.round(255 * (1 - radii[radii <= 1]))

    def read_region(self, _, rect):
        return self.image[rect[1] : rect[3], rect[0] : rect[2]]


@pytest.fixture
def find_grains(monkeypatch, tmp_path):
    """Return a function that runs the detector on the ellipses in its arguments, and returns the `Detections`."""
    monkeypatch.setattr(detector, "load_session", lambda *_: MapSession())
    imported_detector = detector.Detector(DetectorModel(tmp_path, MANIFEST))
    extent = (0, 0, SIDE_PX, SIDE_PX)

    def detect_ellipses(*ellipses):
        tiled_detector = detector.TiledDetector(imported_detector, EllipseStack(ellipses), extent, scale_factor=1)
        return tiled_detector.detect_in_region(extent, threshold=0.2)

    return detect_ellipses


def test_radius_is_half_major_axis_and_score_is_mean_probability_in_circle(find_grains):
    detections = find_grains((512, 512, 100.5, 50.25, 0.8))
    assert detections.boxes.tolist() == [pytest.approx([412, 412, 612, 612])]
    assert detections.scores == pytest.approx([0.8 / 2], abs=0.01)


def test_faint_elongated_grain_scores_below_threshold(find_grains):
    detections = find_grains((200, 200, 90.5, 30, 0.4), (800, 800, 60.5, 60.5, 0.4))
    assert detections.boxes.tolist() == [pytest.approx([740, 740, 860, 860])]


def test_small_grain_gets_radius_of_largest_component_in_window(find_grains):
    detections = find_grains((400, 500, 50.5, 50.5, 1), (530, 500, 30, 30, 1))
    assert detections.boxes.tolist() == [pytest.approx([350, 450, 450, 550]), pytest.approx([480, 450, 580, 550])]
    assert detections.scores == pytest.approx([1, 0.36], abs=0.01)
