"""Sequences and optionals inside a graph. Lengths and presence are settled while lowering."""

from __future__ import annotations

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.document import Body
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.onnx.operators.control import Closure, is_model_input, only_tensors
from ranvier.formats.onnx.operators.slicing import pieces
from ranvier.graph import dims
from ranvier.graph.dims import Expr
from ranvier.graph.errors import LimitError, ModelError, ShapeError, UndecidedError
from ranvier.graph.limits import MAX_SEQUENCE
from ranvier.graph.types import i64
from ranvier.ops.tensor import Tensor

Items = tuple[Tensor, ...]


def _sequence(op: OnnxOperator) -> Items:
    if not isinstance(items := op.operand(0), tuple):
        raise ModelError("the first input must be a sequence")
    return items


def _check_length(length: float) -> None:
    if length > MAX_SEQUENCE:
        raise LimitError(f"a sequence has more than {MAX_SEQUENCE:,} items")


def _place(op: OnnxOperator, position: int, last: int) -> int:
    """A position in the sequence, from 0 to `last`, which is also the default."""
    if op.optional(position) is None:
        return last
    place = op.static_integer(position, "a position in a sequence")
    place += len(_sequence(op)) if place < 0 else 0
    if not 0 <= place <= last:
        raise ShapeError(f"a position is outside a sequence of {len(_sequence(op))}")
    return place


@lowers("SequenceConstruct", "SequenceEmpty", no_effect=["dtype"])
def construct(op: OnnxOperator) -> Items:
    _check_length(op.operand_count)
    return tuple(op)


@lowers("SequenceLength")
def length(op: OnnxOperator) -> Tensor:
    return op.constant(len(_sequence(op)), i64)


@lowers("SequenceAt")
def item_at(op: OnnxOperator) -> Tensor:
    items = _sequence(op)
    return items[_place(op, 1, len(items) - 1)]


@lowers("SequenceInsert")
def insert(op: OnnxOperator) -> Items:
    items = _sequence(op)
    _check_length(len(items) + 1)
    place = _place(op, 2, len(items))
    return (*items[:place], op[1], *items[place:])


@lowers("SequenceErase")
def erase(op: OnnxOperator) -> Items:
    items = _sequence(op)
    place = _place(op, 1, len(items) - 1)
    return items[:place] + items[place + 1 :]


@lowers("ConcatFromSequence")
def join(op: OnnxOperator) -> Tensor:
    items = _sequence(op)
    if not items:
        raise ShapeError("an empty sequence cannot be joined")
    if op.flag("new_axis"):
        items = tuple(item.unsqueeze(op.integer("axis")) for item in items)
    return op.lower_as("Concat", *items)


@lowers("SplitToSequence")
def split(op: OnnxOperator) -> Items:
    x, given = op[0], op.optional(1)
    axis, keeps = x.axis(op.integer("axis", 0)), op.flag("keepdims", True) or given is not None
    if given is not None and given.rank == 1:
        _check_length(dims.range_of(given.type.size)[0])
        return tuple(pieces(x, axis, sizes.read(given, 0, most=MAX_SEQUENCE)))
    if given is not None and is_model_input(given):
        given = op.constant(op.static(1, "the length of the items"))
    extent, each = x.shape[axis], sizes.read_one(given, 1) if given else 1
    count = dims.ceil_divide(extent, each)
    if isinstance(count, Expr):
        raise UndecidedError(
            f"the length of a sequence must be known before the model runs, but is {count}",
            remedy="compile with fixed input shapes, or export the model with Split",
        )
    _check_length(count)
    parts = pieces(x, axis, [dims.minimum(each, extent - i * each) for i in range(count)])
    return tuple(part if keeps else part.squeeze(axis) for part in parts)


@lowers("SequenceMap")
def map_items(op: OnnxOperator) -> list[Item]:
    """The body on each item in turn. An operand that is a tensor goes to every pass."""
    count, closure = len(_sequence(op)), Closure(op, "body")
    operands = [x if isinstance(x, tuple) else (x,) * count for x in op.operands]
    if any(len(items) != count for items in operands):
        raise ShapeError(f"the sequences must all have {count} items")
    passes = []
    for number, items in enumerate(zip(*operands, strict=True)):
        with op.scope.recurring(count - number):
            step = op.constant(number, i64)
            passes.append(
                only_tensors(closure.run("body", op.builder, closure.tensors, items, step))
            )
    outputs = range(len(op.attribute("body", Body).outputs))
    return [tuple(results[position] for results in passes) for position in outputs]


@lowers("Optional", no_effect=["type"])
def wrap(op: OnnxOperator) -> Item:
    return op.operand(0)


@lowers("OptionalHasElement")
def has_element(op: OnnxOperator) -> Tensor:
    return op.constant(wrap(op) is not None)


@lowers("OptionalGetElement")
def element(op: OnnxOperator) -> Item:
    if wrap(op) is None:
        raise ShapeError("an optional value is empty", remedy="give the optional input")
    return wrap(op)
