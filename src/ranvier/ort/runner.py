"""Runs one compiled model for any number of threads, into new arrays or into the caller's."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ranvier.graph.errors import DeadlineError
from ranvier.graph.types import Array
from ranvier.ort.options import Watch, terminated
from ranvier.ort.profile import Profile
from ranvier.runtime import memory
from ranvier.runtime.calls import call
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.execution import Execution
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.internals import abandon, choice_for, use_state
from ranvier.runtime.plans.variants import Arrays
from ranvier.runtime.state import State

_NOTHING = np.empty(0)


class Runner:
    """Its executions share `state`, so that random numbers go on from one run to the next."""

    def __init__(self, compiled: CompiledModel, state: State, profile: Profile | None) -> None:
        self.compiled, self._state, self._profile = compiled, state, profile
        # An execution serves `call` or bound buffers, never both.
        self.idle: deque[Execution] = deque()
        self._idle_bound: deque[_Bound] = deque()

    def run(self, inputs: Arrays, options: Any) -> list[Array]:
        try:
            execution = self.idle.pop()
        except IndexError:
            execution = self._execution()
        work, give_back = partial(call, execution, inputs), partial(self.idle.append, execution)
        return self._perform(execution, work, give_back, options)

    def run_into(self, inputs: Arrays, targets: Arrays, options: Any) -> list[Array]:
        """Each output is its target, if that fits and can be written directly, or a new array."""
        if all(target is None for target in targets):
            return self.run(inputs, options)
        try:
            bound = self._idle_bound.pop()
        except IndexError:
            bound = _Bound(self._execution())
        work = partial(bound.run, inputs, targets)
        give_back = partial(self._idle_bound.append, bound)
        return self._perform(bound.execution, work, give_back, options)

    def _execution(self) -> Execution:
        execution = self.compiled.execution()
        use_state(execution, self._state)
        return execution

    def _perform(
        self,
        execution: Execution,
        work: Callable[[], list[Array]],
        give_back: Callable[[], None],
        options: Any,
    ) -> list[Array]:
        if self._profile:
            work = self._profile.run_of(execution)(work)
        watch = None if options is None else Watch(options, partial(abandon, execution))
        try:
            if watch is None:
                return work()
            with watch:
                return work()
        except DeadlineError as error:
            if watch and watch.has_fired:
                raise terminated() from error
            raise
        except MemoryError as error:
            raise out_of_memory(self.compiled.name, error) from error
        finally:
            if not watch or not watch.has_fired:
                give_back()


class _Bound:
    """An execution that stays attached to the arrays of its last run."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        # The inputs and then the targets, if a run on these very arrays needs no binding.
        self._attached: list[Array | None] = []
        self._buffers: list[Array | None] = []

    def run(self, inputs: Arrays, targets: Arrays) -> list[Array]:
        given = [*inputs, *targets]
        if not self._attached or not all(map(operator.is_, given, self._attached)):
            self._attach(inputs, targets)
        self.execution.compute()
        # Strings stay codes until they reach the session's edge.
        output = partial(Execution.output, self.execution)
        return [output(i) if buffer is None else buffer for i, buffer in enumerate(self._buffers)]

    def _attach(self, inputs: Arrays, targets: Arrays) -> None:
        self._attached, execution = [], self.execution
        choice = choice_for(execution, inputs)
        plan, shapes = choice.plan, choice.output_shapes
        dtypes = [plan.tensors[slot].type.dtype for slot in plan.outputs]
        usable = [
            target if target is not None and _fits(target, shape, dtype) else None
            for target, shape, dtype in zip(targets, shapes, dtypes, strict=False)
        ]
        updated = {slot - plan.outputs.start: read for slot, read in plan.updates.items()}
        for position in _in_the_way(usable, inputs, updated):
            usable[position] = None
        self._buffers = [
            memory.empty(shape, dtype) if target is None and shape is not None else target
            for target, shape, dtype in zip(usable, shapes, dtypes, strict=False)
        ]
        for position, array in enumerate(inputs):
            execution.set_input(position, array)
        for position, buffer in enumerate(self._buffers):
            execution.set_output(position, buffer)
        # A new buffer is the caller's from now on, so only a run that names it may write it again.
        if not choice.reads_values:
            self._attached = [*inputs, *self._buffers]


def _fits(target: Array, shape: tuple[int, ...] | None, dtype: object) -> bool:
    is_writable = target.flags.writeable and memory.is_bindable(target)
    return target.shape == shape and target.dtype == dtype and is_writable


def _in_the_way(targets: Arrays, inputs: Arrays, updated: dict[int, int]) -> set[int]:
    """The targets that overlap another array, except by being the very input that they update."""
    written = [_NOTHING if y is None else y for y in targets]
    # One that is not contiguous is copied before the run.
    read = [x if x is not None and memory.is_bindable(x) else _NOTHING for x in inputs]
    for position, own in updated.items():
        if position < len(written) and memory.is_same(written[position], read[own]):
            read[own] = _NOTHING
    return {n for pair in memory.overlaps(written, read) for n in pair if n < len(written)}
