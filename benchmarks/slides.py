"""Score the detection, outlines and counts of pollen grains: `python -m benchmarks.slides ROW...`."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import psutil

import meltline
from benchmarks import inputs, slide_inputs
from benchmarks.slide_inputs import run_cached_command
from meltline.training_data.annotations import read_annotated_fields
from meltline_core.geometry import Rect, compute_box_diameters
from meltline_core.schema.slides import FocalStack
from meltline_core.settings.pipeline import Settings
from meltline_core.types import ignore_progress
from meltline_imaging.focal_planes import compute_crop_rect, find_sharpest_index, rescale_image
from meltline_imaging.grain_segmentation import segment_grain
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.detector import Detector
from meltline_models.detection.evaluation import MATCH_IOU, DetectionRun, DetectorEvaluation
from meltline_models.detection.manifest import DetectorModel, OutlinerModel
from meltline_models.detection.sam_outliner import SamOutliner, dilate_mask
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from meltline_simulators.slides.specimen import SlidePreparation
from tests.helpers.commands import MELTLINE_COMMAND

_SHIPPED_DETECTOR = "pollen-detector"
_SMALL_GRAIN_UM = 20
_NTNU_GRAIN_PX = 68
_POLLEN13K_GRAIN_PX = 50
_POLLEN13K_CENTRE_PX = 42


def _run_detector(model: DetectorModel, fields: list[AnnotatedField], grain_px: float | None = None) -> DetectionRun:
    return DetectionRun.from_fields(Detector(model, thread_count=0), fields, grain_px)


def _print_score(
    title: str, model_location: Path | str, fields: list[AnnotatedField], grain_px: float | None = None
) -> DetectorEvaluation:
    model = DetectorModel.open(model_location)
    result = _run_detector(model, fields, grain_px).compute_evaluation(model.manifest.threshold)
    counts = f"detects {result.found} of {result.grains} among {result.detections}"
    print(f"{title}: AP {result.map:.3f} at IoU 0.3, {result.map_50:.3f} at 0.5; {counts}", flush=True)
    return result


def _read_real_fields() -> list[AnnotatedField]:
    settings = Settings().with_overrides(instrument={"um_per_px": slide_inputs.UM_PER_PX})
    return read_annotated_fields(slide_inputs.copy_real_fields(), settings)


def _read_test_fields() -> list[AnnotatedField]:
    return read_annotated_fields(slide_inputs.create_test_fields(), Settings())


def score_real_fields() -> None:
    """Score the shipped detector on three real annotated fields."""
    _print_score("Three real fields", _SHIPPED_DETECTOR, _read_real_fields())


def score_ntnu_fields() -> None:
    """Score the shipped detector on NTNU's unstained fields, which have no pixel size."""
    fields = read_annotated_fields(slide_inputs.SLIDE_DATA_DIRECTORY / "ntnu-airborne", Settings())
    _print_score(f"{len(fields)} fields of NTNU", _SHIPPED_DETECTOR, fields, _NTNU_GRAIN_PX)


def score_maize_detector() -> None:
    """Train a detector on real maize images, and print its held-out scores."""
    data_directory = slide_inputs.SLIDE_DATA_DIRECTORY / "maize-germination-yolo"
    model = DetectorModel.open(run_cached_command("maize", "train", "detector", data_directory, "-o"))
    print("Real maize images that were left out:", model.manifest.scores)


def compare_with_feng() -> None:
    """Score the shipped detector, and Feng et al.'s network after training on 4,000 simulated fields."""
    options = ("--network", "feng", "--steps", 1200, "--working-um-per-px", 0.75, "-o")
    feng_directory = run_cached_command("feng", "train", "detector", slide_inputs.create_training_fields(), *options)
    for name, fields in (("simulated", _read_test_fields()), ("real", _read_real_fields())):
        for model_location in (_SHIPPED_DETECTOR, feng_directory):
            _print_score(f"{Path(model_location).name} on {name} fields", model_location, fields)


@dataclass(frozen=True)
class _SinglePlaneStack:
    stack: FocalStack
    plane: int
    plane_count = 1

    def read_region(self, _: int, rect: Rect) -> np.ndarray:
        return self.stack.read_region(self.plane, rect)


def _select_best_plane(field: AnnotatedField) -> AnnotatedField:
    """Return `field` reduced to the plane in which most true grains are sharpest, as in Gallardo et al."""
    stack = field.open_stack()
    rects = [compute_crop_rect(box) for box in field.annotations.boxes]
    planes = [
        find_sharpest_index([stack.read_region(plane, rect) for plane in range(stack.plane_count)]) for rect in rects
    ]
    return replace(field, open_stack=partial(_SinglePlaneStack, stack, int(np.bincount(planes, minlength=1).argmax())))


