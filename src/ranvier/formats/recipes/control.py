"""Branches, loops and scans from Python functions.

A `Block` is called with the builder of a subgraph and that subgraph's tensors. It must reach outer
tensors only through those, and must not mind being called more than once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Condition, Dim, Expr
from ranvier.graph.errors import DataError, Error, ShapeError, UndecidedError, UnsupportedError
from ranvier.graph.facts import Requirement
from ranvier.graph.ir import Graph
from ranvier.graph.limits import MAX_EXTENT, MAX_TENSOR_BYTES
from ranvier.graph.types import DType, TensorType
from ranvier.ops.passes import course_of
from ranvier.ops.tensor import Tensor

Block = Callable[[Builder, list[Tensor]], Sequence[Tensor]]

_MOST_COUNTED_LEVELS = 2


@dataclass
class _Changes:
    """What a loop has been seen to change: operands, and (operand, axis) pairs."""

    operands: set[int] = field(default_factory=set)
    extents: set[tuple[int, int]] = field(default_factory=set)


# Tracing an outer loop again resumes the search of each inner one. Starting those afresh would
# cost time exponential in the nesting.
_Memory = dict[object, _Changes]


class Traced(NamedTuple):
    """A block's graph, and its results as the block gave them."""

    graph: Graph
    results: Sequence[Tensor]

    @property
    def ranks(self) -> list[int]:
        return [result.rank for result in self.results]


class Subgraph(Builder):
    def __init__(self, parent: Builder, memory: _Memory | None = None) -> None:
        super().__init__(parent)
        self.memory: _Memory = _memory_of(parent) if memory is None else memory

    def fixed(self, outer: Tensor) -> Tensor:
        return Tensor(self, self.capture(outer.value), outer.quantization)

    def changing(self, outer: Tensor, type: TensorType) -> Tensor:
        return Tensor(self, self.input(type, outer.value.name), outer.quantization)

    def counter(self, x: Tensor, low: int, high: int) -> Tensor:
        """The same number, as a size that is known to lie between these."""
        size = self.fresh(low, high)
        self.add_many(ops.ReadSizes((size,)), x.value)
        return Tensor(self, self.sizes([size], x.dtype, x.shape), x.quantization)

    def returning(self, results: Sequence[Tensor]) -> Graph:
        return self.finish([result.value for result in results])

    def traced(self, results: Sequence[Tensor]) -> Traced:
        return Traced(self.returning(results), results)

    def fail(self, error: Error) -> None:
        """Raise the error if this graph ever runs."""
        if isinstance(error, ShapeError):
            never = Condition(0, ">=", 1)
            self.facts.requirements[never] = Requirement(never, error.cause, self.facts.origin)
        else:
            self.add_many(ops.Check(error.cause), self.constant(False))


def can_wait(error: Error) -> bool:
    """Whether the error only says that the code would fail if it ran, which it may never do."""
    return isinstance(error, ShapeError | DataError) and not isinstance(error, UndecidedError)


def branch(
    condition: Tensor, then: Block, otherwise: Block, operands: Sequence[Tensor]
) -> list[Tensor]:
    """The results of one block or the other. A constant condition inlines its block."""
    builder = condition.builder
    if condition.constant is not None and condition.constant.size == 1:
        return list((then if condition.constant.item() else otherwise)(builder, list(operands)))
    first, second = trace_branches(condition, then, otherwise, operands)
    if first.ranks != second.ranks:
        _expect_count(second.results, len(first.results), "the second branch")
        builder.static(condition.value, "the condition of branches whose results differ in rank")
    return select(condition, first, second, operands)


def trace_branches(
    condition: Tensor, then: Block, otherwise: Block, operands: Sequence[Tensor]
) -> tuple[Traced, Traced]:
    """A block that does not fit the operands becomes one that fails if it is taken."""
    builder = condition.builder

    def trace(block: Block) -> Traced | Error:
        subgraph = Subgraph(builder)
        try:
            return subgraph.traced(block(subgraph, [subgraph.fixed(x) for x in operands]))
        except Error as error:
            if not can_wait(error):
                raise
            return error

    first, second = trace(then), trace(otherwise)
    if isinstance(first, Error):
        if isinstance(second, Error):
            raise first
        return _stand_in(builder, second, operands, first), second
    return first, _stand_in(builder, first, operands, second) if isinstance(
        second, Error
    ) else second


