"""Runs one compiled model for any number of threads, into new arrays or into the caller's."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ranvier.graph.errors import DeadlineError, UnsupportedError
from ranvier.graph.types import Array
from ranvier.ort.options import Watch, terminated
from ranvier.ort.profile import Profile
from ranvier.runtime import memory
from ranvier.runtime.calls import call_into
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.execution import Execution
from ranvier.runtime.guard import out_of_memory
from ranvier.runtime.internals import abandon, choice_for, use_state
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.selection import Choice
from ranvier.runtime.plans.variants import Arrays
from ranvier.runtime.state import State

_NOTHING = np.empty(0)


class Runner:
    """Its executions share `state`, so that random numbers go on from one run to the next."""

    def __init__(self, compiled: CompiledModel, state: State, profile: Profile | None) -> None:
        self.compiled, self._state, self._profile = compiled, state, profile
        self.idle: deque[Execution] = deque()

    def run(self, task: Callable[[Execution], list[Array]], options: Any) -> list[Array]:
        if getattr(options, "_adapters", None):
            cause, remedy = "LoRA adapters are not supported", "give their tensors as inputs"
            raise UnsupportedError(cause, where=self.compiled.name, remedy=remedy)
        try:
            execution = self.idle.pop()
        except IndexError:
            execution = self.compiled.execution()
            use_state(execution, self._state)
        work: Callable[[], list[Array]] = partial(task, execution)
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
                self.idle.append(execution)


class Targets:
    """The caller's memory for the outputs of any number of runs on these inputs."""

    def __init__(self, inputs: Arrays, targets: Arrays) -> None:
        self._inputs, self._targets = inputs, targets
        self._choice: Choice | None = None
        self._usable: list[Array | None] = []

    def run(self, execution: Execution) -> list[Array]:
        """Each output is its target, if that fits and can be written directly, or a new array."""
        choice = choice_for(execution, self._inputs)
        if choice is not self._choice:
            self._usable, self._choice = self._usable_for(choice), choice
        return call_into(execution, choice, self._inputs, self._usable)

    def _usable_for(self, choice: Choice) -> list[Array | None]:
        plan, usable = choice.plan, []
        for target, shape, slot in zip(
            self._targets, choice.output_shapes, plan.outputs, strict=False
        ):
            is_usable = target is not None and _fits(target, shape, plan.tensors[slot].type.dtype)
            usable.append(target if is_usable else None)
        for position in _in_the_way(usable, self._inputs, plan):
            usable[position] = None
        return usable


def _fits(target: Array, shape: tuple[int, ...] | None, dtype: object) -> bool:
    is_writable = target.flags.writeable and memory.is_bindable(target)
    return target.shape == shape and target.dtype == dtype and is_writable


def _in_the_way(targets: Arrays, inputs: Arrays, plan: Plan) -> set[int]:
    """The targets that overlap another array, except the very input that they update in place."""
    written = [_NOTHING if y is None else y for y in targets]
    # One that is not contiguous is copied before the run.
    read = [x if x is not None and memory.is_bindable(x) else _NOTHING for x in inputs]
    is_on_host = len(plan.steps) == 1 and not plan.accelerators
    for source, position in plan.steps[0].in_place if is_on_host else ():
        is_update = position < len(written) and plan.updates.get(plan.outputs[position]) == source
        if is_update and memory.is_same(written[position], read[source]):
            read[source] = _NOTHING
    return {n for pair in memory.overlaps(written, read) for n in pair if n < len(written)}
