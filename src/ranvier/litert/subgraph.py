"""The tensors of one subgraph, by their indices in the file."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ranvier.formats.tflite import TfliteSource, constants
from ranvier.formats.tflite.reader import ModelFile, TensorInfo
from ranvier.graph import dims
from ranvier.graph.errors import Error
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.types import Array, i32
from ranvier.litert.details import Details, shape_signature, tensor_details
from ranvier.litert.errors import (
    InterpreterRuntimeError,
    InterpreterTypeError,
    InterpreterValueError,
    raising,
    recast,
)
from ranvier.litert.session import Session, zeros
from ranvier.model import Model
from ranvier.runtime.execution import Execution
from ranvier.runtime.state import Cell

# Each intermediate tensor that is read costs a compile. After this many, one compile keeps all.
_MOST_SINGLE_TAPS = 4


@dataclass
class Shared:
    """What the subgraphs of one interpreter have in common."""

    file: ModelFile
    threads: int
    preserve_all_tensors: bool
    compress_zero_points: bool
    # An execution that holds the model's variables.
    state_holder: Execution | None = None


def checked_index(index: Any, count: int, what: str, where: str) -> int:
    try:
        number = operator.index(index)
    except TypeError:
        raise InterpreterTypeError(f"{index!r} is not a {what} index", where=where) from None
    if not 0 <= number < count:
        remedy = f"give an index from 0 to {count - 1}"
        raise InterpreterValueError(f"there is no {what} {number}", where=where, remedy=remedy)
    return number


class Subgraph:
    """`arrays` has the inputs and the results. It is empty until tensors are allocated."""

    def __init__(self, shared: Shared, index: int) -> None:
        self._shared, self._index, self._name = shared, index, shared.file.name
        self.graph = shared.file.subgraphs[index]
        self.arrays: dict[int, Array] = {}
        self._shapes = {i: self.graph.tensors[i].shape for i in self.graph.inputs}
        self._inputs: dict[int, Array] = {}
        self._variables = [i for i, tensor in enumerate(self.graph.tensors) if tensor.is_variable]
        self._session: Session | None = None
        # The session, while it is bound to inputs of the present shapes.
        self._ready: Session | None = None
        self._has_run = False

    def resize(self, index: Any, size: Any, strict: bool) -> None:
        extents = np.array(size, i32)
        if extents.ndim != 1:
            raise InterpreterValueError(f"{size!r} is not a list of extents", where=self._name)
        shape = tuple(extents.tolist())
        if index not in self._shapes:
            raise InterpreterRuntimeError(
                f"tensor {index} is not an input",
                where=self._name,
                remedy=f"give one of the indices {list(self._shapes)}",
            )
        tensor = self.graph.tensors[index]
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise InterpreterRuntimeError(f"{list(shape)} is not a shape", where=self._where(index))
        if strict and not _fits(shape, signature := shape_signature(tensor, self._shapes[index])):
            raise InterpreterRuntimeError(
                f"{list(shape)} differs from {list(signature)} in more than the -1s",
                where=self._where(index),
                remedy="leave out strict=True",
            )
        if shape != self._shapes[index]:
            self._shapes[index], self._ready = shape, None
            self.arrays.clear()

    def allocate(self) -> None:
        if self._ready:
            return
        with raising(InterpreterRuntimeError):
            for index, shape in self._shapes.items():
                if index not in self._inputs or self._inputs[index].shape != shape:
                    self._inputs[index] = zeros(shape, self.graph.tensors[index].dtype)
            inputs, session = self._input_arrays(), self._session
            if session is None or session.ranks != [array.ndim for array in inputs]:
                session = self._start(session.source if session else self._first_source())
            self._adopt(session, session.bind(inputs))
        self._has_run = False
        self.reset_variables()

    def invoke(self) -> None:
        session = self._ready
        if session is None:
            raise self._unallocated(InterpreterRuntimeError)
        try:
            session.execution.compute()
        except Error as error:
            raise recast(error, InterpreterRuntimeError) from error
        self._has_run = True
        if session.unsized:
            self.arrays.update(session.unsized_outputs() | self._inputs)

    def reset_variables(self) -> None:
        """Like LiteRT, this leaves resource variables as they are."""
        for cell in filter(None, map(self._cell, self._variables)):
            cell.current[...] = cell.initial

    def array(self, index: Any) -> Array:
        """The tensor's own memory. That of a constant cannot be written."""
        index = self._checked(index)
        if index in self.arrays:
            return self.arrays[index]
        tensor = self.graph.tensors[index]
        with raising(InterpreterValueError):
            if _is_constant(tensor):
                data = constants.contents(tensor).view()
                data.flags.writeable = False
                return data
            if self._ready is None:
                raise self._unallocated(InterpreterValueError)
            if cell := self._cell(index):
                return cell.current
            if index not in self._ready.source.output_indices and not tensor.is_variable:
                self._tap(self._ready, index)
            return self.arrays[index] if index in self.arrays else zeros(tensor.shape, tensor.dtype)

    def assign(self, index: Any, value: Any) -> None:
        index = self._checked(index)
        if _is_constant(self.graph.tensors[index]):
            raise InterpreterValueError("a constant cannot be set", where=self._where(index))
        target, given = self.array(index), np.asarray(value)
        if given.dtype != target.dtype and given.dtype.newbyteorder() != target.dtype:
            raise InterpreterValueError(
                f"Cannot set tensor: the value is {given.dtype}, but must be {target.dtype}",
                where=self._where(index),
                remedy="convert it with astype, after quantizing it if the tensor is quantized",
            )
        if given.shape != target.shape:
            raise InterpreterValueError(
                f"Cannot set tensor: the value has the shape {list(given.shape)},"
                f" but must have {list(target.shape)}",
                where=self._where(index),
                remedy="reshape it, or call resize_tensor_input() and allocate_tensors() first",
            )
        target[...] = given

    def details(self, index: int, inferred: tuple[int, ...] | None = None) -> Details:
        tensor = self.graph.tensors[index]
        shape = self._shapes.get(index, tensor.shape if inferred is None else inferred)
        shape = self.arrays[index].shape if index in self.arrays else shape
        return tensor_details(tensor, index, shape, self._shared.compress_zero_points)

    def all_details(self) -> list[Details]:
        shapes = self._intermediate_shapes()
        return [self.details(index, shapes.get(index)) for index in range(len(self.graph.tensors))]

    def _intermediate_shapes(self) -> dict[int, tuple[int, ...] | None]:
        """What the file's shapes have become since the inputs were resized."""
        is_resized = any(self.graph.tensors[i].shape != shape for i, shape in self._shapes.items())
        if self._ready is None or not is_resized:
            return {}
        source = _with_every_tensor(self._ready.source)
        try:
            graph = Model(source).lower(dict(enumerate(a.shape for a in self._input_arrays())))
        except Error:
            # The shapes depend on the inputs' values, so the file's own are as good as any.
            return {}
        pairs = zip(source.output_indices, graph.outputs, strict=False)
        return {index: dims.static_shape(value.shape) for index, value in pairs}

    def _first_source(self) -> TfliteSource:
        file = self._shared.file
        keys = [key for key, entry in file.signatures.items() if entry.subgraph == self._index]
        source = TfliteSource(file, keys[0] if self._index else None)
        return _with_every_tensor(source) if self._shared.preserve_all_tensors else source

    def _start(self, source: TfliteSource) -> Session:
        session = Session(source, self._input_arrays(), self._shared.threads)
        if self._shared.state_holder:
            session.execution.share_state(self._shared.state_holder)
        return session

    def _adopt(self, session: Session, outputs: dict[int, Array]) -> None:
        self._session = self._ready = session
        self._shared.state_holder = session.execution
        self.arrays.clear()
        self.arrays.update(outputs | self._inputs)

    def _tap(self, old: Session, index: int) -> None:
        """Make an intermediate tensor a result from now on, and of the run that has just been."""
        taps = (*old.source.extra_outputs, index)
        source = old.source.with_extra_outputs(taps)
        session = self._start(
            _with_every_tensor(source) if len(taps) > _MOST_SINGLE_TAPS else source
        )
        outputs = session.bind(self._input_arrays())
        if self._has_run:
            session.repeat_last_run()
            outputs |= session.unsized_outputs()
            # The inputs may have been set since, but what was readable keeps its value.
            for known in outputs.keys() & self.arrays.keys():
                if outputs[known].shape == self.arrays[known].shape:
                    outputs[known][...] = self.arrays[known]
        self._adopt(session, outputs)

    def _cell(self, index: int) -> Cell | None:
        """Where a variable tensor is kept, if the model uses it."""
        if self._session is None or not self.graph.tensors[index].is_variable:
            return None
        # This brings in the operators, which a start from the cache otherwise does without.
        from ranvier.formats.tflite.frame import variable_name

        return self._session.execution.state.cells.get(variable_name(self._index, index))

    def _input_arrays(self) -> list[Array]:
        return [self._inputs[index] for index in self.graph.inputs]

    def _checked(self, index: Any) -> int:
        return checked_index(index, len(self.graph.tensors), "tensor", self._name)

    def _where(self, index: int) -> str:
        return f"{self._name}, tensor {index} ({self.graph.tensors[index].name!r})"

    def _unallocated(self, kind: type[Error]) -> Error:
        return kind("tensors are not allocated", where=self._name, remedy="call allocate_tensors()")


def _is_constant(tensor: TensorInfo) -> bool:
    return not tensor.is_variable and bool(len(tensor.data) or tensor.sparsity)


def _fits(shape: tuple[int, ...], signature: tuple[int, ...]) -> bool:
    pairs = zip(shape, signature, strict=False)
    return len(shape) == len(signature) and all(allowed in (-1, n) for n, allowed in pairs)


def _with_every_tensor(source: TfliteSource) -> TfliteSource:
    own = set(replace(source, extra_outputs=()).output_indices)
    made = source.tapped()[0].extra_outputs
    return source.with_extra_outputs([index for index in made if index not in own])
