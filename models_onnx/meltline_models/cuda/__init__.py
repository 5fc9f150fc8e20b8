"""Inference on an NVIDIA GPU. `meltline_models.onnx_session` decides when to use it."""
