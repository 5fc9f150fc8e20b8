"""Carries a model that was applied to one of a melt line's run files over to the next.

The model is copied into the line's output directory, because the sealed (finished) file may be moved away. It is
carried until another is applied, or the model that the line records with is selected again or changed.
"""

import logging
import shutil

from meltline.melt_line import journal_keys
from meltline.pipeline.config_builder import build_classifier_card
from meltline.pipeline.relabelling.planning import check_trigger_classes, plan_model_change, write_model_directory
from meltline_core.errors import ModelError, SettingsError
from meltline_core.io.atomic_output import sync_files
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.model_set import ModelSet
from meltline_results.melt_line.device_journal import DeviceJournal
from meltline_results.model_history import build_recorded_config
from meltline_results.run_config import RunConfig
from meltline_results.storage.model_change import read_model_files
from meltline_results.storage.model_request import write_model_request
from meltline_results.storage.reader import RunFileReader
from meltline_results.storage.run_paths import RunPaths

logger = logging.getLogger(__name__)

_DIRECTORY_NAME = ".applied-model"


def save_applied_model(device_journal: DeviceJournal, reader: RunFileReader) -> None:
    """Keep the current model of a sealed run file for the next one. This is idempotent."""
    config = reader.config
    if config.model_history is None:
        return
    directory = reader.path.with_name(_DIRECTORY_NAME)
    shutil.rmtree(directory, ignore_errors=True)
    recorded_sha256 = None
    if file_contents := read_model_files(reader, config.model_index):
        directory.mkdir()
        write_model_directory(file_contents, directory)
        sync_files(directory)
        recorded_sha256 = build_recorded_config(config).model_sha256
    device_journal.write_entries([], [], {journal_keys.APPLIED_MODEL_BASE: recorded_sha256})


def request_saved_model(device_journal: DeviceJournal, run_paths: RunPaths, run_config: RunConfig) -> None:
    """Make any saved model the first request of the new run file, which is recorded with `run_config`."""
    recorded_sha256 = device_journal.get_state(journal_keys.APPLIED_MODEL_BASE)
    is_cancelled = device_journal.get_state(journal_keys.IS_APPLIED_MODEL_CANCELLED)
    if recorded_sha256 == run_config.model_sha256 and not is_cancelled:
        try:
            model = ClassifierModel.open(run_paths.path.with_name(_DIRECTORY_NAME))
            check_trigger_classes(run_config, build_classifier_card(ModelSet(model)))
        except (ModelError, SettingsError) as error:
            logger.warning("the model that was applied to the previous run file is not carried over: %s", error)
        else:
            write_model_request(run_paths, plan_model_change(run_config, model))
            return
    if recorded_sha256 is not None or is_cancelled:
        cleared_state = {journal_keys.APPLIED_MODEL_BASE: None, journal_keys.IS_APPLIED_MODEL_CANCELLED: False}
        device_journal.write_entries([], [], cleared_state)
