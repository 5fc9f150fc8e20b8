"""Reading classifier data sets from class directories, zip archives, FlowCam runs and label tables.

A `.cla` file holds the classes that were assigned to a run's particles in the FlowCam's software; such a run is
"sorted". A library is a FlowCam file of example particles. A split is the training, validation or test set.
"""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.errors import InputError
from meltline_drivers.flowcam.cla_file import read_cla_file
from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY
from tests.helpers.simulated_flowcam import simulate_run
from tests.helpers.skip_markers import needs_real_flowcam_data

SPLIT_NAMES = ("train", "validation", "test")
CLA_TEXT = "v3 1 Mine 2 dust OR 0 2 1 2 glass OR 0 1 3".replace(" ", "\n")
"""Assigns particles 1 and 2 to `dust`, and particle 3 to `glass`."""


def list_digests_with_classes(dataset):
    """Return the sorted (image hash, class name) pairs, which do not depend on file names or order."""
    class_names = np.array(dataset.classes)[dataset.labels]
    return sorted(zip(dataset.digests.tolist(), class_names.tolist(), strict=True))


@pytest.fixture
def two_class_directory(labelled_directory, tmp_path):
    """Return a writable copy of the classes `camp` and `dust`."""
    return shutil.copytree(labelled_directory, tmp_path / "data", ignore=shutil.ignore_patterns("q*", "co*", "grim"))


def test_splits_partition_dataset_independently_of_file_names(labelled_directory, tmp_path):
    renamed_directory = shutil.copytree(labelled_directory, tmp_path / "renamed")
    for path in renamed_directory.glob("*/*.png"):
        path.rename(path.with_name(f"x{path.stem[::-1]}.png"))
    dataset = read_labelled_dataset(labelled_directory)
    renamed_test_split = read_labelled_dataset(renamed_directory).select_split("test")
    assert list_digests_with_classes(dataset.select_split("test")) == list_digests_with_classes(renamed_test_split)

    split_contents = []
    for split_name in SPLIT_NAMES:
        split_contents += list_digests_with_classes(dataset.select_split(split_name))
    assert sorted(split_contents) == list_digests_with_classes(dataset)


@pytest.mark.parametrize("image_count", range(10, 21))
def test_small_class_is_in_every_split(two_class_directory, image_count):
    dataset = read_labelled_dataset(two_class_directory).limit_per_class(image_count)
    for split_name in SPLIT_NAMES:
        assert set(dataset.select_split(split_name).labels) == {0, 1}


