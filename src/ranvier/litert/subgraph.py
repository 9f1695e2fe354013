"""The tensors of one subgraph, by their indices in the file."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ranvier.formats.tflite import TfliteSource, constants
from ranvier.formats.tflite.reader import ModelFile, TensorInfo
from ranvier.graph import dims
from ranvier.graph.deferred import array_of
from ranvier.graph.errors import Error
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.types import Array, i32
from ranvier.litert.details import Details, fits, shape_signature, tensor_details
from ranvier.litert.errors import (
    InterpreterRuntimeError,
    InterpreterTypeError,
    InterpreterValueError,
    raising,
    recast,
)
from ranvier.litert.session import Session
from ranvier.model import Model, internals
from ranvier.runtime import residence
from ranvier.runtime.memory import zeros
from ranvier.runtime.state import Cell, State

# Each intermediate tensor that is read costs a compile. After this many, one compile keeps all.
_MOST_SINGLE_TAPS = 4


class Shared(NamedTuple):
    """What the subgraphs of one interpreter have in common."""

    file: ModelFile
    state: State
    # For the subgraph that ran last: what runs it again, or None if it has been bound anew since.
    latest: dict[int, Callable[[], object] | None]
    threads: int
    devices: tuple[str, ...] | None
    preserve_all_tensors: bool
    compress_zero_points: bool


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
    """`arrays` has the inputs while tensors are allocated, and the results once it has run.

    `overwritten` has what the last run read of each input that may have been written since.
    """

    def __init__(self, shared: Shared, index: int) -> None:
        self._shared, self._index, self._name = shared, index, shared.file.name
        self.graph = shared.file.subgraphs[index]
        self.arrays: dict[int, Array] = {}
        self._shapes = {i: self.graph.tensors[i].shape for i in self.graph.inputs}
        self._variables = [i for i, tensor in enumerate(self.graph.tensors) if tensor.is_variable]
        self.overwritten: dict[int, bytes] = {}
        # The flag says whether a tensor that is yet to be read may need what the input held.
        self.allocated_inputs: dict[int, tuple[Array, bool]] = {}
        self._hides_tensors = True
        self._inputs: dict[int, Array] = {}
        self._unwritten: dict[int, Array] = {}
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
            # Many programs resize the outputs too, though their shapes follow from the inputs'.
            if index in self.graph.outputs:
                return
            raise InterpreterRuntimeError(
                f"tensor {index} is not an input",
                where=self._name,
                remedy=f"give one of the indices {list(self._shapes)}",
            )
        tensor = self.graph.tensors[index]
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise InterpreterRuntimeError(f"{list(shape)} is not a shape", where=self._where(index))
        if strict and not fits(shape, signature := shape_signature(tensor, self._shapes[index])):
            raise InterpreterRuntimeError(
                f"{list(shape)} differs from {list(signature)} in more than the -1s",
                where=self._where(index),
                remedy="leave out strict=True",
            )
        if shape != self._shapes[index]:
            self._shapes[index], self._ready = shape, None
            self.arrays.clear()
            self.allocated_inputs.clear()
            self._unwritten = {}
            self._shared.latest.pop(self._index, None)

    def allocate(self) -> None:
        if self._ready:
            return
        with raising(InterpreterRuntimeError):
            # An input that was not resized keeps its value.
            for index, shape in self._shapes.items():
                if index not in self._inputs or self._inputs[index].shape != shape:
                    self._inputs[index] = zeros(shape, self.graph.tensors[index].dtype)
            session = self._session
            if session is None or not session.takes(self._inputs):
                session = self._start(session.source if session else self._first_source())
            self._adopt(session)
        self._has_run = False
        self.reset_variables()

    def invoke(self) -> None:
        session = self._ready
        if session is None:
            raise self._unallocated(InterpreterRuntimeError)
        compute = self._shared.latest.get(self._index)
        self.overwritten.clear()
        try:
            (compute or session.execution.compute)()
        except Error as error:
            raise recast(error, InterpreterRuntimeError) from error
        if compute is None:
            self.arrays.update(session.results() | self._inputs)
            self._has_run, self._unwritten = True, {}
            self._shared.latest.clear()
            self._shared.latest[self._index] = session.repeater(self.arrays)

    def reset_variables(self) -> None:
        """Like LiteRT, this leaves resource variables as they are."""
        for cell in filter(None, map(self._cell, self._variables)):
            self._current(cell)[...] = cell.initial

    def before_writing(self, index: int) -> None:
        if self._hides_tensors and index in self._inputs and index not in self.overwritten:
            self.overwritten[index] = self._inputs[index].tobytes()

    def array(self, index: Any) -> Array:
        """The tensor's own memory. That of a constant cannot be written."""
        if type(index) is int and index in self.arrays:
            return self.arrays[index]
        index = self._checked(index)
        tensor = self.graph.tensors[index]
        with raising(InterpreterValueError):
            if _is_constant(tensor):
                data = array_of(constants.contents(tensor)).view()
                data.flags.writeable = False
                return data
            if self._ready is None:
                raise self._unallocated(InterpreterValueError)
            if cell := self._cell(index):
                return self._current(cell)
            if index in self._unwritten and index not in self.arrays:
                self.arrays[index] = self._unwritten[index]
                self.arrays[index][...] = 0
            is_known = index in self.arrays or index in self._ready.source.output_indices
            if not is_known and not tensor.is_variable:
                self._tap(self._ready.source, index)
                return self.array(index)
            return self.arrays[index] if index in self.arrays else zeros(tensor.shape, tensor.dtype)

    def assign(self, index: Any, value: Any) -> None:
        target, given = self.array(index), np.asarray(value)
        if not target.flags.writeable:
            raise InterpreterValueError("a constant cannot be set", where=self._where(index))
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
        self.before_writing(index)
        target[...] = given

    def details(self, index: int, inferred: tuple[int, ...] | None = None) -> Details:
        tensor = self.graph.tensors[index]
        shape = self._shapes.get(index, tensor.shape if inferred is None else inferred)
        array = self.arrays.get(index, self._unwritten.get(index))
        shape = shape if array is None else array.shape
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
            graph = internals.lower(
                Model(source), dict(enumerate(map(self._shapes.__getitem__, self.graph.inputs)))
            )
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
        shared = self._shared
        return Session(source, self._inputs, shared.threads, shared.state, shared.devices)

    def _adopt(self, session: Session) -> None:
        self._unwritten = session.bind(self._inputs)
        if session is not self._session:
            shown, operators = set(session.source.output_indices), self.graph.operators
            self._hides_tensors = any(not shown.issuperset(op.outputs) for op in operators)
        self._session = self._ready = session
        self.arrays.update(self._inputs)
        for index, x in self._inputs.items():
            self.allocated_inputs[index] = x, self._hides_tensors
        if self._index in self._shared.latest:
            self._shared.latest[self._index] = None

    def _tap(self, source: TfliteSource, index: int) -> None:
        """Make an intermediate tensor a result from now on, and of the run that has just been."""
        source = source.with_extra_outputs((*source.extra_outputs, index))
        if len(source.extra_outputs) > _MOST_SINGLE_TAPS:
            every = _with_every_tensor(source).extra_outputs
            source = source.with_extra_outputs(list(dict.fromkeys([*every, index])))
        session = self._start(source)
        self._adopt(session)
        if self._has_run:
            # What was readable keeps its value, which the caller may have set.
            self.arrays.update(self._repeat_last_run(source, index) | self.arrays)

    def _repeat_last_run(self, source: TfliteSource, wanted: int) -> dict[int, Array]:
        """The results for the inputs and the state that the last run began with."""
        inputs = dict(self._inputs)
        for index in self.overwritten.keys() & inputs.keys():
            saved = np.frombuffer(self.overwritten[index], inputs[index].dtype)
            inputs[index] = saved.reshape(inputs[index].shape)
        before, state = State(), self._shared.state
        session = Session(source, inputs, self._shared.threads, before, self._shared.devices)
        session.bind(inputs)
        if before and self._index not in self._shared.latest:
            raise InterpreterValueError(
                "the tensor was not kept, and another signature has changed the variables since",
                where=self._where(wanted),
                remedy="invoke again, which now keeps it",
            )
        before.update({name: state.cells[name].buffer(~state.sides) for name in before})
        session.execution.compute()
        return session.results()

    def _current(self, cell: Cell) -> Array:
        return residence.read(cell.buffer(self._shared.state.sides))

    def _cell(self, index: int) -> Cell | None:
        """Where a variable tensor is kept, if the model uses it."""
        if not self.graph.tensors[index].is_variable:
            return None
        # This brings in the operators, which a start from the cache otherwise does without.
        from ranvier.formats.tflite.frame import variable_name

        return self._shared.state.cells.get(variable_name(self._index, index))

    def _checked(self, index: Any) -> int:
        return checked_index(index, len(self.graph.tensors), "tensor", self._name)

    def _where(self, index: int) -> str:
        return f"{self._name}, tensor {index} ({self.graph.tensors[index].name!r})"

    def _unallocated(self, kind: type[Error]) -> Error:
        return kind("tensors are not allocated", where=self._name, remedy="call allocate_tensors()")


def _is_constant(tensor: TensorInfo) -> bool:
    return not tensor.is_variable and bool(tensor.data.length or tensor.sparsity)


def _with_every_tensor(source: TfliteSource) -> TfliteSource:
    own = set(source.with_extra_outputs(()).output_indices)
    made = source.tapped()[0].extra_outputs
    return source.with_extra_outputs([index for index in made if index not in own])
