"""Map the field names of particle lists and the headers of data CSVs to meltline's column names.

A particle list (`.lst`) is the table that a FlowCam writes during a run, and a data CSV is the same table as exported
by its software. A list's first line is its format version, such as 017.
"""

from meltline_core.tabular.reader import normalise_column_name

# Each row holds meltline's column name, the field name in a version 017 list (or ""), and any CSV headers.
_COLUMN_ALIASES = (
    ("source_id", "id", "Particle ID", "Capture ID", "Id"),
    ("frame", "src_image", "Source Image"),
    ("calibration", "cal_image", "Calibration Image"),
    ("box_left_px", "src_x", "Capture X"),
    ("box_top_px", "src_y", "Capture Y"),
    ("box_width_px", "image_w", "Image Width", "PixelW"),
    ("box_height_px", "image_h", "Image Height", "PixelH"),
    ("collage_x", "image_x", "Image X", "SaveX"),
    ("collage_y", "image_y", "Image Y", "SaveY"),
    ("collage", "collage_file", "Image File", "Filename"),
    ("image_path", "", "imgpaths"),
    ("uuid", "", "UUID"),
    ("run_name", "", "Name"),
    ("timestamp", "timestamp", "Timestamp"),
    ("local_time", "", "Time"),
    ("elapsed_s", "elapsed_time", "Elapsed Time"),
    ("um_per_px", "cal_const", "Calibration Factor", "Cal Const"),
    ("fringe_px", "fringe_size"),
    ("area_px2", "raw_area"),
    ("filled_area_px2", "raw_filled_area"),
    ("convex_area_px2", "raw_convex_hull_area"),
    ("perimeter_px", "raw_perimeter"),
    ("convex_perimeter_px", "raw_convex_perimeter"),
    ("feret_max_px", "raw_feret_max"),
    ("feret_min_px", "raw_feret_min"),
    ("feret_mean_px", "raw_feret_mean"),
    ("legendre_major_px", "raw_legendre_major"),
    ("legendre_minor_px", "raw_legendre_minor"),
    ("area_abd_um2", "abd_area", "Area (ABD)"),
    ("area_filled_um2", "filled_area", "Area (Filled)"),
    ("aspect_ratio", "aspect_ratio", "Aspect Ratio"),
    ("biovolume_cylinder_um3", "", "Biovolume (Cylinder)"),
    ("biovolume_spheroid_um3", "", "Biovolume (P. Spheroid)"),
    ("circle_fit", "circle_fit", "Circle Fit"),
    ("circularity", "", "Circularity"),
    ("circularity_hu", "circularity_hu", "Circularity (Hu)"),
    ("compactness", "compactness", "Compactness"),
    ("convex_perimeter_um", "convex_perimeter", "Convex Perimeter"),
    ("convexity", "", "Convexity"),
    ("diameter_abd_um", "abd_diameter", "Diameter (ABD)"),
    ("diameter_esd_um", "esd_diameter", "Diameter (ESD)"),
    ("edge_gradient", "edge_gradient", "Edge Gradient"),
    ("elongation", "elongation", "Elongation"),
    ("feret_angle_max_deg", "feret_max_angle", "Feret Angle Max", "Feret Max Angle"),
    ("feret_angle_min_deg", "feret_min_angle", "Feret Angle Min", "Feret Min Angle"),
    ("fiber_curl", "", "Fiber Curl"),
    ("fiber_straightness", "", "Fiber Straightness"),
    ("geodesic_aspect_ratio", "", "Geodesic Aspect Ratio"),
    ("geodesic_length_um", "", "Geodesic Length"),
    ("geodesic_thickness_um", "", "Geodesic Thickness"),
    ("intensity", "intensity", "Intensity"),
    ("length_um", "length", "Length"),
    ("particles_per_chain", "ppc", "Particles Per Chain", "PPC"),
    ("perimeter_um", "perimeter", "Perimeter"),
    ("roughness", "roughness", "Roughness"),
    ("sigma_intensity", "sigma_intensity", "Sigma Intensity"),
    ("sum_intensity", "sum_intensity", "Sum Intensity"),
    ("symmetry", "symmetry", "Symmetry"),
    ("transparency", "", "Transparency"),
    ("volume_abd_um3", "", "Volume (ABD)"),
    ("volume_esd_um3", "", "Volume (ESD)"),
    ("width_um", "width", "Width"),
)
TEXT_COLUMNS = frozenset(
    {"collage", "image_path", "uuid", "run_name", "timestamp", "local_time", "time_high", "time_low"}
)
"""The columns that are kept as strings. All others are parsed as numbers."""

COLUMNS_BY_LIST_FIELD = {list_field: column for column, list_field, *_ in _COLUMN_ALIASES if list_field}

# `normalise_column_name` removes ², and a change of encoding may have removed µ.
_UNIT_SUFFIXES = ("", "m", "m2", "m3", "um", "um2", "um3", "px", "pixels", "s", "deg", "degrees", "mpx", "umpx")
COLUMNS_BY_CSV_HEADER = {
    normalise_column_name(csv_header) + unit_suffix: column
    for column, _, *csv_headers in _COLUMN_ALIASES
    for csv_header in csv_headers
    for unit_suffix in _UNIT_SUFFIXES
}
"""Column names by normalised CSV header, with or without a unit."""

# "-" marks a field that is not used.
_LEGACY_MEASUREMENT_FIELDS = (
    "id cal_const raw_area raw_feret_max raw_feret_min raw_feret_mean raw_perimeter raw_convex_perimeter abd_area "
    "abd_diameter length width esd_diameter perimeter convex_perimeter intensity sigma_intensity compactness "
    "elongation sum_intensity roughness feret_max_angle "
)
_LEGACY_POSITION_FIELDS = " - - - ppc - - - - - - - - collage_file image_x image_y image_w image_h src_x src_y "
_SHORT_LEGACY_FIELDS = f"{_LEGACY_MEASUREMENT_FIELDS}{_LEGACY_POSITION_FIELDS} time_high time_low -".split()
_LONG_LEGACY_FIELDS = (
    f"{_LEGACY_MEASUREMENT_FIELDS} feret_min_angle{_LEGACY_POSITION_FIELDS} "
    "edge_gradient time_high time_low src_image cal_image"
).split()
LEGACY_FIELDS_BY_COUNT = {len(fields): fields for fields in (_SHORT_LEGACY_FIELDS, _LONG_LEGACY_FIELDS)}
"""Lists before version 017 have no field names, so the number of fields identifies their layout."""
