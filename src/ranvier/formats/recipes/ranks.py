"""Tensors whose rank depends on data, as after squeezing a list of what a detector found.

Inside a graph every rank is known, so such a tensor is held as `Alternatives`, one for each rank.
An operator that reads it is lowered once for each, in a branch that runs only if that one is the
real one. Results of one rank are joined at once, so the cost ends where the ranks agree again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ranvier import ops
from ranvier.formats.recipes import control
from ranvier.formats.recipes.indexing import check
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import Error, LimitError, ShapeError
from ranvier.graph.ir import Graph, Value
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.state import State
from ranvier.graph.types import DType, boolean, i64, is_integer
from ranvier.ops.tensor import Tensor

MOST_CASES = 64
# Shapes and ranks are told apart by their contents as well, but only so many ways.
_MOST_KNOWN_CASES = 4


class Option(NamedTuple):
    """`tensor` means nothing unless the boolean scalar `when` is true."""

    when: Tensor
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Alternatives:
    """In each run, just one of the options holds."""

    options: tuple[Option, ...]

    @property
    def dtype(self) -> DType:
        return self.options[0].tensor.dtype

    @property
    def conditions(self) -> tuple[Value, ...]:
        return tuple(option.when.value for option in self.options)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for option in self.options for tensor in option]


Ranked: TypeAlias = Tensor | Alternatives
RankedBlock = Callable[[Builder, list[Tensor]], Sequence[Ranked]]


class Case(control.Subgraph):
    """The graph in which each of some `Alternatives` is one of its options."""

    def __init__(self, parent: Builder, chosen: dict[tuple[Value, ...], int]) -> None:
        super().__init__(parent)
        self._chosen = chosen
        self.operands: list[Tensor] = []

    def take(self, outer: Ranked) -> Tensor:
        if isinstance(outer, Alternatives):
            outer = outer.options[self._chosen[outer.conditions]].tensor
        self.operands.append(outer)
        return self.fixed(outer)


def in_each_case(
    operands: Iterable[Alternatives], lower: Callable[[Case], Sequence[Ranked]]
) -> list[Ranked]:
    """What `lower` gives for the options that hold. Those that it refuses fail when they occur."""
    distinct = {operand.conditions: operand.options for operand in operands}
    _check_cases(math.prod(map(len, distinct)))
    rows, failures = [], []
    for choice in itertools.product(*(range(len(options)) for options in distinct.values())):
        whens = (options[i].when for options, i in zip(distinct.values(), choice, strict=True))
        when = functools.reduce(Tensor.__and__, whens)
        case = Case(when.builder, dict(zip(distinct, choice, strict=True)))
        try:
            results = lower(case)
        except Error as error:
            if not control.can_wait(error):
                raise
            failures.append(error)
            check(~when, error.cause)
        else:
            tensors = control.only_if(when, case.traced(_flattened(results)), case.operands)
            rows.append(_options(when, results, tensors))
    if not rows:
        raise failures[0]
    return _joined_columns(rows)


def branch(
    condition: Tensor, then: RankedBlock, otherwise: RankedBlock, operands: Sequence[Tensor]
) -> list[Ranked]:
    """`control.branch`, for blocks whose results may differ in rank."""
    if condition.constant is not None and condition.constant.size == 1:
        taken = then if condition.constant.item() else otherwise
        return list(taken(condition.builder, list(operands)))
    given: list[Sequence[Ranked]] = []

    def plain(block: RankedBlock) -> control.Block:
        def trace(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
            given.append(block(builder, tensors))
            return _flattened(given[-1])

        return trace

    first, second = control.trace_branches(condition, plain(then), plain(otherwise), operands)
    has_alternatives = any(isinstance(x, Alternatives) for results in given for x in results)
    if len(given) == 1 or (not has_alternatives and first.ranks == second.ranks):
        results = iter(control.select(condition, first, second, operands))
        return [rebuilt(like, results.__next__) for like in given[0]]
    builder = condition.builder
    # A switch among the inputs has two values, and a plan for each is faster.
    sources = builder.sources(condition.value)
    if sources and all(x.type.size == 1 and x.dtype == boolean for x in sources):
        builder.static(condition.value)
    cases = zip((condition, ~condition), given, (first, second), strict=True)
    return _joined_columns(
        [_options(when, like, control.only_if(when, each, operands)) for when, like, each in cases]
    )


def rebuilt(like: Ranked, take: Callable[[], Tensor]) -> Ranked:
    """The same kind of thing, from tensors that come in the order of `Alternatives.tensors`."""
    if isinstance(like, Tensor):
        return take()
    return Alternatives(tuple(Option(take(), take()) for _ in like.options))


def squeeze(x: Tensor) -> Ranked:
    """The tensor without its extents of 1."""
    builder = x.builder
    open_extents = [
        extent
        for extent in dict.fromkeys(x.shape)
        if extent != 1 and not guess_is_not_one(builder, extent)
    ]
    _check_cases(2 ** len(open_extents))
    if not open_extents:
        return x.reshape(*(extent for extent in x.shape if extent != 1))
    rows = []
    for flags in itertools.product([False, True], repeat=len(open_extents)):
        tests = (
            x.like(extent, i64).compare("==" if is_one else "!=", 1)
            for extent, is_one in zip(open_extents, flags, strict=True)
        )
        when, case = functools.reduce(Tensor.__and__, tests), Case(builder, {})
        ones = [1, *itertools.compress(open_extents, flags)]
        result = case.take(x).reshape(*(extent for extent in x.shape if extent not in ones))
        rows.append(Option(when, *control.only_if(when, case.traced([result]), case.operands)))
    return _joined(rows)


def guess_is_not_one(builder: Builder, extent: Dim) -> bool:
    """True if it cannot be 1, or if the inputs' shapes decide: those then get their own plan."""
    return dims.equals(extent, 1) is False or builder.guess(
        dims.maximum(extent - 1, 1 - extent) >= 1
    )


