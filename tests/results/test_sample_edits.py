"""Values that are typed into the sample table: parsing, storage, conflicts, and their effect on results."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest

import meltline
from meltline_core.errors import OutputError, SettingsError
from meltline_results.sample_edits import pending_file, store
from meltline_results.sample_edits.pending_file import get_pending_edits_path
from meltline_results.sample_edits.planning import CellChange, InvalidCellsError
from meltline_results.sample_edits.store import save_sample_edits
from meltline_results.storage import file_copy, file_transaction
from tests.helpers.in_process_commands import invoke_command
from tests.helpers.in_process_pipeline import record_in_process
from tests.helpers.in_process_watch import record_finished_input
from tests.helpers.paired_samples import write_sample_run, write_slide_run
from tests.helpers.sample_edits import edit_sealed_run, read_sample_summaries, save_cells
from tests.helpers.simulated_flowcam import simulate_run

TYPED_VALUES = {
    "a": {"depth_top_m": "10,5", "depth_bottom_m": "11", "dilution": "4"},
    "c": {"role": "Blank"},
}
EQUIVALENT_SHEET = "sample,top_m,bottom_m,role,volume_before_ml,volume_after_ml\na,10.5,11,,1,4\nb,,,,,\nc,,,blank,,\n"
DERIVED_DATASETS = ["particles/depth_m", "particles/water"]


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    for seed, name in enumerate("abc"):
        simulate_run(directory / name, frame_count=12, seed=seed)
    return directory


@pytest.fixture
def run_path(tmp_path):
    return write_sample_run(tmp_path / "run.h5", {name: np.linspace(1, 9, 20) for name in "abc"})


def write_sheet(directory, text):
    path = directory / "sheet.csv"
    path.write_text(text)
    return path


def read_derived_datasets(path):
    with h5py.File(path) as file:
        return {name: file[name][...] for name in DERIVED_DATASETS}


def read_depths_m(run_path, **options):
    return {name: sample["depth_top_m"] for name, sample in read_sample_summaries(run_path, **options).items()}


def test_typed_values_give_the_results_and_datasets_of_an_equivalent_sheet(sample_directory, tmp_path):
    expected_run = record_in_process(
        sample_directory, tmp_path / "sheet.h5", sheet=write_sheet(tmp_path, EQUIVALENT_SHEET)
    )
    path = record_in_process(sample_directory, tmp_path / "typed.h5").path
    edit_sealed_run(path, TYPED_VALUES)
    assert not get_pending_edits_path(path).exists()
    run = meltline.open_run(shutil.copy(path, tmp_path / "copy.h5"))
    assert run.summary()["samples"] == expected_run.summary()["samples"]
    pd.testing.assert_frame_equal(run.particles, expected_run.particles)
    np.testing.assert_equal(read_derived_datasets(path), read_derived_datasets(expected_run.path))


def test_empty_bottom_depth_leaves_a_single_depth(run_path):
    save_cells(run_path, {"a": {"depth_top_m": "1", "depth_bottom_m": "2"}})
    save_cells(run_path, {"a": {"depth_bottom_m": ""}, "b": {"depth_top_m": "3", "depth_bottom_m": "-"}})
    samples = read_sample_summaries(run_path)
    assert [(samples[name]["depth_top_m"], samples[name]["depth_bottom_m"]) for name in "ab"] == [(1, 1), (3, 3)]


def test_history_has_old_value_author_and_time(run_path):
    edit_sealed_run(run_path, {"a": {"depth_top_m": "1"}}, author="AB")
    edit_sealed_run(run_path, {"a": {"depth_top_m": "2"}}, author="CD")
    first_edit, second_edit = meltline.open_run(run_path).summary()["sample_edits"]
    assert (first_edit["author"], second_edit["author"]) == ("AB", "CD")
    assert second_edit["old"] == {"depth_top_m": 1, "depth_bottom_m": 1}
    assert second_edit["new"] == {"depth_top_m": 2, "depth_bottom_m": 2}
    assert pd.Timestamp.now("UTC") - pd.Timestamp(second_edit["time_utc"]) < pd.Timedelta(minutes=5)


@pytest.mark.parametrize(
    ("texts", "expected_m"),
    [
        (["1 200,5", " 3 "], [1200.5, 3]),
        (["1,250", "1,3"], [1.25, 1.3]),
        (["1.250", "1e1"], [1.25, 10]),
        (["\uff11\uff12", "n/a"], [12, None]),
    ],
)
def test_numbers_are_read_as_people_type_them(run_path, texts, expected_m):
    save_cells(run_path, {name: {"depth_top_m": text} for name, text in zip("ab", texts, strict=True)})
    assert list(read_depths_m(run_path).values())[:2] == expected_m


@pytest.mark.parametrize(
    ("texts", "expected_message"),
    [
        ({"depth_top_m": "1,200"}, "decimal comma or a thousands comma"),
        ({"depth_top_m": "\u22125"}, "-5 is not between 0 and 10,000"),
        ({"depth_top_m": "12 cm"}, "not a number"),
        ({"depth_top_m": "inf"}, "not a number"),
        ({"depth_top_m": "3", "depth_bottom_m": "2"}, "top depth is below the bottom"),
        ({"depth_bottom_m": "2"}, r"give both 'Top depth \(m\)' and 'Bottom depth \(m\)'"),
        ({"dilution": "0"}, "not greater than 0"),
        ({"dilution": "2", "volume_before_ml": "5"}, "either the dilution or the two volumes"),
        ({"role": "standard"}, "not one of sample"),
        ({"tablets": "2"}, "the columns of this run are"),
    ],
)
def test_one_invalid_cell_prevents_the_whole_save(run_path, texts, expected_message):
    with pytest.raises(InvalidCellsError, match=expected_message):
        save_cells(run_path, {"a": {"depth_top_m": "1"}, "b": texts})
    assert list(run_path.parent.iterdir()) == [run_path]


def test_one_of_several_simultaneous_edits_of_a_cell_succeeds(run_path):
    def save_depth(index):
        change = CellChange(sample="a", column="depth_top_m", text=str(index), old_value=None)
        try:
            return save_sample_edits(run_path, [change], f"user {index}")
        except InvalidCellsError as error:
            return error

    with ThreadPoolExecutor(4) as executor:
        outcomes = list(executor.map(save_depth, range(4)))
    ((edit,),) = [outcome for outcome in outcomes if isinstance(outcome, list)]
    errors = [outcome for outcome in outcomes if not isinstance(outcome, list)]
    assert {error.code for error in errors} == {"edit_conflict"}
    assert all(f"{edit.author} has changed it" in str(error) for error in errors)
    assert read_depths_m(run_path)["a"] == edit.new_values[0]


def test_typed_dilution_leaves_other_samples_undiluted(run_path):
    concentration = read_sample_summaries(run_path)["a"]["concentration_per_ml"]
    save_cells(run_path, {"a": {"dilution": "10"}})
    samples = read_sample_summaries(run_path)
    assert samples["a"]["concentration_per_ml"] == pytest.approx(10 * concentration)
    assert (samples["b"]["concentration_per_ml"], samples["b"]["notes"]) == (concentration, samples["a"]["notes"])


def test_typed_depth_does_not_make_an_unknown_dilution_known(run_path, tmp_path):
    edit_sealed_run(run_path, {"b": {"depth_top_m": "5"}})
    sheet_path = write_sheet(tmp_path, "sample,volume_before_ml,volume_after_ml\na,1,2\n")
    sample = read_sample_summaries(run_path, sample_sheet=sheet_path)["b"]
    assert (sample["depth_top_m"], sample["concentration_per_ml"]) == (5, None)


def test_typed_value_survives_the_same_sheet_but_not_a_corrected_one(sample_directory, tmp_path, caplog):
    sheet_path = write_sheet(tmp_path, "sample,depth_m\na,1\nb,2\n")
    path = record_in_process(sample_directory, tmp_path / "run.h5", sheet=sheet_path).path
    edit_sealed_run(path, {"a": {"depth_top_m": "7"}, "b": {"depth_top_m": "8"}})
    assert read_depths_m(path, sample_sheet=sheet_path) == {"a": 7, "b": 8, "c": None}
    assert "typed values are used in place of the sample sheet's for the depth of a" in caplog.text
    write_sheet(tmp_path, "sample,depth_m\na,1\nb,3\n")
    record_in_process(sample_directory, path, sheet=sheet_path)
    assert read_depths_m(path) == {"a": 7, "b": 3, "c": None}
    assert "the sample sheet replaces the typed values for the depth of b" in caplog.text
    assert len(meltline.open_run(path).config.sample_edits) == 2


def test_sheet_with_the_default_role_warns_of_a_typed_blank(run_path, tmp_path, caplog):
    edit_sealed_run(run_path, {"a": {"role": "blank"}, "b": {"role": "blank"}})
    samples = read_sample_summaries(run_path, sample_sheet=write_sheet(tmp_path, "sample,role\na,sample\n"))
    assert samples["a"]["role"] == "blank"
    assert caplog.messages == ["typed values are used in place of the sample sheet's for the role of a"]


def test_edits_remain_pending_while_recompute_copies_the_file(sample_directory, tmp_path, monkeypatch):
    path = record_in_process(sample_directory / "a", tmp_path / "run.h5").path
    copy_ranges = file_copy._copy_ranges

    def copy_after_edit(*arguments):
        with pytest.raises(OutputError, match="still open"):
            edit_sealed_run(path, {"a": {"depth_top_m": next(depths_m)}})
        copy_ranges(*arguments)

    depths_m = iter(["2", "3"])  # The tables are copied first, and then the images.
    monkeypatch.setattr(store, "_ACCESS_TIMEOUT_S", 0.05)
    monkeypatch.setattr(file_copy, "_copy_ranges", copy_after_edit)
    invoke_command("recompute", path, "--output", tmp_path / "recomputed.h5")
    assert read_depths_m(path) == {"a": 3}


def test_interrupted_save_is_ignored_and_resuming_stores_pending_edits(sample_directory, tmp_path):
    path = record_finished_input(sample_directory, tmp_path / "run.h5").path
    save_cells(path, TYPED_VALUES)
    with get_pending_edits_path(path).open("ab") as file:
        file.write(b'{"run_id": "interrupted')
    assert read_depths_m(path)["a"] == 10.5
    save_cells(path, {"b": {"depth_top_m": "12"}})
    record_finished_input(sample_directory, path)
    assert list(tmp_path.iterdir()) == [path]
    assert read_depths_m(path) == {"a": 10.5, "b": 12, "c": None}
    assert {10.75, 12} < set(read_derived_datasets(path)["particles/depth_m"])


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (file_transaction.FileTransaction, "commit_changes"),
        (file_transaction, "_copy_logged_pages"),
        (pending_file.PendingEditsFile, "clear_if_stored"),
    ],
)
def test_interruption_of_storing_loses_nothing(run_path, monkeypatch, target, name):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(target, name, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            edit_sealed_run(run_path, {"a": {"depth_top_m": "3"}})
    assert read_depths_m(run_path)["a"] == 3
    edit_sealed_run(run_path, {})
    assert list(run_path.parent.iterdir()) == [run_path]
    assert len(meltline.open_run(run_path).config.sample_edits) == 1
    assert np.nansum(read_derived_datasets(run_path)["particles/depth_m"]) == 3 * 20


def test_edits_remain_pending_while_another_program_has_the_file_open(run_path, monkeypatch):
    monkeypatch.setattr(store, "_ACCESS_TIMEOUT_S", 0.05)
    with h5py.File(run_path), pytest.raises(OutputError, match="still open"):
        edit_sealed_run(run_path, {"a": {"depth_top_m": "3"}})
    assert read_depths_m(run_path)["a"] == 3


def test_pending_edits_do_not_apply_to_another_run_at_the_same_path(run_path, tmp_path):
    save_cells(run_path, {"a": {"depth_top_m": "3"}})
    write_sample_run(tmp_path / "other.h5", {"a": np.ones(3)}).replace(run_path)
    assert read_depths_m(run_path) == {"a": None}


def test_damaged_pending_edits_are_reported(run_path):
    get_pending_edits_path(run_path).write_text("damaged\n")
    with pytest.raises(OutputError, match=r"sample-edits is damaged"):
        meltline.open_run(run_path)


def test_read_only_file_and_export_are_refused(run_path, tmp_path):
    export_path = tmp_path / "export.h5"
    invoke_command("export", run_path, "--output", export_path)
    run_path.chmod(0o444)
    for path, expected_message in ((run_path, "is read-only"), (export_path, "is an export")):
        with pytest.raises(SettingsError, match=expected_message):
            save_cells(path, {"a": {"depth_top_m": "3"}})
        assert not get_pending_edits_path(path).exists()


def test_recompute_and_merge_keep_edits_and_a_record_can_be_edited(sample_directory, tmp_path):
    first_path, second_path, third_path = (
        record_in_process(sample_directory / name, tmp_path / f"{name}.h5").path for name in "abc"
    )
    edit_sealed_run(first_path, {"a": TYPED_VALUES["a"]})
    save_cells(second_path, {"b": {"depth_top_m": "12", "depth_bottom_m": "13"}})
    recomputed_path = tmp_path / "recomputed.h5"
    invoke_command("recompute", second_path, "--output", recomputed_path)
    record_path = tmp_path / "record.h5"
    invoke_command("merge", first_path, recomputed_path, "--output", record_path)
    assert read_depths_m(record_path) == {"a": 10.5, "b": 12}
    edit_sealed_run(record_path, {"b": {"depth_top_m": "11.5"}})
    with h5py.File(record_path) as file:
        assert file["coverage/depth_bottom_m"][...].tolist() == [11.5]
    invoke_command("merge", first_path, third_path, "--output", record_path)
    assert read_depths_m(record_path) == {"a": 10.5, "b": 11.5, "c": None}
    assert all(sample["concentration_per_ml"] for sample in read_sample_summaries(record_path).values())
    assert len(meltline.open_run(record_path).config.sample_edits) == 4


def test_typed_marker_spike_gives_a_slide_concentrations(tmp_path):
    path = write_slide_run(tmp_path / "slides.h5", {"a": [30, 10, 20]})
    edit_sealed_run(path, {"a": {"amount_cm3": "0,5", "tablets": "2", "spores_per_tablet": "10 000"}})
    assert read_sample_summaries(path)["a"]["pollen"]["concentration_per_cm3"] == pytest.approx(40 / 20 * 20_000 / 0.5)
