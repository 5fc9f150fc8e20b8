"""Write the run file of a melt with 3 million particles a day, by repeating a pool of simulated frames."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import inputs
from meltline.analysis.analyser import classify_crops
from meltline.melt_line.config_loader import load_line_config, replace_model
from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.in_process import InProcessReader
from meltline_core.crop_buffer import CropBuffer, stack_crop_shapes
from meltline_core.io.message_codec import Message
from meltline_core.schema.particle_columns import FRAME_DTYPE, PARTICLE_DTYPE, concatenate_records
from meltline_core.schema.work_items import ResultBatch, WorkItem
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.model_set import ModelSet
from meltline_results.storage.finalise import write_derived_datasets
from meltline_results.storage.writer import RunFileWriter
from meltline_simulators.melt_line.simulator import LineSimulator

_PARTICLES_PER_DAY = 3_000_000
_START_S = 1.8e9
_DAY_S = 86_400
_POOL_FRAME_COUNT = 300


def create_long_run(particle_count: int = _PARTICLES_PER_DAY, model_name: str | Path = "icecore-sim") -> Path:
    """Return the path of a sealed run file with `particle_count` particles, which is written on first use."""
    model = ClassifierModel.open(model_name)
    path = inputs.WORK_DIRECTORY / f"melt-{particle_count}-{model.sha256[:8]}.h5"
    if path.exists():
        return path
    duration_s = _DAY_S * particle_count // _PARTICLES_PER_DAY
    with LineSimulator(inputs.create_empty_directory("rig") / "line") as simulator:
        config = replace_model(load_line_config(simulator.settings_path).job, model)
    samples, batches = zip(
        *InProcessReader(
            build_run_config((str(inputs.create_frame_directory(3, _POOL_FRAME_COUNT)),), ModelSet(), config.settings)
        ).iter_results(),
        strict=True,
    )
    rows = concatenate_records([batch.particles for batch in batches], PARTICLE_DTYPE)
    frames = concatenate_records([batch.frames for batch in batches], FRAME_DTYPE)
    crop_pixels = np.concatenate([batch.crop_pixels for batch in batches])
    mask_bits = np.concatenate([batch.mask_bits for batch in batches])
    labels = classify_crops(Classifier(model), CropBuffer(crop_pixels, stack_crop_shapes(rows)), rows)
    for name in ("score", "novelty", "class_index"):
        rows[name] = labels.pop(name)
    pool_batch = ResultBatch(
        samples[0].key, [], rows, **labels, crop_pixels=crop_pixels, mask_bits=mask_bits, frames=frames
    )
    temporary_path = inputs.create_empty_directory("temporary") / "long.h5"
    writer = RunFileWriter(
        temporary_path,
        config,
        dict.fromkeys(("run_id", "software_version", "execution_provider"), "benchmark"),
    )
    writer.add_sample(samples[0].model_copy(update={"utc_offset_s": 0.0}), is_new=True)
    writer.add_line_message(_build_readings_message(duration_s))
    repeat_count = -(-particle_count // len(rows))
    for repeat in range(repeat_count):
        rows["item"] = rows["frame"] % _POOL_FRAME_COUNT
        rows["particle_id"] = repeat * len(rows) + np.arange(len(rows))
        for table in (rows, frames):
            table["frame"] = table["frame"] % _POOL_FRAME_COUNT + repeat * _POOL_FRAME_COUNT
            table["instrument_time_s"] = _START_S + table["frame"] * (duration_s / repeat_count / _POOL_FRAME_COUNT)
        items = [WorkItem(f"rawfile_{frame:06}.tif", frame, frame + 1) for frame in frames["frame"].tolist()]
        writer.add_batch(replace(pool_batch, items=items, frames=frames.copy()), 0)
        if repeat % 20 == 0:
            writer.commit_rows(0)
    writer.commit_rows(0)
    write_derived_datasets(writer)
    writer.commit_rows(0, is_sealed=True)
    writer.close()
    return temporary_path.rename(path)


def _build_readings_message(duration_s: int) -> Message:
    """Return the readings of 37 channels, once a second, for a melt of 55 m a day."""
    elapsed_s = np.arange(-60.0, duration_s)
    rng = np.random.default_rng(0)
    channels = {
        "encoder.position_counts": (25 * 38 / 60 * (duration_s - elapsed_s)).round(),
        "meter.flow_ml_min": rng.normal(1.7, 0.02, len(elapsed_s)),
        "branch.flow_ml_min": np.full(len(elapsed_s), 0.02),
        "log.conductivity_us_cm": rng.normal(2, 0.01, len(elapsed_s)),
        **{
            f"abakus.{name}_total": rng.poisson(50, len(elapsed_s)).cumsum()
            for name in ("all", *(f"size_{n}_um" for n in range(32)))
        },
    }
    events = [{"kind": "core", "core": {"top_m": 1200}, "since_s": _START_S - 9}, {"kind": "state", "state": "sample"}]
    arrays = {
        "channel": np.tile(np.arange(len(channels)), len(elapsed_s)),
        "time_utc_s": np.repeat(_START_S + elapsed_s, len(channels)),
        "value": np.stack(list(channels.values()), axis=1).ravel(),
    }
    event_lines = [json.dumps(event | {"time_s": _START_S}) for event in events]
    return Message("line", {"channels": list(channels), "events": event_lines, "reading_id": 0}, arrays)
