"""A failure of ONNX Runtime's CUDA provider is never attributed to an input or a model. CUDA is mocked."""

import textwrap

import numpy as np
import pytest

import meltline
from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import ModelError
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from tests.helpers.fault_injection import inject_code
from tests.helpers.files import write_pipeline_settings
from tests.helpers.mock_cuda import CPU_PROVIDER, CUDA_PROVIDER, format_mock_cuda_code, install_mock_cuda
from tests.helpers.run_files import assert_same_rows

MODEL = "icecore-sim"


def inject_mock_cuda(monkeypatch, directory, fault):
    """Make CUDA work while the model loads, and fail on the first real batch. Each worker runs CUDA itself."""
    code = format_mock_cuda_code(fault, 1000) + textwrap.dedent("""
        from meltline.analysis.analyser import Analyser
        analyse = Analyser.__call__
        def analyse_after_warmup(analyser, loaded_work):
            input_shapes.extend([()] * 1000)
            return analyse(analyser, loaded_work)
        Analyser.__call__ = analyse_after_warmup
    """)
    inject_code(monkeypatch, directory, "worker", code)


@pytest.mark.parametrize(("fault", "successful_run_count"), [("load", 0), ("missing", 0), ("raise", 0), ("raise", 9)])
def test_auto_device_falls_back_to_cpu_with_warning(monkeypatch, caplog, fault, successful_run_count):
    crops = CropBuffer.from_images(list(np.random.default_rng(0).integers(0, 255, (300, 24, 24), np.uint8)))
    expected = Classifier(ClassifierModel.open(MODEL), "cpu")(crops)
    install_mock_cuda(monkeypatch.setattr, fault, successful_run_count)
    classifier = Classifier(ClassifierModel.open(MODEL), "auto")
    for _ in range(2):
        np.testing.assert_array_equal(classifier(crops).probabilities, expected.probabilities)
    assert classifier.provider == CPU_PROVIDER
    assert caplog.messages
    assert all(text.endswith("continuing on the CPU") for text in caplog.messages)


@pytest.mark.parametrize("fault", ["load", "missing", "raise"])
def test_required_cuda_failure_is_not_attributed_to_model(monkeypatch, fault):
    install_mock_cuda(monkeypatch.setattr, fault)
    with pytest.raises(ModelError, match=r"^the settings require CUDA, but it failed"):
        Classifier(ClassifierModel.open(MODEL), "cuda")


@pytest.mark.parametrize("fault", ["raise", pytest.param("abort", marks=pytest.mark.slow)])
def test_cuda_failure_during_run_rejects_no_input(run_directory, record_run, tmp_path, monkeypatch, caplog, fault):
    inject_mock_cuda(monkeypatch, tmp_path, fault)
    settings = write_pipeline_settings(tmp_path, workers=1)
    run = meltline.process(run_directory, tmp_path / "run.h5", model=MODEL, settings=settings)
    assert len(run.rejections) == 0
    assert_same_rows(run.path, record_run(run_directory, model=MODEL).path)
    assert "continuing on the CPU" in caplog.text
    # A worker that aborts in its first task has reported no use of CUDA.
    expected_provider = {"raise": f"{CUDA_PROVIDER}, {CPU_PROVIDER}", "abort": CPU_PROVIDER}[fault]
    assert run.summary()["execution_provider"] == expected_provider


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "abort"])
def test_required_cuda_failure_ends_run_which_resumes_on_cpu(run_directory, record_run, tmp_path, monkeypatch, fault):
    inject_mock_cuda(monkeypatch, tmp_path, fault)
    output_path = tmp_path / "run.h5"
    settings = write_pipeline_settings(tmp_path, workers=1, device="cuda")
    with pytest.raises(ModelError, match="CUDA"):
        meltline.process(run_directory, output_path, model=MODEL, settings=settings)
    meltline.process(
        run_directory, output_path, model=MODEL, settings=write_pipeline_settings(tmp_path, workers=1, device="cpu")
    )
    assert_same_rows(output_path, record_run(run_directory, model=MODEL).path)
