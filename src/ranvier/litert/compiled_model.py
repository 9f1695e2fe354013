"""As `ai_edge_litert.compiled_model`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from ranvier.devices import registry
from ranvier.formats.tflite import TfliteSource
from ranvier.graph.errors import Error
from ranvier.litert.entry_point import EntryPoint, Named
from ranvier.litert.environment import Environment, EnvironmentOptions
from ranvier.litert.errors import InterpreterRuntimeError, InterpreterValueError, raising, recast
from ranvier.litert.hardware_accelerator import HardwareAccelerator
from ranvier.litert.options import (
    CpuKernelMode,
    CpuOptions,
    GpuOptions,
    IntelOpenVinoOptions,
    Options,
    QualcommOptions,
)
from ranvier.litert.session import open_file
from ranvier.litert.tensor_buffer import TensorBuffer
from ranvier.runtime.state import State
from ranvier.runtime.threads import default_threads

__all__ = [
    "CompiledModel", "CpuKernelMode", "CpuOptions", "Environment", "EnvironmentOptions",
    "GpuOptions", "HardwareAccelerator", "IntelOpenVinoOptions", "Options", "QualcommOptions",
    "TensorBuffer",
]  # fmt: skip

T = TypeVar("T")
_HOST_MEMORY = 1


class CompiledModel:
    """Made by `from_file` or `from_buffer`. Its signatures share the model's variables."""

    def __init__(self, model: object, options: Options, environment: Environment) -> None:
        wants_gpu = options.hardware_accelerators & HardwareAccelerator.GPU
        devices = ("gpu",) if wants_gpu and registry.has_real_gpu() else None
        if not devices and not options.hardware_accelerators & HardwareAccelerator.CPU:
            warnings.warn("Ranvier runs the model on the CPU", stacklevel=3)
        threads = min(max(options.cpu_options.num_threads, 1), default_threads())
        with raising(InterpreterRuntimeError):
            file, state = open_file(model), State()
            keys: list[str | None] = [*file.signatures] or [None]
            self._entries = [
                EntryPoint(TfliteSource(file, key), threads, state, devices) for key in keys
            ]
        self._by_index = dict(enumerate(self._entries))
        self._by_key = {entry.key: entry for entry in self._entries}
        self._name, self.environment = file.name, environment

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> Self:
        options = _resolved(options, hardware_accel)
        return cls(os.fsdecode(model_path), options, environment or Environment.create())

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> Self:
        return cls(
            model_data, _resolved(options, hardware_accel), environment or Environment.create()
        )

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        """On the buffers of the last run, this is one call of the compiled code."""
        entry = self._by_index.get(signature_index) or self._at(signature_index)
        try:
            is_bound = entry.last_inputs == input_buffers and entry.last_outputs == output_buffers
        except ValueError:  # An array is in the place of a buffer.
            is_bound = False
        try:
            if is_bound and entry.destroyed == TensorBuffer._destroyed:
                entry.compute()
            else:
                entry.run_on_others(input_buffers, output_buffers)
        except InterpreterValueError:
            raise
        except (Error, MemoryError) as error:
            raise recast(error, InterpreterRuntimeError) from error

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        entry = self._by_key.get(signature_key) or self._named(signature_key)
        try:
            inputs = [input_map[name] for name, _ in entry.inputs]
            outputs = [output_map[name] for name, _ in entry.outputs]
        except KeyError as error:
            remedy = f"give one for each of {entry.names()}"
            cause = f"there is no buffer for {error}"
            raise InterpreterRuntimeError(cause, where=self._name, remedy=remedy) from None
        self.run_by_index(self._entries.index(entry), inputs, outputs)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._at(signature_index)
        return [entry.buffer(index) for _, index in entry.inputs]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._at(signature_index)
        return [entry.buffer(index) for _, index in entry.outputs]

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        entry = self._named(signature_key)
        return entry.buffer(self._find(dict(entry.inputs), input_name, "input"))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        entry = self._named(signature_key)
        return entry.buffer(self._find(dict(entry.outputs), output_name, "output"))

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        entry = self._at(signature_index)
        with raising(InterpreterRuntimeError):
            entry.resize(self._nth(entry.inputs, input_index, "input"), dims, strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        with raising(InterpreterValueError):
            entry = self._named(signature_key)
            index = self._find(dict(entry.inputs), input_name, "input")
        with raising(InterpreterRuntimeError):
            entry.resize(index, dims, strict)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {entry.key: entry.names() for entry in self._entries}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        entry = self._at(index)
        return {"key": entry.key, **entry.names()}

    def get_num_signatures(self) -> int:
        return len(self._entries)

    def get_signature_index(self, key: str) -> int:
        return self._entries.index(self._by_key[key]) if key in self._by_key else -1

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        entry = self._named(signature_key)
        return {name: entry.details(index) for name, index in entry.inputs}

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        entry = self._named(signature_key)
        return {name: entry.details(index) for name, index in entry.outputs}

    def get_input_buffer_requirements(
        self, input_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        entry = self._at(signature_index)
        return _requirements(entry.nbytes(self._nth(entry.inputs, input_index, "input")))

    def get_output_buffer_requirements(
        self, output_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        entry = self._at(signature_index)
        return _requirements(entry.nbytes(self._nth(entry.outputs, output_index, "output")))

    def is_fully_accelerated(self) -> bool:
        """As LiteRT does its own CPU delegate, this counts generated code as an accelerator."""
        return not any(entry.session.uses_reference for entry in self._entries)

    def close(self) -> None:
        self._entries, self._by_index, self._by_key = [], {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _at(self, index: int) -> EntryPoint:
        return self._find(self._by_index, index, "signature")

    def _named(self, key: str) -> EntryPoint:
        return self._find(self._by_key, key, "signature")

    def _nth(self, named: Named, position: int, kind: str) -> int:
        return self._find(dict(enumerate(named)), position, kind)[1]

    def _find(self, known: Mapping[Any, T], key: object, kind: str) -> T:
        if not self._entries:
            raise InterpreterRuntimeError("the model is closed", where=self._name)
        if key not in known:
            cause, remedy = f"there is no {kind} {key!r}", f"give one of {list(known)}"
            raise InterpreterRuntimeError(cause, where=self._name, remedy=remedy)
        return known[key]


def _resolved(options: Options | None, accelerators: HardwareAccelerator | None) -> Options:
    if options is not None and accelerators is not None:
        raise InterpreterValueError("give either options or hardware_accel, not both")
    return options or Options(accelerators or HardwareAccelerator.CPU)


def _requirements(nbytes: int) -> dict[str, Any]:
    return {"buffer_size": nbytes, "supported_types": [_HOST_MEMORY]}
