"""Runs a plan's steps on their devices, and checks what the devices answer."""

from __future__ import annotations

import operator
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ranvier.devices.protocol import Call, Control, Sample, Workspace
from ranvier.graph import dims
from ranvier.graph.errors import DeviceError, Error
from ranvier.graph.types import Array, show_shape
from ranvier.native.arrays import address
from ranvier.runtime import memory, residence
from ranvier.runtime.failures import blaming, is_device_fault
from ranvier.runtime.plans.plan import Plan, Step


class StepTiming(NamedTuple):
    """Seconds on the hardware, if the device can tell, and in its driver, which includes those."""

    device: str
    hardware: float | None
    driver: float


def timing_of(step: Step, call: Call, driver: float) -> StepTiming:
    measure = getattr(call, "hardware_seconds", None)
    hardware = driver if step.is_host else measure() if measure else None
    return StepTiming(step.device, None if hardware is None else min(hardware, driver), driver)


class Workspaces:
    """One execution's working memory on each device, whatever the sizes."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self._by_plan: WeakKeyDictionary[Plan, dict[int, Workspace]] = WeakKeyDictionary()

    def of(self, plan: Plan) -> dict[int, Workspace]:
        return self._by_plan.setdefault(plan, {})

    def samples(self) -> list[tuple[str, Sample]]:
        return [
            (plan.steps[number].device, sample)
            for plan, workspaces in self._by_plan.items()
            for number, workspace in sorted(workspaces.items())
            for sample in workspace.samples()
        ]


class _Bound(NamedTuple):
    workspace: Workspace
    call: Call
    outputs: list[Any]
    sizes: dict[str, int]
    # Whether the call is direct, is the plan's only one, and writes the plan's outputs themselves.
    is_whole_run: bool
    # None if other arrays need another call.
    replace: Callable[[int, Array | None], None] | None


class Steps:
    """A plan's calls for one array, or device buffer, per input and output.

    An output is None if its shape depends on data. `sizes` has the plan's free symbols.
    """

    def __init__(
        self, plan: Plan, workspaces: Workspaces, sizes: Mapping[str, int], edges: Sequence[Any]
    ) -> None:
        self.plan, self._control, self._workspaces = plan, workspaces.control, workspaces.of(plan)
        self.entry_sizes, self.edges = sizes, list(edges)
        self._between = _temporaries(plan, sizes) if len(plan.steps) > 1 else []
        # These two also hold what the steps of the current run have produced.
        self._arrays, self.sizes = self.edges + self._between, dict(sizes)
        self._bound: dict[int, _Bound] = {}

    @property
    def results(self) -> list[Any]:
        return self._arrays[self.plan.outputs.start : self.plan.outputs.stop]

    def replace(self, slot: int, array: Array | None) -> None:
        """Use another array of the same type and shape. None only lets go of the old one."""
        self.edges[slot] = self._arrays[slot] = array
        for number, bound in list(self._bound.items()):
            step = self.plan.steps[number]
            for position in step.positions.get(slot, ()):
                if bound.replace is None:
                    self._bound.pop(number, None)
                else:
                    bound.replace(position, array)
                    if position >= len(step.inputs):
                        bound.outputs[position - len(step.inputs)] = array

    def only_call(self) -> Call | None:
        """After a run, the call whose launch is all that it takes to run again, if there is one."""
        bound = self._bound.get(0)
        if bound and bound.is_whole_run and bound.workspace is self._workspaces.get(0):
            return bound.call
        return None

    def run(self, number: int, status: int | None = None) -> StepTiming:
        """With a `status`, the step has been launched already, and gave that."""
        step = self.plan.steps[number]
        try:
            with blaming(step.device, step.is_host, step.origins):
                _, call, outputs, sizes, *_ = self._bind(number)
                started = perf_counter()
                status = status or call.launch()
                driver = perf_counter() - started
                if status:
                    raise call.failure(status)
                if not step.is_direct or (step.binds and not step.is_host):
                    self.accept(number, call.results(), outputs, sizes)
                elif step.binds:
                    self._trust(step, call.results(), outputs, sizes)
                self._copy_updates(step, outputs)
                return timing_of(step, call, driver)
        except Error as error:
            self._bound.pop(number, None)
            if is_device_fault(error, step.is_host):
                # Whatever the device kept may be broken, so its next run starts afresh.
                self._workspaces.pop(number, None)
            raise

    def operands(self, number: int) -> tuple[list[Any], list[Any], dict[str, int]]:
        """What to bind the step to, once the steps before it have run."""
        step, fixed = self.plan.steps[number], self.edges + self._between
        sizes = {name: self.sizes[name] for name in step.needs}
        for slot in step.outputs:
            if fixed[slot] is None:
                tensor = self.plan.tensors[slot]
                shape, dtype = tensor.shape_at(sizes), tensor.type.dtype
                self._arrays[slot] = None if shape is None else memory.empty(shape, dtype)
        inputs = [self._arrays[slot] for slot in step.inputs]
        return inputs, [self._arrays[slot] for slot in step.outputs], sizes

    def accept(
        self, number: int, results: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]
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
            elif bound.size and address(result) != address(bound):
                raise _malformed("did not use the array bound to an output")

    def _trust(
        self, step: Step, results: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        """`accept` for the host's own code, without checks that would cost a decoder dearly."""
        self.sizes.update(sizes)
        for slot, result, bound in zip(step.outputs, results, outputs, strict=True):
            if bound is None:
                self._arrays[slot] = result

    def _bind(self, number: int) -> _Bound:
        bound, workspaces = self._bound.get(number), self._workspaces
        if bound and bound.workspace is workspaces.get(number):
            return bound
        step = self.plan.steps[number]
        if number not in workspaces:
            workspaces[number] = step.executable.workspace(self._control)
        inputs, outputs, sizes = self.operands(number)
        # An output that is also an input is written elsewhere first, unless the device opts in.
        read = set(map(id, inputs))
        updated = {o for i, o in step.in_place if inputs[i] is outputs[o]}
        for position, output in enumerate(outputs):
            if id(output) in read and position not in updated:
                dtype = self.plan.tensors[step.outputs[position]].type.dtype
                outputs[position] = memory.empty(output.shape, dtype)
        call = workspaces[number].bind(inputs, outputs, sizes)
        is_alone = step.is_direct and len(self.plan.steps) == 1
        are_edges = all(map(operator.is_, outputs, self.edges[self.plan.outputs.start :]))
        is_movable = len(step.in_place) >= len(self.plan.updates)
        replace = getattr(call, "replace", None) if is_movable else None
        bound = _Bound(workspaces[number], call, outputs, sizes, is_alone and are_edges, replace)
        # A step that follows from data has other sizes and arrays in every run.
        if step.needs <= self.entry_sizes.keys():
            self._bound[number] = bound
        return bound

    def _copy_updates(self, step: Step, outputs: Sequence[Any]) -> None:
        for slot, written in zip(step.outputs, outputs, strict=True):
            if written is not None and written is not self._arrays[slot]:
                residence.write(self._arrays[slot], written)


def _malformed(what: str) -> DeviceError:
    return DeviceError(f"the device {what}")


def _temporaries(plan: Plan, sizes: Mapping[str, int]) -> list[Array | None]:
    """Memory for each tensor between steps, unless its size depends on data."""
    slots = range(plan.outputs.stop, len(plan.tensors))
    forms = {
        slot: (shape, plan.tensors[slot].type.dtype)
        for slot in slots
        if (shape := plan.tensors[slot].shape_at(sizes)) is not None
    }
    numbers, lengths = _pack(plan, {s: memory.size_in_bytes(*form) for s, form in forms.items()})
    blocks = list(map(memory.aligned_bytes, lengths))
    return [memory.typed(blocks[numbers[s]], *forms[s]) if s in forms else None for s in slots]


def _pack(plan: Plan, lengths: Mapping[int, int]) -> tuple[dict[int, int], list[int]]:
    """Each tensor's block, which none shares that is live in the same step, and the blocks' sizes.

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
    return blocks, sizes
