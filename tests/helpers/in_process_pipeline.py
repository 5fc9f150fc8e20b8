"""Records a run with the real scanner, analyser and recorder in one process, for tests that need no real workers."""

import meltline
from meltline.pipeline.config_builder import build_process_config
from meltline.pipeline.in_process import InProcessReader
from meltline_core.io.message_codec import Message
from meltline_core.settings.pipeline import Settings
from meltline_models.model_set import ModelSet
from meltline_results.storage.recorder import RunRecorder
from meltline_results.storage.run_paths import RunPaths


def record_in_process(input_paths, output_path, model=None, sheet=None, **settings_sections):
    """Record `input_paths` and return the finished run. `input_paths` and `model` may each be one value or a list."""
    model_set = ModelSet.open(_to_list(model or []))
    settings = Settings().with_overrides(**settings_sections)
    run_config = build_process_config(_to_list(input_paths), output_path, model_set, settings, sheet, is_live=False).job
    reader = InProcessReader(run_config)
    recorder = RunRecorder(RunPaths(output_path), run_config, "")
    for _, batch in reader.iter_results(model_set):
        recorder.commit_messages([*_pop_sample_messages(reader), Message.from_batch(batch)])
    recorder.commit_messages(_pop_sample_messages(reader))
    recorder.seal_run()
    return meltline.open_run(output_path)


def _to_list(value):
    return value if isinstance(value, list) else [value]


def _pop_sample_messages(reader):
    return [Message("sample", {"sample": sample.model_dump()}) for sample in reader.pop_sample_updates()]
