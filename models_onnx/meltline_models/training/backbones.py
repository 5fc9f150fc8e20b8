"""Create timm backbones, downloading their pretrained weights from the Hugging Face hub."""

from typing import Any

import timm
from huggingface_hub import constants as hub_constants
from torch import nn

from meltline_core.errors import ModelError
from meltline_core.user_message import Setting

IMAGENET_MEAN_LEVEL = 0.45
IMAGENET_LEVEL_STD = 0.225
"""The normalisation that ImageNet backbones expect for levels from 0 to 1, averaged over the channels."""
_MAX_HUB_TIMEOUT_S = 86_400


def limit_hub_timeout() -> None:
    """Cap HF_HUB_ETAG_TIMEOUT. Caching proxies advise 1,500,000,000 s, which overflows the HTTP client's poll()."""
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_S)


def create_backbone(name: str, pretrained: bool = True, **options: Any) -> nn.Module:
    """Return the timm model `name`, created with `options`. Raise `ModelError` if the download fails."""
    limit_hub_timeout()
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub's client, the network and the disk raise unrelated exception types.
        raise ModelError(
            t"the weights of {name} could not be downloaded ({type(error).__name__}); "
            t"{Setting('teacher', False)} or {Setting('pretrained', False)} needs none",
            code="weights_download_failed",
        ) from error
