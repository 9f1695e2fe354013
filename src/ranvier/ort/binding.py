"""`IOBinding`: inputs and outputs that stay in the caller's memory from run to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ranvier.graph.strings import STRING_KINDS
from ranvier.graph.types import Array
from ranvier.native.builtin import copying
from ranvier.ort.engine import BoundRun, Engine
from ranvier.ort.errors import SessionRuntimeError, SessionValueError
from ranvier.ort.hardware import expect_host
from ranvier.ort.values import OrtValue, OrtValueVector, array_at, contents_of
from ranvier.runtime.binding import MOST_COPIED


class _Session(Protocol):
    @property
    def _feed_names(self) -> frozenset[str]: ...


class IOBinding:
    """An output that is bound without memory gets some, which later runs reuse while it fits."""

    def __init__(self, session: _Session) -> None:
        self._session, self._names = session, session._feed_names
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        # The outputs whose memory is the caller's.
        self._given: set[str] = set()
        # For the engine of the last run, until anything is bound anew.
        self._runs: dict[Engine, BoundRun] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._names:
            raise SessionRuntimeError(
                f"the model has no input {name!r}", remedy=f"name one of {sorted(self._names)}"
            )
        self._inputs[name], self._runs = contents_of(arr_on_cpu), {}

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        expect_host(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        expect_host(device_type)
        if buffer_ptr is None:
            self._outputs[name], self._runs = None, {}
            self._given.discard(name)
        elif element_type is None or shape is None:
            raise SessionValueError("a `buffer_ptr` needs an `element_type` and a `shape`")
        else:
            self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name], self._runs = ortvalue.numpy(), {}
        self._given.add(name)

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._outputs.values()))

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x if x is None else x.copy() for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._runs = {}, {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._given, self._runs = {}, set(), {}

    def synchronize_inputs(self) -> None:
        """The host's memory needs no synchronizing."""

    synchronize_outputs = synchronize_inputs

    def _run(self, engine: Engine, options: Any) -> None:
        if not self._outputs:
            raise SessionRuntimeError("no output is bound", remedy="call bind_output")
        outputs, nbytes = self._outputs, 0
        for target in outputs.values():
            nbytes += getattr(target, "nbytes", 0)
        # Small results are copied sooner than a run is pointed at their memory.
        if nbytes <= MOST_COPIED:
            results = engine.run([*outputs], self._inputs, options)
        else:
            results = (self._runs.get(engine) or self._prepare(engine))(options)
        moved = []
        for (name, target), result in zip(outputs.items(), results):  # noqa: B905 (slower)
            if result is not target and not _copy_into(target, result):
                moved.append((name, target, result))
        for name, target, result in moved:
            if name in self._given:
                _expect_fit(name, target, result)
        for name, target, result in moved:
            if name in self._given:
                target[...] = result
            else:
                self._outputs[name], self._runs = result, {}

    def _prepare(self, engine: Engine) -> BoundRun:
        run = engine.bound_to(self._outputs, self._inputs)
        # Anything else is converted, and so must be read again for each run.
        if all(map(_is_numbers, self._inputs.values())):
            self._runs = {engine: run}
        return run


def _is_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind not in STRING_KINDS


def _copy_into(target: Any, result: Any) -> bool:
    return _is_numbers(target) and target.flags.writeable and bool(copying.into(target, result))


def _expect_fit(name: str, target: Array, result: Any) -> None:
    where = f"output {name!r}"
    if not isinstance(result, np.ndarray):
        raise SessionRuntimeError("it is not a tensor", where=where, remedy="bind no memory to it")
    if (result.dtype, result.shape) != (target.dtype, target.shape):
        raise SessionRuntimeError(
            f"it is {result.dtype}{list(result.shape)}, "
            f"but its memory is {target.dtype}{list(target.shape)}",
            where=where,
            remedy="bind memory of that type and shape, or none",
        )
    if not target.flags.writeable:
        raise SessionRuntimeError("its memory is read-only", where=where)