def only_if(condition: Tensor, then: Traced, operands: Sequence[Tensor]) -> list[Tensor]:
    """The block's results, which mean nothing unless the condition holds."""
    builder = condition.builder
    results = select(condition, then, _stand_in(builder, then, operands), operands)

    def known(inner: Tensor, outer: Tensor) -> Tensor:
        sizes = inner.value.produced_by(ops.Sizes)
        if sizes and sizes.op.symbols <= then.graph.free_symbols:
            return Tensor(builder, builder.add(sizes.op), inner.quantization)
        return (
            Tensor(builder, inner.value, inner.quantization) if inner.value.is_constant else outer
        )

    return list(map(known, then.results, results))


def _stand_in(
    builder: Builder, like: Traced, operands: Sequence[Tensor], error: Error | None = None
) -> Traced:
    """A block that gives zeros of the same types as another, as far as those are known outside."""
    subgraph = Subgraph(builder)
    extents = {dim for operand in operands for dim in subgraph.fixed(operand).shape}
    if error:
        subgraph.fail(error)

    def extent(dim: Dim) -> Dim:
        if not dims.symbols_of([dim]) <= like.graph.free_symbols:
            return 0
        return dim if dim in extents else dims.maximum(dim, 0)

    def zeros(x: Tensor) -> Tensor:
        zero = Tensor(subgraph, subgraph.constant(0, x.dtype), x.quantization)
        return zero.broadcast_to(*map(extent, x.shape))

    return subgraph.traced(list(map(zeros, like.results)))


def select(
    condition: Tensor, then: Traced, otherwise: Traced, operands: Sequence[Tensor]
) -> list[Tensor]:
    """The results of one of two blocks, which give the same ranks."""
    builder, first, second = condition.builder, then.graph, otherwise.graph
    pairs = list(zip(then.results, otherwise.results, strict=True))
    varying: dict[tuple[Dim, Dim], Expr] = {}

    def either(a: Dim, b: Dim) -> Dim:
        if a != b and (a, b) not in varying:
            lows, highs = zip(dims.range_of(a), dims.range_of(b), strict=True)
            varying[a, b] = builder.fresh(max(min(lows), 0), max(highs))
        return varying.get((a, b), a)

    shapes = tuple(tuple(map(either, a.shape, b.shape)) for a, b in pairs)
    op = ops.If(first, second, shapes, tuple(varying.values()))
    results = condition.apply_many(op, *operands)
    passed = dict(zip(zip(first.inputs, second.inputs, strict=True), operands, strict=True))
    return [
        passed.get((a.value, b.value), result).quantized_as(a.quantization)
        for result, (a, b) in zip(results, pairs, strict=True)
    ]


def loop(
    condition: Block, body: Block, operands: Sequence[Tensor], piles: Sequence[DType] = ()
) -> list[Tensor]:
    """The operands after `while condition(operands): operands = body(operands)`.

    The search for what changes is optimistic: it assumes that nothing does, and traces the body
    again until no assumption fails. What the body passes through keeps its contents and sizes.

    For each of `piles`, the body gives one more tensor of that type, and the loop one more result:
    a vector of all that the body gave there.
    """
    if not operands:
        raise ShapeError("a loop needs an operand")
    builder = operands[0].builder
    memory = _memory_of(builder)
    site = builder.facts.origin, builder.depth, tuple(operand.rank for operand in operands)
    changes = memory.setdefault(site, _Changes())
    op = _trace_loop(condition, body, operands, piles, memory, changes, {})
    if op is None:
        return [*operands, *(Tensor(builder, builder.constant([], dtype)) for dtype in piles)]
    carried = sorted(changes.operands)
    order = carried + [i for i in range(len(operands)) if i not in changes.operands]
    inputs = [operands[i].value for i in order]
    inside = Counter(type(node.op) for node in op.body.walk())
    # Each level of loops that is traced once more doubles the time.
    if (
        inside[ops.ReadSizes]
        and inside[ops.While] < _MOST_COUNTED_LEVELS
        and (course := course_of(op, inputs))
    ):
        # A body that slices at its counter has fixed sizes, given the range of that counter.
        ranges = {order[i]: span for i, span in course.counters.items() if _are_sizes(span)}
        counted = _Changes(set(carried))
        with suppress(ShapeError):  # It may be in a branch that never runs.
            again = _trace_loop(condition, body, operands, piles, memory, counted, ranges)
            op = again if again and counted.operands == changes.operands else op
    results = list(operands)
    values = builder.add_many(op, *inputs)
    for i, value in zip(carried, values, strict=False):
        results[i] = Tensor(builder, value, operands[i].quantization)
    return results + [Tensor(builder, value) for value in values[len(carried) :]]


