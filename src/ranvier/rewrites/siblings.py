"""Narrow products of one input become one product, which fills the vector lanes better."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import LARGEST_MERGED_CONSTANT_BYTES, Rewriter, rewrite
from ranvier.rewrites.layers import Layer, channel_axes, epilogue_operand, layer_ending_in
from ranvier.rewrites.matching import REACH, per_channel

# Kernels compute channels in tiles about this wide, however few of them are wanted.
_TILE = 16
_WIDEST_NARROW = 2 * _TILE - 1
_EPILOGUE = (ops.Binary, ops.Requantize, ops.Clamp, ops.Cast)


@rewrite(ops.Conv2d, ops.MatMul, *_EPILOGUE)
def merge_narrow_siblings(graph: Rewriter, node: Node[Op]) -> Tensor | None:
    """Each sibling becomes its slice of the wide layer; the copies of that layer are twins."""
    if not node.output.shape or not _is_narrow(node.output):
        return None
    own = layer_ending_in(graph, node.output)
    readers = graph.readers(own.product.inputs[0]) if own else ()
    if own is None or not 1 < len(readers) <= REACH:
        return None
    layers = [layer for reader in readers if (layer := _layer_from(graph, reader))]
    if own not in layers:
        return None
    siblings = [layer for layer in layers if _kind(layer) == _kind(own)]
    widths = [dims.range_of(layer.output.shape[-1])[0] for layer in siblings]
    if dims.ceil_divide(sum(widths), _TILE) == sum(dims.ceil_divide(n, _TILE) for n in widths):
        return None
    wide = _merged(graph, siblings)
    position = siblings.index(own)
    return wide and wide.slice(-1, sum(widths[:position]), widths[position])


def _is_narrow(value: Value) -> bool:
    channels = value.shape[-1]
    return isinstance(channels, int) and 0 < channels <= _WIDEST_NARROW


def _layer_from(graph: Rewriter, node: Node[Op]) -> Layer | None:
    """The narrow layer that starts with this node."""
    product = node.outputs[0].produced_by(ops.Product) if node.outputs else None
    if product is None or not product.inputs[1].is_constant or not _is_narrow(node.output):
        return None
    if isinstance(node.op, ops.DepthwiseConv2d) or getattr(node.op, "groups", 1) > 1:
        return None
    layer = Layer(product, ())
    while len(readers := graph.readers(layer.output)) == 1 and len(layer.epilogue) < REACH:
        is_step = isinstance(readers[0].op, _EPILOGUE) and epilogue_operand(readers[0])
        if not is_step or graph.users(layer.output) > 1:
            break
        layer = Layer(product, (*layer.epilogue, readers[0]))
    return layer


def _kind(layer: Layer) -> Hashable:
    """What siblings must have in common: all but the channels and their constants."""
    x, weights = layer.product.inputs
    (axis,) = channel_axes(layer.product)
    steps = tuple((n.op, tuple(v.is_constant for v in n.inputs)) for n in layer.epilogue)
    return layer.product.op, x, weights.type.with_extent(axis, 1), steps


def _merged(graph: Rewriter, layers: Sequence[Layer]) -> Tensor | None:
    first, *others = (graph.tensor(layer.product.inputs[1]) for layer in layers)
    product = layers[0].product
    # Larger weights would not be recognised as the same each time that they are made.
    nbytes = sum(dims.range_of(weights.type.nbytes)[0] for weights in (first, *others))
    if nbytes > LARGEST_MERGED_CONSTANT_BYTES:
        return None
    with graph.at(product.origin):
        weights = first.concat(others, *channel_axes(product))
        result = graph.add(product.op, product.inputs[0], weights.value)
        for steps in zip(*(layer.epilogue for layer in layers), strict=True):
            operands = (
                _joined(graph, steps, position) if value.is_constant else result
                for position, value in enumerate(steps[0].inputs)
            )
            result = graph.add(steps[0].op, *operands)
    return graph.tensor(result)


def _joined(graph: Rewriter, steps: Sequence[Node[Op]], position: int) -> Value:
    vectors = [per_channel(step.inputs[position], step.output) for step in steps]
    return graph.constant(np.concatenate([vector for vector in vectors if vector is not None]))
