"""Reads the first and the last steps of a model's graph."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.graph.errors import Error
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, integer_range, is_float, is_integer
from ranvier.model import Model, internals
from ranvier.tools.media import ranges
from ranvier.tools.media.geometry import layout_of
from ranvier.tools.media.preparation import Preparation
from ranvier.tools.media.study import Ending, Study

# The operators of all formats, in lower case and without underscores.
_CONVERSIONS = {"", "quantize", "dequantize", "quantizelinear", "dequantizelinear", "cast"}
_ENDINGS: dict[str, Ending] = {
    "softmax": "softmax",
    "logsoftmax": "softmax",
    "logistic": "sigmoid",
    "sigmoid": "sigmoid",
    "fullyconnected": "linear",
    "gemm": "linear",
}


def examine(model: Model) -> Study:
    # With a batch of one, the graph has no loop over items round it.
    shapes = {
        position: (1, *port.shape[1:])
        for position, port in enumerate(model.inputs)
        if port.shape and len(port.shape) > 1 and not isinstance(port.shape[0], int)
    }
    try:
        graph = internals.lower(model, shapes or None)
    except Error:
        # The graph waits for its inputs, or running it will report the fault.
        return Study([Preparation()] * len(model.inputs), [""] * len(model.outputs))
    preparations = []
    for port, value in zip(model.inputs, graph.inputs, strict=False):
        layout = layout_of(port.shape)
        if layout and is_float(port.dtype):
            preparations.append(_beginning(graph, value, layout.channels))
        else:
            preparations.append(Preparation())
    return Study(preparations, list(map(_ending, graph.outputs[: len(model.outputs)])))


def _beginning(graph: Graph, value: Value, channels: int) -> Preparation:
    """Follows an input for as long as each channel is only moved, scaled and shifted."""
    gain, offset, reverses = np.ones(channels), np.zeros(channels), False
    found = Preparation()
    while node := _only_reader(graph, value):
        op = node.op
        if isinstance(op, ops.Cast) and is_integer(op.dtype):
            break
        if _reverses_channels(node, channels):
            gain, offset, reverses = gain[::-1], offset[::-1], not reverses
        elif isinstance(op, ops.Binary) and (step := _affine(node, value, channels)):
            gain, offset = gain * step[0], offset * step[0] + step[1]
            if not _is_conversion(node):
                found = ranges.from_arithmetic(gain, offset, reverses).over(found)
        elif not _keeps_values(node):
            return found
        value = node.output
    if node is None or found.pixels or node.output.dtype.itemsize != 1:
        return found
    # The model quantizes its input, so the ends of the type show the range that it was shown.
    ends = (np.array(integer_range(node.output.dtype))[:, None] - offset) / gain
    return ranges.from_calibration(ends.min(), ends.max(), channels)


def _only_reader(graph: Graph, value: Value) -> Node[Op] | None:
    # Quantizing may test for NaN on the side, and resizing asks for the sizes.
    readers = [
        node
        for node in dict.fromkeys(graph.users[value])
        if not isinstance(node.op, ops.Compare | ops.Sizes)
    ]
    return readers[0] if len(readers) == 1 and len(readers[0].outputs) == 1 else None


def _keeps_values(node: Node[Op]) -> bool:
    is_rounding = isinstance(node.op, ops.Unary | ops.Clamp | ops.Select) and _is_conversion(node)
    return is_rounding or isinstance(node.op, ops.Reshape | ops.Transpose | ops.Pad | ops.Cast)


def _reverses_channels(node: Node[Op], channels: int) -> bool:
    if isinstance(node.op, ops.Slice):
        axes = zip(node.op.sizes, node.op.steps, strict=True)
        return channels == 3 and (3, -1) in axes
    if not isinstance(node.op, ops.Gather) or node.inputs[1].shape != (3,):
        return False
    return np.array_equal(np.asarray(node.inputs[1].constant), [2, 1, 0])


def _affine(node: Node[Op], value: Value, channels: int) -> tuple[Array, Array] | None:
    """The gain and the offset of arithmetic with a constant."""
    assert isinstance(node.op, ops.Binary)
    is_first = node.inputs[0] is value
    other = node.inputs[is_first]
    if not other.is_constant or other.type.size not in (1, channels):
        return None
    number, one = np.asarray(other.constant, np.float64).ravel(), np.ones(1)
    if not np.isfinite(number).all():
        return None
    match node.op.function:
        case "add":
            return one, number
        case "sub":
            return (one, -number) if is_first else (-one, number)
        case "mul" if number.all():
            return number, 0 * one
        case "div" if is_first and number.all():
            return 1 / number, 0 * one
    return None


def _ending(value: Value) -> Ending:
    while node := value.producer:
        if ending := _ENDINGS.get(_operator(node)):
            return ending
        if not (_is_conversion(node) or isinstance(node.op, ops.Reshape | ops.Transpose)):
            break
        operand = next((v for v in node.inputs if not v.is_constant), None)
        if operand is None:
            break
        value = operand
    return ""


def _is_conversion(node: Node[Op]) -> bool:
    return _operator(node) in _CONVERSIONS


def _operator(node: Node[Op]) -> str:
    return node.origin.operator.rpartition(".")[2].lower().replace("_", "")
