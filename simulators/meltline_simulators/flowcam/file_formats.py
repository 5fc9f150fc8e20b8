"""Format the text files of VisualSpreadsheet, the FlowCam's software.

This module shares no code with the readers in `meltline_drivers`, so that it tests them independently.

The list (`.lst`) is the table of particles, and an export is that table as CSV. The context file (`.ctx`) holds the
run's settings. A collage is one image file that holds many crops, each the image of one particle.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from meltline_core.settings.pipeline import SegmentationSettings
from meltline_core.types import Image
from meltline_simulators.flowcam.camera import FlowCamOptics

CALIBRATION_FRAME_COUNT = 31
"""The number of background frames before a run's first frame, which offsets the list's frame numbers."""
SEGMENTATION_SETTINGS = SegmentationSettings()
_CALIBRATION_IMAGE_NUMBER = 1
_FIRST_EXPORT_SOURCE_IMAGE = 70_000

_INTEGER_FIELDS = ("id", "image_x", "image_y", "image_w", "image_h", "src_x", "src_y", "src_image", "cal_image", "ppc")
_COLUMN_BY_LIST_FIELD = {
    "raw_area": "area_px2",
    "raw_feret_max": "feret_max_px",
    "raw_feret_min": "feret_min_px",
    "raw_feret_mean": "feret_mean_px",
    "raw_perimeter": "perimeter_px",
    "raw_convex_perimeter": "convex_perimeter_px",
    "raw_legendre_major": "legendre_major_px",
    "raw_legendre_minor": "legendre_minor_px",
    "raw_convex_hull_area": "convex_area_px2",
    "raw_filled_area": "filled_area_px2",
    "abd_area": "area_abd_um2",
    "abd_diameter": "diameter_abd_um",
    "esd_diameter": "diameter_esd_um",
    "length": "length_um",
    "width": "width_um",
    "feret_max_angle": "feret_angle_max_deg",
    "feret_min_angle": "feret_angle_min_deg",
    **{
        name: name
        for name in ("intensity", "sigma_intensity", "sum_intensity", "edge_gradient", "circle_fit", "symmetry")
    },
}
"""The column of meltline's particle table that supplies each measurement field of a list."""
_DOUBLE_FIELDS = ["cal_const", "fringe_size", "elapsed_time", *_COLUMN_BY_LIST_FIELD]
LIST_HEADER = "\n".join(
    [
        f"017\nnum-fields|{len(_INTEGER_FIELDS) + len(_DOUBLE_FIELDS) + 2}",
        *(f"{name}|int32" for name in _INTEGER_FIELDS),
        *(f"{name}|double" for name in _DOUBLE_FIELDS),
        "timestamp|timestamp\ncollage_file|string\n",
    ]
)
_COLUMN_BY_EXPORT_FIELD = {
    "Diameter (ABD)": "diameter_abd_um",
    "Diameter (ESD)": "diameter_esd_um",
    "Aspect Ratio": "aspect_ratio",
    "Intensity": "intensity",
    "Length": "length_um",
    "Width": "width_um",
}
EXPORT_HEADER = (
    "Name,Capture ID,Image Width,Image Height,Capture X,Capture Y,Source Image,Calibration Factor,"
    f"{','.join(_COLUMN_BY_EXPORT_FIELD)},Timestamp\r\n"
)


@dataclass(frozen=True)
class ParticleCapture:
    """One segmented particle. `left_px` and `top_px` locate its crop in the frame."""

    capture_id: int
    frame_index: int
    left_px: int
    top_px: int
    crop: Image
    mask: Image
    measurements: np.void


def format_list_row(
    capture: ParticleCapture,
    optics: FlowCamOptics,
    start_time_s: float,
    collage_file_name: str,
    collage_position_px: tuple[int, int],
) -> str:
    """Return the line of a `.lst` file for `capture`, in the order of `LIST_HEADER`."""
    height_px, width_px = capture.crop.shape
    elapsed_s = capture.frame_index / optics.frames_per_s
    integers = [
        capture.capture_id,
        *collage_position_px,
        width_px,
        height_px,
        capture.left_px,
        capture.top_px,
        capture.frame_index + 1 + CALIBRATION_FRAME_COUNT,
        _CALIBRATION_IMAGE_NUMBER,
        int(capture.measurements["particles_per_chain"]),
    ]
    measurements = [capture.measurements[column] for column in _COLUMN_BY_LIST_FIELD.values()]
    doubles = [optics.um_per_px, optics.fringe_px, elapsed_s, *measurements]
    timestamp = _to_naive_datetime(start_time_s + elapsed_s).isoformat(timespec="milliseconds")
    cells = [*integers, *(f"{value:.4f}" for value in doubles), timestamp, collage_file_name]
    return "|".join(map(str, cells)) + "\n"


