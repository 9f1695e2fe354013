"""ONNX models. Importing this package does not import `onnx`; opening a model does."""

from ranvier.formats.onnx.source import open_source

__all__ = ["open_source"]
