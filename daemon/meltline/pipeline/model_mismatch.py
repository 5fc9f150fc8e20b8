"""Refuses to resume a run with other models than those that recorded it, and says how to continue.

A model is identified by its hash. A shipped model keeps its name when a release replaces its weights.
"""

import shlex
from pathlib import Path

from meltline.processes.process_config import ProcessConfig
from meltline_core.errors import OutputError
from meltline_core.user_message import CommandOption, Setting, UserMessage
from meltline_results.model_description import describe_models
from meltline_results.run_config import RunConfig
from meltline_results.storage.reader import open_run_file
from meltline_results.storage.run_paths import RunPaths


def check_models_unchanged(run_paths: RunPaths, config: ProcessConfig) -> None:
    """Raise `OutputError` if the run at `run_paths` differs from `config` in its models and in nothing else."""
    stored_config = run_paths.read_stored_config()
    if stored_config is None or stored_config.model_hashes == config.job.model_hashes:
        return
    stored_models = {"model": stored_config.model, "detector": stored_config.detector}
    if config.job.merge_previous_config(stored_config).model_copy(update=stored_models).list_differences(stored_config):
        return
    raise OutputError(
        t"{run_paths.path} was recorded with {describe_models(stored_config)}, and cannot be resumed with "
        t"{describe_models(config.job)}. It is unchanged. {_format_resume_advice(stored_config, config.job)} "
        t"{_format_continuation_advice(run_paths, stored_config, config)}",
        code="run_config_mismatch",
    )


def _format_resume_advice(stored_config: RunConfig, run_config: RunConfig) -> UserMessage:
    """Return the sentence on resuming the run with its own models."""
    if not (stored_config.model or stored_config.detector):
        return UserMessage(t"To resume it, omit {Setting('model')}.")
    cards = ((stored_config.model, run_config.model), (stored_config.detector, run_config.detector))
    for stored_card, card in cards:
        if stored_card and card and stored_card.name == card.name and stored_card.sha256 != card.sha256:
            return UserMessage(
                t"An upgrade or a training has replaced the weights of {card.name}. "
                t"To resume the run, give {Setting('model')} the path of a copy of the earlier model directory."
            )
    return UserMessage(t"To resume it, give {Setting('model')} as before.")


def _format_continuation_advice(run_paths: RunPaths, stored_config: RunConfig, config: ProcessConfig) -> str:
    """Return the sentence on continuing with the models of `config`, in another run file."""
    run_path = shlex.quote(str(run_paths.path))
    steps = []
    if run_paths.journal_path.exists():
        steps.append(f"seal it with `meltline recover {run_path}`")
    if _can_recompute(stored_config, config.job):
        new_path = shlex.quote(str(_find_unused_path(run_paths.path)))
        options = " ".join(str(CommandOption("model", shlex.quote(location))) for location in config.model_folders)
        effects = "keeps the reviews"
        if _can_have_applied_models(run_paths):
            effects += " and drops any applied models, with their labels"
        steps.append(f"run `meltline recompute {run_path} -o {new_path} {options}`, which {effects}")
        steps.append(f"repeat this command with the output {new_path}")
    else:
        steps.append("repeat this command with another output")
    return f"Otherwise {', then '.join(steps)}"


def _can_have_applied_models(run_paths: RunPaths) -> bool:
    """Return whether the run has applied models, or has a journal, whose later messages may hold some."""
    if run_paths.journal_path.exists():
        return True
    with open_run_file(run_paths.path) as reader:
        return reader.config.model_history is not None


def _can_recompute(stored_config: RunConfig, run_config: RunConfig) -> bool:
    """Return whether `recompute` can apply the models of `run_config` to every particle of the stored run."""
    if stored_config.modality != run_config.modality:
        return False
    if run_config.detector:
        return True
    has_all_crops = all(fraction == 1 for fraction in stored_config.settings.storage.keep_crops.values())
    return run_config.model is not None and has_all_crops


def _find_unused_path(run_path: Path) -> Path:
    """Return the first of `RUN-2.h5`, `RUN-3.h5` and so on that does not exist."""
    number = 2
    while (path := run_path.with_stem(f"{run_path.stem}-{number}")).exists():
        number += 1
    return path
