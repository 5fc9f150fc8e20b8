"""Load, run, evaluate and train the neural networks that detect and classify particles."""

import meltline_core  # noqa: F401 - disables telemetry before any module here imports a library that has it

DEFAULT_KEEP_FRACTION = 0.98
"""The fraction of in-distribution particles that a new model does not label `unknown`."""
