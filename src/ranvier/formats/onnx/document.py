"""An ONNX model as plain data, free of protobuf."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranvier.graph.deferred import Deferred
from ranvier.graph.errors import ModelError
from ranvier.graph.lazy import cached_property
from ranvier.graph.strings import Vocabulary
from ranvier.graph.types import Array, DType, i64

OLDEST_OPSET = 7
NEWEST_OPSET = 29
CLASSICAL = "ai.onnx.ml"
STRING = np.dtype(object)
RANDOM_FILLS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
RANDOM_OPERATORS = frozenset([*RANDOM_FILLS, "Bernoulli", "Multinomial"])
# The state that counts runs for the random operators without a seed.
UNSEEDED_COUNT = "unseeded random"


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
    # Then `dtype` is that of its items. `edges` says how it becomes tensors.
    is_sequence: bool = False
    # How many items an input sequence is given, or None if it is left out.
    length: int | None = 1
    # What each axis stands for, such as "DATA_BATCH".
    denotations: tuple[str, ...] = ()
    # For a map, the type of its keys. Then `dtype` is that of its values.
    keys: DType | None = None
    # For the maps that `ZipMap` makes, one for each row of a matrix: the columns' keys.
    labels: tuple[int | str, ...] = ()
    vocabulary: Vocabulary | None = None

    @property
    def element_types(self) -> list[DType]:
        return [self.dtype] if self.keys is None else [self.keys, self.dtype]

    @property
    def stored(self) -> DType:
        """The type that a graph has for the elements."""
        return i64 if self.dtype == STRING else self.dtype

    @property
    def is_packed(self) -> bool:
        return self.is_sequence or self.optional

    def as_inputs(self) -> list[Declaration]:
        """The tensors that stand for this input."""
        if self.keys is not None:
            vector = Declaration("", i64, (f"{self.name}.entries",), vocabulary=self.vocabulary)
            parts = {"keys": self.keys, "values": self.dtype}
            return [vector._replace(name=f"{self.name}.{k}", dtype=v) for k, v in parts.items()]
        if not self.is_sequence:
            return [self]
        return [Declaration(f"{self.name}[{i}]", self.dtype, None) for i in range(self.length or 0)]

    def as_outputs(self) -> list[Declaration]:
        """The tensors that stand for this output."""
        if not self.is_packed:
            return [self]
        layout = Declaration(f"{self.name}.layout", i64, (None,))
        return [Declaration(self.name, self.dtype, (None,)), layout]


class Document(NamedTuple):
    """`functions` is keyed as `Operator.name` is. `outputs` lacks those with no stated type."""

    graph: Body
    inputs: tuple[Declaration, ...]
    outputs: tuple[Declaration, ...]
    opsets: Mapping[str, int]
    functions: Mapping[str, Function]
    properties: Mapping[str, Any]
    external_files: tuple[Path, ...]
    # The initializers that are also listed as inputs, which a caller may therefore give.
    overridable: tuple[Declaration, ...] = ()
    # Every tensor of the main graph whose integers are codes for strings.
    strings: tuple[Declaration, ...] = ()

    def fed(self, lengths: Mapping[str, int | None], initializers: Collection[str]) -> Document:
        """The model for sequences of these lengths, with these initializers as further inputs."""
        inputs = [each._replace(length=lengths.get(each.name, 1)) for each in self.inputs]
        inputs += [each for each in self.overridable if each.name in initializers]
        constants = {k: v for k, v in self.graph.constants.items() if k not in initializers}
        graph = replace(self.graph, inputs=tuple(each.name for each in inputs), constants=constants)
        return self._replace(graph=graph, inputs=tuple(inputs))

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
