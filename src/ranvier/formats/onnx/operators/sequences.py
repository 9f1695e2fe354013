"""Sequences and optionals inside a graph. Lengths and presence are settled while lowering."""

from __future__ import annotations

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, Item, lowers
from ranvier.formats.onnx.operators.slicing import pieces
from ranvier.graph import dims
from ranvier.graph.dims import Expr
from ranvier.graph.errors import LimitError, ModelError, ShapeError, UndecidedError
from ranvier.graph.limits import MAX_SEQUENCE
from ranvier.graph.types import i64
from ranvier.ops.tensor import Tensor

Items = tuple[Tensor, ...]


def _sequence(call: Call) -> Items:
    if not isinstance(call.operands[0], tuple):
        raise ModelError("the first input must be a sequence")
    return call.operands[0]


def _check_length(length: float) -> None:
    if length > MAX_SEQUENCE:
        raise LimitError(f"a sequence has more than {MAX_SEQUENCE:,} items")


def _place(call: Call, position: int, last: int) -> int:
    """A position in the sequence, from 0 to `last`, which is also the default."""
    if call.optional(position) is None:
        return last
    place = int(call.static(position, "a position in a sequence").item())
    place += len(_sequence(call)) if place < 0 else 0
    if not 0 <= place <= last:
        raise ShapeError(f"a position is outside a sequence of {len(_sequence(call))}")
    return place


@lowers("SequenceConstruct", "SequenceEmpty")
def construct(call: Call) -> Items:
    _check_length(len(call.operands))
    return tuple(call)


@lowers("SequenceLength")
def length(call: Call) -> Tensor:
    return call.constant(len(_sequence(call)), i64)


@lowers("SequenceAt")
def item_at(call: Call) -> Tensor:
    items = _sequence(call)
    return items[_place(call, 1, len(items) - 1)]


@lowers("SequenceInsert")
def insert(call: Call) -> Items:
    items = _sequence(call)
    _check_length(len(items) + 1)
    place = _place(call, 2, len(items))
    return (*items[:place], call[1], *items[place:])


@lowers("SequenceErase")
def erase(call: Call) -> Items:
    items = _sequence(call)
    place = _place(call, 1, len(items) - 1)
    return items[:place] + items[place + 1 :]


@lowers("ConcatFromSequence")
def join(call: Call) -> Tensor:
    items = _sequence(call)
    if call.flag("new_axis"):
        items = tuple(item.unsqueeze(call.integer("axis")) for item in items)
    return call.lower_as("Concat", *items)


@lowers("SplitToSequence")
def split(call: Call) -> Items:
    x, given = call[0], call.optional(1)
    axis = x.axis(call.integer("axis", 0))
    if given is not None and given.rank == 1:
        _check_length(dims.range_of(given.type.size)[0])
        return tuple(pieces(x, axis, sizes.read(given, 0, most=MAX_SEQUENCE)))
    extent, each = x.shape[axis], sizes.read_one(given, 1) if given else 1
    count = dims.ceil_divide(extent, each)
    if isinstance(count, Expr):
        raise UndecidedError(
            f"the length of a sequence must be known before the model runs, but is {count}",
            remedy="compile with fixed input shapes, or export the model with Split",
        )
    _check_length(count)
    parts = pieces(x, axis, [dims.minimum(each, extent - i * each) for i in range(count)])
    keeps = given is not None or call.flag("keepdims", True)
    return tuple(part if keeps else part.squeeze(axis) for part in parts)


@lowers("Optional")
def wrap(call: Call) -> Item:
    return call.operands[0] if call.operands else None


@lowers("OptionalHasElement")
def has_element(call: Call) -> Tensor:
    return call.constant(wrap(call) is not None)


@lowers("OptionalGetElement")
def element(call: Call) -> Item:
    if wrap(call) is None:
        raise ShapeError("an optional value is empty", remedy="give the optional input")
    return wrap(call)
