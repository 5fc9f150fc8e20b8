"""Archives of the zip writer, as `zipfile` and Info-ZIP read them."""

import shutil
import subprocess
import time
import zipfile
from datetime import datetime

import pytest

from meltline_results.exports import zip_writer
from meltline_results.exports.zip_writer import ZipMember, ZipWriter


@pytest.fixture(params=[(3, 0x7FFFFFFF), (65_535, 0x7FFFFFFF), (30, 500)], ids=["small", "many members", "large"])
def archive(request, tmp_path, monkeypatch):
    member_count, max_plain_offset = request.param
    monkeypatch.setattr(zip_writer, "_MAX_PLAIN_OFFSET", max_plain_offset)
    images = {f"images/{index}.png": str(index).encode() * (index % 4) for index in range(member_count)}
    table = "Ærø\t1.5\n".encode() * 1000
    path = tmp_path / "archive.zip"
    with path.open("xb") as file:
        writer = ZipWriter(file)
        writer.write_members(ZipMember.from_data(name, data) for name, data in images.items())
        writer.write_members([ZipMember.from_data("table.tsv", table, is_deflated=True)])
        writer.write_directory()
    return path, images | {"table.tsv": table}


def test_zipfile_reads_every_member(archive):
    path, expected_members = archive
    with zipfile.ZipFile(path) as reader:
        assert reader.namelist() == list(expected_members)
        for name in reader.namelist()[-100:]:
            assert reader.read(name) == expected_members[name]
        table_info = reader.getinfo("table.tsv")
    assert table_info.compress_size < table_info.file_size / 10
    assert datetime(*table_info.date_time).timestamp() == pytest.approx(time.time(), abs=120)


@pytest.mark.skipif(not shutil.which("unzip"), reason="unzip is not installed")
def test_archive_passes_the_integrity_check_of_unzip(archive):
    subprocess.run(["unzip", "-tqq", archive[0]], check=True)
