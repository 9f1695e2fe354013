"""An execution whose inputs and outputs stay in arrays of their own, as an interpreter's do."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

from ranvier.formats.tflite import TfliteSource
from ranvier.graph import dims
from ranvier.graph.errors import Error
from ranvier.graph.source import Argument, NeedsValues, Port
from ranvier.graph.types import Array, DType
from ranvier.model import Model
from ranvier.runtime import memory
from ranvier.runtime.compiled import CompiledModel


class _CompiledModels:
    """Interpreters of one model, such as one for each thread, compile it once and share it."""

    def __init__(self) -> None:
        self._models: WeakValueDictionary[Hashable, CompiledModel] = WeakValueDictionary()
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def find(self, source: TfliteSource, inputs: Sequence[Array], threads: int) -> CompiledModel:
        shapes = tuple(map(_shape_to_compile, source.inputs, inputs))
        key = source.fingerprint, source.name, shapes, threads
        with self._lock:
            compiled = self._models.get(key)
            if compiled is None:
                compiled = Model(source).compile(threads=threads, shapes=dict(enumerate(shapes)))
                self._models[key] = compiled
            return compiled


def _shape_to_compile(port: Port, array: Array) -> dims.Shape:
    """The array's shape, except where the file says that it may change."""
    if port.shape is None or len(port.shape) != array.ndim:
        return tuple(array.shape)
    pairs = zip(port.shape, array.shape, strict=True)
    return tuple(declared if isinstance(declared, dims.Expr) else n for declared, n in pairs)


_COMPILED = _CompiledModels()


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    array = memory.empty(shape, dtype)
    array[...] = 0
    return array


class Session:
    """Runs one source on inputs of fixed ranks. Arrays are keyed by their tensors' indices."""

    def __init__(self, source: TfliteSource, inputs: Sequence[Array], threads: int) -> None:
        self.source, self.ranks = source, [array.ndim for array in inputs]
        self._compiled = _COMPILED.find(source, inputs, threads)
        self.execution = self._compiled.execution(loop_timeout=None)
        # The indices and positions of the outputs whose shapes only a run can tell.
        self.unsized: list[tuple[int, int]] = []

    def bind(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """Read these inputs from now on. Returns the arrays that runs will write to."""
        shapes, ports = self._output_shapes(inputs), self.source.outputs
        for position, array in enumerate(inputs):
            self.execution.set_input(position, array)
        outputs, self.unsized = {}, []
        for position, index in enumerate(self.source.output_indices):
            shape = shapes[position]
            buffer = None if shape is None else zeros(shape, ports[position].dtype)
            self.execution.set_output(position, buffer)
            if buffer is None:
                self.unsized.append((index, position))
            else:
                outputs[index] = buffer
        return outputs

    def unsized_outputs(self) -> dict[int, Array]:
        return {index: self.execution.output(position) for index, position in self.unsized}

    def repeat_last_run(self) -> None:
        """Run from the state that the last run began with, and leave the state as it is now."""
        cells = self.execution.state.cells.values()
        present = [cell.current.copy() for cell in cells]
        for cell in cells:
            cell.current[...] = cell.spare
        try:
            self.execution.compute()
        finally:
            for cell, contents in zip(cells, present, strict=False):
                cell.current[...] = contents

    def _output_shapes(self, inputs: Sequence[Array]) -> Sequence[tuple[int, ...] | None]:
        unknown = [None] * len(self.source.outputs)
        try:
            plan = self._compiled.plan(inputs)
        except Error:
            # The zeros that the inputs start as need not be a valid axis or shape.
            if self._needs_values(inputs):
                return unknown
            raise
        if any(a and a.value is not None for a in plan.admission.variant.arguments):
            return unknown
        sizes = plan.admission.sizes(inputs)
        return [dims.evaluate(plan.tensors[slot].type.shape, sizes) for slot in plan.outputs]

    def _needs_values(self, inputs: Sequence[Array]) -> bool:
        try:
            self.source.lower([Argument(array.shape) for array in inputs])
        except (NeedsValues, Error) as outcome:
            return isinstance(outcome, NeedsValues)
        return False
