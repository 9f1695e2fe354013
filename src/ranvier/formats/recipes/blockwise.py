"""Matrices that have a scale, and perhaps a zero point, for each block of elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import hybrid, linear
from ranvier.formats.recipes.movement import pad_axis
from ranvier.formats.recipes.packed import PackedMatrix, codes_of, gather_packed, origin, whole_row
from ranvier.formats.recipes.quantization import (
    Bounds,
    Encoding,
    activate,
    affine,
    centered,
    channel_parameters,
)
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import DType, f32, f64, i8, i32, is_float, u8
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

# With fewer elements to a block, its scale would take more room than floats do.
_LEAST_PACKED_WIDTH = 4
# Activations of four bits share an exponent in runs of this many.
_ACTIVATION_RUN = 32
_LEAST_STEP, _MOST_STEP = -8, 7
_FRACTION_BITS = (1 << 23) - 1


class Blocks(NamedTuple):
    """Scales and zero points are (rows, runs), for runs of `width` along each row.

    The last run of a row may be short.
    """

    scales: Tensor
    zero_points: Tensor | None
    width: Dim

    @classmethod
    def of(
        cls, matrix: Tensor, shape: Sequence[int], scales: Tensor, zero_points: Tensor | None
    ) -> Blocks:
        """From tables that broadcast to the grid of blocks of this height and width."""
        (rows, columns), (height, width) = matrix.type.expect_rank(2), shape
        grid = dims.ceil_divide(rows, height), dims.ceil_divide(columns, width)

        def by_row(table: Tensor) -> Tensor:
            table = table.broadcast_to(*grid)
            return table if height == 1 else table.gather(table.iota(rows) / height, 0)

        return cls(
            by_row(scales), zero_points and by_row(zero_points), dims.minimum(width, columns)
        )

    @classmethod
    def by_row(cls, matrix: Tensor, scales: Tensor, zero_points: Tensor | None) -> Blocks:
        """From one scale and zero point for each row, or for all."""
        rows, columns = matrix.type.expect_rank(2)

        def column(table: Tensor) -> Tensor:
            return table.reshape(-1, 1).broadcast_to(rows, 1)

        return cls(column(scales), zero_points and column(zero_points), columns)

    def of_rows(self, rows: Tensor) -> Blocks:
        zero_points = self.zero_points and self.zero_points.gather(rows, 0)
        return Blocks(self.scales.gather(rows, 0), zero_points, self.width)

    def dequantize(self, steps: Tensor, dtype: DType = f32) -> Tensor:
        (rows, columns), runs = steps.shape, self.scales.shape[1]
        whole = pad_axis(steps, 1, 0, runs * self.width - columns)
        real = whole.reshape(rows, runs, self.width).cast(dtype)
        if self.zero_points is not None:
            real = real - self.zero_points.cast(dtype).unsqueeze(2)
        real = real * self.scales.cast(dtype).unsqueeze(2)
        return real.reshape(*whole.shape).slice(1, 0, columns)


class BlockedMatrix(NamedTuple):
    """Steps that fit `bits` bits, with their blocks. Constant ones stay packed."""

    steps: Tensor
    bits: int
    blocks: Blocks

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ matrix.T`, in float32."""
        packed = self._packed()
        if packed is None:
            rows = x.unsqueeze(0).cast(f32)
            return _product(rows, self.blocks.dequantize(self.steps)).squeeze(0)
        return packed.multiply(x)

    def look_up(self, rows: Tensor) -> Tensor:
        """These rows, in float32."""
        listed = rows.reshape(rows.type.size)
        steps = gather_packed(self.steps, self.bits, listed, 0)
        real = self.blocks.of_rows(listed).dequantize(steps)
        return real.reshape(*rows.shape, self.steps.shape[1])

    def _packed(self) -> PackedMatrix | None:
        (scales, zeros, width), steps, bits = self.blocks, self.steps, self.bits
        is_constant = all(x.is_constant for x in (steps, scales, zeros) if x)
        if not is_constant or steps.dtype not in (i8, u8) or not isinstance(width, int):
            return None
        width = whole_row(width) if scales.shape[1] == 1 else width
        if width < _LEAST_PACKED_WIDTH or width * bits % 8:
            return None
        if zeros or steps.dtype == u8:
            given = np.zeros(concrete(scales.shape), u8) if zeros is None else zeros.constant
            assert given is not None
            centres = given.astype(f32) + origin(steps, bits)
            are_bytes = (centres == np.clip(np.floor(centres), 0, 255)).all()
            zeros = steps.like(centres, u8 if are_bytes else f32)
        return PackedMatrix.of_fields(codes_of(steps, bits), scales, zeros, bits, width)


def fully_connected(
    x: Tensor,
    matrix: BlockedMatrix,
    bias: Tensor | None,
    output: Encoding,
    activation: Bounds,
    asymmetric: bool,
) -> Tensor:
    """No integer sum could span two blocks, so the sums are floats."""
    weights, _, blocks = matrix
    x = linear.as_rows(x, weights)
    if is_float(x.dtype):
        rows = hybrid.quantize_rows(x, asymmetric)
        sums = matrix.multiply(rows.steps) * rows.scale
        return activate(linear.add_bias(sums, bias), activation).cast(output.dtype)
    # In float64, as in LiteRT: a float32 sum would tip some results into the next step.
    sums = _product(centered(x), blocks.dequantize(weights, f64)) * affine(x)[0]
    if bias is not None:
        scales, zero_points = channel_parameters(bias, bias.rank)
        sums = linear.add_bias(sums, (bias.cast(f64) - zero_points) * scales)
    scale, zero_point = affine(output)
    stored = ((sums / scale).unary("round_away") + zero_point).cast(output.dtype)
    return activate(stored.quantized_as(output.quantization), activation)


def product_of_four_and_two_bits(x: Tensor, weights: Tensor, dilation: float) -> Tensor:
    """Each run of a row is rounded to four bits, with a power of two as its step.

    The step is the least that keeps the run within `7 + dilation` steps. The weights lie half-way
    between the integers that are stored, so that their four values are symmetric.
    """
    hybrid.expect_symmetric(weights)
    count, depth = x.shape
    because = f"the rows must hold whole runs of {_ACTIVATION_RUN}"
    x.builder.facts.equal(depth % _ACTIVATION_RUN, 0, because=because)
    runs = x.reshape(count, depth // _ACTIVATION_RUN, _ACTIVATION_RUN)
    step = _next_power_of_two(runs.unary("abs").reduce("max", [2]) / (_MOST_STEP + dilation))
    rounded = (runs / step).unary("round_even").clamp(_LEAST_STEP, _MOST_STEP) * step
    halves = Blocks.by_row(weights, x.like(1), x.like(-0.5))
    sums = BlockedMatrix(weights, 2, halves).multiply(rounded.reshape(count, depth))
    return sums * linear.per_output(linear.weight_scales(weights), sums)


def _product(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.cast(weights.dtype).apply(ops.MatMul(), weights.transpose(1, 0))


def _next_power_of_two(x: Tensor) -> Tensor:
    """Any bit of the fraction carries into the exponent. Zero gives the least normal number."""
    bits = x.apply(ops.Bitcast(i32)).clamp(low=1)
    return ((bits + _FRACTION_BITS) & ~_FRACTION_BITS).apply(ops.Bitcast(f32))
