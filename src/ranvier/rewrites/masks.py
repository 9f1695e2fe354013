"""A mask that a graph works out for every query and key becomes spans and a bias for each key.

Such a mask depends on the query only through tests of its distance to the key. Between the
distances at which a test turns, it is the same for all queries. If it is one constant in all but
one of those ranges, that one is each query's span, and the constant is what lies outside.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node, Value
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.op import Op
from ranvier.graph.types import Array, i32, i64
from ranvier.ops.attending import attend
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import REACH, at_rank, surely_at_least, uniform
from ranvier.rewrites.progressions import progression

_MOST_NODES = 64
_MOST_TURNS = 4


class _DependsOnQuery(Exception):
    """The mask depends on the query in some other way."""


class _Frame(NamedTuple):
    """The queries and keys of a tensor that the mask may be cut from, and how much longer the
    distances in it are.
    """

    shape: Shape
    shift: Dim = 0


class _Row:
    """A mask as one row, as if every key were `distance` positions after its query.

    It notes in `turns` each distance from which on some test gives another answer.
    """

    def __init__(self, graph: Rewriter, distance: Dim) -> None:
        self._graph, self._distance = graph, distance
        self._known: dict[tuple[Value, _Frame], Tensor] = {}
        self._nodes_left = _MOST_NODES
        self.turns: set[Dim] = set()

    def of(self, value: Value, frame: _Frame) -> Tensor:
        if (number := _filling(value)) is not None:
            return self._constant(number)
        if at_rank(value.shape, 2)[-2] == 1:
            return self._graph.tensor(value)
        if (value, frame) not in self._known:
            self._nodes_left -= 1
            if value.is_constant:
                row = self._diagonal(value, frame)
            elif value.producer and self._nodes_left > 0:
                row = self._computed(value.producer, frame)
            else:
                raise _DependsOnQuery
            self._known[value, frame] = row
        return self._known[value, frame]

    def _computed(self, node: Node[Op], frame: _Frame) -> Tensor:
        op, shape = node.op, node.outputs[0].shape
        if isinstance(op, ops.Compare) and (answer := self._test(node, op, frame)):
            return answer
        if isinstance(op, ops.Elementwise | ops.BroadcastTo) and not isinstance(op, ops.Table):
            rows = [self.of(operand, frame) for operand in node.inputs]
            return rows[0] if isinstance(op, ops.BroadcastTo) else _applied(op, rows)
        if isinstance(op, ops.Gather) and op == ops.Gather(0) and len(node.inputs[0].shape) == 1:
            return self._graph.tensor(node.inputs[0]).apply(op, self.of(node.inputs[1], frame))
        if isinstance(op, ops.Reshape) and node.inputs[0].shape[-2:] == shape[-2:]:
            row = self._whole(node.inputs[0], frame)
            return row if row.rank == 0 else row.reshape(*shape[:-2], 1, shape[-1])
        if isinstance(op, ops.Slice) and op.steps[-2:] == (1, 1) and shape[-2:] == frame.shape:
            (x,) = node.inputs
            row = self._whole(x, _Frame(x.shape[-2:], frame.shift + op.starts[-1] - op.starts[-2]))
            starts, sizes = (*op.starts[:-2], 0, op.starts[-1]), (*shape[:-2], 1, shape[-1])
            return row if row.rank == 0 else row.apply(ops.Slice(starts, sizes, op.steps))
        raise _DependsOnQuery

    def _whole(self, value: Value, frame: _Frame) -> Tensor:
        """The row with all of the value's other extents, or else as one number."""
        row = self.of(value, frame)
        if (number := uniform(row.value)) is not None:
            return row.like(number)
        return row.broadcast_to(*value.shape[:-2], 1, value.shape[-1])

    def _test(self, node: Node[Op], op: ops.Compare, frame: _Frame) -> Tensor | None:
        if node.output.shape[-2:] != frame.shape:
            return None
        left, right = (progression(operand, node.output.shape) for operand in node.inputs)
        if left is None or right is None or op.relation in ("==", "!="):
            return None
        start, (*others, per_query, per_key) = left.plus(right, -1)
        if any(step != 0 for step in others) or (per_query, per_key) not in ((-1, 1), (1, -1)):
            return None
        holds_beyond = (op.relation in (">", ">=")) == (per_key == 1)
        holds_when_equal = op.relation in ("<=", ">=")
        turn = -start * per_key - frame.shift + int(holds_beyond != holds_when_equal)
        return self._constant(np.array(self._is_beyond(turn) == holds_beyond))

    def _diagonal(self, value: Value, frame: _Frame) -> Tensor:
        """Where shapes are fixed, the tests have been folded into a constant."""
        assert value.constant is not None
        data = value.constant
        if (
            not data.size
            or data.size != dims.product(data.shape[-2:])
            or data.shape[-2:] != frame.shape
        ):
            raise _DependsOnQuery
        matrix = data.reshape(data.shape[-2:])
        diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
        changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
        if len(changes) > _MOST_TURNS or (matrix[1:, 1:] != matrix[:-1, :-1]).any():
            raise _DependsOnQuery
        passed = [
            at for at in changes.tolist() if self._is_beyond(at + 1 - len(matrix) - frame.shift)
        ]
        return self._constant(diagonals[max(passed, default=0)])

    def _is_beyond(self, turn: Dim) -> bool:
        self.turns.add(turn)
        return (self._distance >= turn) is True

    def _constant(self, number: object) -> Tensor:
        return self._graph.tensor(self._graph.constant(number))


