"""Score focus stacking, 3D segmentation and the phytolith networks: `python -m benchmarks.phytoliths ROW...`."""

import os
import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks import inputs
from benchmarks.baselines import sorometry
from benchmarks.slide_inputs import run_cached_command
from meltline.training_data.annotations import read_annotated_fields
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.schema.slides import InMemoryStack
from meltline_core.settings.pipeline import Settings, SlideSettings
from meltline_imaging.focus_stacking import FocusStackResult
from meltline_imaging.segmentation_3d import Object3d, Segmentation3d
from meltline_models.classification.evaluation import evaluate_classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.detection.dataset import select_field_split
from meltline_models.detection.detector import Detector
from meltline_models.detection.evaluation import DetectionRun
from meltline_models.detection.manifest import DetectorModel
from meltline_simulators.phytoliths.optics import SimulatedMicroscope
from meltline_simulators.phytoliths.sectors import SimulatedSector

_MICROFOSSIL_DIRECTORY = inputs.FLOWCAM_DATA_DIRECTORY.parent / "microfossils"
_EMDS_MASK_PATTERN = "EMDS5-{class}-*-GTM.png"


@cache
def simulate_sector_scan(
    microscope: SimulatedMicroscope, side_px: int, plane_count: int, seed: int
) -> tuple[SimulatedSector, list[np.ndarray]]:
    """Return a random sector and its rendered planes."""
    rng = np.random.default_rng(seed)
    sector = SimulatedSector.generate_random(rng, microscope, side_px, plane_count)
    return sector, list(sector.render_planes(rng))


def stack_planes(planes: list[np.ndarray]) -> FocusStackResult:
    """Focus-stack `planes` on all cores."""
    height_px, width_px = planes[0].shape[:2]
    result = FocusStackResult.from_size(width_px, height_px)
    result.stack_planes(InMemoryStack(planes), os.process_cpu_count() or 1)
    return result


def segment_3d_objects(planes: list[np.ndarray], microscope: SimulatedMicroscope) -> list[Object3d]:
    """Focus-stack `planes`, and return every object with its crop, outline and point cloud."""
    plane_depths_um = np.arange(len(planes)) * microscope.z_step_um
    segmentation = Segmentation3d(stack_planes(planes), microscope.um_per_px, plane_depths_um, SlideSettings())
    return segmentation.extract_objects(range(len(segmentation.boxes)), os.process_cpu_count() or 1)


class _Agreement(NamedTuple):
    rms_error: float
    detail_correlation: float


def score_foraminifera() -> None:
    """Compare the orthoimages of real foraminifera with those that AutoMorph published."""
    data_directory = _MICROFOSSIL_DIRECTORY / "automorph-foram-zstacks"
    for directory in sorted((data_directory / "stripped").iterdir()):
        planes = [cv2.imread(str(path))[..., ::-1].copy() for path in sorted(directory.glob("*plane*.jpg"))]
        reference = cv2.imread(str(data_directory / "focused_unlabeled" / f"{directory.name}.tif"))[..., ::-1]
        result = _compare_images(stack_planes(planes).orthoimage, reference)
        baseline = _compare_images(sorometry.stack_planes(planes)[0], reference)
        plane_results = [_compare_images(plane, reference) for plane in planes]
        best_error = min(plane_result.rms_error for plane_result in plane_results)
        best_correlation = max(plane_result.detail_correlation for plane_result in plane_results)
        print(f"{directory.name}: meltline, the best plane, and the baseline")
        print(f"  rms error {result.rms_error:.2f}, {best_error:.2f}, {baseline.rms_error:.2f}")
        correlations = (result.detail_correlation, best_correlation, baseline.detail_correlation)
        print("  correlation of detail {:.3f}, {:.3f}, {:.3f}".format(*correlations))


def _compare_images(image: np.ndarray, reference: np.ndarray) -> _Agreement:
    grey = image.mean(axis=2)
    reference_grey = reference.mean(axis=2)
    details = [(pixels - cv2.GaussianBlur(pixels, (0, 0), 3)).ravel() for pixels in (grey, reference_grey)]
    return _Agreement(float(np.sqrt(np.mean((grey - reference_grey) ** 2))), float(np.corrcoef(*details)[0, 1]))


