"""Train networks and export them to ONNX. No other package imports PyTorch."""
