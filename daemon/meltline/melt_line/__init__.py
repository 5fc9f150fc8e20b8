"""Control of a melt line: a heated plate that melts an ice core, with its tubes, pumps, valves and detectors.

`service` supervises two independent parts: the device loop (`control_loop`), a process that drives the pumps and valves
and records their readings, and the image pipeline (`run_rotation`). Operators send `commands` to the device loop
through `command_socket`, and receive a `status`.
"""
