"""Simulate a complete melt line: ice, tubes, emulated devices on pseudo-terminals, a chemistry log and a FlowCam.

A melt line melts an ice core and pumps the water past detectors. Here they are a FlowCam, an Abakus particle counter
and a conductivity meter. A composition is a vector of the water's dust, pollen, tephra and conductivity.
"""

import contextlib
import math
import threading
import time
from collections import defaultdict
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from queue import SimpleQueue
from string import Template
from typing import NamedTuple, Self

import numpy as np

from meltline_core.types import Array
from meltline_simulators.emulators.abakus import AbakusEmulator
from meltline_simulators.emulators.ismatec import RegloIccEmulator
from meltline_simulators.emulators.new_era import Ne1000Emulator
from meltline_simulators.emulators.qsb import QsbEmulator
from meltline_simulators.emulators.sensirion import Scc1Emulator
from meltline_simulators.emulators.transport import Emulator, PtyEmulatorTransport
from meltline_simulators.emulators.vici import ViciEmulator
from meltline_simulators.flowcam.camera import FlowCamOptics, FlowCellScene, SimulatedCamera
from meltline_simulators.flowcam.populations import ICE_CORE_POPULATIONS
from meltline_simulators.flowcam.writers import OutputOptions, RunDirectoryWriter
from meltline_simulators.melt_line.fluidics import PlugFlowTube, StirredMixer
from meltline_simulators.melt_line.ice_core import (
    CONDUCTIVITY_INDEX,
    DUST_INDEX,
    POLLEN_INDEX,
    TEPHRA_INDEX,
    ULTRAPURE_WATER,
    SimulatedIceCore,
    SimulatedMeltHead,
)
from meltline_simulators.output_directory import create_output_directory

# The FlowCam's computer is in another time zone, and both computers have clock errors.
FLOWCAM_CLOCK_OFFSET_S = 8 * 3600 + 90
LOG_CLOCK_OFFSET_S = -47
_WORN_TUBE_FLOW_FACTOR = 0.95
"""The main pump's true flow as a fraction of its setpoint."""
_PARTICLES_PER_COLLAGE = 40
_ABAKUS_PER_ML = 2000.0 * 0.7 ** np.arange(32)
"""Particles per mL in each Abakus channel, for each dust particle per frame."""
_COMPONENT_BY_CLASS = {
    "dust": (DUST_INDEX, 0.98),
    "cont": (DUST_INDEX, 0.02),
    "camp": (TEPHRA_INDEX, 0.5),
    "grim": (TEPHRA_INDEX, 0.5),
    "corylus": (POLLEN_INDEX, 1 / 3),
    "qrob": (POLLEN_INDEX, 1 / 3),
    "qsub": (POLLEN_INDEX, 1 / 3),
}
"""Each class's index in the composition vector, and its fraction of that component."""
_DEFAULT_ICE_CORE = SimulatedIceCore()


class _Exposure(NamedTuple):
    frame_index: int
    composition: Array | None
    """None if the water in the flow cell is not moving."""


