"""Test the embeddings of runs that store none, and their cache."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import meltline
from meltline.embeddings.background import BackgroundEmbedder
from meltline.embeddings.cache_file import EmbeddingCacheFile
from meltline.embeddings.run_embeddings import RunEmbeddings
from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import DiskError
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.selection import select_encoder
from meltline_results.storage.reader import open_run_file
from tests.helpers.commands import run_json_command
from tests.helpers.polling import wait_until

DIMENSIONS = 10
APPEND_SCRIPT = """
import sys, pathlib, numpy as np
from meltline.embeddings.cache_file import EmbeddingCacheFile
cache = EmbeddingCacheFile(pathlib.Path(sys.argv[1]), "run", "encoder", 10)
for ids in np.split(np.random.default_rng(int(sys.argv[2])).permutation(3000), 300):
    cache.append_embeddings(ids, ((ids[:, None] + np.arange(10)) % 127).astype(np.int8))
"""


def create_cache(path, run_id="run"):
    return EmbeddingCacheFile(path, run_id, "encoder", DIMENSIONS)


def build_embeddings(particle_ids):
    return ((particle_ids[:, None] + np.arange(DIMENSIONS)) % 127).astype(np.int8)


def compute_expected_embeddings(run):
    """Return the encoder's embedding of each row of the run file."""
    with open_run_file(run.path) as reader:
        particle_ids = reader.read_column("particles", "particle_id")
    model = select_encoder(is_slide=False)
    return Encoder(model.directory, model.spec, "cpu")(CropBuffer.from_images(run.crops(particle_ids)))


def disable_encoder(monkeypatch):
    monkeypatch.setattr(Encoder, "__call__", lambda *_: pytest.fail("a cached crop was embedded again"))