def format_export_row(capture: ParticleCapture, optics: FlowCamOptics, start_time_s: float, run_name: str) -> str:
    """Return the line of an exported CSV file for `capture`, in the order of `EXPORT_HEADER`."""
    height_px, width_px = capture.crop.shape
    timestamp = _to_naive_datetime(start_time_s + capture.frame_index / optics.frames_per_s)
    cells = [
        run_name,
        capture.capture_id,
        width_px,
        height_px,
        capture.left_px,
        capture.top_px,
        _FIRST_EXPORT_SOURCE_IMAGE + capture.frame_index,
        optics.um_per_px,
        *(f"{capture.measurements[column]:.2f}" for column in _COLUMN_BY_EXPORT_FIELD.values()),
        f"{timestamp:%m-%d-%Y %H:%M:%S}",
    ]
    return ",".join(map(str, cells)) + "\r\n"


def format_context_file(optics: FlowCamOptics, start_time_s: float, frame_count: int) -> str:
    """Return the text of a `.ctx` file. With `frame_count` 0, it has only the settings, as at the start of a run."""
    left, top, right, bottom = optics.region_px
    limits = {"Left": left, "Right": right, "Top": top, "Bottom": bottom}
    sections: dict[str, dict[str, object]] = {
        "Software": {"SoftwareVersion": "4.19.3"},
        "General": {"RunStartTime": f"{_to_naive_datetime(start_time_s):%Y-%m-%d %H:%M:%S}", "TimeZone": ""},
        "CameraBehavior": {"AutoImageRate": optics.frames_per_s},
        "Camera": {"ImageWidth": optics.width_px, "ImageHeight": optics.height_px, "AutoTriggerFlag": 1},
        "Fluid": {
            "CalibrationConstant": optics.um_per_px,
            "FringeSize": optics.fringe_px,
            "FlowCellDepth": optics.flow_cell_depth_um,
        },
        "CaptureRegion": {
            **{f"Acceptable{side}": limit_px for side, limit_px in limits.items()},
            "ImagePixelBorder": SEGMENTATION_SETTINGS.border_px,
            "SaveImageFiles": 1,
            "SaveBinaryImageFiles": 1,
        },
        "CaptureParameters": {
            "ThresholdDark": SEGMENTATION_SETTINGS.threshold_dark,
            "ThresholdLight": SEGMENTATION_SETTINGS.threshold_light,
            "CaptureDarkOrLightPixels": 2,
            "CloseHoles": SEGMENTATION_SETTINGS.close_holes,
            "DistanceToNeighbor": 0,
        },
        "CaptureStats": {"RawImageTotal": frame_count, "VolumeCF": optics.volume_cf},
    }
    lines = []
    for section_name, settings in sections.items():
        lines.append(f"[{section_name}]")
        lines.extend(f"{key}={value}" for key, value in settings.items())
    return "".join(f"{line}\r\n" for line in lines)


def format_run_summary(optics: FlowCamOptics, frame_count: int, particle_count: int) -> str:
    """Return the text of a run's `_run_summary.txt` file."""
    return (
        f"Run:\r\n\tMode:  AutoImage\r\n\tFluid Volume Imaged: {frame_count * optics.frame_volume_ml:.4f} ml\r\n"
        f"\tParticle Count: {particle_count}\r\n\r\nImages:\r\n\tTotal:  {frame_count}\r\n"
    )


def format_export_summary(optics: FlowCamOptics, frame_count: int, particle_count: int) -> str:
    """Return the text of an export's `_summary.csv` file."""
    volume_ml = frame_count * optics.frame_volume_ml
    return (
        f"Count,{particle_count}\r\nParticles / ml,{particle_count / volume_ml:.0f}\r\n"
        f"Sample Volume Imaged ml,{volume_ml:.4f}\r\n"
    )


def _to_naive_datetime(time_s: float) -> datetime:
    return datetime.fromtimestamp(time_s, UTC).replace(tzinfo=None)
