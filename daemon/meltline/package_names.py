"""The top-level import packages of the meltline distribution."""

SIMULATOR_PACKAGE_NAME = "meltline_simulators"
PACKAGE_NAMES = (
    "meltline",
    "meltline_calibration",
    "meltline_core",
    "meltline_drivers",
    "meltline_imaging",
    "meltline_models",
    "meltline_results",
    SIMULATOR_PACKAGE_NAME,
)
