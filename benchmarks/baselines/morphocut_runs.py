"""Print the particles per second of MorphoCut's ZooProcess features on FlowCam runs, with the vendor's masks."""

import csv
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from morphocut.contrib.zooprocess import regionprop2zooprocess
from PIL import Image
from skimage.measure import regionprops


def read_list_rows(list_path: Path) -> list[dict[str, str]]:
    """Return the rows of a `.lst` file."""
    lines = list_path.read_text(encoding="latin-1").splitlines()
    field_count = int(lines[1].split("|")[1])
    field_names = [line.split("|")[0] for line in lines[2 : 2 + field_count]]
    return list(csv.DictReader(lines[2 + field_count :], field_names, delimiter="|"))


def measure_run(list_path: Path) -> int:
    """Measure every particle of the run, and return their number."""
    collage_name = ""
    rows = read_list_rows(list_path)
    for row in rows:
        if row["collage_file"] != collage_name:
            collage_name = row["collage_file"]
            collage = np.asarray(Image.open(list_path.with_name(collage_name)).convert("L"))
            mask_path = list_path.with_name(collage_name.replace(".tif", "_bin.tif"))
            masks = np.asarray(Image.open(mask_path).convert("L")) > 0
        x, y, width, height = (int(row[f"image_{key}"]) for key in "xywh")
        box = np.s_[y : y + height, x : x + width]
        for region in regionprops(masks[box].astype(np.uint8), collage[box]):
            regionprop2zooprocess(region)
    return len(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    start_s = time.perf_counter()
    particle_count = sum(measure_run(next(Path(directory).glob("*.lst"))) for directory in sys.argv[1:])
    print(particle_count / (time.perf_counter() - start_s))
