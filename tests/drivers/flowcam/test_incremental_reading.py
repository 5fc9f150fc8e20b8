"""Tests FlowCam runs whose files arrive in a watched directory at intervals longer than the timeouts."""

import pytest

from tests.helpers.stepped_source import SteppedSource

EXPORT_COLUMNS_AS_LIST_FIELDS = (
    "name id image_w image_h src_x src_y src_image cal_const abd_diameter a b c d e timestamp"
)
"""A `.lst` field name for each column of the simulated export. The reader ignores `a` to `e`."""


@pytest.fixture
def source(tmp_path):
    return SteppedSource(tmp_path / "share")


@pytest.fixture
def row_count(flowcam_directories):
    """Return the number of particles in the simulated sample."""
    return len(list(flowcam_directories["export"].glob("*.png")))


def convert_export_to_list(csv_text):
    """Return the text of a `.lst` file with the same particles as `csv_text`."""
    field_lines = [f"{name}|double" for name in EXPORT_COLUMNS_AS_LIST_FIELDS.split()]
    rows = [row.replace(",", "|") for row in csv_text.splitlines()[1:]]
    return "\n".join(["017", f"num-fields|{len(field_lines)}", *field_lines, *rows, ""])


@pytest.mark.parametrize("image_subdirectory", ["ice", "ice/images"])
def test_csv_that_arrives_after_its_images_is_rejected(source, flowcam_directories, row_count, image_subdirectory):
    source.copy_and_poll(flowcam_directories["export"], "*.png", image_subdirectory)
    source.copy_and_poll(flowcam_directories["export"], "*.csv")
    ((rejected_name, reason),) = source.rejections
    assert source.dispatched_count == row_count
    assert rejected_name == "ice.csv"
    assert "process the folder again" in reason


def test_list_that_arrives_after_its_frames_is_rejected(source, flowcam_directories):
    source.copy_and_poll(flowcam_directories["frames"])
    source.copy_and_poll(flowcam_directories["run"], "*.lst")
    ((rejected_name, reason),) = source.rejections
    assert source.dispatched_count == 60
    assert rejected_name == "ice.lst"
    assert "process the folder again" in reason


def test_list_that_arrives_after_its_csv_is_rejected_after_restart(source, flowcam_directories, row_count):
    source.copy_and_poll(flowcam_directories["export"])
    csv_text = (flowcam_directories["export"] / "ice.csv").read_text()
    (source.input_directory / "ice/ice.lst").write_text(convert_export_to_list(csv_text))
    source.restart()
    source.copy_and_poll()
    assert source.dispatched_count == row_count
    assert [name for name, _ in source.rejections] == ["ice.lst"]


@pytest.mark.parametrize(
    ("form", "text_pattern", "image_pattern", "image_subdirectory"),
    [("export", "*.csv", "*.png", "ice"), ("export", "*.csv", "*.png", "ice/images"), ("run", "ice*t*", "*", "ice")],
)
def test_rows_are_not_dispatched_before_first_image_arrives(
    source, flowcam_directories, row_count, form, text_pattern, image_pattern, image_subdirectory
):
    for path in flowcam_directories[form].glob(text_pattern):
        if path.suffix != ".tif":
            source.copy_and_poll(flowcam_directories[form], path.name)
    source.copy_and_poll(subdirectory=image_subdirectory)
    assert not source.work_groups

    source.copy_and_poll(flowcam_directories[form], image_pattern, image_subdirectory)
    assert source.dispatched_count == row_count
    for work_group in source.work_groups:
        assert all(work_group.file_names)


@pytest.mark.parametrize(("form", "text_pattern"), [("export", "*.csv"), ("run", "*[sx]t")])
def test_rows_without_images_are_dispatched_at_stop(source, flowcam_directories, row_count, form, text_pattern):
    source.copy_and_poll(flowcam_directories[form], text_pattern)
    source.stop()
    assert source.dispatched_count == row_count
    assert source.rejections == []


def test_rows_are_dispatched_without_images_if_ctx_file_disables_saving_them(source, run_directory, row_count):
    ctx_path = run_directory / "ice.ctx"
    ctx_path.write_text(ctx_path.read_text().replace("SaveImageFiles=1", "SaveImageFiles=0"))
    source.copy_and_poll(run_directory, "*.[cl][ts][xt]")  # Matches .ctx and .lst.
    assert source.dispatched_count == row_count


@pytest.mark.parametrize("should_restart", [False, True])
def test_list_is_not_dispatched_again_after_first_row_is_deleted(
    source, flowcam_directories, row_count, should_restart
):
    source.copy_and_poll(flowcam_directories["run"])
    list_path = source.input_directory / "ice/ice.lst"
    lines = list_path.read_text().splitlines(keepends=True)
    list_path.write_text("".join(line for line in lines if not line.startswith("1|")))
    if should_restart:
        source.restart()
    source.copy_and_poll()
    assert source.dispatched_count == row_count
    _, reason = source.rejections[0]
    assert "edited" in reason


def test_copy_created_after_dispatch_is_skipped(source, flowcam_directories, row_count):
    source.copy_and_poll(flowcam_directories["run"])
    source.copy_and_poll(flowcam_directories["run"], subdirectory="a")
    assert source.dispatched_count == row_count
    assert source.rejections == []