def test_zip_is_read_despite_wrapper_directory_splits_and_corrupt_image(two_class_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for index, path in enumerate(sorted(two_class_directory.glob("*/*.png"))):
            split_name = "train" if index % 2 else "Test"
            archive.write(path, f"set/{split_name}/{path.parent.name}/{path.name}")
        archive.writestr("set/train/dust/broken.png", "nothing")
        archive.writestr("__MACOSX/set/._x.png", "nothing")
    warnings = []
    dataset = read_labelled_dataset(tmp_path / "set.zip", warnings.append)
    assert list_digests_with_classes(dataset) == list_digests_with_classes(read_labelled_dataset(two_class_directory))
    assert len(warnings) == 1
    assert "broken.png" in warnings[0]


def test_directories_that_differ_in_case_are_one_class(two_class_directory):
    (two_class_directory / "Dust").mkdir()
    shutil.move(next(two_class_directory.glob("dust/*.png")), two_class_directory / "Dust")
    assert len(read_labelled_dataset(two_class_directory).classes) == 2


def test_single_class_runs_are_never_divided_between_splits(tmp_path):
    for seed in range(8):
        class_name = ("ash", "dust")[seed % 2]
        output_format = ("run", "frames", "export")[seed % 3]
        simulate_run(tmp_path / class_name / f"day {seed}", 15, output_format, seed=seed)
    dataset = read_labelled_dataset(tmp_path)
    assert dataset.classes == ("ash", "dust")
    assert len(set(dataset.run_names)) == 8
    assert dataset.is_simulated
    assert np.isfinite(dataset.features).all(axis=0).sum() >= 10
    assert max(image.shape[1] for image in dataset.images) < 400

    test_split = dataset.select_split("test")
    assert set(test_split.run_names).isdisjoint(dataset.select_split("train").run_names)
    assert set(test_split.labels) == {0, 1}
    assert dataset.test_set_description == "held out by run, 2 of 8"
    assert len(set(zip(dataset.run_names, dataset.assign_folds(5), strict=True))) == 8

    six_runs = dataset.select_rows(~np.isin(dataset.run_names, ["ash/day 0", "dust/day 7"]))
    calibration_set, description = six_runs.select_calibration_set()
    assert description == "by run, 2 of 6"
    assert set(calibration_set.run_names).isdisjoint(six_runs.select_split("train").run_names)


def test_runs_are_labelled_by_directory_unless_any_run_has_cla_file(tmp_path):
    for seed, relative_path in enumerate(("train/ash/a", "test/dust/b")):
        simulate_run(tmp_path / relative_path, 10, seed=seed)
    assert read_labelled_dataset(tmp_path).classes == ("ash", "dust")

    (tmp_path / "train/ash/a/a.cla").write_text(CLA_TEXT)
    simulate_run(tmp_path / "April" / "c", 10, seed=2)
    warnings = []
    dataset = read_labelled_dataset(tmp_path, warnings.append)
    assert dataset.classes == ("dust", "glass")
    assert len(set(dataset.run_names)) == 2
    assert "in no .cla" in warnings[0]


def test_image_next_to_sorted_run_is_read_once_when_its_path_repeats_the_class(labelled_directory, tmp_path):
    simulate_run(tmp_path / "a", 10, seed=0)
    (tmp_path / "a" / "a.cla").write_text(CLA_TEXT)
    sorted_count = len(read_labelled_dataset(tmp_path).labels)
    with zipfile.ZipFile(tmp_path / "dust.zip", "w") as archive:
        archive.write(next(labelled_directory.glob("dust/*.png")), "dust/1.png")
    warnings = []
    assert len(read_labelled_dataset(tmp_path, warnings.append).labels) == sorted_count + 1
    assert not warnings


def write_class_archives(source_directory, output_directory, inner_names):
    """Write one zip per class, with its images alternating between the two directories `inner_names`."""
    output_directory.mkdir()
    for class_name in ("camp", "dust"):
        with zipfile.ZipFile(output_directory / f"{class_name}.zip", "w") as archive:
            archive.writestr("SIMULATED.txt", "")
            for index, path in enumerate(source_directory.glob(f"{class_name}/*.png")):
                archive.write(path, f"{inner_names[index % 2]}/{path.name}")


@pytest.mark.parametrize(("inner_names", "class_level"), [(("images", "images"), None), (("day 1", "day 2"), "outer")])
def test_zip_name_is_class_of_images_in_its_subdirectories(two_class_directory, tmp_path, inner_names, class_level):
    write_class_archives(two_class_directory, tmp_path / "zips", inner_names)
    dataset = read_labelled_dataset(tmp_path / "zips", class_directory_level=class_level)
    assert list_digests_with_classes(dataset) == list_digests_with_classes(read_labelled_dataset(two_class_directory))
    assert dataset.is_simulated


def test_recurring_inner_directories_require_explicit_class_level(two_class_directory, tmp_path):
    write_class_archives(two_class_directory, tmp_path / "zips", ("day 1", "day 2"))
    with pytest.raises(InputError, match="either level could be the classes") as exception_info:
        read_labelled_dataset(tmp_path / "zips")
    assert exception_info.value.settings == ("classes_in",)
    assert read_labelled_dataset(tmp_path / "zips", class_directory_level="inner").classes == ("day 1", "day 2")


def test_cla_file_is_parsed_by_line_position_and_filter_classes_are_skipped(tmp_path):
    text = "v3 1 Mine 3 7 OR 0 2 1 2 ash AND 0 2 2 3 big OR 1 C:\\big.fil 1 4"
    lines = text.split()
    cla_path = tmp_path / "run.cla"
    cla_path.write_text("\r\n".join(lines))
    class_names_by_id, skip_reasons = read_cla_file(cla_path)
    assert class_names_by_id == {1: "7", 3: "ash"}
    assert len(skip_reasons) == 2

    cla_path.write_text("\n".join(lines[:-1]))
    with pytest.raises(InputError, match="cut short"):
        read_cla_file(cla_path)


@needs_real_flowcam_data
def test_real_runs_libraries_and_tables_have_expected_class_counts():
    sorted_run = read_labelled_dataset(FLOWCAM_DATA_DIRECTORY / "station40-vs4.0-run")
    assert len(sorted_run.labels) == 3122
    assert np.bincount(sorted_run.labels).max() == 2140
    library = read_labelled_dataset(FLOWCAM_DATA_DIRECTORY / "pml-library")
    assert len(library.labels) == 33

    table_directory = FLOWCAM_DATA_DIRECTORY / "vickot-vs4.19-runs"
    table_dataset = read_labelled_dataset(table_directory)
    assert np.bincount(table_dataset.labels).tolist() == [2295, 287, 418]
    assert len(set(table_dataset.select_split("test").run_names)) == 1
    with pytest.raises(InputError, match="no labelled images"):  # Only filters filled this run's .cla.
        read_labelled_dataset(next(table_directory.glob("7-*")))


@pytest.mark.parametrize(
    ("delimiter", "decimal_separator", "preamble"),
    [("\t", ".", ""), (";", ",", "Export of May\n\n"), (",", ".", "\ufeff")],
)
def test_only_validated_rows_of_ecotaxa_export_are_read(
    record_run, run_directory, tmp_path, delimiter, decimal_separator, preamble
):
    run = record_run(run_directory, model="icecore-sim")
    run.export(tmp_path / "taxa.zip")
    shutil.unpack_archive(tmp_path / "taxa.zip", tmp_path / "taxa")
    table_path = next((tmp_path / "taxa").glob("ecotaxa_*.tsv"))
    rows = pd.read_csv(table_path, sep="\t", skiprows=[1])
    rows.loc[:49, ["object_annotation_status", "object_annotation_category"]] = ["validated", "Ærø ash"]
    table_text = rows.rename(columns=str.upper).to_csv(sep=delimiter, decimal=decimal_separator, index=False)
    table_path.write_text(preamble + table_text + "\n\n")

    dataset = read_labelled_dataset(tmp_path / "taxa")
    assert dataset.classes == ("Ærø ash",)
    assert len(dataset.labels) == 50
    assert set(dataset.run_names) == {"ice"}
    # Feature 11 is `diameter_abd_um`.
    assert dataset.features[:, 11] == pytest.approx(rows.object_diameter_abd_um[:50].to_numpy())


@pytest.fixture
def dust_paths(two_class_directory):
    """Return the paths of three images, relative to `two_class_directory`."""
    return [path.relative_to(two_class_directory) for path in sorted(two_class_directory.glob("dust/*.png"))[:3]]


def test_table_warns_about_unlisted_conflicting_and_missing_images(two_class_directory, dust_paths):
    first_path, second_path, third_path = dust_paths
    (two_class_directory / "camp" / third_path.name).unlink(missing_ok=True)
    table_text = (
        f"file,class\n{first_path},a\n{first_path},b\n{second_path},a\n{second_path},a\ncamp/{third_path.name},a"
    )
    (two_class_directory / "labels.csv").write_text(table_text)
    warnings = []
    assert len(read_labelled_dataset(two_class_directory, warnings.append).labels) == 1
    for expected_text, warning in zip(("have no label", "as a and as b", "no such image"), warnings, strict=True):
        assert expected_text in warning


def test_object_with_several_ranked_images_is_one_example(two_class_directory, dust_paths):
    first_path, second_path, third_path = dust_paths
    table_text = f"file,class,object_id,img_rank\n{first_path},a,x,2\n{second_path},a,x,1\n{third_path},b,y,1"
    (two_class_directory / "labels.csv").write_text(table_text)
    assert len(read_labelled_dataset(two_class_directory).labels) == 2


def test_table_with_two_class_columns_is_rejected(two_class_directory, dust_paths):
    (two_class_directory / "labels.csv").write_text(f"file,class,label\n{dust_paths[0]},a,b")
    with pytest.raises(InputError, match="are both class"):
        read_labelled_dataset(two_class_directory)
