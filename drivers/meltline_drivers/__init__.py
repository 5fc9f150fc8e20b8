"""Readers of the files that instruments write, and drivers for a melt line's pumps, valves and sensors."""
