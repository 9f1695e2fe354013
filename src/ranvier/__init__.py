"""A fast, bit-exact inference runtime for TFLite, TOSA and ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from ranvier.graph.errors import (
    DataError,
    DeadlineError,
    DeviceError,
    Error,
    InputError,
    InternalError,
    LimitError,
    ModelError,
    ResultCode,
    ShapeError,
    StateError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from ranvier.language import LanguageModel
    from ranvier.model import Model, load
    from ranvier.runtime.compiled import CompiledModel
    from ranvier.runtime.execution import Execution
    from ranvier.runtime.failures import OutputSizeError
    from ranvier.switch import install

__all__ = [
    "CompiledModel",
    "DataError",
    "DeadlineError",
    "DeviceError",
    "Error",
    "Execution",
    "InputError",
    "InternalError",
    "LanguageModel",
    "LimitError",
    "Model",
    "ModelError",
    "OutputSizeError",
    "ResultCode",
    "ShapeError",
    "StateError",
    "UnsupportedError",
    "install",
    "load",
]

# These need NumPy, and are imported on first use. Until then the command has not begun, and
# could not answer Ctrl-C without a traceback.
_HOMES = {
    "LanguageModel": "ranvier.language",
    "Model": "ranvier.model",
    "load": "ranvier.model",
    "install": "ranvier.switch",
    "CompiledModel": "ranvier.runtime.compiled",
    "Execution": "ranvier.runtime.execution",
    "OutputSizeError": "ranvier.runtime.failures",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_HOMES[name]), name)
        return value
