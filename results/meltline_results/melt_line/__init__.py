"""Interpret the readings and events of a melt line: assign depths, ages and quality flags to its meltwater."""
