"""Opens the slide that a window belongs to, and keeps it open for the next window.

A window is the part of a slide that one work item searches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from meltline.analysis.image_comparison import PixelComparer
from meltline.analysis.tile_decoding import decode_tile, decode_tile_or_placeholder, read_white_level
from meltline_core.errors import InputError
from meltline_core.geometry import Rect
from meltline_core.limits import MAX_PLANE_PIXELS
from meltline_core.schema.samples import Sample
from meltline_core.schema.slides import SlideWindow, WorkingScale
from meltline_core.settings.pipeline import SlideSettings
from meltline_drivers.discovery.source_state import REPROCESS_ADVICE, SourceState
from meltline_drivers.slides.format_registry import open_scenes, read_size_and_change_time
from meltline_drivers.slides.mosaic import Mosaic, TileStore
from meltline_drivers.slides.scene import Scene
from meltline_drivers.slides.tile_cache import TileCache
from meltline_drivers.slides.window_source import SlideSourceContext

_EIGHT_BIT_WHITE_LEVEL = 255


@dataclass(frozen=True)
class SlideView:
    """The pixels of a slide around one window."""

    stack: Scene | Mosaic
    """Reads the pixels of each focal plane, from one slide file (`Scene`) or from a set of tile files (`Mosaic`)."""
    image_rects: list[Rect]
    """Where each of the view's images lies on the slide."""
    file_names: list[bytes]
    """The file of each of those images."""


class SlideCache:
    """Holds one open slide and its decoded tiles."""

    def __init__(self, slide_settings: SlideSettings) -> None:
        self._channel = slide_settings.channel
        self._decode = partial(decode_tile, max_area_px2=MAX_PLANE_PIXELS) if slide_settings.in_3d else decode_tile
        self._tile_cache = TileCache()
        self._open_slide_key: tuple[int, Path] | None = None
        self._open_slide: Scene | TileStore | None = None

    def open_view(self, sample: Sample, window: SlideWindow) -> SlideView:
        """Return the view of `window`. Raise InputError if the slide's file has changed since it was scanned."""
        slide = sample.slide
        assert slide
        path = Path(sample.folder)
        if not window.plane_files:
            size_bytes, _ = read_size_and_change_time(path)
            if size_bytes != slide.file_bytes:
                raise InputError(f"it changed while it was being read; {REPROCESS_ADVICE}")
        if self._open_slide_key != (sample.key, path):
            self._close_slide()
            if window.plane_files:
                self._open_slide = TileStore(path)
            else:
                scenes, _ = open_scenes(path, self._channel)
                self._open_slide = scenes[slide.scene]
            self._open_slide_key = (sample.key, path)
        if isinstance(self._open_slide, Scene):
            return SlideView(self._open_slide, [self._open_slide.extent], [path.name.encode(errors="replace")])
        assert self._open_slide
        white_level = slide.white if slide.white > _EIGHT_BIT_WHITE_LEVEL else None
        mosaic = Mosaic(
            self._open_slide,
            partial(self._decode, white_level=white_level),
            window.plane_files,
            slide.chunk_px if slide.is_stitched else None,
            self._tile_cache,
        )
        return SlideView(mosaic, mosaic.tile_rects, [name.encode(errors="replace") for name in mosaic.tile_names])

    def _close_slide(self) -> None:
        self._open_slide_key = None
        self._open_slide = None
        self._tile_cache = TileCache()


def create_slide_context(
    source_state: SourceState, input_paths: Sequence[Path], working_scale: WorkingScale | None
) -> SlideSourceContext:
    """Return the context for the slide readers, with the imaging functions that the drivers package may not import.

    `working_scale` is the scale at which the detector searches, or None for focus stacking.
    """
    root_directories = {path if path.is_dir() else path.parent for path in input_paths}
    root_label = root_directories.pop().name if len(root_directories) == 1 else ""
    decode = decode_tile if working_scale else decode_tile_or_placeholder
    return SlideSourceContext(source_state, working_scale, decode, create_comparer, read_white_level, root_label)


def create_comparer(store: TileStore, image_names: Sequence[str]) -> PixelComparer:
    """Create a comparer for the images `image_names` of `store`."""
    return PixelComparer(partial(store.read_image, decode=decode_tile), image_names)
