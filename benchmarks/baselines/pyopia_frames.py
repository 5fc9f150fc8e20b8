"""Print the frames per second of PyOPIA's correction, segmentation and measurement, with no model or output."""

import logging
import sys
import time
from pathlib import Path

import pandas as pd
import tifffile
from pyopia.background import correct_im_accurate
from pyopia.process import segment, statextract

_FRAME_COUNT = 60
_THRESHOLD = 0.93
"""meltline's threshold of 18 grey levels below the background, on PyOPIA's scale."""


def measure_frame(path: Path, background: object) -> int:
    """Measure the particles of one frame, and return their number."""
    corrected = correct_im_accurate(background, tifffile.imread(path) / 255)
    stats, _ = statextract(segment(corrected, threshold=_THRESHOLD), pd.Timestamp.now(), corrected)
    return len(stats)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # PyOPIA warns about each grey frame
    directory = Path(sys.argv[1])
    background = tifffile.imread(next(directory.glob("cal_image*"))) / 255
    warm_up_path, *paths = sorted(directory.glob("rawfile*"))[: _FRAME_COUNT + 1]
    measure_frame(warm_up_path, background)
    start_s = time.perf_counter()
    particle_count = sum(measure_frame(path, background) for path in paths)
    print(f"PyOPIA found {particle_count / len(paths):.1f} particles a frame", file=sys.stderr)
    print(len(paths) / (time.perf_counter() - start_s))
