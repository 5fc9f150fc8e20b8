"""Runs whose workers share the CUDA server, which is a real process. CUDA itself is mocked."""

import textwrap

import pytest

import meltline
from meltline_core.errors import ModelError
from meltline_models import execution_providers
from tests.helpers.fault_injection import inject_code
from tests.helpers.files import write_pipeline_settings
from tests.helpers.mock_cuda import CUDA_PROVIDER, format_mock_cuda_code
from tests.helpers.run_files import assert_same_rows

MODEL = "icecore-sim"
LOADING_RUN_COUNT = 6
"""Each of the model's two networks is compared with the CPU at three batch sizes."""


def inject_mock_server(monkeypatch, directory, fault=None):
    """Give the server a CUDA with `fault`, and make any use of CUDA inside a worker abort it."""
    monkeypatch.setattr(execution_providers, "has_nvidia_driver", lambda: True)
    inject_code(monkeypatch, directory, "cuda", format_mock_cuda_code(fault, LOADING_RUN_COUNT))
    server_code = (directory / "sitecustomize.py").read_text()
    worker_code = format_mock_cuda_code("abort") + textwrap.dedent("""
        from meltline_models.cuda.client import RemoteNetwork
        from meltline.analysis.analyser import Analyser
        analyse = Analyser.__call__
        def analyse_once_server_has_loaded(analyser, loaded_work):
            RemoteNetwork.is_loaded = lambda _: True
            return analyse(analyser, loaded_work)
        RemoteNetwork.is_loaded = lambda _: False
        Analyser.__call__ = analyse_once_server_has_loaded
    """)
    inject_code(monkeypatch, directory, "worker", worker_code)
    with (directory / "sitecustomize.py").open("a") as file:
        file.write("\n" + server_code)


def test_workers_that_share_server_record_rows_of_cpu(run_directory, record_run, tmp_path, monkeypatch):
    expected_path = record_run(run_directory, model=MODEL).path
    inject_mock_server(monkeypatch, tmp_path)
    settings = write_pipeline_settings(tmp_path, workers=2, device="cuda")
    run = meltline.process(run_directory, tmp_path / "run.h5", model=MODEL, settings=settings)
    assert_same_rows(run.path, expected_path)
    assert run.summary()["execution_provider"] == CUDA_PROVIDER


@pytest.mark.parametrize("fault", ["abort", pytest.param("hang", marks=pytest.mark.slow)])
def test_failure_of_server_rejects_no_input(run_directory, record_run, tmp_path, monkeypatch, caplog, fault):
    expected_path = record_run(run_directory, model=MODEL).path
    inject_mock_server(monkeypatch, tmp_path, fault)
    settings = write_pipeline_settings(tmp_path, workers=1, stall_s=5)
    run = meltline.process(run_directory, tmp_path / "run.h5", model=MODEL, settings=settings)
    assert len(run.rejections) == 0
    assert_same_rows(run.path, expected_path)
    assert "continuing on the CPU" in caplog.text


@pytest.mark.slow
def test_failure_of_server_ends_run_that_requires_cuda(run_directory, tmp_path, monkeypatch):
    inject_mock_server(monkeypatch, tmp_path, "raise")
    settings = write_pipeline_settings(tmp_path, workers=1, device="cuda")
    with pytest.raises(ModelError, match=r"require CUDA, but it failed \(CUDA failure 2: out of memory\)"):
        meltline.process(run_directory, tmp_path / "run.h5", model=MODEL, settings=settings)
