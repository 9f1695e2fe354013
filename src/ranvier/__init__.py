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
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.execution import Execution
from ranvier.runtime.failures import OutputSizeError

__all__ = [
    "CompiledModel",
    "DataError",
    "DeadlineError",
    "DeviceError",
    "Error",
    "Execution",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "OutputSizeError",
    "ResultCode",
    "ShapeError",
    "StateError",
    "UnsupportedError",
    "load",
]