def score_segmentation() -> None:
    """Compare the objects of meltline and of the baseline on simulated sectors.

    A baseline object is matched if one of meltline's masks contains 90 % of its points.
    """
    paper_microscope = SimulatedMicroscope(0.091, 0.27)
    for microscope, side_px, plane_count, seed in (
        (SimulatedMicroscope(), 2560, 48, 7),
        (replace(SimulatedMicroscope(), noise_sigma=4), 2560, 48, 8),
        (paper_microscope, 2304, 120, 9),
    ):
        sector, planes = simulate_sector_scan.__wrapped__(microscope, side_px, plane_count, seed)
        objects = segment_3d_objects(planes, microscope)
        label_image = np.zeros(planes[0].shape[:2], int)
        for label, object_3d in enumerate(objects, 1):
            left, top, right, bottom = object_3d.rect
            label_image[top:bottom, left:right][object_3d.mask > 0] = label
        _, plane_indices, response = sorometry.stack_planes(planes)
        baseline_objects = sorometry.segment_objects(
            plane_indices, response, microscope.um_per_px, microscope.z_step_um
        )
        match_count = sum(
            np.bincount(label_image[*points], minlength=2)[1:].max() >= 0.9 * points.shape[1]
            for points in baseline_objects
        )
        centres_yx = [np.reshape(object_3d.rect, (2, 2)).mean(axis=0)[::-1] for object_3d in objects]
        once_count = _count_detected_once(sector, centres_yx)
        baseline_once_count = _count_detected_once(sector, [points.mean(axis=1) for points in baseline_objects])
        print(f"{microscope}: {match_count} of the baseline's {len(baseline_objects)} matched, among {len(objects)}")
        print(f"  of {len(sector.objects)} true objects, counted exactly once: {once_count} by meltline, ", end="")
        print(f"{baseline_once_count} by the baseline", flush=True)


def _count_detected_once(sector: SimulatedSector, centres_yx: list[np.ndarray]) -> int:
    true_centres_yx = np.array([(true_object.y_px, true_object.x_px) for true_object in sector.objects])
    nearest_indices = [np.linalg.norm(true_centres_yx - centre, axis=1).argmin() for centre in centres_yx]
    return int((np.bincount(nearest_indices, minlength=len(true_centres_yx)) == 1).sum())


def score_classifiers() -> None:
    """Train each morphotype network, and score it on simulated objects of another seed."""
    train_directory, test = (
        run_cached_command(f"morphotypes-{seed}", "simulate", "morphotypes", "--per-class", count, "--seed", seed)
        for seed, count in ((0, 120), (1, 60))
    )
    for network in ("cloud", "image", "fusion"):
        model = run_cached_command(
            network, "train", "classifier", train_directory, "--stage", "morphotype", "--network", network, "-o"
        )
        result = evaluate_classifier(ClassifierModel.open(model), read_labelled_dataset(test, stage="morphotype"))
        description = f"accuracy {result.accuracy:.1%}, macro F1 {result.macro_f1:.3f} on {result.images}"
        print(f"{network}: {description}; {result.crops_per_s:.0f} objects/s", flush=True)


def score_segmenter() -> None:
    """Train the segmenter with and without pretrained weights, and score it on real EMDS-5 images."""
    test = select_field_split(
        read_annotated_fields(_MICROFOSSIL_DIRECTORY / "emds5", Settings(), mask_pattern=_EMDS_MASK_PATTERN), "test"
    )
    for initialisation in ("pretrained", "no-pretrained"):
        options = ("--masks", _EMDS_MASK_PATTERN, "--steps", 600, f"--{initialisation}", "-o")
        model = DetectorModel.open(
            run_cached_command(
                f"unet-{initialisation}", "train", "segmenter", _MICROFOSSIL_DIRECTORY / "emds5", *options
            )
        )
        result = DetectionRun.from_fields(Detector(model, thread_count=0), test, None).compute_evaluation(
            model.manifest.threshold
        )
        *class_metrics, pooled = np.array(
            [(metrics.precision, metrics.recall, metrics.dice, metrics.jaccard) for metrics in result.pixels.values()]
        )
        counts = f"detects {result.found} of {result.grains} among {result.detections}"
        print(f"{initialisation}, {result.fields} images: {counts}")
        mean_metrics = np.mean(class_metrics, axis=0).round(3)
        print(f"  precision, recall, Dice, Jaccard: mean of {len(class_metrics)} classes {mean_metrics}")
        print(f"  any object {pooled.round(3)}", flush=True)


ROWS = {
    "forams": score_foraminifera,
    "objects": score_segmentation,
    "networks": score_classifiers,
    "segmenter": score_segmenter,
}

if __name__ == "__main__":
    for row_name in sys.argv[1:]:
        ROWS[row_name]()
