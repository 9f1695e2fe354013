"""A fast, bit-exact inference runtime for TFLite, TOSA and ONNX models."""

from ranvier.graph.errors import (
    DataError,
    DeadlineError,
    DeviceError,
    Error,
    InputError,
    LimitError,
    ModelError,
    ResultCode,
    ShapeError,
    StateError,
    UnsupportedError,
)
from ranvier.model import Model, load

__all__ = [
    "DataError",
    "DeadlineError",
    "DeviceError",
    "Error",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "ResultCode",
    "ShapeError",
    "StateError",
    "UnsupportedError",
    "load",
]
