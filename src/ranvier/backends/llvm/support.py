"""What the kernel families cannot do. Devices that use them turn this into a refusal."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.decompose import FIX_SHAPES, USE_FLOAT32, Gap, transform_gap
from ranvier.backends.llvm.codegen import narrow_floats
from ranvier.graph.dims import static_shape, typical
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import DType, f64

_FAMILIES = tuple(getattr(ops, name) for name in ops.__all__ if issubclass(getattr(ops, name), Op))
_MOVES = ops.Reshape, ops.Transpose, ops.Slice, ops.BroadcastTo, ops.Concat, ops.Gather, ops.Bitcast
# The order of depthwise weights is a constant as long as they are, even if they come at run time.
_MOST_DEPTHWISE_WEIGHTS = 1 << 22


def find_gap(node: Node[Op]) -> Gap | None:
    op, operands = node.op, node.inputs
    if not isinstance(op, _FAMILIES):
        return "an operator that it has a kernel for", op.name, ""
    for dtype in (value.dtype for value in operands + node.outputs):
        is_moved = isinstance(op, _MOVES) and dtype.itemsize in (1, 2, 4, 8)
        if not is_moved and not _computes(dtype):
            return "booleans, integers or common floats", str(dtype), USE_FLOAT32
    match op:
        case ops.Unary("erf") | ops.Binary("rem" | "floor_mod") if operands[0].dtype == f64:
            return "float32 for this function", "float64", USE_FLOAT32
        case ops.Conv2d() | ops.DepthwiseConv2d() if static_shape(operands[1].shape) is None:
            return "weights of a fixed shape", str(operands[1].type), FIX_SHAPES
        case ops.DepthwiseConv2d() if typical(operands[1].type.size) > _MOST_DEPTHWISE_WEIGHTS:
            needs = f"at most {_MOST_DEPTHWISE_WEIGHTS:,} weights"
            return needs, str(operands[1].type), "use a smaller window"
        case ops.Fourier():
            return transform_gap(operands[0].shape[-1])
    inner_nodes = (inner for graph in op.subgraphs for inner in graph.nodes)
    return next(filter(None, map(find_gap, inner_nodes)), None)


def _computes(dtype: DType) -> bool:
    is_native = dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.type.__module__ == "numpy"
    return is_native or dtype.name in narrow_floats.FORMATS