def compare_stacks_with_planes() -> None:
    """Score two detectors on complete focal stacks, and on the best plane of each."""
    deep_fields = [field for field in _read_test_fields() if field.open_stack().plane_count >= 7]
    train_directory = run_cached_command("taxa-3", "simulate", "fields", "--no-varied", "--count", 160, "--seed", 3)
    test_directory = run_cached_command("taxa-4", "simulate", "fields", "--no-varied", "--count", 30, "--seed", 4)
    options = ("--network", "multifocal", "--steps", 500, "-o")
    multifocal_directory = run_cached_command("multifocal", "train", "detector", train_directory, *options)
    for model_location, stack_fields in (
        (_SHIPPED_DETECTOR, deep_fields),
        (multifocal_directory, read_annotated_fields(test_directory, Settings())),
    ):
        plane_fields = [_select_best_plane(field) for field in stack_fields]
        for title, fields in (("stacks", stack_fields), ("best planes", plane_fields)):
            result = _print_score(f"{Path(model_location).name} on {len(fields)} {title}", model_location, fields)
            print("   ", result.outcomes)


def _compute_small_grain_fraction(fields: list[AnnotatedField]) -> float:
    diameters_um = np.concatenate(
        [compute_box_diameters(field.annotations.boxes) * field.um_per_px for field in fields]
    )
    return float((diameters_um < _SMALL_GRAIN_UM).sum() / max(len(diameters_um), 1))


def _describe_small_grain_recall(model: DetectorModel, fields: list[AnnotatedField]) -> str:
    detection_run = _run_detector(model, fields)
    diameters_um = np.concatenate(
        [
            compute_box_diameters(annotations.boxes) * field.um_per_px
            for annotations, field in zip(detection_run.ground_truth, fields, strict=True)
        ]
    )
    small_indices = np.flatnonzero(diameters_um < _SMALL_GRAIN_UM)
    scores, _, matched_indices = detection_run.collect_scored_detections(MATCH_IOU)
    recalls = []
    for target_precision in (0.9, 0.5, 0.2):
        if point := detection_run.find_operating_point(target_precision):
            recall = np.isin(small_indices, matched_indices[scores >= point.threshold]).mean()
            recalls.append(f"{recall:.3f} at {target_precision}")
    return f"AP {detection_run.compute_average_precision():.3f}; small-grain recall by precision: {', '.join(recalls)}"


def score_small_grain_expert() -> None:
    """Score the expert network, for the shipped detector and for one trained on as few small grains as Feng's."""
    from meltline_models.training.detectors.train import train_detector
    from meltline_models.training.detectors.training_config import DetectorTrainingConfig

    all_fields = read_annotated_fields(slide_inputs.create_training_fields(), Settings())
    skewed_fields = [field for field in all_fields if _compute_small_grain_fraction([field]) < 0.15]
    test_fields = _read_test_fields()
    for name, train_fields, step_count, parent in (
        ("shipped", all_fields, 0, DetectorModel.open(_SHIPPED_DETECTOR)),
        ("skewed", skewed_fields, 400, None),
    ):
        directory = inputs.WORK_DIRECTORY / "slides" / f"expert-{name}"
        if not directory.exists():
            config = DetectorTrainingConfig(None, step_count, True, 0.75, _SMALL_GRAIN_UM)
            train_detector(train_fields, directory, config, parent, ignore_progress)
        with_expert = DetectorModel.open(directory)
        without_expert = with_expert.with_manifest_fields(members=with_expert.manifest.members[:1])
        small_fraction = _compute_small_grain_fraction(train_fields)
        for title, model in (("alone", without_expert), ("with its expert", with_expert)):
            description = _describe_small_grain_recall(model, test_fields)
            print(f"The {name} detector ({small_fraction:.0%} small grains) {title}: {description}", flush=True)


def _detect_central_grain(detector: Detector, crop: np.ndarray) -> np.ndarray | None:
    """Return the best box that contains the centre of a Pollen13K crop, or None if none reaches the threshold."""
    factor = detector.manifest.scale.compute_scale_factor(None, _POLLEN13K_GRAIN_PX)
    detections = detector([rescale_image(crop, factor)]).transform_boxes(1 / factor, 0, 0)
    boxes = detections.boxes
    is_central = ((boxes[:, :2] < _POLLEN13K_CENTRE_PX) & (boxes[:, 2:] > _POLLEN13K_CENTRE_PX)).all(axis=1)
    central_scores = detections.scores[is_central]
    if not len(central_scores) or central_scores.max() < detector.manifest.threshold:
        return None
    return boxes[is_central][central_scores.argmax()]


