"""Operators that change the element type."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.tosa.elements import BLOCK_SCALED
from ranvier.formats.tosa.module import invalid
from ranvier.formats.tosa.operators.numbers import expect_among, known, scalar, shifted
from ranvier.formats.tosa.operators.signatures import FLOAT8S, FLOATS, pairs
from ranvier.formats.tosa.operators.table import TosaOperator, operator
from ranvier.graph.types import DType, boolean, i16, i32, i64, integer_range, is_float, is_integer
from ranvier.ops import Rounding
from ranvier.ops.tensor import Tensor

_ROUNDINGS = {
    "SINGLE_ROUND": Rounding.SINGLE,
    "INEXACT_ROUND": Rounding.SINGLE,
    "DOUBLE_ROUND": Rounding.TOSA_DOUBLE,
}


def _both_ways(these: str, those: str) -> list[str]:
    rows = f"{pairs(these, those)} {pairs(those, these)}".split()
    return [row for row in rows if len(set(row.split(","))) == 2]


_CASTS = [
    *_both_ways("i8 i16 i32", f"i1 i8 i16 i32 {FLOATS}"),
    *_both_ways(FLOAT8S, FLOATS),
    *_both_ways("f32", f"i1 {FLOATS}"),
    *_both_ways("i64", "i1 i32"),
]


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@operator(
    "cast",
    "T:r -> O:r",
    " ".join(dict.fromkeys(_CASTS)),
    draft=" ".join(_both_ways(BLOCK_SCALED, f"{FLOAT8S} {FLOATS}")),
)
def cast(op: TosaOperator, x: Tensor) -> Tensor:
    dtype = op.result_dtype
    if op.flag("input_unsigned"):
        if not is_integer(x.dtype):
            raise invalid(f"only integers can be unsigned, not {x.dtype}")
        x = x.cast(_unsigned(x.dtype))
    if dtype == boolean and x.dtype != boolean:
        return x.compare("!=", 0)
    return (x.unary("round_even") if is_float(x.dtype) and is_integer(dtype) else x).cast(dtype)


@operator(
    "rescale",
    "T:r M:1 i8:1 T:1 O:1 -> O:r",
    pairs(pairs("i8 i16 i32 i48", "i16 i32"), "i8 i16 i32"),
)
def rescale(
    op: TosaOperator,
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    input_zero: Tensor,
    output_zero: Tensor,
) -> Tensor:
    rounding = _ROUNDINGS[op.enumeration("rounding_mode", list(_ROUNDINGS))]
    source, target = _rescaled_types(op, x.dtype, op.result_dtype)
    if op.integer("scale32"):
        multiplier.type.expect_dtype(i32)
        op.require(source != i64, because="48-bit values need 16-bit multipliers")
    else:
        multiplier.type.expect_dtype(i16)
        op.require(rounding is Rounding.SINGLE, because="DOUBLE_ROUND needs scale32")
    factors = [_per_channel(op, x, factor).cast(i32) for factor in (multiplier, shift)]
    before = _zero_point(op, input_zero, source, "input")
    after = _zero_point(op, output_zero, target, "output")

    wide = shifted(x.cast(source).cast(i64 if source == i64 else i32), before, -1)
    if isinstance(after, int):
        result = wide.apply(ops.Requantize(rounding, target, after), *factors)
    else:
        scaled = wide.apply(ops.Requantize(rounding, i32), *factors)
        result = (scaled.cast(i64) + after.cast(i64)).clamp(*integer_range(target)).cast(target)
    return result.cast(op.result_dtype)


def _rescaled_types(op: TosaOperator, source: DType, target: DType) -> tuple[DType, DType]:
    """The types as which the input is read and the output is written."""
    if not is_integer(source) or not is_integer(target):
        raise invalid(f"cannot rescale {source} to {target}")
    flags = op.flag("input_unsigned"), op.flag("output_unsigned")
    if all(flags) or (any(flags) and max(source.itemsize, target.itemsize) > 2):
        raise invalid("only one side may be unsigned, and then both must have 8 or 16 bits")
    return _unsigned(source) if flags[0] else source, _unsigned(target) if flags[1] else target


def _per_channel(op: TosaOperator, x: Tensor, factor: Tensor) -> Tensor:
    if not op.flag("per_channel"):
        return scalar(op, factor, "a multiplier or a shift that is not per channel")
    op.require(x.rank > 0, because="a scalar has no channels")
    op.equal(x.shape[-1], factor.shape[0], because="each channel has a multiplier and a shift")
    return factor


def _zero_point(op: TosaOperator, operand: Tensor, dtype: DType, what: str) -> Tensor | int:
    point = scalar(op, operand, f"the {what} zero point").cast(dtype)
    if dtype.itemsize > 1:
        allowed = (0, 32768) if dtype == np.uint16 else (0,)
        expect_among(point, allowed, f"the {what} zero point of {dtype}")
    return known(point) if dtype.itemsize <= 2 else 0
