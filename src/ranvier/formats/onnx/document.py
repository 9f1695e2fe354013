"""An ONNX model as plain data, free of protobuf."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ranvier.graph.deferred import Deferred
from ranvier.graph.errors import ModelError
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import Array, DType

OLDEST_OPSET = 7
NEWEST_OPSET = 29
RANDOM_FILLS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
RANDOM_OPERATORS = frozenset([*RANDOM_FILLS, "Bernoulli", "Multinomial"])


class Reference(NamedTuple):
    """Inside a function, an attribute that stands for one of the function's own."""

    name: str


class Operator(NamedTuple):
    """A node of the file. An empty name marks an input or output that is left out."""

    domain: str
    type: str
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def name(self) -> str:
        return f"{self.domain}.{self.type}" if self.domain else self.type

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and the outer names that its subgraphs use."""
        return [*self.inputs, *(name for body in self.bodies for name in body.captures)]


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph, a subgraph, or what a function does."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array | Deferred]
    operators: tuple[Operator, ...]
    # The inputs that are declared with one axis.
    vectors: frozenset[str] = frozenset()
    # Each output's declared element type, as a code, and its extents, with 0 for one left open.
    declared: tuple[tuple[int, tuple[int, ...]], ...] = ()

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The names that it reads from the graphs round it."""
        read = list(self.outputs)
        defined = {"", *self.inputs, *self.constants}
        for operator in self.operators:
            read += operator.reads
            defined.update(operator.outputs)
        return tuple(name for name in dict.fromkeys(read) if name not in defined)

    @cached_property
    def schedule(self) -> list[int]:
        """The operators' positions in an order that can run. Edited files are often unsorted."""
        makers = dict.fromkeys(["", *self.inputs, *self.constants], -1)
        for position, operator in enumerate(self.operators):
            for name in operator.outputs:
                makers.setdefault(name, position)
        needs = {
            position: [makers.get(name, -1) for name in operator.reads]
            for position, operator in enumerate(self.operators)
        }
        if all(maker < position for position in needs for maker in needs[position]):
            return list(needs)
        try:
            return [i for i in graphlib.TopologicalSorter(needs).static_order() if i >= 0]
        except graphlib.CycleError:
            raise ModelError("an operator's inputs depend on its own results") from None

    def walk(self) -> Iterator[Operator]:
        for operator in self.operators:
            yield operator
            for body in operator.bodies:
                yield from body.walk()


class Function(NamedTuple):
    body: Body
    opsets: Mapping[str, int]
    defaults: Mapping[str, Any]


class Declaration(NamedTuple):
    """An input or output. An extent is a number, a name, or None."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    optional: bool = False


class Document(NamedTuple):
    """`functions` is keyed as `Operator.name` is. `outputs` lacks those with no stated type."""

    graph: Body
    inputs: tuple[Declaration, ...]
    outputs: tuple[Declaration, ...]
    opsets: Mapping[str, int]
    functions: Mapping[str, Function]
    properties: Mapping[str, Any]
    external_files: tuple[Path, ...]

    def contents(self, body: Body) -> tuple[int, list[Body]]:
        """How many operators the body has, and the subgraphs and functions that they call."""
        functions = (self.functions.get(operator.name) for operator in body.operators)
        subgraphs = [inner for operator in body.operators for inner in operator.bodies]
        return len(body.operators), subgraphs + [f.body for f in functions if f]

    def used_operators(self) -> set[str]:
        """The operators that the main graph reaches, apart from the model's own functions."""
        used, pending = set(), [self.graph]
        while pending:
            for operator in pending.pop().walk():
                if operator.name in self.functions and operator.name not in used:
                    pending.append(self.functions[operator.name].body)
                used.add(operator.name)
        return used - self.functions.keys()
