"""The tensors of one subgraph, by their indices in the file."""

from __future__ import annotations

import operator
import threading
from dataclasses import replace
from typing import Any, NamedTuple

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
from ranvier.litert.session import Session, Setup, Shapes
from ranvier.model import Model, internals
from ranvier.runtime.memory import zeros
from ranvier.runtime.state import Cell, State

# Each intermediate tensor that is read costs a compile. After this many, one compile keeps all.
_MOST_SINGLE_TAPS = 4


class Shared(NamedTuple):
    """What the subgraphs of one interpreter have in common."""

    file: ModelFile
    state: State
    threads: int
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
    """`arrays` has the inputs and the results. It is empty until tensors are allocated."""

    def __init__(self, shared: Shared, index: int) -> None:
        self._shared, self._index, self._name = shared, index, shared.file.name
        self.graph = shared.file.subgraphs[index]
        self.arrays: dict[int, Array] = {}
        self._shapes = {i: self.graph.tensors[i].shape for i in self.graph.inputs}
        self._variables = [i for i, tensor in enumerate(self.graph.tensors) if tensor.is_variable]
        self._session: Session | None = None
        self._latest: Setup | None = None
        # The latest setup, while the inputs still have its shapes.
        self._ready: Setup | None = None
        self._has_run = False
        self._idle = threading.Lock()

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
        shapes, session = self._input_shapes(), self._session
        setup = session.setups.get(shapes) if session else None
        if setup is None:
            with raising(InterpreterRuntimeError):
                if session is None or session.ranks != list(map(len, shapes)):
                    session = self._start(session.source if session else self._first_source())
                setup, self._session = session.set_up(shapes), session
        self._carry_inputs_to(setup)
        self._adopt(setup)
        self._has_run = False
        if self._variables:
            self.reset_variables()

    def invoke(self) -> None:
        setup = self._ready
        if setup is None:
            raise self._unallocated(InterpreterRuntimeError)
        if not self._idle.acquire(False):
            raise InterpreterRuntimeError(
                "the interpreter is running already",
                where=self._name,
                remedy="give each thread an interpreter of its own",
            )
        try:
            if setup.launch is None:
                if setup.run():
                    self.arrays.update(setup.arrays)
            elif status := setup.launch():
                raise setup.failure(status)
        except (Error, MemoryError) as error:
            raise recast(error, InterpreterRuntimeError) from error
        finally:
            self._idle.release()
        self._has_run = True

    def reset_variables(self) -> None:
        """Like LiteRT, this leaves resource variables as they are."""
        for cell in filter(None, map(self._cell, self._variables)):
            cell.reset()

    def array(self, index: Any) -> Array:
        """The tensor's own memory. That of a constant cannot be written."""
        if type(index) is int and index in self.arrays:
            return self.arrays[index]
        index = self._checked(index)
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
            is_known = index in self.arrays or index in self._ready.source.output_indices
            if not is_known and not tensor.is_variable:
                self._tap(self._ready.source, index)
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
            graph = internals.lower(Model(source), dict(enumerate(self._input_shapes())))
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
        return Session(source, self._input_shapes(), self._shared.threads, self._shared.state)

    def _carry_inputs_to(self, setup: Setup) -> None:
        """An input that was not resized keeps its value."""
        for index, old in self._latest.inputs.items() if self._latest else ():
            if old.shape == self._shapes[index]:
                setup.inputs[index][...] = old

    def _adopt(self, setup: Setup) -> None:
        self._latest = self._ready = setup
        self.arrays.update(setup.arrays)

    def _tap(self, source: TfliteSource, index: int) -> None:
        """Make an intermediate tensor a result from now on, and of the run that has just been."""
        source = source.with_extra_outputs((*source.extra_outputs, index))
        is_one_of_many = len(source.extra_outputs) > _MOST_SINGLE_TAPS
        session = self._start(_with_every_tensor(source) if is_one_of_many else source)
        setup = session.set_up(self._input_shapes())
        self._carry_inputs_to(setup)
        if self._has_run:
            setup.repeat_last_run()
        # The inputs may have been set since, but what was readable keeps its value.
        for known, old in self.arrays.items():
            if known in setup.arrays and setup.arrays[known].shape == old.shape:
                setup.arrays[known][...] = old
        self._session = session
        self._adopt(setup)

    def _cell(self, index: int) -> Cell | None:
        """Where a variable tensor is kept, if the model uses it."""
        if not self.graph.tensors[index].is_variable:
            return None
        # This brings in the operators, which a start from the cache otherwise does without.
        from ranvier.formats.tflite.frame import variable_name

        return self._shared.state.cells.get(variable_name(self._index, index))

    def _input_shapes(self) -> Shapes:
        return tuple([self._shapes[index] for index in self.graph.inputs])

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
