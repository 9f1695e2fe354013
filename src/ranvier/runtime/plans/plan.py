"""A plan: the prepared steps that run a model for one family of inputs.

This is what the cache stores and a warm start reads, so it holds no graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ranvier.devices.protocol import Executable, Refusal
from ranvier.devices.registry import HOSTS
from ranvier.graph import dims
from ranvier.graph.dims import Expr
from ranvier.graph.lazy import cached_property
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, TensorType
from ranvier.runtime.plans.variants import Admission

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph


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
        is_known = all(name in sizes for name in dims.symbols_of(self.type.shape))
        return dims.evaluate(self.type.shape, sizes) if is_known else None


class Step(NamedTuple):
    """Part of a graph, prepared on one device. Inputs and outputs are positions in `tensors`."""

    device: str
    executable: Executable
    origins: tuple[Origin, ...]
    seconds: float
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The symbols that must have values before the step, and those that it gives values to.
    needs: frozenset[str]
    binds: tuple[Expr, ...]
    # The positions of the step's nodes in the whole graph.
    nodes: tuple[int, ...]


class Plan:
    """`tensors` has the graph's inputs, then its outputs, then whatever passes between steps.

    The last `len(state)` of the inputs, and of the outputs, carry the state.
    """

    def __init__(
        self,
        admission: Admission,
        tensors: Sequence[Tensor],
        input_count: int,
        output_count: int,
        state: Sequence[tuple[str, Array]],
        steps: Sequence[Step],
        placement: Sequence[Placement],
        outline: str,
    ) -> None:
        self.admission, self.state = admission, state
        self.tensors, self.steps, self.placement = tuple(tensors), tuple(steps), tuple(placement)
        self.inputs = range(input_count)
        self.outputs = range(input_count, input_count + output_count)
        self.accelerators = frozenset(step.device for step in steps).difference(HOSTS)
        # Tells whether lowering again has given the graph that the steps were cut from.
        self.outline = outline
        self.cached = False
        # Set once a device of the plan has been left out.
        self.retired = False
        # The plans that stand in for a failed step, and under None for all of them.
        self.rescues: dict[int | None, Plan] = {}
        self.lower: Callable[[], Graph]

    @property
    def graph(self) -> Graph:
        """The simplified graph, lowered again."""
        return self.lower()

    @cached_property
    def step_graphs(self) -> list[Graph]:
        from ranvier.runtime.plans.preparation import step_graphs

        return step_graphs(self)

    @cached_property
    def users(self) -> dict[int, set[str]]:
        """The devices that read or write each tensor."""
        found: dict[int, set[str]] = {slot: set() for slot in range(len(self.tensors))}
        for step in self.steps:
            for slot in step.inputs + step.outputs:
                found[slot].add(step.device)
        return found

    def __getstate__(self) -> dict[str, Any]:
        # The cache takes a plan as soon as it is made, before it has anything else to forget.
        return vars(self) | {"cached": True}
