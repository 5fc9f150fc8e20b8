"""Write simulated sectors (scanned areas of a phytolith slide), and compare their runs with the ground truth."""

import cv2
import numpy as np

from meltline_simulators.phytoliths.optics import SimulatedMicroscope

MICROSCOPE = SimulatedMicroscope()
SECTOR_PLANE_COUNT = 40


def build_3d_settings(**slide_settings):
    """Return the settings sections of a 3D run on `MICROSCOPE`, with `slide_settings` applied."""
    scale = {"um_per_px": MICROSCOPE.um_per_px}
    return {"instrument": scale, "slides": {"in_3d": True, "z_step_um": MICROSCOPE.z_step_um} | slide_settings}


def write_planes(output_directory, planes, name_template="z{}.png", first_plane_number=0):
    """Write RGB `planes` as numbered image files, and return `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for number, plane in enumerate(planes, first_plane_number):
        cv2.imwrite(str(output_directory / name_template.format(number)), plane[..., ::-1])
    return output_directory


def find_nearest_true_objects(particles, sector):
    """Return the object of `sector` that is nearest to each row of `particles`."""
    true_centres_px = np.array([(true_object.x_px, true_object.y_px) for true_object in sector.objects])
    nearest_objects = []
    for centre_px in particles[["x_px", "y_px"]].to_numpy():
        distances_px = np.linalg.norm(true_centres_px - centre_px, axis=1)
        nearest_objects.append(sector.objects[distances_px.argmin()])
    return nearest_objects
