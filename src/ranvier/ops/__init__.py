"""The core operators: each has its shape rule beside its NumPy reference."""

from ranvier.graph.op import ReadSizes, Sizes
from ranvier.ops.attention import Attention
from ranvier.ops.blocks import BlockMatMul
from ranvier.ops.control import If, Scan, While
from ranvier.ops.detection import SoftSuppress, Suppress
from ranvier.ops.elementwise import Binary, Cast, Clamp, Compare, Elementwise, Select, Table, Unary
from ranvier.ops.forest import Forest
from ranvier.ops.indexing import Check, Gather, NonZero, Scatter
from ranvier.ops.linear import Conv2d, DepthwiseConv2d, MatMul, Pool2d, Product, Window
from ranvier.ops.movement import (
    Bitcast,
    BroadcastTo,
    Concat,
    Iota,
    Pad,
    Reshape,
    Slice,
    Transpose,
    UpdateSlice,
)
from ranvier.ops.reduction import (
    Accumulate,
    ArgReduce,
    LogSoftmax,
    Normalize,
    Reduce,
    Softmax,
    TopK,
)
from ranvier.ops.regions import RegionOp, RoiAlign, RoiPool
from ranvier.ops.requantize import Requantize, Rounding
from ranvier.ops.signal import Fourier

__all__ = [
    "Accumulate", "ArgReduce", "Attention", "Binary", "Bitcast", "BlockMatMul", "BroadcastTo",
    "Cast", "Check", "Clamp", "Compare", "Concat", "Conv2d", "DepthwiseConv2d", "Elementwise",
    "Forest", "Fourier", "Gather", "If", "Iota", "LogSoftmax", "MatMul", "NonZero", "Normalize",
    "Pad",
    "Pool2d", "Product", "ReadSizes", "Reduce", "RegionOp", "Requantize", "Reshape", "RoiAlign",
    "RoiPool", "Rounding", "Scan", "Scatter", "Select", "Sizes", "Slice", "SoftSuppress", "Softmax",
    "Suppress", "Table", "TopK", "Transpose", "Unary", "UpdateSlice", "While", "Window",
]  # fmt: skip
