"""Tests FlowCam files, annotations and label tables that were edited or resaved in another program or locale."""

import zipfile

import pytest

from meltline.training_data.dataset_reader import read_label_rows
from meltline_core.errors import InputError
from meltline_drivers.flowcam.ctx_file import read_ctx_file
from meltline_drivers.flowcam.reader import ListReader
from meltline_drivers.flowcam.summary import read_summary
from meltline_drivers.slides import annotations, via

pytestmark = pytest.mark.unit


EXPORT_TEXT = (
    "Particle ID,Diameter (ABD),Volume (ABD),Image File,Timestamp\n"
    "1,31.5,1.57e+004,a.tif,2024-05-16 12:00:00\n"
    "2,9.25,414.5,a.tif,2024-05-16 12:00:00\n"
)
TIMESTAMP_S = 1715860800
"""2024-05-16 12:00:00 in seconds since 1970."""
IMAGE_SIZE_PX = (100, 100)
EXPECTED_BOXES = [[40, 30, 60, 70]]


def write_text_file(path, text):
    """Write `text` as UTF-8 without translating line endings, and return `path`."""
    path.write_bytes(text.encode())
    return path


def parse_labelme_shape(directory, shape_type):
    shape = {"label": "Picea\xa0abies ", "shape_type": shape_type, "points": [[40, 30], [60, 70]]}
    return annotations.parse_labelme(directory, {"shapes": [shape]}, IMAGE_SIZE_PX).annotations


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(EXPORT_TEXT, id="original"),
        pytest.param(EXPORT_TEXT.replace(",", ";").replace(".5;", ",5;").replace(".25", ",25"), id="decimal comma"),
        pytest.param(
            EXPORT_TEXT.replace("Timestamp", "Timestamp,File_name").replace(":00\n", ":00,extra.png\n"),
            id="extra file name column",
        ),
        pytest.param(EXPORT_TEXT.replace("Diameter (ABD)", '"Diameter\n(ABD)"'), id="line break in header"),
        pytest.param(EXPORT_TEXT.replace("2024-05-16 12:00:00", "45428.5"), id="serial date"),
        pytest.param(EXPORT_TEXT.replace("2024-05-16 12:00:00", "16.05.2024 12.00.00"), id="dotted date and time"),
    ],
)
def test_export_variant_gives_same_rows(tmp_path, text):
    (rows,) = ListReader(write_text_file(tmp_path / "run.csv", text)).read_block(is_final=True)
    values = rows.particles[["diameter_abd_um", "volume_abd_um3", "instrument_time_s"]].tolist()
    assert values == [(31.5, 15700, TIMESTAMP_S), (9.25, 414.5, TIMESTAMP_S)]
    assert rows.extra_columns["collage"].tolist() == ["a.tif"] * 2


def test_summary_with_extra_cells_and_ctx_file_with_quoted_value_are_read(tmp_path):
    summary_path = write_text_file(tmp_path / "a_summary.csv", "Start Time,2024-05-16  12:00:00,late\nCount,212,\n")
    summary = read_summary(summary_path)
    assert summary.particle_count == 212
    assert summary.start_local_s == TIMESTAMP_S
    ctx_path = write_text_file(tmp_path / "a.ctx", '[Fluid]\nCalibrationConstant="0,55"\n')
    assert read_ctx_file(ctx_path).um_per_px == 0.55


@pytest.mark.parametrize(
    "line", ["0 0.5 0.5 0.2 0.4", "0\t0,5\t0,5\t0,2\t0,4", "0, 0.5, 0.5, .2, .4", "0;0,5;0,5;,2;,4"]
)
def test_yolo_line_is_read_with_any_delimiter_and_decimal_separator(tmp_path, line):
    path = write_text_file(tmp_path / "a.txt", line)
    assert annotations.read_yolo(path, IMAGE_SIZE_PX, ["Pinus"]).boxes.tolist() == EXPECTED_BOXES


@pytest.mark.parametrize("class_index", ["0.7", "inf"])
def test_yolo_line_with_non_integer_class_index_raises_error(tmp_path, class_index):
    path = write_text_file(tmp_path / "a.txt", f"{class_index} 0.5 0.5 0.2 0.4")
    with pytest.raises(InputError, match="line 1"):
        annotations.read_yolo(path, IMAGE_SIZE_PX, [])


def test_shape_type_is_case_insensitive_and_unknown_type_raises_error(tmp_path):
    assert parse_labelme_shape(tmp_path, "Rectangle ").class_names.tolist() == ["Picea abies"]
    assert parse_labelme_shape(tmp_path, "Rectangle").boxes.tolist() == EXPECTED_BOXES
    with pytest.raises(InputError, match="unsupported shape 'box'"):
        parse_labelme_shape(tmp_path, "box")

    region = {"shape_attributes": {"name": "Rect", "x": "40", "y": "30", "width": "20", "height": "40"}}
    annotations_by_image = via.parse_via_json(tmp_path, {"a": {"filename": "day\\a.png", "regions": [region]}})
    assert annotations_by_image["day/a.png"].boxes.tolist() == EXPECTED_BOXES


def test_label_table_is_normalised_and_unclosed_quote_raises_error(tmp_path):
    text = "Labels\r\rFile;Class;Run\ra.png;Ce\u0301dre;run\xa01\r;;\rFile;Class;Run\r# checked\rb.png;Cédre;run 1\r"
    path = write_text_file(tmp_path / "labels.csv", text)
    labels = read_label_rows(path, print)
    assert labels.class_names.tolist() == ["Cédre"] * 2
    assert labels.run_names == ["run 1"] * 2

    write_text_file(path, 'file,class\na.png,"dust\nb.png,tephra\n')
    with pytest.raises(InputError, match="line 2: a quotation mark is not closed"):
        read_label_rows(path, print)


def test_corrupt_label_table_in_zip_archive_raises_error(tmp_path):
    archive_path = tmp_path / "set.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("labels.csv", "file,class\na.png,dust\n")
    archive_path.write_bytes(archive_path.read_bytes().replace(b"dust", b"rust"))
    with pytest.raises(InputError, match="CRC"):
        read_label_rows(archive_path, print)
