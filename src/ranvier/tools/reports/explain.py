"""Where each operator runs, what crosses between the steps, and why devices refused."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from ranvier.graph.dims import Dim
from ranvier.graph.types import Array
from ranvier.model import internals
from ranvier.tools.counting import total
from ranvier.tools.operators import main_positions
from ranvier.tools.subject import Subject
from ranvier.tools.units import several


class Step(NamedTuple):
    """`listing` is the graph that the device received, if it was asked for."""

    device: str
    operators: list[int]
    bytes_in: Dim
    bytes_out: Dim
    estimated_seconds: float
    listing: str | None


class Refused(NamedTuple):
    device: str
    needs: str
    found: str
    remedy: str


class Placed(NamedTuple):
    position: int
    name: str
    device: str
    refusals: list[Refused]


class Explanation(NamedTuple):
    model: str
    devices: list[str]
    cached: bool
    steps: list[Step]
    operators: list[Placed]

    @property
    def summary(self) -> str:
        return f"{several(len(self.operators), 'operator')} in {several(len(self.steps), 'step')}"


def explain(
    subject: Subject, inputs: Sequence[Array] | None, *, listings: bool = False
) -> Explanation:
    """The plan for these inputs, or else for the shapes that the model was compiled with."""
    compiled = subject.compile()
    plan = internals.plan(compiled, inputs)
    graphs = cache(partial(internals.step_graphs, compiled, inputs))
    steps = []
    for number, step in enumerate(plan.steps):
        listing = None
        if listings:
            describe = getattr(step.executable, "describe", None)
            listing = describe() if describe else str(graphs()[number])
        steps.append(
            Step(
                device=step.device,
                operators=main_positions(step.origins),
                bytes_in=total(plan.tensors[slot].type.nbytes for slot in step.inputs),
                bytes_out=total(plan.tensors[slot].type.nbytes for slot in step.outputs),
                estimated_seconds=step.seconds,
                listing=listing,
            )
        )
    placed = [
        Placed(p.index, p.name, p.device, [Refused(d, *why) for d, why in p.refusals.items()])
        for p in plan.placement
    ]
    return Explanation(subject.model.name, list(compiled.devices), plan.cached, steps, placed)
