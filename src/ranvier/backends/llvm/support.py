"""What the kernel families cannot do. Devices that use them turn this into a refusal."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.llvm.codegen import narrow_floats
from ranvier.graph.dims import Dim, static_shape, typical
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import DType, f64

_FAMILIES = tuple(getattr(ops, name) for name in ops.__all__ if issubclass(getattr(ops, name), Op))
_MOVES = ops.Reshape, ops.Transpose, ops.Slice, ops.BroadcastTo, ops.Concat, ops.Gather, ops.Bitcast
_LARGEST_PRIME_TRANSFORM = 2048
# The factors of a transform are constants as long as it is.
_LONGEST_TRANSFORM = 1 << 20
# So is the order of depthwise weights, even of those that arrive at run time.
_MOST_DEPTHWISE_WEIGHTS = 1 << 22
_USE_FLOAT32 = "convert the model to float32"
_FIX_SHAPES = "compile with fixed input shapes"

# What is needed, what was found, and a remedy.
Gap = tuple[str, str, str]


def find_gap(node: Node[Op]) -> Gap | None:
    op, operands = node.op, node.inputs
    if not isinstance(op, _FAMILIES):
        return "an operator that it has a kernel for", op.name, ""
    for dtype in (value.dtype for value in operands + node.outputs):
        is_moved = isinstance(op, _MOVES) and dtype.itemsize in (1, 2, 4, 8)
        if not is_moved and not _computes(dtype):
            return "booleans, integers or common floats", str(dtype), _USE_FLOAT32
    match op:
        case ops.Unary("erf") | ops.Binary("rem" | "floor_mod") if operands[0].dtype == f64:
            return "float32 for this function", "float64", _USE_FLOAT32
        case ops.Conv2d() | ops.DepthwiseConv2d() if static_shape(operands[1].shape) is None:
            return "weights of a fixed shape", str(operands[1].type), _FIX_SHAPES
        case ops.DepthwiseConv2d() if typical(operands[1].type.size) > _MOST_DEPTHWISE_WEIGHTS:
            needs = f"at most {_MOST_DEPTHWISE_WEIGHTS:,} weights"
            return needs, str(operands[1].type), "use a smaller window"
        case ops.Fourier():
            return _transform_gap(operands[0].shape[-1])
    inner_nodes = (inner for graph in op.subgraphs for inner in graph.nodes)
    return next(filter(None, map(find_gap, inner_nodes)), None)


def _computes(dtype: DType) -> bool:
    is_native = dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.type.__module__ == "numpy"
    return is_native or dtype.name in narrow_floats.FORMATS


def _transform_gap(length: Dim) -> Gap | None:
    if not isinstance(length, int):
        return "a transform of fixed length", str(length), _FIX_SHAPES
    if length > _LONGEST_TRANSFORM:
        return f"a length of at most {_LONGEST_TRANSFORM:,}", str(length), "split the signal"
    if _has_large_factor(length):
        needs = f"a length with no prime factor over {_LARGEST_PRIME_TRANSFORM}"
        return needs, str(length), "pad the signal"
    return None


def _has_large_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_PRIME_TRANSFORM + 1):
        while length % factor == 0:
            length //= factor
    return length > 1
