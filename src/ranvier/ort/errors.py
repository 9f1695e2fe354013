"""Ranvier's errors, under the names and with the types that programs for ONNX Runtime catch."""

from __future__ import annotations

from ranvier.graph.errors import (
    DataError,
    Error,
    InputError,
    InternalError,
    ModelError,
    UnsupportedError,
)


class Fail(Error):
    """A run failed or was terminated, or a model's shapes do not fit."""


class InvalidArgument(InputError):
    """An input has the wrong name, type, shape or values."""


class NoSuchFile(ModelError):
    """The model's file is missing."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The model breaks the standard."""


class NotImplemented(UnsupportedError):
    """The model is sound, but Ranvier cannot run it."""


# Programs name these in `except` clauses. Only a model that was handed back raises them.
class DeviceReset(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoadCanceled(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


class RuntimeException(Error): ...


class SessionValueError(InputError, ValueError):
    """An input is missing, or arguments contradict each other."""


class SessionTypeError(InputError, TypeError):
    """An argument is not even of the right type."""


class SessionRuntimeError(Error, RuntimeError):
    """A value cannot be converted, or a run with an I/O binding failed."""


class InternalFail(Fail, InternalError):
    """A fault of Ranvier's own."""


def recast(error: Error, kind: type[Error]) -> Error:
    return kind(error.cause, where=error.where, remedy=error.remedy, code=error.code)


def is_recast(error: Error) -> bool:
    """Whether the error is already of one of ONNX Runtime's types."""
    return isinstance(error, _KINDS)


def kind_for(error: Error) -> type[Error]:
    """What ONNX Runtime raises where the runtime raises this."""
    match error:
        case InputError() | DataError():
            return InvalidArgument
        case UnsupportedError():
            return NotImplemented
        case ModelError():
            return InvalidGraph
        case InternalError():
            return InternalFail
    return Fail


BY_NAME: dict[str, type[Error]] = {
    kind.__name__: kind
    for kind in (
        DeviceReset, EngineError, EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf,
        ModelLoadCanceled, ModelLoaded, ModelRequiresCompilation, NoModel, NoSuchFile, NotFound,
        NotImplemented, RuntimeException,
    )
} | {
    "ValueError": SessionValueError,
    "TypeError": SessionTypeError,
    "RuntimeError": SessionRuntimeError,
}  # fmt: skip
_KINDS = tuple(BY_NAME.values())
