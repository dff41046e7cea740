"""Runs an ONNX export. It needs ONNX Runtime, and no Paddle."""