def score_outlines() -> None:
    """Score the outlines drawn inside the shipped detector's boxes against the masks of Pollen13K."""
    detector = Detector(DetectorModel.open(_SHIPPED_DETECTOR), thread_count=0)
    sam_outliner = SamOutliner(OutlinerModel.open(run_cached_command("sam2", "models", "sam2", "-o")), thread_count=0)
    ious_by_method = defaultdict(list)
    durations_s_by_method = defaultdict(list)
    paths = sorted(slide_inputs.SLIDE_DATA_DIRECTORY.glob("pollen13k/[123]/train_OBJ/*"))
    for path in paths:
        crop = cv2.imread(str(path))[..., ::-1].copy()
        true_mask = cv2.imread(str(path).replace("OBJ", "MASK"), cv2.IMREAD_GRAYSCALE) > 127
        box = _detect_central_grain(detector, crop)
        if box is None:
            continue
        for method, compute_mask in (("classical", segment_grain), ("SAM 2", sam_outliner)):
            start_s = time.perf_counter()
            mask = compute_mask(crop, box)
            durations_s_by_method[method].append(time.perf_counter() - start_s)
            if mask is None:
                mask = segment_grain(crop, box)
            for title, is_inside in ((method, mask > 0), (f"{method}, dilated", dilate_mask(mask) > 0)):
                ious_by_method[title].append((is_inside & true_mask).sum() / (is_inside | true_mask).sum())
    print(f"The detector finds {len(ious_by_method['classical'])} of {len(paths)} real grains")
    for method, ious in ious_by_method.items():
        description = f"{method}: mean IoU {np.mean(ious):.3f}, median {np.median(ious):.3f}"
        if method in durations_s_by_method:
            description += f", {1000 * np.median(durations_s_by_method[method]):.1f} ms a grain"
        print(description)


def score_pollen_counts() -> None:
    """Compare the percentages and the concentration of a simulated slide with its ground truth."""
    simulate_options = ("--um-per-px", 0.45, "--per-class", 200, "--seed", 1)
    grain_directory = run_cached_command("grains", "simulate", "grains", *simulate_options)
    train_options = ("--network", "fast", "--no-teacher", "--epochs", 20, "--um-per-px", 0.45, "-o")
    classifier_directory = run_cached_command("taxa", "train", "classifier", grain_directory, *train_options)
    directory = inputs.WORK_DIRECTORY / "slides" / "counted"
    if not directory.exists():
        simulate_slide(directory, (8192, 5120), "ndpi", SimulatedScanner(0.45, 5, 5), SlidePreparation(), seed=21)
    models = [_SHIPPED_DETECTOR, classifier_directory]
    run = meltline.process(
        directory, inputs.prepare_output_path(), model=models, sample_sheet=directory / "samples.csv"
    )
    pollen = run.summary()["pollen"]
    truth = json.loads((directory / "truth.json").read_text())
    true_classes = [line.split("\t")[0] for line in (directory / "truth.tsv").read_text().splitlines()[1:]]
    for name, taxon in pollen["taxa"].items():
        low, high = taxon["percent_interval"]
        description = f"{taxon['percent']:.1f} % ({low:.1f} to {high:.1f}), truly {truth['percent'][name]:.1f}"
        print(f"{name}: {taxon['count']} of {true_classes.count(name)} drawn; {description}")
    print(f"{pollen['markers']} markers of {true_classes.count('Lycopodium')} drawn")
    low, high = pollen["concentration_interval_per_cm3"]
    measured = f"{pollen['concentration_per_cm3']:,.0f} per cm³ ({low:,.0f} to {high:,.0f})"
    print(f"{measured}, truly {truth['concentration_per_cm3']:,.0f}")


def _monitor_process(process: psutil.Popen, output_path: Path, kill_halfway: bool) -> int:
    """Wait for `process` to end, and return the peak memory of it and its children in bytes."""
    start_s = time.monotonic()
    peak_bytes = 0
    while process.poll() is None:
        time.sleep(0.5)
        try:
            members = [process, *process.children()]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in members))
        except psutil.Error:
            continue
        is_check_due = round(time.monotonic() - start_s) % 4 == 0
        if kill_halfway and is_check_due and output_path.exists():
            items = meltline.open_run(output_path).summary()["items"]
            if items["committed"] > items["pending"]:
                for member in members:
                    member.kill()
    return peak_bytes


def measure_large_slide() -> None:
    """Process a slide of nine planes and 40,000 px square, killing the run halfway and resuming it."""
    output_path = inputs.prepare_output_path()
    slide_directory = slide_inputs.create_ome_tiff_slide(40_000)
    command = [*MELTLINE_COMMAND, "process", slide_directory, "-o", output_path, "--model", _SHIPPED_DETECTOR]
    for title, kill_halfway in (("Until the kill", True), ("Resumed", False)):
        start_s = time.monotonic()
        peak_bytes = _monitor_process(psutil.Popen(command, stdout=subprocess.DEVNULL), output_path, kill_halfway)
        summary = meltline.open_run(output_path).summary()
        usage = f"{time.monotonic() - start_s:.0f} s, {peak_bytes / 1e6:,.0f} MB in all processes"
        print(f"{title}: {usage}; {summary['items']}; {summary['particles']:,} grains", flush=True)
    print(summary["samples"][0]["slide"], f"{output_path.stat().st_size / summary['particles'] / 1000:.0f} kB a grain")


ROWS = {
    "real": score_real_fields,
    "ntnu": score_ntnu_fields,
    "maize": score_maize_detector,
    "rival": compare_with_feng,
    "planes": compare_stacks_with_planes,
    "expert": score_small_grain_expert,
    "outlines": score_outlines,
    "counts": score_pollen_counts,
    "large": measure_large_slide,
}

if __name__ == "__main__":
    for row_name in sys.argv[1:] or ROWS:
        ROWS[row_name]()
