"""A plan at one set of shapes, joined to the caller's memory and to the state."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ranvier.devices.protocol import Call
from ranvier.graph.errors import InputError
from ranvier.graph.types import Array
from ranvier.native.builtin import copying
from ranvier.runtime import memory, residence, streams
from ranvier.runtime.failures import OutputShape, OutputSizeError
from ranvier.runtime.fallback import Attempt
from ranvier.runtime.plans.selection import Choice, Plans
from ranvier.runtime.plans.variants import Arrays
from ranvier.runtime.state import Cell, State
from ranvier.runtime.steps import Steps, StepTiming, Workspaces, timing_of

if TYPE_CHECKING:
    from ranvier.devices.cpu.executable import CpuCall

# Cells that are shared with other executions can be found on any combination of sides.
_MOST_SIDES = 8
# More arrays than this are bound afresh sooner than they are replaced one by one.
_MOST_REPLACED = 32
# From a quick launch that finds the state changed under it. No device's status is this.
NOT_LAUNCHED = -(1 << 62)
# Copying this many bytes is quicker than pointing a call at other memory.
MOST_COPIED = 1 << 17


class Binding:
    """Devices work on the caller's memory wherever they can; the rest is copied at each run.

    It outlives the arrays that it is attached to, so new ones of the same shapes cost little.
    Without `keeps_state`, the state that a run gives is dropped.
    """

    def __init__(
        self, plans: Plans, choice: Choice, workspaces: Workspaces, state: State, keeps_state: bool
    ) -> None:
        self._plans, self._workspaces, self._state = plans, workspaces, state
        self.choice, self.plan, self._keeps_state = choice, choice.plan, keeps_state
        count = len(self.plan.outputs) - len(self.plan.state)
        self._output_slots, self._shapes = self.plan.outputs[:count], choice.output_shapes[:count]
        self._dtypes = [self.plan.tensors[slot].type.dtype for slot in self._output_slots]
        # What devices read and write, by the plan's slots.
        self._edges: list[Any] = [None] * self.plan.outputs.stop
        self._own: dict[int, Array] = {}
        self._given_away: dict[int, Array] = {}
        # The inputs that each run first copies into arrays of the binding's own.
        self.staged: dict[int, Array] = {}
        self._buffers: Arrays = ()
        # The outputs that devices do not leave where the caller will look for them.
        self._late: list[int] = []
        self.outputs: list[Array] = []
        self._cells: list[Cell] = []
        self._version, self._all_bits, self._turned_bits = -1, 0, 0
        self._longest: dict[Cell, int] = {}
        self._sizes, self._has_sized_state = choice.sizes, False
        # By the sides that the cells are on.
        self._steps: dict[int, Steps] = {}
        self._calls: dict[int, Call] = {}

    def attach(self, inputs: Arrays, buffers: Arrays, staged: Collection[int] = ()) -> None:
        """`buffers` has the bytes for each output, or None for the binding to allocate it.

        The inputs at the positions in `staged` are copied even if they need not be.
        """
        self.staged = {}
        for position, array in enumerate(inputs):
            if array is None:
                array = self.own(position, (0,))
            elif position in staged or not memory.is_bindable(array):
                self.staged[position], array = array, self.own(position, array.shape)
            self._place(position, array)
        self._buffers, self._late = list(buffers), []
        has_buffers = any(buffer is not None for buffer in buffers)
        if has_buffers and None not in self._shapes:
            self._expect_room(cast("Sequence[tuple[int, ...]]", self._shapes))
        for position, slot in enumerate(self._output_slots):
            self._place(slot, self._target(position, inputs))
        self.outputs = [self._edges[slot] for slot in self._output_slots]
        if has_buffers:
            self._expect_apart()

    def detach(self, gives_outputs_away: bool = False) -> None:
        """Let go of the caller's memory."""
        self.staged, self._buffers, self.outputs = {}, (), []
        if gives_outputs_away:
            self._own = {}
        if len(self._edges) > _MOST_REPLACED and not self.plan.state and not self.plan.accelerators:
            self._steps, self._calls = {}, {}
        for slot, array in enumerate(self._edges):
            if array is not self._own.get(slot):
                self._place(slot, None)

    def own(self, slot: int, shape: tuple[int, ...]) -> Array:
        """The binding's own array for an input or an output."""
        if slot not in self._own:
            self._own[slot] = memory.empty(shape, self.plan.tensors[slot].type.dtype)
        return self._own[slot]

    def writes_to(self, array: Array) -> bool:
        """Whether a run would overwrite any of this array."""
        return any(y is not None and np.may_share_memory(array, y) for y in self.outputs)

    def run(self, attempt: Attempt, status: int | None = None) -> None:
        """With a `status`, `quick_launch` has run, and gave that."""
        self._stage()
        if not self.plan.state:
            self._deliver(attempt.run(self._current_steps(), self._current_steps, status))
            return
        with self._state.lock:
            steps = self._current_steps()
            for cell in self._redrawn():
                residence.write(cell.buffer(self._state.sides), cell.start())
            finished = attempt.run(steps, self._steps_on_host, status)
            self._deliver(finished)
            self._keep_sized_state(finished)
            self._state.sides ^= self._turned_bits

    def quick_launch(self) -> Callable[[], int] | None:
        """What runs again and gives a status, if a run has shown that to be one direct call.

        With nothing to copy and no state to keep, this is the device's own function.
        """
        calls = {sides: steps.only_call() for sides, steps in self._steps.items()}
        self._calls = {sides: call for sides, call in calls.items() if call is not None}
        if not self._calls or self._has_sized_state or self._redrawn():
            return None
        if self._late:
            return self._collector()
        if self._turned_bits:
            return self._launch_and_commit
        return self._stage_and_launch if self.staged else self._calls[0].launch

    def host_call(self) -> CpuCall | None:
        """The quick launch's call, if launching it and taking its results is a whole run."""
        has_more = self.plan.accelerators or self.plan.state or self.plan.ranks
        if has_more or any(self._buffers[position] is not None for position in self._late):
            return None
        return cast("CpuCall", self._calls[0])

    def quick_timing(self, seconds: float) -> StepTiming:
        sides = self._state.sides & self._all_bits ^ self._turned_bits
        call = self._calls.get(sides) or next(iter(self._calls.values()))
        return timing_of(self.plan.steps[0], call, seconds)

    def declare_state(self) -> None:
        with self._state.lock:
            self._current_steps()

    def _collector(self) -> Callable[[], int] | None:
        """A launch that also fetches the outputs whose shapes depend on data."""
        call = self.host_call()
        if call is None:
            return None
        launch, takers = call.launch, list(call.takers.items())
        outputs = cast("list[Array | None]", self.outputs)

        def launch_and_collect() -> int:
            if self.staged:
                self._stage()
            if status := launch():
                return status
            for position, take in takers:
                outputs[position] = take()
            return 0

        return launch_and_collect

    def _redrawn(self) -> list[Cell]:
        """Where no run carries a generator on, each needs a new seed."""
        return [] if self._keeps_state else [c for c in self._cells if c.declared.is_random]

    def _stage(self) -> None:
        for position, given in self.staged.items():
            if not copying.into(self._edges[position], given):
                self._edges[position][...] = given

    def _stage_and_launch(self) -> int:
        self._stage()
        return self._calls[0].launch()

    def _launch_and_commit(self) -> int:
        state = self._state
        with state.lock:
            call = self._calls.get(state.sides & self._all_bits)
            if call is None or self._version != state.version:
                return NOT_LAUNCHED
            if self._longest and not self._has_room():
                return NOT_LAUNCHED
            if self.staged:
                self._stage()
            if status := call.launch():
                return status
            state.sides ^= self._turned_bits
            return 0

    def _has_room(self) -> bool:
        for length, most in self._longest.items():
            if residence.read(length.buffer(self._state.sides)).item() > most:
                return False
        return True

    def _place(self, slot: int, array: Array | None) -> None:
        if self._edges[slot] is not array:
            self._edges[slot] = array
            for steps in self._steps.values():
                steps.replace(slot, array)

    def _current_steps(self) -> Steps:
        state = self._state
        if self.plan.state:
            self._connect_state()
        sides = state.sides & self._all_bits
        if sides not in self._steps:
            if len(self._steps) >= _MOST_SIDES:
                self._steps.clear()
            edges = list(self._edges)
            for cell, (read, written) in zip(self._cells, self.plan.state_slots, strict=True):
                edges[read] = cell.buffer(sides)
                if cell.declared.growth:
                    edges[written] = edges[read]
                elif self.plan.tensors[written].shape_at(self._sizes) is not None:
                    edges[written] = cell.buffer(~sides)
                else:
                    self._has_sized_state = True
            self._steps[sides] = Steps(self.plan, self._workspaces, self._sizes, edges)
        return self._steps[sides]

    def _steps_on_host(self) -> Steps:
        for cell in self._cells:
            self._state.bring_to_host(cell)
        return self._current_steps()

    def _connect_state(self) -> None:
        state = self._state
        if self._version != state.version:
            self._cells = streams.declare(state, self._plans, self.plan, self.choice.sizes)
        elif self._has_room():
            return
        capacities = streams.make_room(state, self.plan, self._cells, self.choice.sizes)
        if self._version != state.version:
            self._sizes, self._steps, self._calls = self.choice.sizes | capacities, {}, {}
            self._longest = streams.longest_lengths(state, self.plan, self.choice.sizes)
            self._all_bits = sum(cell.bit for cell in self._cells)
            turned = (cell.bit for cell in self._cells if not cell.declared.growth)
            self._version, self._turned_bits = state.version, sum(turned) * self._keeps_state

    def _keep_sized_state(self, finished: Steps) -> None:
        """State whose shape only a run can tell is copied into place."""
        results, slots = finished.results, self.plan.outputs[len(self._output_slots) :]
        for cell, slot in zip(self._cells, slots, strict=True):
            if finished.edges[slot] is None:
                result = results[slot - self.plan.outputs.start]
                streams.expect_same_shape(cell, result.shape, self._plans.name)
                residence.write(cell.buffer(~self._state.sides), result)

    def _target(self, position: int, inputs: Arrays) -> Array | None:
        """The array that devices write the output to."""
        slot, shape = self._output_slots[position], self._shapes[position]
        if shape is not None and (view := self._view(position, shape)) is not None:
            updated = self._edges[self.plan.updates[slot]] if slot in self.plan.updates else None
            if updated is None or updated.shape != shape or not memory.is_same(view, updated):
                if memory.is_bindable(view):
                    return view
            elif len(self.plan.steps) == 1 and not self.plan.accelerators:
                # No later step, and no fallback, will want what the input held.
                return cast("Array", updated)
        if shape is None or self._buffers[position] is not None:
            self._late.append(position)
        if shape is None:
            return None
        # An output that is fed back as an input stays as it is, and another array takes its turn.
        if slot in self._own and _is_read(self._own[slot], inputs):
            earlier, self._given_away[slot] = self._given_away.get(slot), self._own.pop(slot)
            if earlier is not None and not _is_read(earlier, inputs):
                self._own[slot] = earlier
        return self.own(slot, shape)

    def _view(self, position: int, shape: tuple[int, ...]) -> Array | None:
        """The output in the caller's buffer, if there is one with room for it."""
        buffer, dtype = self._buffers[position], self._dtypes[position]
        if buffer is None or buffer.size < memory.size_in_bytes(shape, dtype):
            return None
        return memory.typed(buffer, shape, dtype)

    def _deliver(self, finished: Steps) -> None:
        if not self._late:
            return
        results = finished.results[: len(self._output_slots)]
        for position, symbol in self.plan.ranks:
            stored = results[position]
            results[position] = stored.reshape(stored.shape[stored.ndim - finished.sizes[symbol] :])
        self._expect_room([result.shape for result in results])
        # The host gives a new array for each output whose shape depends on data.
        are_new = not finished.plan.accelerators and finished.only_call() is not None
        for position in self._late:
            view = self._view(position, results[position].shape)
            if view is None:
                self.outputs[position] = results[position] if are_new else results[position].copy()
            else:
                view[...], self.outputs[position] = results[position], view

    def _expect_room(self, shapes: Sequence[tuple[int, ...]]) -> None:
        short = {}
        for position, (shape, buffer) in enumerate(zip(shapes, self._buffers, strict=True)):
            dtype = self._dtypes[position]
            if buffer is not None and buffer.size < (needed := memory.size_in_bytes(shape, dtype)):
                short[position] = (
                    f"{self._name(position)} is {dtype}{list(shape)} and needs {needed:,} bytes,"
                    f" but its buffer has {buffer.size:,}"
                )
        if short:
            outputs = [OutputShape(shape, i not in short) for i, shape in enumerate(shapes)]
            raise OutputSizeError("; ".join(short.values()), outputs, self._plans.name)

    def _expect_apart(self) -> None:
        """An output may overlap nothing, except by being the very input that it updates."""
        nothing = np.empty(0)
        read = self._edges[: len(self._plans.ports)]
        written = []
        for slot, buffer in zip(self._output_slots, self._buffers, strict=True):
            # Only the bytes that will be written count, so a buffer may run on to its pool's end.
            end = None if self._edges[slot] is None else self._edges[slot].nbytes
            region = nothing if buffer is None else buffer[:end]
            if slot in self.plan.updates and memory.is_same(region, read[self.plan.updates[slot]]):
                read[self.plan.updates[slot]] = nothing
            written.append(region)
        if pair := next(memory.overlaps(written, read), None):
            raise InputError(
                f"{self._name(pair[0])} overlaps {self._name(pair[1])}",
                where=self._plans.name,
                remedy="give each output memory of its own",
            )

    def _name(self, number: int) -> str:
        """Counting through the outputs, and on through the inputs."""
        if number < len(self._output_slots):
            return f"output {self._plans.source.outputs[number].name!r}"
        return f"input {self._plans.ports[number - len(self._output_slots)].name!r}"


def _is_read(own: Array, inputs: Arrays) -> bool:
    views = (array for array in inputs if array is not None and array.base is not None)
    return any(np.may_share_memory(own, array) for array in views)
