"""A classifier can be applied to every kind of run file of format version 1, and withdrawn again."""

import h5py
import pandas as pd
import pytest

import meltline
from tests.compatibility.conftest import unpack_archive
from tests.compatibility.write_archive import ARCHIVE_DIRECTORY
from tests.helpers.linear_models import fit_size_model
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.fixture
def archive_directory():
    with unpack_archive(REPOSITORY_ROOT / "tests/fixtures/format_1.tar.xz", ARCHIVE_DIRECTORY) as directory:
        yield directory


def test_sealed_runs_take_a_model_and_return_to_their_own(archive_directory, tmp_path):
    paths = [archive_directory / f"{name}.h5" for name in ("flow", "calibrated", "slide", "sector")]
    for path in [*paths, min(archive_directory.glob("line/runs/*.h5"))]:
        run = meltline.open_run(path)
        particles = run.particles
        summary = run.summary()
        model = fit_size_model(run, tmp_path / path.stem, ["small", "large"])

        applied_run = meltline.apply_model(path, model)

        assert {"small", "large"} <= set(applied_run.particles.class_name), path
        assert applied_run.particles.class_name_0.tolist() == particles.class_name.tolist()
        assert applied_run.summary()["counted"] == summary["counted"]
        applied_run.export(tmp_path / f"{path.stem}.csv")
        if run.config.line:
            pd.testing.assert_series_equal(applied_run.particles.depth_m, particles.depth_m)
            with h5py.File(path) as file:
                stored_counts = file["bin_classes/count"][...]
                assert stored_counts.shape[1] == len(file["classes/name"]) + 1
            assert applied_run.by_depth().query("class_name == 'small'")["count"].sum() > 0
        restored_run = meltline.restore_model(path, 0)
        pd.testing.assert_frame_equal(restored_run.particles[particles.columns], particles)
        assert restored_run.summary()["samples"] == summary["samples"]
