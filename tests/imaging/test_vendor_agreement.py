"""Tests that segmentation reproduces the vendor's masks and features on real FlowCam runs.

These runs have no raw frames, so each frame is rebuilt from its crops and the calibration image.
"""

import cv2
import numpy as np
import pandas as pd
import pytest

from meltline_calibration.particle_features import fill_missing_features
from meltline_core.schema.particle_columns import FEATURE_COLUMNS
from meltline_core.settings.pipeline import SegmentationSettings
from meltline_drivers.flowcam.ctx_file import read_ctx_file
from meltline_imaging.segment import segment_frame, to_particle_rows, to_vendor_grey
from tests.helpers.real_data import list_complete_real_runs
from tests.helpers.skip_markers import needs_real_flowcam_data

UNCONFIRMED_FEATURES = ("biovolume_cylinder_um3", "biovolume_spheroid_um3", "circle_fit", "symmetry")
"""The features that are not compared with the vendor's values."""
CONFIRMED_FEATURES = [column.name for column in FEATURE_COLUMNS if column.name not in UNCONFIRMED_FEATURES]


def rebuild_frame(background, run, rows):
    """Return a copy of `background` with the crop of each particle in `rows` at its position."""
    frame = background.copy()
    for row in rows.itertuples():
        region = frame[row.box_top_px :, row.box_left_px :]
        region[: row.box_height_px, : row.box_width_px] = to_vendor_grey(run.crop(row.particle_id))
    return frame


def encode_mask_pixels(mask, left, top):
    """Return a hashable key of the frame coordinates of the pixels in `mask`."""
    return (np.argwhere(mask) + np.array([top, left])).tobytes()


def iter_comparisons(run_directory, run):
    """Yield, for each of the vendor's particles, whether its mask and its features are reproduced."""
    context = read_ctx_file(next(run_directory.glob("*.ctx")))
    settings = SegmentationSettings(**context.segmentation)
    background = cv2.imread(str(run_directory / "cal_image_000001.tif"), cv2.IMREAD_GRAYSCALE)
    for _, rows in run.particles.groupby("frame"):
        result = segment_frame(rebuild_frame(background, run, rows), background, settings, context.um_per_px)
        particles = to_particle_rows(result.measurements)
        fill_missing_features(particles, context.um_per_px, settings.fringe_px)
        particle_by_pixels = {
            encode_mask_pixels(mask, *rectangle[:2]): particle
            for mask, rectangle, particle in zip(result.masks, result.crop_rectangles, particles, strict=True)
        }
        for row in rows.itertuples():
            vendor_pixels = encode_mask_pixels(run.mask(row.particle_id), row.box_left_px, row.box_top_px)
            particle = particle_by_pixels.get(vendor_pixels)
            has_equal_features = particle is not None and all(
                np.isclose(particle[name], getattr(row, name), rtol=2e-3, atol=1e-3) for name in CONFIRMED_FEATURES
            )
            yield {"run": run_directory.name[-40:], "mask": particle is not None, "features": has_equal_features}


@needs_real_flowcam_data
@pytest.mark.slow
def test_masks_and_thirty_features_match_vendor_values(record_run):
    comparisons = []
    for run_directory in list_complete_real_runs():
        comparisons.extend(iter_comparisons(run_directory, record_run(run_directory)))
    table = pd.DataFrame(comparisons)
    print(table.groupby("run").mean(), table[["mask", "features"]].mean(), sep="\n")
    assert (len(table), len(CONFIRMED_FEATURES)) == (6122, 30)
    assert table["mask"].mean() >= 0.98
    assert table["features"].mean() >= 0.98
