"""The keys of the state that a melt line stores in its device journal (an SQLite file), and restores after a restart.

The values of these constants are part of the file format.
"""

JOURNAL_ID = "id"
"""The journal's unique id, which `DeviceJournal` writes on creation."""
LAST_ALIVE_S = "alive_s"
"""The line clock's time at the latest write."""
CLOCK = "clock"
"""The `LineClock.state`."""
LINE_STATE = "state"
"""A pair: the state's name, and each pump's flow in mL/min."""
STATE_AFTER_DRAIN = "after_drain"
"""The state to enter once the water in the tubes has passed every detector."""
ACTIVE_ALARMS = "alarms"
BASELINE_FOCUS = "focus"
"""The median edge gradient of the core's first particles, or None."""
CAMERA_OFFSET_CLOCK = "fix_clock"
"""The `LineClock.state` against which the camera's latest clock offset was measured."""
CONFIGURED_TOP_M = "top_in_settings"
"""The value of `ice.top_m` that was last read from the settings file."""
USED_VIAL_COUNT = "vials_used"
FILLING_LAYER = "filling"
"""The layer whose vial is open, or None."""
WAITING_LAYERS = "waiting_layers"
"""The detected layers, such as tephra, that have no vial yet."""
SELECTED_MODEL = "model"
"""A pair: the value of `flowcam.model` at the time of a `model` command, and the model that the command selected."""
OPEN_RUN_FILE = "run_file"
"""The name of the run file that is not finalised yet, or None."""


def format_bookmark_key(device_name: str) -> str:
    """Return the key of a log device's read position and clock offset."""
    return f"bookmark {device_name}"
