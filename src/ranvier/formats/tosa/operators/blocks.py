"""The draft's operators on values and their scales, one for each block along the last axis.

Their element types cannot run, so these lowerings are only there to give shapes.
"""

from __future__ import annotations

from ranvier.formats.tosa.elements import BLOCK_SCALED, BLOCK_SIZE
from ranvier.formats.tosa.operators.layout import reshape, row_gather
from ranvier.formats.tosa.operators.products import biased, matmul_t
from ranvier.formats.tosa.operators.signatures import BLOCK_SCALE, BLOCK_VALUES, STORED, pairs
from ranvier.formats.tosa.operators.table import TosaOperator, operator, placeholder
from ranvier.formats.tosa.operators.windows import positions, require_multiple
from ranvier.graph.dims import Shape
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor

_PAIRED = pairs(BLOCK_VALUES, BLOCK_SCALE)
_PRODUCTS = " ".join(f"{value},{BLOCK_SCALE},f32" for value in BLOCK_VALUES.split())


def _scales_shape(op: TosaOperator, values: Tensor) -> Shape:
    op.require(values.rank > 0, because="a scalar has no blocks")
    *outer, last = values.shape
    because = f"the last extent of {last} must be whole blocks of {BLOCK_SIZE}"
    require_multiple(op, last, BLOCK_SIZE, because=because)
    return (*outer, last // BLOCK_SIZE)


def _joined(op: TosaOperator, values: Tensor, scales: Tensor) -> Tensor:
    """The values, with whatever the scales tell of their shape."""
    op.require(scales.rank > 0, because="a scalar has no blocks")
    covered = (*scales.shape[:-1], scales.shape[-1] * BLOCK_SIZE)
    because = f"there must be one scale for every {BLOCK_SIZE} values"
    return values.reshape(*op.builder.facts.same_shape(values.shape, covered, because=because))


def _split(op: TosaOperator, values: Tensor) -> list[Tensor]:
    shapes = values.shape, _scales_shape(op, values)
    results = zip(op.operation.results, shapes, strict=True)
    return [placeholder(op.builder, name.type.element, shape) for name, shape in results]


def _expect_blocks(op: TosaOperator, *, has_scales: bool = True) -> None:
    op.enumeration("block_size", [f"BLOCK_SIZE_{BLOCK_SIZE if has_scales else 1}"])


@operator("cast_to_block_scaled", "T:r -> O:r S:r", draft=pairs("bf16 f32", _PAIRED))
def cast_to_blocks(op: TosaOperator, x: Tensor) -> list[Tensor]:
    _expect_blocks(op)
    return _split(op, x)


@operator("cast_from_block_scaled", "T:r S:r -> O:r", draft=pairs(_PAIRED, "bf16 f32"))
def cast_from_blocks(op: TosaOperator, values: Tensor, scales: Tensor) -> Tensor:
    _expect_blocks(op)
    return _joined(op, values, scales).cast(op.result_dtype)


@operator("decompose_block_scaled", "T:r -> O:r S:r", draft=pairs(BLOCK_SCALED, _PAIRED))
def decompose(op: TosaOperator, x: Tensor) -> list[Tensor]:
    return _split(op, x)


@operator("compose_block_scaled", "T:r S:r -> O:r", draft=pairs(_PAIRED, BLOCK_SCALED))
def compose(op: TosaOperator, values: Tensor, scales: Tensor) -> Tensor:
    op.enumeration("block_shape", [f"BLOCK_SHAPE_{BLOCK_SIZE}"])
    return _joined(op, values, scales).cast(op.result_dtype)


@operator("matmul_t_block_scaled", "T:3 S:3 T:3 S:3 -> O:3", draft=_PRODUCTS)
def product(op: TosaOperator, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    _expect_blocks(op)
    zero = op.constant([0], f32)
    return matmul_t(op, _joined(op, a, a_scales), _joined(op, b, b_scales), zero, zero)


@operator(
    "conv2d_block_scaled", "T:4 S:4 T:4 S:4 O:1 shape:4 shape:2 shape:2 -> O:4", draft=_PRODUCTS
)
def convolution(
    op: TosaOperator,
    x: Tensor,
    x_scales: Tensor,
    weights: Tensor,
    weight_scales: Tensor,
    bias: Tensor,
    *moves: Tensor,
) -> Tensor:
    _expect_blocks(op)
    x, weights = _joined(op, x, x_scales), _joined(op, weights, weight_scales)
    op.equal(x.shape[3], weights.shape[3], because="the channels must agree")
    extents = positions(op, x, weights.shape[1:3], *map(op.sizes, moves))
    sums = placeholder(op.builder, "f32", (x.shape[0], *extents, weights.shape[0]))
    return biased(op, sums, bias)


@operator("reshape_block_scaled", "T:* S:*? shape:r -> T:r S:r?", draft=f"{STORED} {_PAIRED}")
def reshape_blocks(op: TosaOperator, values: Tensor, *others: Tensor) -> list[Tensor]:
    *scales, shape = others
    _expect_blocks(op, has_scales=bool(scales))
    if not scales:
        return [reshape(op, values, shape)]
    return _split(op, reshape(op, _joined(op, values, *scales), shape))


@operator(
    "row_gather_block_scaled",
    "T:3 S:3? I:2 i32:1 -> T:3 S:3?",
    draft=pairs(f"{STORED} {_PAIRED}", "i32 i64"),
)
def gather_blocks(op: TosaOperator, values: Tensor, *others: Tensor) -> list[Tensor]:
    *scales, indices, count = others
    _expect_blocks(op, has_scales=bool(scales))
    if not scales:
        return [row_gather(op, values, indices, count)]
    return _split(op, row_gather(op, _joined(op, values, *scales), indices, count))
