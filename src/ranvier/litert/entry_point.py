"""One signature of a `CompiledModel`: its shapes, and an execution bound to buffers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ranvier.formats.tflite import TfliteSource
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.types import Array, u8
from ranvier.litert.details import fits, shape_signature
from ranvier.litert.errors import InterpreterRuntimeError
from ranvier.litert.session import Session
from ranvier.litert.tensor_buffer import TensorBuffer, array_in
from ranvier.runtime.memory import zeros
from ranvier.runtime.state import State

# What LiteRT calls the main graph of a model that has no signatures.
_PLACEHOLDER = "<placeholder signature>"
_MOST_COPIED = 1 << 18
# Names with their tensors' indices.
Named = list[tuple[str, int]]


class EntryPoint:
    """`compute` runs on `last_inputs` and `last_outputs`, unless a buffer was `destroyed` since."""

    def __init__(
        self, source: TfliteSource, threads: int, state: State, devices: tuple[str, ...] | None
    ) -> None:
        self._devices = devices
        self._source, self._threads, self._state = source, threads, state
        self._tensors, self.key = source.subgraph.tensors, source.signature or _PLACEHOLDER
        if source.signature is None:
            self.inputs, self.outputs = (
                [(self._tensors[index].name, index) for index in indices]
                for indices in (source.input_indices, source.output_indices)
            )
        else:
            signature = source.file.signatures[source.signature]
            self.inputs = _in_order(signature.inputs, source.subgraph.inputs)
            self.outputs = _in_order(signature.outputs, source.subgraph.outputs)
        self.last_inputs: list[TensorBuffer] | None = None
        self.last_outputs: list[TensorBuffer] | None = None
        self.destroyed = 0
        self._small_forms: object = None
        self._stand_ins: list[list[TensorBuffer]] | None = None
        self._start({index: self._tensors[index].shape for index in source.input_indices})
        self.compute: Callable[[], None] = self.session.execution.compute

    def names(self) -> dict[str, Any]:
        return {"inputs": [n for n, _ in self.inputs], "outputs": [n for n, _ in self.outputs]}

    def details(self, index: int) -> dict[str, Any]:
        tensor, shape = self._tensors[index], list(self._shape(index))
        return {"name": tensor.name, "index": index, "dtype": tensor.dtype.name, "shape": shape}

    def nbytes(self, index: int) -> int:
        return math.prod(self._shape(index)) * self._tensors[index].dtype.itemsize

    def buffer(self, index: int) -> TensorBuffer:
        return TensorBuffer(zeros(self._shape(index), self._tensors[index].dtype))

    def resize(self, index: int, extents: Sequence[int], strict: bool) -> None:
        shape = tuple(map(operator.index, extents))
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise self._error(index, f"{list(shape)} is not a shape")
        if strict and not self._allows(index, shape):
            cause = f"{list(shape)} differs from the model's shape in more than the -1s"
            raise self._error(index, cause, "give strict=False")
        if shape != self._input_shapes[index]:
            self._start(self._input_shapes | {index: shape})

    def run_on_others(
        self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]
    ) -> None:
        """Small buffers like the last ones are copied, which is quicker than binding them."""
        try:
            forms = [x._form for x in inputs], [y._form for y in outputs]
        except AttributeError:
            forms = None
        if forms is None or forms != self._small_forms:
            self._bind(inputs, outputs)
            self.compute()
            nbytes = sum(array_in(each).nbytes for each in (*inputs, *outputs))
            # Copying an output that the run does not fill would overwrite the rest of its buffer.
            sizes = (self.nbytes(index) for _, index in self.outputs)
            is_filled = all(
                array_in(y).nbytes == size for y, size in zip(outputs, sizes, strict=True)
            )
            if nbytes <= _MOST_COPIED and is_filled and not self.session.outputs_move:
                self._small_forms = forms
            return
        if self._stand_ins is None:
            sides = [[TensorBuffer(array_in(each).copy()) for each in s] for s in (inputs, outputs)]
            self._bind(*sides)
            self._small_forms, self._stand_ins = forms, sides
        for own, given in zip(self._stand_ins[0], inputs):  # noqa: B905 (slower)
            own._elements[:] = given._elements
        self.compute()
        for own, given in zip(self._stand_ins[1], outputs):  # noqa: B905
            given._elements[:] = own._elements

    def _bind(self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> None:
        self.last_inputs = self._small_forms = self._stand_ins = None
        self.destroyed = TensorBuffer._destroyed
        given = {i: self._as_input(i, x) for i, x in self._paired(self.inputs, inputs, "input")}
        targets = self._paired(self.outputs, outputs, "output")
        shapes = self._input_shapes | {index: x.shape for index, x in given.items()}
        if shapes != self._input_shapes:
            self._start(shapes)
        execution, copied = self.session.execution, []
        for position, index in enumerate(self._source.input_indices):
            if index in given:
                execution.set_input(position, given[index])
        taken, positions = list(given.values()), list(self._source.output_indices)
        for (index, target), buffer in zip(targets, outputs, strict=True):
            position = positions.index(index)
            positions[position] = -1
            # A cache is often given as an input and as an output, and must be read before written.
            is_shared = any(np.may_share_memory(target, other) for other in taken)
            execution.set_output(position, None if is_shared else target)
            copied += [(position, buffer)] * is_shared
            taken.append(target)

        def compute_and_copy() -> None:
            execution.compute()
            for position, buffer in copied:
                buffer.write(execution.output(position))

        self.compute = compute_and_copy if copied else execution.compute
        self.last_inputs, self.last_outputs = list(inputs), list(outputs)

    def _start(self, shapes: dict[int, tuple[int, ...]]) -> None:
        blanks = {
            index: zeros(shape, self._tensors[index].dtype) for index, shape in shapes.items()
        }
        session = Session(self._source, blanks, self._threads, self._state, self._devices)
        self._output_shapes = {index: y.shape for index, y in session.bind(blanks).items()}
        self.session, self._input_shapes = session, shapes
        self.last_inputs = self._small_forms = self._stand_ins = None

    def _shape(self, index: int) -> tuple[int, ...]:
        """The file's, for an output whose shape depends on data."""
        stated = self._output_shapes.get(index, self._tensors[index].shape)
        return self._input_shapes.get(index, stated)

    def _allows(self, index: int, shape: tuple[int, ...]) -> bool:
        tensor = self._tensors[index]
        return fits(shape, shape_signature(tensor, tensor.shape))

    def _as_input(self, index: int, array: Array) -> Array:
        """A buffer's shape resizes the input, as far as the model leaves that open."""
        shape, dtype = self._input_shapes[index], self._tensors[index].dtype
        if array.dtype == dtype and (array.shape == shape or self._allows(index, array.shape)):
            return array
        if array.dtype not in (dtype, u8) or array.nbytes != self.nbytes(index):
            cause = f"the buffer is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}"
            raise self._error(index, cause, "make it with create_input_buffers(), after any resize")
        return array.reshape(-1).view(dtype).reshape(shape)

    def _paired(
        self, named: Named, buffers: Sequence[TensorBuffer], kind: str
    ) -> list[tuple[int, Array]]:
        if len(buffers) != len(named):
            raise InterpreterRuntimeError(
                f"the signature has {len(named)} {kind}s, but got {len(buffers)} buffers",
                where=self._source.name,
                remedy=f"make them with create_{kind}_buffers()",
            )
        return [(index, array_in(x)) for (_, index), x in zip(named, buffers, strict=True)]

    def _error(self, index: int, cause: str, remedy: str = "") -> InterpreterRuntimeError:
        where = f"{self._source.name}, input {self._tensors[index].name!r}"
        return InterpreterRuntimeError(cause, where=where, remedy=remedy)


def _in_order(names: dict[str, int], indices: Sequence[int]) -> Named:
    """Buffers go in the order of the graph, and not in that of its signature."""
    places = {index: place for place, index in enumerate(indices)}
    return sorted(names.items(), key=lambda pair: places.get(pair[1], len(places)))
