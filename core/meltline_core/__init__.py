"""Definitions that every meltline package shares: errors, settings, schemas, file helpers and table readers."""

from meltline_core.telemetry import disable_telemetry

disable_telemetry()
