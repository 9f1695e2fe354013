"""Branches and loops.

An extent that differs between branches, or between iterations, is a symbol that the operator
binds: those are its `varying` symbols.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import loop_timed_out
from ranvier.graph.evaluate import evaluate
from ranvier.graph.facts import Facts
from ranvier.graph.ir import Graph, Value
from ranvier.graph.op import Context, Op
from ranvier.graph.types import Array, TensorType, boolean
from ranvier.ops.movement import concrete


def _match(
    facts: Facts, have: Sequence[TensorType], want: Sequence[TensorType], varying: Shape
) -> None:
    facts.require(
        len(have) == len(want), because=f"{len(want)} tensors are expected, not {len(have)}"
    )
    for given, expected in zip(have, want, strict=True):
        given.expect_dtype(expected.dtype)
        for a, b in zip(given.expect_rank(expected.rank), expected.shape, strict=True):
            if b not in varying:
                facts.equal(a, b, because=f"a subgraph takes {expected}, not {given}")


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _expect_flag(facts: Facts, flag: TensorType) -> None:
    flag.expect_dtype(boolean)
    facts.equal(flag.size, 1, because="a condition is one boolean")


def _bind(
    context: Context, types: Sequence[TensorType], arrays: Sequence[Array], varying: Shape
) -> None:
    for type, array in zip(types, arrays, strict=True):
        for dim, extent in zip(type.shape, array.shape, strict=True):
            if dim in varying:
                context.sizes[str(dim)] = extent


@dataclass(frozen=True)
class If(Op):
    """Operands are the condition, then the inputs of either branch."""

    then: Graph
    otherwise: Graph
    shapes: tuple[Shape, ...]
    varying: tuple[Expr, ...] = ()

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.varying

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_subgraphs(self, *subgraphs: Graph) -> Self:
        return replace(self, then=subgraphs[0], otherwise=subgraphs[1])

    @property
    def results(self) -> tuple[TensorType, ...]:
        pairs = zip(self.then.outputs, self.shapes, strict=True)
        return tuple(TensorType(value.dtype, shape) for value, shape in pairs)

    def infer(
        self, facts: Facts, flag: TensorType, *operands: TensorType
    ) -> tuple[TensorType, ...]:
        _expect_flag(facts, flag)
        for branch in self.subgraphs:
            _match(facts, operands, _types(branch.inputs), ())
            _match(facts, _types(branch.outputs), self.results, self.varying)
        return self.results

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        results = evaluate(self.then if arrays[0].item() else self.otherwise, arrays[1:], context)
        _bind(context, self.results, results, self.varying)
        return tuple(results)


@dataclass(frozen=True)
class While(Op):
    """Both graphs take every operand. The body gives new values for the first few, which are
    also the results; the other operands stay as they are.

    After those, the body gives a vector for each of `lengths`. Each is appended to a pile, which
    is a further result of that length.
    """

    condition: Graph
    body: Graph
    varying: tuple[Expr, ...] = ()
    lengths: tuple[Expr, ...] = ()

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.varying + self.lengths

    @property
    def carried(self) -> int:
        return len(self.body.outputs) - len(self.lengths)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.condition, self.body

    def with_subgraphs(self, *subgraphs: Graph) -> Self:
        return replace(self, condition=subgraphs[0], body=subgraphs[1])

    @property
    def results(self) -> tuple[TensorType, ...]:
        return tuple(_types(self.body.inputs[: self.carried]))

    def infer(self, facts: Facts, *operands: TensorType) -> tuple[TensorType, ...]:
        facts.require(len(self.condition.outputs) == 1, because="a condition is one boolean")
        _expect_flag(facts, self.condition.outputs[0].type)
        for graph in self.subgraphs:
            _match(facts, operands, _types(graph.inputs), self.varying)
        made = _types(self.body.outputs)
        _match(facts, made[: self.carried], self.results, self.varying)
        parts = made[self.carried :]
        facts.require(all(part.rank == 1 for part in parts), because="a pile is made of vectors")
        return (*self.results, *map(TensorType.with_shape, parts, self.lengths))

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        count, started = self.carried, time.monotonic()
        carried, fixed = list(arrays[:count]), list(arrays[count:])
        piles: list[list[Array]] = [[np.empty(0, v.dtype)] for v in self.body.outputs[count:]]
        while True:
            context.poll()
            _bind(context, self.results, carried, self.varying)
            if not evaluate(self.condition, carried + fixed, context)[0].item():
                break
            if context.loop_timeout and time.monotonic() - started > context.loop_timeout:
                raise loop_timed_out(context.loop_timeout)
            results = evaluate(self.body, carried + fixed, context)
            carried = results[:count]
            for pile, part in zip(piles, results[count:], strict=True):
                pile.append(part)
        joined = [np.concatenate(pile) for pile in piles]
        context.sizes.update(zip(map(str, self.lengths), map(len, joined), strict=True))
        return (*carried, *joined)


@dataclass(frozen=True)
class Scan(Op):
    """Run the body `steps` times, from the last step to the first if `backwards`.

    Operands are `carried` tensors, then `sliced` ones, of which each step sees one item along the
    first axis, then any that stay as they are. The body gives the new carried tensors, then items
    that are stacked along a new first axis. With nothing carried, this maps over a batch.
    """

    body: Graph
    steps: Dim
    carried: int
    sliced: int
    backwards: bool = False

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_subgraphs(self, *subgraphs: Graph) -> Self:
        return replace(self, body=subgraphs[0])

    def infer(self, facts: Facts, *operands: TensorType) -> tuple[TensorType, ...]:
        expected = _types(self.body.inputs)
        for i in range(self.carried, self.carried + self.sliced):
            expected[i] = expected[i].with_shape(self.steps, *expected[i].shape)
        _match(facts, operands, expected, ())
        made = _types(self.body.outputs)
        facts.require(
            dims.symbols_of(dim for type in made for dim in type.shape) <= self.body.free_symbols,
            because="every step of a scan must give the same shapes",
        )
        _match(facts, made[: self.carried], expected[: self.carried], ())
        stacked = (item.with_shape(self.steps, *item.shape) for item in made[self.carried :])
        return (*expected[: self.carried], *stacked)

    def run(self, context: Context, *arrays: Array) -> tuple[Array, ...]:
        def known(*shape: Dim) -> tuple[int, ...]:
            return concrete(tuple(dims.substitute(dim, context.sizes) for dim in shape))

        carried, rest = list(arrays[: self.carried]), list(arrays[self.carried :])
        stacks = [
            np.empty(known(self.steps, *v.shape), v.dtype)
            for v in self.body.outputs[self.carried :]
        ]
        for step in range(*known(self.steps))[:: -1 if self.backwards else 1]:
            items = [array[step, ...] for array in rest[: self.sliced]]
            results = evaluate(self.body, carried + items + rest[self.sliced :], context)
            carried = results[: self.carried]
            for stack, item in zip(stacks, results[self.carried :], strict=True):
                stack[step] = item
        return (*carried, *stacks)

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        total: Dim = 0
        for node in self.body.nodes:
            total = total + node.multiply_accumulates
        return total * self.steps
