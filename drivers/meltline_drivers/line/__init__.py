"""Drivers for the pumps, valves and sensors of a melt line, and a reader for logs that other software writes.

`device` defines the driver interface, and `registry` creates drivers from settings. The drivers are tested against
emulators and protocol transcripts; none has been tested on real hardware.

A melt line melts an ice core continuously, and pumps the meltwater past its detectors.
"""
