"""Read a TIFF's pixel size and plane depths from OME-XML, from ImageJ's description or from its resolution tags."""

from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from meltline_drivers.slides.scene import UM_PER_UNIT, check_no_missing_planes, get_square_pixel_size
from meltline_drivers.slides.tiff_scene import TiffPage

_UM_PER_RESOLUTION_UNIT = {2: UM_PER_UNIT["inch"], 3: UM_PER_UNIT["cm"]}
"""By the value of the ResolutionUnit tag."""
_MAX_UM_PER_PX = 20.0
"""At or above this pixel size, a resolution per inch or per centimetre is a default for printing."""


@dataclass(frozen=True)
class TiffScale:
    """The physical scale of one TIFF series."""

    um_per_px: float | None
    plane_order: tuple[int, ...]
    """The planes' indices in the file, by ascending depth."""
    depths_um: tuple[float, ...] = ()
    """The depths in ascending order; empty if the file does not state them."""
    has_default_depths: bool = False
    """Whether `depths_um` comes from the format's default spacing."""


def read_ome_scale(pixels_element: ElementTree.Element, plane_count: int) -> TiffScale:
    """Return the scale in an OME `Pixels` element.

    `PhysicalSize*` defaults to µm. `PositionZ` defaults to stage units, which determine only the order of the planes.
    """
    x_um, y_um, step_um = (_read_length_um(pixels_element, f"PhysicalSize{axis}", "µm") for axis in "XYZ")
    plane_elements = {
        int(element.get("TheZ", 0)): element
        for element in pixels_element.findall("{*}Plane")
        if "PositionZ" in element.attrib
    }
    positions_um = {}
    for z, element in plane_elements.items():
        position_um = _read_length_um(element, "PositionZ")
        if position_um is not None:
            positions_um[z] = position_um
    positions = positions_um or {z: float(element.attrib["PositionZ"]) for z, element in plane_elements.items()}

    plane_order = tuple(range(plane_count))
    depths_um = _compute_even_depths(plane_count, step_um)
    has_distinct_positions = positions.keys() == set(plane_order) and len(set(positions.values())) == plane_count
    if has_distinct_positions:
        plane_order = tuple(sorted(plane_order, key=positions.__getitem__))
        check_no_missing_planes([positions[z] for z in plane_order])
        if positions_um:
            depths_um = tuple(positions_um[z] for z in plane_order)
    return TiffScale(get_square_pixel_size(x_um, y_um), plane_order, depths_um)


def read_tag_scale(imagej_metadata: dict[str, Any], page: TiffPage, plane_count: int) -> TiffScale:
    """Return the scale in the resolution tags of `page` and in `imagej_metadata`, which may be empty.

    ImageJ omits `yunit` and `zunit` if they equal `unit`, and `spacing` if it is 1.
    """
    default_unit = imagej_metadata.get("unit")
    x_unit_um, y_unit_um, z_unit_um = (
        UM_PER_UNIT.get(str(imagej_metadata.get(key, default_unit)).lower()) for key in ("unit", "yunit", "zunit")
    )
    um_per_px = read_resolution(page)
    if x_unit_um and x_unit_um not in _UM_PER_RESOLUTION_UNIT.values() and all(page.resolution):
        x_um = x_unit_um / page.resolution[0]
        y_um = y_unit_um / page.resolution[1] if y_unit_um else None
        um_per_px = get_square_pixel_size(x_um, y_um)

    plane_order = tuple(range(plane_count))
    has_default_spacing = "spacing" not in imagej_metadata
    if not z_unit_um or (has_default_spacing and (plane_count == 1 or z_unit_um > UM_PER_UNIT["um"])):
        return TiffScale(um_per_px, plane_order)
    step_um = abs(imagej_metadata.get("spacing", 1)) * z_unit_um
    return TiffScale(um_per_px, plane_order, _compute_even_depths(plane_count, step_um), has_default_spacing)


def read_resolution(page: TiffPage) -> float | None:
    """Return the pixel size in µm from the resolution tags, or None if it is missing or a default for printing."""
    unit_um = _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit)
    if not (unit_um and all(page.resolution)) or unit_um / page.resolution[0] >= _MAX_UM_PER_PX:
        return None
    return get_square_pixel_size(unit_um / page.resolution[0], unit_um / page.resolution[1])


def _read_length_um(element: ElementTree.Element, attribute_name: str, default_unit: str = "") -> float | None:
    unit_um = UM_PER_UNIT.get(element.get(f"{attribute_name}Unit", default_unit))
    if not unit_um or attribute_name not in element.attrib:
        return None
    return float(element.attrib[attribute_name]) * unit_um


def _compute_even_depths(plane_count: int, step_um: float | None) -> tuple[float, ...]:
    return tuple(plane * step_um for plane in range(plane_count)) if step_um else ()
