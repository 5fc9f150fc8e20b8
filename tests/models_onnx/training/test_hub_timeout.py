"""The timeout of the Hugging Face Hub client is capped at one day, because `poll()` rejects a very large one."""

import pytest

pytest.importorskip("torch", reason="training needs the 'train' extra")

from huggingface_hub import constants

from meltline_models.training import backbones


@pytest.mark.parametrize(("configured_s", "expected_s"), [(1_500_000_000, 86_400), (10, 10)])
def test_the_timeout_is_capped_before_a_download(monkeypatch, configured_s, expected_s):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", configured_s)
    monkeypatch.setattr(backbones.timm, "create_model", lambda *_, **__: constants.HF_HUB_ETAG_TIMEOUT)
    assert backbones.create_backbone("resnet18") == expected_s