@pytest.fixture
def unclassified_run(record_run, flowcam_directories, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return record_run(flowcam_directories["run"])


@pytest.mark.unit
def test_truncated_and_damaged_records_are_missing_and_can_be_written_again(tmp_path):
    particle_ids = np.arange(100) * 7
    path = tmp_path / "cache"
    create_cache(path).append_embeddings(particle_ids, build_embeddings(particle_ids))
    data = bytearray(path.read_bytes()[:-5])
    data[500:600] = bytes(100)
    data[1000] ^= 1
    path.write_bytes(data)

    cache = create_cache(path)
    embeddings, is_cached = cache.read_embeddings(particle_ids)
    assert 90 <= is_cached.sum() <= 93
    assert np.array_equal(embeddings, build_embeddings(particle_ids) * is_cached[:, None])
    cache.append_embeddings(particle_ids, build_embeddings(particle_ids))
    assert np.array_equal(create_cache(path).read_embeddings(particle_ids)[0], build_embeddings(particle_ids))


@pytest.mark.unit
def test_cache_of_another_run_is_replaced_and_a_foreign_file_is_kept(tmp_path):
    particle_ids = np.arange(20)
    old_cache = create_cache(tmp_path / "cache", "old run")
    old_cache.append_embeddings(particle_ids, build_embeddings(particle_ids))
    assert old_cache.contains_ids(particle_ids).all()
    new_cache = create_cache(tmp_path / "cache")
    assert not new_cache.contains_ids(particle_ids).any()
    new_cache.append_embeddings(particle_ids, -build_embeddings(particle_ids))
    assert np.array_equal(new_cache.read_embeddings(particle_ids)[0], -build_embeddings(particle_ids))
    assert not old_cache.read_embeddings(particle_ids)[1].any()

    (tmp_path / "notes").write_text("melted on Friday")
    with pytest.raises(FileExistsError):
        create_cache(tmp_path / "notes").append_embeddings(particle_ids, build_embeddings(particle_ids))
    assert (tmp_path / "notes").read_text() == "melted on Friday"


def test_two_processes_store_each_particle_once(tmp_path):
    path = tmp_path / "cache"
    writers = [subprocess.Popen([sys.executable, "-c", APPEND_SCRIPT, path, seed]) for seed in "12"]
    assert [writer.wait() for writer in writers] == [0, 0]
    particle_ids = np.arange(3000)
    assert np.array_equal(create_cache(path).read_embeddings(particle_ids)[0], build_embeddings(particle_ids))
    create_cache(tmp_path / "reference").append_embeddings(particle_ids, build_embeddings(particle_ids))
    assert path.stat().st_size == (tmp_path / "reference").stat().st_size


def test_cached_embeddings_follow_their_particles_when_rows_are_reordered(unclassified_run, monkeypatch):
    expected = compute_expected_embeddings(unclassified_run)
    rows = np.arange(len(expected))
    run_embeddings = RunEmbeddings.from_run_path(unclassified_run.path)
    assert np.array_equal(run_embeddings.read_rows(rows[5::3]), expected[5::3])
    assert np.array_equal(run_embeddings.read_rows(rows, timeout_s=0).any(axis=1), np.isin(rows, rows[5::3]))
    run_embeddings.fill_cache(slice(0, len(rows)), is_reversed=True)

    with h5py.File(unclassified_run.path, "r+") as file:
        for dataset in file["particles"].values():
            dataset[:] = dataset[:][::-1]
    disable_encoder(monkeypatch)
    assert np.array_equal(RunEmbeddings.from_run_path(unclassified_run.path).read_rows(rows), expected[::-1])


def test_unwritable_run_directory_uses_the_user_cache_or_none(unclassified_run, tmp_path, monkeypatch):
    expected = compute_expected_embeddings(unclassified_run)
    all_rows = slice(0, len(expected))
    # Permissions do not restrain root, and a directory in the cache's place fails in the same way.
    cache_suffix = f".h5.embeddings-{select_encoder(is_slide=False).sha256[:12]}"
    unclassified_run.path.with_suffix(cache_suffix).mkdir()
    (tmp_path / "user-cache").write_text("not a directory")
    run_embeddings = RunEmbeddings.from_run_path(unclassified_run.path)
    assert np.array_equal(run_embeddings.read_slice(all_rows), expected)
    with pytest.raises(DiskError, match="cannot be cached"):
        run_embeddings.fill_cache(all_rows)

    (tmp_path / "user-cache").unlink()
    run_embeddings.fill_cache(all_rows)
    disable_encoder(monkeypatch)
    assert np.array_equal(RunEmbeddings.from_run_path(unclassified_run.path).read_slice(all_rows), expected)


def test_background_process_fills_the_cache(unclassified_run, monkeypatch):
    expected = compute_expected_embeddings(unclassified_run)
    embedder = BackgroundEmbedder(unclassified_run.path)
    embedder.ensure_running(len(expected))
    wait_until(lambda: embedder.finished_count == len(expected) or embedder.error)
    assert not embedder.error
    disable_encoder(monkeypatch)
    embeddings = RunEmbeddings.from_run_path(unclassified_run.path).read_slice(slice(0, len(expected)))
    assert np.array_equal(embeddings, expected)


def test_similar_works_for_a_run_without_a_model(unclassified_run, tmp_path):
    embeddings = compute_expected_embeddings(unclassified_run).astype(float)
    with open_run_file(unclassified_run.path) as reader:
        particle_ids = reader.read_column("particles", "particle_id")
    similarities = embeddings @ embeddings[3] / np.linalg.norm(embeddings, axis=1) / np.linalg.norm(embeddings[3])
    expected_ids = particle_ids[np.argsort(-similarities)[1:6]].tolist()
    assert meltline.open_run(unclassified_run.path).similar(particle_ids[3], 5).particle_id.tolist() == expected_ids
    copy_path = shutil.copy(unclassified_run.path, tmp_path)
    matches = run_json_command("similar", copy_path, particle_ids[3], "--count", 5)
    assert [match["particle_id"] for match in matches] == expected_ids
