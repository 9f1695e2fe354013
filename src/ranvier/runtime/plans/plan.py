"""A plan: the prepared steps that run a model for one family of inputs.

This is what the cache stores and a warm start reads, so it holds no graph. It never changes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ranvier.devices.protocol import Executable, Refusal
from ranvier.graph import dims
from ranvier.graph.dims import Expr
from ranvier.graph.lazy import cached_property
from ranvier.graph.origin import Origin
from ranvier.graph.state import State
from ranvier.graph.types import TensorType
from ranvier.native.weights import Weight
from ranvier.runtime.plans.variants import Admission


class Placement(NamedTuple):
    """Where an operator of the model runs, and why each device preferred to that one does not."""

    # The public name, though it hides the tuple's method.
    index: int  # type: ignore[assignment]
    name: str
    device: str
    refusals: dict[str, Refusal]


class Tensor(NamedTuple):
    name: str
    type: TensorType

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...] | None:
        """None while any symbol lacks a value, even one that would make no difference."""
        for dim in self.type.shape:
            if isinstance(dim, Expr) and not sizes.keys() >= dim.symbols:
                return None
        return dims.evaluate(self.type.shape, sizes)


class Step(NamedTuple):
    """Part of a graph, prepared on one device. Inputs and outputs are positions in `tensors`."""

    device: str
    is_host: bool
    executable: Executable
    origins: tuple[Origin, ...]
    seconds: float
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Where each of those tensors stands, counting through the inputs and on through the outputs.
    positions: Mapping[int, Sequence[int]]
    # The symbols that must have values before the step, and those that it gives values to.
    needs: frozenset[str]
    binds: tuple[Expr, ...]
    # The positions of the step's nodes in the whole graph.
    nodes: tuple[int, ...]

    @property
    def is_direct(self) -> bool:
        return bool(getattr(self.executable, "is_direct", False))

    @property
    def in_place(self) -> Sequence[tuple[int, int]]:
        return getattr(self.executable, "in_place", ())


class Plan:
    """`tensors` has the graph's inputs, then its outputs, then whatever passes between steps.

    The last `len(state)` of the inputs, and of the outputs, carry the state. `updates` gives, for
    each output that is an input with a part overwritten, that input. `ranks` are the graph's.
    `outline` tells whether lowering again has given the graph that the steps were cut from.
    """

    cached = False

    def __init__(
        self,
        admission: Admission,
        tensors: Sequence[Tensor],
        input_count: int,
        output_count: int,
        state: Sequence[State],
        updates: Mapping[int, int],
        ranks: Sequence[tuple[int, str]],
        steps: Sequence[Step],
        placement: Sequence[Placement],
        outline: str,
    ) -> None:
        self.admission, self.state, self.updates = admission, tuple(state), updates
        self.tensors, self.steps, self.placement = tuple(tensors), tuple(steps), tuple(placement)
        self.inputs = range(input_count)
        self.outputs = range(input_count, input_count + output_count)
        self.accelerators = frozenset(step.device for step in steps if not step.is_host)
        self.ranks, self.outline = tuple(ranks), outline

    @cached_property
    def _output_types(self) -> tuple[list[Tensor], list[int]]:
        """One output of each type, and which of those each output is like."""
        outputs = [self.tensors[slot] for slot in self.outputs]
        kinds = {tensor.type: tensor for tensor in outputs}
        numbers = {type: number for number, type in enumerate(kinds)}
        return [*kinds.values()], [numbers[tensor.type] for tensor in outputs]

    def outputs_at(
        self, sizes: Mapping[str, int]
    ) -> tuple[tuple[tuple[int, ...] | None, ...], int]:
        """The outputs' shapes, where sizes decide them, and the bytes of those."""
        kinds, kind_of = self._output_types
        shapes = [tensor.shape_at(sizes) for tensor in kinds]
        nbytes = [
            0 if shape is None else math.prod(shape) * tensor.type.dtype.itemsize
            for tensor, shape in zip(kinds, shapes, strict=True)
        ]
        return tuple([shapes[kind] for kind in kind_of]), sum([nbytes[kind] for kind in kind_of])

    @property
    def state_slots(self) -> list[tuple[int, int]]:
        """Where each state tensor goes in, and where it comes out."""
        count = len(self.state)
        return [(self.inputs[n - count], self.outputs[n - count]) for n in range(count)]

    @property
    def weights(self) -> list[Weight]:
        return [
            w
            for step in self.steps
            for w in getattr(step.executable, "weights", ())
            if isinstance(w, Weight)
        ]

    def users(self, *slots: int) -> set[str]:
        """The devices that read or write any of these tensors."""
        return {s.device for s in self.steps if not set(slots).isdisjoint(s.inputs + s.outputs)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cached": True}
