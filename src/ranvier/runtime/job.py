"""A caller's arrays and buffers, made ready to be run any number of times."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import cast

import numpy as np

from ranvier.devices.registry import CPU
from ranvier.graph import dims
from ranvier.graph.errors import InputError, ShapeError
from ranvier.graph.types import Array
from ranvier.runtime import memory
from ranvier.runtime.binding import Binding
from ranvier.runtime.engine import Engine
from ranvier.runtime.failures import OutputShape, OutputSizeError, attributed
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.planner import Planner
from ranvier.runtime.plans.variants import Arrays
from ranvier.runtime.state import Cell, State

# Cells that are shared with other executions can be found in any combination of sides.
_MOST_BINDINGS = 8


class Job:
    """Devices work on the caller's memory wherever they can; the rest is copied at each run.

    - `buffers` has the bytes for each output, or None for the job to allocate it.
    - The inputs in `staged` are copied even so. Then `given` may change without binding again.
    - `spares` are earlier outputs to use again, where they fit.
    - Without `keeps_state`, the state that a run gives is dropped.
    """

    def __init__(
        self,
        engine: Engine,
        arrays: Arrays,
        buffers: Arrays,
        staged: Collection[int] = (),
        spares: Arrays = (),
        keeps_state: bool = True,
    ) -> None:
        self._engine, self._buffers, self.given = engine, list(buffers), list(arrays)
        self.plan, self._sizes, self._shapes, _ = engine.repertoire.choose(arrays)
        arguments = self.plan.admission.variant.arguments
        self._has_values = any(a and a.value is not None for a in arguments)
        self._signature = engine.repertoire.signature(arrays) if self._has_values else None

        self.inputs: list[Array] = []
        self.staging: dict[int, Array] = {}
        for position, array in enumerate(arrays):
            dtype = self.plan.tensors[position].type.dtype
            if array is None:
                array = np.empty(0, dtype)
            elif position in staged or not memory.is_bindable(array):
                array = self.staging[position] = memory.empty(array.shape, dtype)
            self.inputs.append(array)

        shapes = self._shapes[: len(buffers)]
        if None not in shapes:
            self._expect_room(cast("Sequence[tuple[int, ...]]", shapes))
        # An output that is fed back as an input must not be written while it is read.
        if spares and memory.overlapping([a for a in spares if a is not None], self.inputs):
            spares = ()
        self.owned: list[Array | None] = [None] * len(buffers)
        self._targets = [self._target(position, spares) for position in range(len(buffers))]
        # The outputs that devices do not leave where the caller will look for them.
        self._late = [
            position
            for position, (target, buffer) in enumerate(zip(self._targets, buffers, strict=True))
            if target is None or (buffer is not None and target is self.owned[position])
        ]
        self._expect_apart()
        self.outputs = cast("list[Array]", list(self._targets))
        # Those that have run, by the sides that the cells were on.
        self._bindings: dict[tuple[int, ...], Binding] = {}
        self._cells: list[Cell] = []
        self._state_version, self._keeps_state = -1, keeps_state
        self.finished: Binding
        # The binding for the next run, provided that the state has had only this many turns.
        self._upcoming: Binding | None = None
        self._turns = -1

    def is_current(self) -> bool:
        """Whether the plan is still the one for the given arrays, whose values may have changed."""
        if self._has_values and self._signature != self._engine.repertoire.signature(self.given):
            return False
        return not self.plan.retired

    def run(self) -> None:
        for position, staging in self.staging.items():
            staging[...] = self.given[position]
        if not self.plan.state:
            self._run(())
            return
        state = self._engine.state
        with state.lock:
            if self._state_version != state.version:
                planner = self._engine.repertoire.planner
                self._cells = declare_state(state, planner, self.plan, self._sizes)
                self._bindings, self._state_version = {}, state.version
            self._upcoming = None
            self._run(self._sides())
            if None in self._shapes:
                self._keep_sized_state()
            if self._keeps_state:
                self._turn(state)
                self._upcoming = self._bindings.get(self._sides())

    def shortcut(self) -> Callable[[], int] | None:
        """After a run of one step on the CPU: a quicker way to repeat it, which gives a status.

        With nothing to copy and no state to keep, this is the native function itself.
        """
        first, *others = self.plan.steps
        if others or first.device != CPU or first.binds or self._late or self._has_values:
            return None
        if self._cells and self._keeps_state:
            return self._launch_and_turn
        return self._stage_and_launch if self.staging else self.finished.first_call.launch

    def failure(self, status: int) -> BaseException:
        """The exception for a status from the shortcut."""
        error = self.finished.first_call.failure(status)
        if not isinstance(error, Exception):
            return error
        return attributed(error, CPU, self.plan.steps[0].origins)

    def _stage_and_launch(self) -> int:
        for position, staging in self.staging.items():
            staging[...] = self.given[position]
        return self.finished.first_call.launch()

    def _launch_and_turn(self) -> int:
        """While nothing else runs on the state, two bindings take turns."""
        state = self._engine.state
        with state.lock:
            if self._upcoming is None or self._turns != state.turns:
                self.run()
                return 0
            self._turns = -1
            self.finished, self._upcoming = self._upcoming, self.finished
            status = self._stage_and_launch() if self.staging else self.finished.first_call.launch()
            if not status:
                self._turn(state)
            return status

    def _turn(self, state: State) -> None:
        """Make what the run has written the present state."""
        state.turns += 1
        for cell in self._cells:
            cell.side ^= 1
        self._turns = state.turns

    def _sides(self) -> tuple[int, ...]:
        return tuple([cell.side for cell in self._cells])

    def _run(self, sides: tuple[int, ...]) -> None:
        binding = self._bindings.get(sides) or self._bind()
        self.finished = self._engine.run(binding)
        self._bindings[sides] = binding
        if not self._late:
            return
        results = self.finished.results[: len(self._buffers)]
        self._expect_room([result.shape for result in results])
        for position in self._late:
            result, buffer = results[position], self._buffers[position]
            if buffer is None:
                self.outputs[position] = result.copy()
            else:
                self.outputs[position] = memory.typed(buffer, result.shape, result.dtype)
                self.outputs[position][...] = result

    def _bind(self) -> Binding:
        if len(self._bindings) >= _MOST_BINDINGS:
            self._bindings.clear()
        inputs = self.inputs + [cell.current for cell in self._cells]
        outputs = list(self._targets)
        for cell, shape in zip(self._cells, self._shapes[len(outputs) :], strict=True):
            if shape is not None:
                self._expect_same_shape(cell, shape)
            outputs.append(None if shape is None else cell.spare)
        return self._engine.bind(self.plan, self._sizes, inputs, outputs)

    def _keep_sized_state(self) -> None:
        results = self.finished.results[len(self._buffers) :]
        for cell, result in zip(self._cells, results, strict=True):
            self._expect_same_shape(cell, result.shape)
            cell.spare[...] = result

    def _target(self, position: int, spares: Arrays) -> Array | None:
        """The array that devices write the output to."""
        shape, buffer = self._shapes[position], self._buffers[position]
        if shape is None:
            return None
        dtype = self.plan.tensors[self.plan.outputs[position]].type.dtype
        if buffer is not None and buffer.size >= memory.size_in_bytes(shape, dtype):
            view = memory.typed(buffer, shape, dtype)
            if memory.is_bindable(view):
                return view
        spare = spares[position] if spares else None
        if spare is None or spare.shape != shape:
            spare = memory.empty(shape, dtype)
        self.owned[position] = spare
        return spare

    def _expect_room(self, shapes: Sequence[tuple[int, ...]]) -> None:
        short = {}
        for position, (shape, buffer) in enumerate(zip(shapes, self._buffers, strict=True)):
            dtype = self.plan.tensors[self.plan.outputs[position]].type.dtype
            if buffer is not None and buffer.size < (needed := memory.size_in_bytes(shape, dtype)):
                short[position] = (
                    f"{self._name(position)} is {dtype}{list(shape)} and needs {needed:,} bytes,"
                    f" but its buffer has {buffer.size:,}"
                )
        if short:
            outputs = [OutputShape(shape, i not in short) for i, shape in enumerate(shapes)]
            raise OutputSizeError("; ".join(short.values()), outputs, self._engine.repertoire.name)

    def _expect_apart(self) -> None:
        if all(buffer is None for buffer in self._buffers):
            return
        # Only the bytes that will be written count, so a buffer may run on to the end of its pool.
        written = [
            np.empty(0) if buffer is None else buffer if target is None else buffer[: target.nbytes]
            for buffer, target in zip(self._buffers, self._targets, strict=True)
        ]
        if pair := memory.overlapping(written, self.inputs):
            raise InputError(
                f"{self._name(pair[0])} overlaps {self._name(pair[1])}",
                where=self._engine.repertoire.name,
                remedy="give each output memory of its own",
            )

    def _expect_same_shape(self, cell: Cell, shape: tuple[int, ...]) -> None:
        if shape != cell.initial.shape:
            raise ShapeError(
                f"a state tensor would change from {list(cell.initial.shape)} to {list(shape)}",
                where=self._engine.repertoire.name,
            )

    def _name(self, number: int) -> str:
        """Counting through the outputs, and on through the inputs."""
        repertoire, count = self._engine.repertoire, len(self._buffers)
        if number < count:
            return f"output {repertoire.planner.source.outputs[number].name!r}"
        return f"input {repertoire.ports[number - count].name!r}"


def declare_state(state: State, planner: Planner, plan: Plan, sizes: dict[str, int]) -> list[Cell]:
    """The cells that carry the plan's state. A resized model's start from the initial values."""
    cells = []
    slots = plan.inputs[len(plan.inputs) - len(plan.state) :]
    for slot, (name, initial) in zip(slots, plan.state, strict=True):
        shape = dims.evaluate(plan.tensors[slot].type.shape, sizes)
        try:
            initial = initial if shape is None else np.broadcast_to(initial, shape)
        except ValueError:
            raise ShapeError(
                f"state {name!r} is {list(initial.shape)}, but must be {list(shape or ())}",
                where=planner.source.name,
            ) from None
        cells.append(state.declare(name, initial, planner.allocator(plan, slot)))
    return cells