def one_rank(x: Ranked, what: str) -> Tensor:
    """The tensor, where no alternatives can pass. A run that squeezes it further fails."""
    x = _by_rank(x)
    if isinstance(x, Tensor):
        return x
    when, tensor = max(x.options, key=lambda option: option.tensor.rank)
    check(when, f"the rank of {what} must stay {tensor.rank}, but the data lowered it")
    return tensor


def finish(
    builder: Builder, outputs: Sequence[Value | Alternatives], state: Sequence[State] = ()
) -> Graph:
    """`Builder.finish`, for a model whose outputs may have ranks that depend on data."""
    values, ranks = [], []
    for position, output in enumerate(outputs):
        result = output if isinstance(output, Value) else _by_rank(output)
        if isinstance(result, Alternatives):
            result, rank = _at_highest_rank(result)
            ranks.append((position, rank))
        values.append(result if isinstance(result, Value) else result.value)
    return replace(builder.finish(values, state), ranks=tuple(ranks))


def _at_highest_rank(x: Alternatives) -> tuple[Tensor, Expr]:
    """The tensor with leading extents of 1 as needed, and a symbol for its real rank."""
    highest = max(tensor.rank for _, tensor in x.options)
    padded = _one_of(
        [Option(when, t.reshape(*[1] * (highest - t.rank), *t.shape)) for when, t in x.options]
    )
    builder = padded.builder
    real = _one_of([Option(when, when.like(t.rank, i64)) for when, t in x.options])
    rank, first = builder.fresh(), builder.fresh()
    builder.add_many(ops.ReadSizes((rank,)), real.value)
    # No shape holds the rank, so it takes a requirement to keep its node alive.
    builder.facts.require(rank <= MAX_RANK, because="a rank has a limit")
    # An extent from data tells the runtime that it cannot shape this output beforehand.
    builder.add_many(ops.ReadSizes((first,)), builder.sizes(padded.shape[:1]))
    return padded.reshape(first, *padded.shape[1:]), rank


def _check_cases(count: int) -> None:
    if count > MOST_CASES:
        raise LimitError(
            f"ranks that depend on data give an operator more than {MOST_CASES} cases",
            remedy="name the axes that are squeezed",
        )


def _flattened(results: Sequence[Ranked]) -> list[Tensor]:
    return [t for x in results for t in ([x] if isinstance(x, Tensor) else x.tensors)]


def _options(when: Tensor, like: Sequence[Ranked], tensors: list[Tensor]) -> list[list[Option]]:
    """The options for each result of a block that runs only if `when` holds."""
    results = map(rebuilt, like, itertools.repeat(iter(tensors).__next__))
    return [
        [Option(when, x)] if isinstance(x, Tensor) else [Option(when & w, t) for w, t in x.options]
        for x in results
    ]


def _joined_columns(rows: Sequence[list[list[Option]]]) -> list[Ranked]:
    if len(set(map(len, rows))) > 1:
        raise ShapeError("the branches give different numbers of results")
    columns = ([o for options in column for o in options] for column in zip(*rows, strict=True))
    return list(map(_joined, columns))


def _joined(options: Sequence[Option]) -> Ranked:
    """Lists of sizes stay apart, because they decide the ranks of what is made from them."""
    tensors = [option.tensor for option in options]
    for x in tensors:
        x.type.expect_dtype(tensors[0].dtype)
    if len(options) <= _MOST_KNOWN_CASES:
        if all(_contents(x) is not None for x in tensors):
            return _grouped(options, lambda x: (x.shape, _contents(x)))
        if all(x.rank == 1 and x.type.is_static and is_integer(x.dtype) for x in tensors):
            return _grouped(options, lambda x: x.shape)
    return _grouped(options, lambda x: x.rank)


def _contents(x: Tensor) -> object:
    if sizes := x.value.produced_by(ops.Sizes):
        return sizes.op.contents
    is_small = dims.range_of(x.type.size)[1] <= 2 * MAX_RANK
    return x.constant.tobytes() if is_small and x.constant is not None else None


def _by_rank(x: Ranked) -> Ranked:
    return x if isinstance(x, Tensor) else _grouped(x.options, lambda tensor: tensor.rank)


def _grouped(options: Sequence[Option], key: Callable[[Tensor], object]) -> Ranked:
    groups: dict[object, list[Option]] = {}
    for option in options:
        groups.setdefault(key(option.tensor), []).append(option)
    if len(groups) == 1:
        return _one_of(options)
    return Alternatives(
        tuple(
            Option(functools.reduce(Tensor.__or__, (when for when, _ in group)), _one_of(group))
            for group in groups.values()
        )
    )


def _one_of(options: Sequence[Option]) -> Tensor:
    """Of tensors of one rank, that whose condition holds."""
    *others, (_, result) = options
    for when, x in others:
        if _contents(x) is None or (x.type, _contents(x)) != (result.type, _contents(result)):
            (result,) = control.branch(when, lambda _, t: t[:1], lambda _, t: t[1:], [x, result])
    return result