class LineSimulator:
    """A context manager that runs a melt line in background threads, `clock_speed` times faster than real time.

    Ice melts while the inlet valve is at position B. `settings_path` is the file to pass to `meltline run`.
    To inject faults, set `clog_fraction`, `has_air` or `is_camera_on`, or use `transports` and the emulators.
    """

    def __init__(
        self,
        output_directory: Path,
        ice: SimulatedIceCore = _DEFAULT_ICE_CORE,
        clock_speed: float = 1,
        frames_per_s: float = 4,
    ) -> None:
        self.output_directory = output_directory
        self.settings_path = output_directory / "line.toml"
        self.ice = ice
        self.clock_speed = clock_speed
        self.now_s = 0.0
        """Simulated seconds since the start."""
        self.melt_head = SimulatedMeltHead(ice)

        # The emulators have the names of their devices in line.toml.
        self.main = RegloIccEmulator()
        self.branch = Ne1000Emulator()
        self.abakus = AbakusEmulator()
        self.inlet = ViciEmulator(switch_s=0.1 / clock_speed)
        self.outflow = ViciEmulator(position_count=6, switch_s=0.1 / clock_speed)
        self.transports: dict[str, PtyEmulatorTransport] = {}

        self.clog_fraction = 0.0
        """The fraction of the main pump's flow that is lost."""
        self.has_air = False
        """Whether the flow meter detects air."""
        self.is_camera_on = True
        self.tephra_by_port: defaultdict[str, float] = defaultdict(float)
        """The amount of tephra that has left each port of the outflow valve."""

        self._optics = FlowCamOptics(width_px=640, height_px=480, frames_per_s=frames_per_s)
        self._frame_count = 0
        self._exposure_queue: SimpleQueue[_Exposure | None] = SimpleQueue()
        self._rng = np.random.default_rng(0)
        self._exit_stack = contextlib.ExitStack()
        self._stop_event = threading.Event()
        self._shutdown_lock = threading.Lock()

    def __enter__(self) -> Self:
        create_output_directory(self.output_directory)
        run_directory = self.output_directory / "flowcam" / "melt"
        create_output_directory(run_directory)
        self._write_settings_files()
        self._start_transports()
        self._start_flowcam_run(run_directory)
        log_path = self.output_directory / "chemistry.csv"
        self._log_file = self._exit_stack.enter_context(log_path.open("w", buffering=1))
        self._log_file.write("Time,Conductivity\n")
        # Rendering is slow, as on a FlowCam's computer. It has its own thread so that it cannot delay the fluidics.
        self._fluidics_thread = threading.Thread(target=self._run_fluidics_loop, daemon=True)
        self._camera_thread = threading.Thread(target=self._run_camera_loop, daemon=True)
        self._fluidics_thread.start()
        self._camera_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_flowcam_run()
        self._exit_stack.close()

    def end_flowcam_run(self) -> None:
        """Stop simulated time, and write the FlowCam's last collage and summary. Further calls do nothing."""
        with self._shutdown_lock:
            if not self._stop_event.is_set():
                self._stop_event.set()
                self._fluidics_thread.join()
                self._exposure_queue.put(None)
                self._camera_thread.join()
                self._writer.finish_run(self._frame_count + 1)

    def _write_settings_files(self) -> None:
        (self.output_directory / "cutting.csv").write_text(self.ice.cutting_table_csv)
        template = Template(files(__package__).joinpath("line.toml").read_text())
        self.settings_path.write_text(
            template.substitute(speed=self.clock_speed, top_m=self.ice.top_m, volume_cf=self._optics.volume_cf)
        )

    def _start_transports(self) -> None:
        port_directory = self.output_directory / "ports"
        port_directory.mkdir()
        initial_counts = self.melt_head.read_encoder_counts()
        emulators: dict[str, Emulator] = {
            "main": self.main,
            "branch": self.branch,
            "abakus": self.abakus,
            "inlet": self.inlet,
            "outflow": self.outflow,
            "meter": Scc1Emulator(
                "sf06",
                self._compute_metered_flow_ml_min,
                lambda: self.has_air,
                clock=lambda: time.monotonic() * self.clock_speed,
            ),
            "encoder": QsbEmulator(lambda: self.melt_head.read_encoder_counts() - initial_counts),
        }
        self.transports = {
            name: self._exit_stack.enter_context(PtyEmulatorTransport(emulator, port_directory / name))
            for name, emulator in emulators.items()
        }

    def _start_flowcam_run(self, run_directory: Path) -> None:
        self._camera = SimulatedCamera(FlowCellScene(optics=self._optics), seed=0)
        self._start_time_s = time.time() // 1
        options = OutputOptions(
            run_directory,
            self._optics,
            self._camera.background,
            self._start_time_s + FLOWCAM_CLOCK_OFFSET_S,
            is_paced=True,
            lzw=False,
            delay_writes=False,
            particles_per_collage=_PARTICLES_PER_COLLAGE,
        )
        self._writer = RunDirectoryWriter(options)
        # The first frame loads the Numba kernels, so write it before simulated time starts.
        image, _ = self._camera.capture_frame()
        self._writer.write_frame(image, 0)

    def _compute_main_flow_ml_min(self) -> float:
        return self.main.get_flow_ml_min() * _WORN_TUBE_FLOW_FACTOR * (1 - self.clog_fraction)

    def _compute_metered_flow_ml_min(self) -> float:
        pulsation = 1 + 0.03 * math.sin(2.1 * self.now_s)
        noise_ml_min = 0.003 * math.sin(5 * self.now_s)
        return self._compute_main_flow_ml_min() * pulsation + noise_ml_min

    def _run_fluidics_loop(self) -> None:
        """Move water from the inlet to a junction, then to the camera and through the Abakus to the outflow valve."""
        step_s = min(1 / self._optics.frames_per_s, 1)
        start_s = time.monotonic()
        inlet_tube = PlugFlowTube(0.6, ULTRAPURE_WATER)
        debubbler = StirredMixer(0.03, ULTRAPURE_WATER)
        camera_tube = PlugFlowTube(0.01, ULTRAPURE_WATER)
        abakus_tube = PlugFlowTube(0.3, ULTRAPURE_WATER)
        outflow_tube = PlugFlowTube(3.5, ULTRAPURE_WATER)
        while not self._stop_event.wait(start_s + (self.now_s + step_s) / self.clock_speed - time.monotonic()):
            self.now_s += step_s
            inlet_water = self.melt_head.advance_melt(step_s) if self.inlet.position == "B" else ULTRAPURE_WATER
            main_ml = self._compute_main_flow_ml_min() * step_s / 60
            branch_ml = abs(self.branch.get_flow_ml_min()) * step_s / 60
            junction_water = debubbler.push_volume(main_ml, inlet_tube.push_volume(main_ml, inlet_water))
            camera_water = camera_tube.push_volume(branch_ml, junction_water)
            abakus_water = abakus_tube.push_volume(main_ml, junction_water)
            outflow_water = outflow_tube.push_volume(main_ml, abakus_water)
            self.tephra_by_port[self.outflow.position] += main_ml * outflow_water[TEPHRA_INDEX]
            self._count_dust(abakus_water, main_ml)
            if self.now_s % 1 < step_s:
                self._log_conductivity(abakus_water)
            if self.now_s * self._optics.frames_per_s >= self._frame_count + 1:
                self._frame_count += 1
                if self.is_camera_on:
                    self._exposure_queue.put(_Exposure(self._frame_count, camera_water if branch_ml else None))

    def _count_dust(self, composition: Array, volume_ml: float) -> None:
        channel_counts = self._rng.poisson(_ABAKUS_PER_ML * composition[DUST_INDEX] * volume_ml)
        with self.transports["abakus"].lock:
            self.abakus.add_particles(channel_counts.tolist())

    def _log_conductivity(self, composition: Array) -> None:
        conductivity_us_cm = self._rng.normal(composition[CONDUCTIVITY_INDEX], 0.01)
        self._log_file.write(f"{self._start_time_s + LOG_CLOCK_OFFSET_S + self.now_s:.3f},{conductivity_us_cm:.4f}\n")

    def _run_camera_loop(self) -> None:
        """Write a frame for each exposure. While the water is not moving, repeat the previous image."""
        image = self._camera.background
        for exposure in iter(self._exposure_queue.get, None):
            if exposure.composition is not None:
                self._camera.scene = self._build_scene(exposure.composition)
                image, _ = self._camera.capture_frame()
            self._writer.write_frame(image, exposure.frame_index)

    def _build_scene(self, composition: Array) -> FlowCellScene:
        populations = []
        for population in ICE_CORE_POPULATIONS:
            component_index, fraction = _COMPONENT_BY_CLASS[population.class_name]
            populations.append(replace(population, fraction=float(composition[component_index]) * fraction))
        return FlowCellScene(1, populations, optics=self._optics)
