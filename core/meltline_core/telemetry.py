"""Opt-outs from the telemetry of third-party libraries."""

import os

_OPT_OUT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime: trace events, and a persistent device identifier
    "HF_HUB_DISABLE_TELEMETRY": "1",  # huggingface_hub, timm and transformers: pings, and details in the user agent
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
}


def disable_telemetry() -> None:
    """Set the opt-out variables, which the libraries read on import and child processes inherit."""
    os.environ.update(_OPT_OUT_VARIABLES)
