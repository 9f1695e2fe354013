"""A plan with arrays bound to it: runs its steps one by one, and checks what devices answer."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple, cast

import numpy as np

from ranvier.devices.protocol import Call, Control, Workspace
from ranvier.devices.registry import HOSTS
from ranvier.graph import dims
from ranvier.graph.errors import DeviceError
from ranvier.graph.types import Array, show_shape
from ranvier.runtime import memory
from ranvier.runtime.failures import attributed, is_device_fault
from ranvier.runtime.plans.plan import Plan


class Scratch:
    """One execution's working memory for one plan, whatever the sizes."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self.workspaces: dict[int, Workspace] = {}
        self.arena = np.empty(0, np.uint8)

    def temporaries(self, plan: Plan, sizes: Mapping[str, int]) -> list[Array | None]:
        """A place in the arena for each tensor between steps, unless its size depends on data."""
        slots = range(plan.outputs.stop, len(plan.tensors))
        shapes = {slot: plan.tensors[slot].shape_at(sizes) for slot in slots}
        lengths = {
            slot: memory.aligned(memory.size_in_bytes(shape, plan.tensors[slot].type.dtype))
            for slot, shape in shapes.items()
            if shape is not None
        }
        offsets = _pack(plan, lengths)
        needed = max((offsets[slot] + lengths[slot] for slot in lengths), default=0)
        if needed > self.arena.size:
            self.arena = memory.aligned_bytes(needed)
        return [
            None
            if shape is None
            else memory.typed(self.arena[offsets[slot] :], shape, plan.tensors[slot].type.dtype)
            for slot, shape in shapes.items()
        ]


class _Bound(NamedTuple):
    workspace: Workspace
    call: Call
    outputs: list[Array | None]
    sizes: dict[str, int]


class Binding:
    """`outputs` has None where a shape depends on data. `sizes` has the plan's free symbols."""

    def __init__(
        self,
        plan: Plan,
        scratch: Scratch,
        sizes: Mapping[str, int],
        inputs: Sequence[Array],
        outputs: Sequence[Array | None],
    ) -> None:
        self.plan, self._scratch, self._entry_sizes = plan, scratch, sizes
        self.arguments = sizes, inputs, outputs
        between = scratch.temporaries(plan, sizes) if len(plan.steps) > 1 else []
        self._fixed = [*inputs, *outputs, *between]
        # These two also hold what the steps of the current run have produced.
        self._arrays, self.sizes = list(self._fixed), dict(sizes)
        self._calls: dict[int, _Bound] = {}
        # Once it has run. For a plan of one step, this can be launched again directly.
        self.first_call: Call
        self.driver_seconds = [0.0] * len(plan.steps)
        self.hardware_seconds: list[float | None] = [None] * len(plan.steps)

    @property
    def results(self) -> list[Array]:
        return cast("list[Array]", self._arrays[self.plan.outputs.start : self.plan.outputs.stop])

    def run_step(self, number: int) -> None:
        step = self.plan.steps[number]
        try:
            _, call, outputs, sizes = self._bound(number)
            started = perf_counter()
            status = call.launch()
            self.driver_seconds[number] = perf_counter() - started
            if status:
                raise call.failure(status)
            if step.device not in HOSTS:
                measure = getattr(call, "hardware_seconds", None)
                self.hardware_seconds[number] = measure() if measure else None
            elif not step.binds:
                return
            self.accept(number, call.results(), outputs, sizes)
        except Exception as error:
            failure = attributed(error, step.device, step.origins)
            if is_device_fault(failure, step.device):
                # Whatever the device kept may be broken, so its next run starts afresh.
                self._scratch.workspaces.pop(number, None)
            raise failure from failure.__cause__

    def operands(self, number: int) -> tuple[list[Array], list[Array | None], dict[str, int]]:
        """What to bind the step to, once the steps before it have run."""
        step = self.plan.steps[number]
        sizes = {name: self.sizes[name] for name in step.needs}
        for slot in step.outputs:
            if self._fixed[slot] is None:
                tensor = self.plan.tensors[slot]
                shape, dtype = tensor.shape_at(sizes), tensor.type.dtype
                self._arrays[slot] = None if shape is None else memory.empty(shape, dtype)
        inputs = cast("list[Array]", [self._arrays[slot] for slot in step.inputs])
        return inputs, [self._arrays[slot] for slot in step.outputs], sizes

    def accept(
        self,
        number: int,
        results: Sequence[Array],
        outputs: Sequence[Array | None],
        sizes: Mapping[str, int],
    ) -> None:
        """Take a step's results and the sizes it found, if they agree with all that is known."""
        step = self.plan.steps[number]
        for name in step.needs:
            if sizes.get(name) != self.sizes[name]:
                raise _malformed(f"changed {name} from {self.sizes[name]} to {sizes.get(name)}")
        for symbol in step.binds:
            size, (low, high) = sizes.get(str(symbol)), symbol.range
            if not isinstance(size, int | np.integer) or not low <= size <= high:
                raise _malformed(f"gave {size} for a size between {low} and {high}")
            self.sizes[str(symbol)] = int(size)
        if len(results) != len(outputs):
            raise _malformed(f"gave {len(results)} results, not {len(outputs)}")
        for slot, result, bound in zip(step.outputs, results, outputs, strict=True):
            if bound is not None and result is bound:
                continue
            dtype, shape = self.plan.tensors[slot].type
            expected = dims.evaluate(shape, self.sizes)
            if (result.dtype, result.shape) != (dtype, expected):
                found = f"{result.dtype}{show_shape(result.shape)}"
                raise _malformed(f"gave {found} in place of {dtype}{show_shape(expected)}")
            if bound is None:
                self._arrays[slot] = np.require(result, requirements=["C", "A"])
            elif bound.size and memory.address(result) != memory.address(bound):
                raise _malformed("did not use the array bound to an output")

    def _bound(self, number: int) -> _Bound:
        bound, workspaces = self._calls.get(number), self._scratch.workspaces
        if bound and bound.workspace is workspaces.get(number):
            return bound
        step = self.plan.steps[number]
        if number not in workspaces:
            workspaces[number] = step.executable.workspace(self._scratch.control)
        inputs, outputs, sizes = self.operands(number)
        call = workspaces[number].bind(inputs, outputs, sizes)
        bound = _Bound(workspaces[number], call, outputs, sizes)
        # A step that follows from data has other sizes and arrays in every run.
        if step.needs <= self._entry_sizes.keys():
            self._calls[number] = bound
        if number == 0:
            self.first_call = call
        return bound


def _malformed(what: str) -> DeviceError:
    return DeviceError(f"the device {what}")


def _pack(plan: Plan, lengths: Mapping[int, int]) -> dict[int, int]:
    """Offsets at which tensors that are live in the same step do not overlap.

    Each takes the smallest free block that holds it, or else enlarges the largest.
    """
    last_use = {slot: number for number, step in enumerate(plan.steps) for slot in step.inputs}
    blocks: dict[int, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for number, step in enumerate(plan.steps):
        for slot in sorted(lengths.keys() & step.outputs, key=lambda slot: -lengths[slot]):
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            fitting = bisect_left(free, lengths[slot], key=sizes.__getitem__)
            block = blocks[slot] = free.pop(min(fitting, len(free) - 1))
            sizes[block] = max(sizes[block], lengths[slot])
        for slot in lengths.keys() & step.inputs:
            if last_use[slot] == number:
                insort(free, blocks[slot], key=sizes.__getitem__)
    starts = list(accumulate(sizes, initial=0))
    return {slot: starts[block] for slot, block in blocks.items()}