def _trace_loop(
    condition: Block,
    body: Block,
    operands: Sequence[Tensor],
    piles: Sequence[DType],
    memory: _Memory,
    changes: _Changes,
    ranges: Mapping[int, tuple[int, int]],
) -> ops.While | None:
    """None if the body never runs. `ranges` has the values that some operands take in the body."""
    builder = operands[0].builder

    def enter(varying: dict[tuple[int, int], Expr]) -> tuple[Subgraph, list[Tensor]]:
        subgraph, inner = Subgraph(builder, memory), {}
        for i in sorted(changes.operands):
            shape = (varying.get((i, axis), dim) for axis, dim in enumerate(operands[i].shape))
            inner[i] = subgraph.changing(operands[i], operands[i].type.with_shape(*shape))
        return subgraph, [inner.get(i) or subgraph.fixed(x) for i, x in enumerate(operands)]

    surely_runs, failure = False, None
    while True:
        varying = {place: builder.fresh() for place in sorted(changes.extents)}
        test, before = enter(varying)
        flags = condition(test, before)
        _expect_count(flags, 1, "a loop's condition")
        if flags[0].constant is not None and not flags[0].constant.any():
            return None
        surely_runs |= flags[0].constant is not None
        step, before = enter(varying)
        if failure:
            step.fail(failure)
            after = [*before, *(Tensor(step, step.constant([], dtype)) for dtype in piles)]
            break
        for i, span in ranges.items():
            before[i] = step.counter(before[i], *span)
        try:
            after = list(body(step, list(before)))
        except Error as error:
            if surely_runs or ranges or not can_wait(error):
                raise
            # With every result coming from the loop, it is not dropped as unused.
            failure = error
            changes.operands.update(range(len(operands)))
            continue
        _expect_count(after, len(operands) + len(piles), "a loop's body")
        if not _notice_changes(changes, before, after[: len(operands)]):
            break
    results = [after[i] for i in sorted(changes.operands)]
    results += (part.reshape(part.type.size) for part in after[len(operands) :])
    lengths = tuple(builder.fresh(high=MAX_TENSOR_BYTES) for _ in piles)
    graphs = test.returning(flags), step.returning(results)
    return ops.While(*graphs, tuple(varying.values()), lengths)


def _are_sizes(numbers: Sequence[int]) -> bool:
    return all(abs(number) < MAX_EXTENT for number in numbers)


def scan(
    body: Block,
    steps: Dim,
    carried: Sequence[Tensor] = (),
    sliced: Sequence[Tensor] = (),
    fixed: Sequence[Tensor] = (),
    *,
    backwards: bool = False,
) -> list[Tensor]:
    """Run the body `steps` times on the carried tensors, one item of each sliced one, and the
    fixed ones. It returns the new carried tensors, then any items to stack along a new first axis.
    """
    operands = [*carried, *sliced, *fixed]
    builder = operands[0].builder
    step = Subgraph(builder)
    inner = [step.changing(x, x.type) for x in carried]
    for x in sliced:
        x.type.expect_axis(0)
        inner.append(step.changing(x, x.type.with_shape(*x.shape[1:])))
    results = body(step, inner + [step.fixed(x) for x in fixed])
    op = ops.Scan(step.returning(results), steps, len(carried), len(sliced), backwards)
    values = builder.add_many(op, *(x.value for x in operands))
    return [Tensor(builder, v, r.quantization) for v, r in zip(values, results, strict=True)]


def _memory_of(builder: Builder) -> _Memory:
    return builder.memory if isinstance(builder, Subgraph) else {}


def _expect_count(results: Sequence[Tensor], count: int, what: str) -> None:
    if len(results) != count:
        raise ShapeError(f"{what} gives {len(results)} results, but must give {count}")


def _notice_changes(changes: _Changes, before: Sequence[Tensor], after: Sequence[Tensor]) -> bool:
    """Record what one pass through a body changed, and say whether any of it is news."""
    known = len(changes.operands), len(changes.extents)
    for i, (old, new) in enumerate(zip(before, after, strict=True)):
        if _is_same(old, new):
            continue
        if old.rank != new.rank:
            raise UnsupportedError(
                f"a loop changes the rank of operand {i}, from {old.type} to {new.type}",
                remedy="start the loop with a tensor of the rank that its body gives",
            )
        changes.operands.add(i)
        changes.extents.update((i, a) for a in range(old.rank) if old.shape[a] != new.shape[a])
    return known != (len(changes.operands), len(changes.extents))


def _is_same(a: Tensor, b: Tensor) -> bool:
    if a.value is b.value or a.constant is None or b.constant is None:
        return a.value is b.value
    return a.type == b.type and a.constant.tobytes() == b.constant.tobytes()
