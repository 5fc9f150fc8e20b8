"""Measure memory and open handles through an accelerated melt of 24 hours: `python -m benchmarks.melt [HOURS]`."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil

import meltline
from benchmarks import inputs
from meltline.melt_line.command_socket import LineNotRunningError, send_command
from meltline.melt_line.commands import StateCommand
from meltline_simulators.melt_line.ice_core import SimulatedIceCore
from meltline_simulators.melt_line.simulator import LineSimulator

_CLOCK_SPEED = 200
_ROLES = ("service", "devices", "source", "recorder", "worker")


def format_resource_usage(service: psutil.Process) -> str:
    """Return a table cell for each process role, with its memory in MB, its open handles and its threads."""
    totals = {role: [0.0, 0, 0] for role in _ROLES}
    for process in (service, *service.children()):
        with contextlib.suppress(psutil.Error, IndexError):
            usage = (process.memory_full_info().pss / 1e6, process.num_fds(), process.num_threads())
            role = process.cmdline()[-1] if process is not service else "service"
            totals[role] = [total + value for total, value in zip(totals[role], usage, strict=True)]
    return " | ".join("{:.0f}, {}, {}".format(*usage) for usage in totals.values())


def main(hours: float) -> None:
    """Melt for `hours` of simulated time, and print the resource usage after each eighth."""
    ice = SimulatedIceCore(stick_count=max(round(hours * 60 * 38 / 1000), 1), stick_length_mm=1000)
    with LineSimulator(
        inputs.prepare_output_path().with_name("line"), ice, _CLOCK_SPEED, frames_per_s=0.2
    ) as simulator:
        service = subprocess.Popen(
            [sys.executable, "-m", "meltline", "run", simulator.settings_path], stdout=subprocess.DEVNULL
        )
        while not any(simulator.output_directory.glob("runs/*.h5")):
            time.sleep(0.1)
        with contextlib.suppress(LineNotRunningError):
            send_command(simulator.output_directory / "runs", StateCommand(state="sample"))
            print(f"| Hour | {' | '.join(_ROLES)} |\n{'|---' * (1 + len(_ROLES))}|")
            for eighth in range(1, 9):
                while simulator.melt_head.melted_mm < eighth / 8 * ice.prepared_length_mm and service.poll() is None:
                    time.sleep(0.05)
                print(f"| {hours * eighth / 8:g} | {format_resource_usage(psutil.Process(service.pid))} |", flush=True)
            send_command(simulator.output_directory / "runs", StateCommand(state="idle"))
        simulator.end_flowcam_run()
        start_s = time.monotonic()
        service.send_signal(signal.SIGTERM)
        service.wait()
    print(f"\nDraining, sealing and the summary took {time.monotonic() - start_s:.0f} s.")
    for path in sorted(simulator.output_directory.glob("runs/*.h5")):
        summary = meltline.open_run(path).summary()
        (melt,) = summary["line"]["melts"]
        reload_count = sum(disturbance["kind"] == "reload" for disturbance in melt["disturbances"])
        print(f"{summary['particles']:,} particles, {reload_count} reloads of {ice.stick_count - 1}, ", end="")
        size_mb = path.stat().st_size / 1e6
        print(f"a mismatch of {melt['mismatch_mm']:+.0f} mm in {ice.prepared_length_mm:,.0f}, {size_mb:.0f} MB")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 24)