def _filling(value: Value, reach: int = REACH) -> Array | None:
    """The one number that the value was broadcast from, if it was."""
    node = value.producer
    if node is None or value.is_constant:
        return (
            value.constant.reshape(())
            if value.type.size == 1 and value.constant is not None
            else None
        )
    if not reach or not isinstance(node.op, ops.BroadcastTo | ops.Reshape | ops.Cast):
        return None
    number = _filling(node.inputs[0], reach - 1)
    return (
        node.op.reference(number)
        if number is not None and isinstance(node.op, ops.Cast)
        else number
    )


def _applied(op: Op, operands: list[Tensor]) -> Tensor:
    """The elementwise operator's result, as a constant if some of the operands decide it."""
    numbers = [uniform(x.value) for x in operands]
    if op == ops.Select() and numbers[0] is not None:
        return operands[1 if numbers[0] else 2]
    if op == ops.Select() and numbers[1] is not None and numbers[1] == numbers[2]:
        return operands[1]
    for x, number in zip(operands, numbers, strict=True):
        if isinstance(number, bool) and op == ops.Binary("or" if number else "and"):
            return x
    return operands[0].apply(op, *operands[1:])


@rewrite(ops.Attention)
def turn_bias_into_spans(graph: Rewriter, node: Node[ops.Attention]) -> Tensor | None:
    given = node.op.named([graph.tensor(value) for value in node.inputs])
    turns, rows = _ranges(graph, given, given.bias)
    if not rows:
        return None
    numbers = [uniform(row.value) for row in rows]
    inside = numbers.index(None) if None in numbers else numbers.index(max(numbers))
    outside = set(numbers[:inside] + numbers[inside + 1 :])
    given = given._replace(bias=None if numbers[inside] == 0 else rows[inside])
    if not turns:
        return attend(node.op, given)
    if given.first or given.end or len(outside) != 1 or None in outside:
        return None
    return attend(replace(node.op, outside=float(outside.pop())), _spanning(given, turns, inside))


@rewrite(ops.Attention)
def turn_mask_into_spans(graph: Rewriter, node: Node[ops.Attention]) -> Tensor | None:
    given = node.op.named([graph.tensor(value) for value in node.inputs])
    turns, rows = _ranges(graph, given, given.mask)
    shown = [number for number, row in enumerate(rows) if uniform(row.value) is not False]
    if len(shown) != 1 or (turns and (given.first or given.end or given.bias)):
        return None
    row = rows[shown[0]]
    given = given._replace(mask=None if uniform(row.value) else row)
    if not turns:
        return attend(node.op, given)
    op = replace(node.op, outside=node.op.fill, replaces=True)
    return attend(op, _spanning(given, turns, shown[0]))


def _spanning(given: Operands[Tensor], turns: list[Dim], inside: int) -> Operands[Tensor]:
    """With the range of this number as each query's span."""
    positions = given.query.iota(given.query.shape[2], i64).unsqueeze(1)
    first, end = (
        None if turn is None else (positions + turn).clamp(0, MAX_EXTENT).cast(i32)
        for turn in [None, *turns, None][inside : inside + 2]
    )
    return given._replace(first=first, end=end)


def _ranges(
    graph: Rewriter, given: Operands[Tensor], mask: Tensor | None
) -> tuple[list[Dim], list[Tensor]]:
    """The distances at which the mask's row changes, and that row before, between and after them.

    There are no rows if the mask is not of this kind, or has only one already.
    """
    if mask is None or mask.shape[2] == 1:
        return [], []
    frame, survey = _Frame((given.query.shape[2], given.key.shape[2])), _Row(graph, 0)
    try:
        survey.of(mask.value, frame)
    except _DependsOnQuery:
        return [], []
    tested = sorted(survey.turns, key=lambda t: sum(surely_at_least(t, u) for u in survey.turns))
    if len(tested) > _MOST_TURNS or not all(map(surely_at_least, tested[1:], tested)):
        return [], []
    turns, rows = [], [_Row(graph, tested[0] - 1 if tested else 0).of(mask.value, frame)]
    for turn in tested:
        if not _are_alike(rows[-1].value, (row := _Row(graph, turn).of(mask.value, frame)).value):
            turns.append(turn)
            rows.append(row)
    return turns, rows


def _are_alike(a: Value, b: Value, reach: int = REACH) -> bool:
    if a is b or a.type != b.type or not reach:
        return a is b
    if a.producer is None or b.producer is None:
        return uniform(a) is not None and uniform(a) == uniform(b)
    pairs = zip(a.producer.inputs, b.producer.inputs, strict=True)
    is_same_op = a.producer.op == b.producer.op and len(a.producer.outputs) == 1
    return is_same_op and all(_are_alike(x, y, reach - 1) for x, y in pairs)
