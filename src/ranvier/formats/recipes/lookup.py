"""Rows found by index, by key and by hash."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.indexing import segment_reduce, strides, vector
from ranvier.formats.recipes.packed import gather_packed
from ranvier.formats.recipes.quantization import dequantize
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Shape
from ranvier.graph.types import DType, f32, f64, i32, is_float, u8
from ranvier.ops.hashing import Fingerprint
from ranvier.ops.tensor import Tensor

_SIGNATURE_BITS = 32


def embed(rows: Tensor, table: Tensor, dtype: DType, bits: int = 8) -> Tensor:
    """Rows of a table. A quantized one stays so in memory, and gives floats if asked to."""
    rows.type.expect_rank(1)
    table.builder.facts.require(table.rank >= 2, because="a table has at least two dimensions")
    found, quantization = gather_packed(table, bits, rows, 0), table.quantization
    if not is_float(dtype) or table.dtype == dtype:
        return found
    if quantization is None or quantization.axis != 0:
        return dequantize(found, dtype)
    scales = table.like(np.array(quantization.scales), f32).gather(rows, 0)
    if any(quantization.zero_points):
        zero_points = table.like(np.array(quantization.zero_points), i32).gather(rows, 0)
        found = found.cast(i32) - _along_rows(zero_points, found)
    return (found.cast(f32) * _along_rows(scales, found)).cast(dtype)


def embed_bags(
    rows: Tensor,
    table: Tensor,
    weights: Tensor,
    places: Tensor,
    shape: Shape,
    combine: Literal["sum", "mean", "root"],
) -> Tensor:
    """Weighted sums of rows, in bags of this shape. `places` has the coordinates of each row's bag.

    A mean divides by the sum of a bag's weights, and a root by their Euclidean length.
    """
    found = embed(rows, table, table.dtype)
    bags = (places * vector(places, strides(shape))).reduce("add", [1], keep=False)

    def totals(x: Tensor) -> Tensor:
        return segment_reduce(x, bags, dims.product(shape), "add", 0)

    weights.builder.facts.same_shape(weights.shape, rows.shape, because="each row needs a weight")
    result = totals(found * _along_rows(weights, found))
    if combine != "sum":
        divisor = totals(weights) if combine == "mean" else totals(weights * weights).unary("sqrt")
        is_used = totals(weights.like(1).broadcast_to(*weights.shape)).compare(">", 0)
        result = result / _along_rows(divisor.where(is_used, 1), result)
    return result.reshape(*shape, *table.shape[1:])


def find(wanted: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The row of each wanted key, or stored zeros, and whether it was there. Keys ascend."""
    wanted.type.expect_rank(1)
    (count,), facts = keys.type.expect_rank(1), keys.builder.facts
    facts.equal(count, values.type.expect_axis(0), because="each key needs a row of values")
    facts.require(count >= 1, because="the table cannot be empty")

    def halve(_: Builder, tensors: list[Tensor]) -> list[Tensor]:
        position, leap, wanted, keys = tensors
        further = position + leap.binary("min", position.like(count - 1) - position)
        return [further.where(keys.gather(further, 0).compare("<=", wanted), position)]

    steps = max(dims.range_of(count - 1)[1].bit_length(), 1)
    leaps = wanted.like(1 << np.arange(steps)[::-1], i32)
    start = wanted.like(0, i32).broadcast_to(*wanted.shape)
    (position,) = scan(halve, steps, [start], [leaps], [wanted, keys])
    hits, rows = keys.gather(position, 0).compare("==", wanted), values.gather(position, 0)
    return rows.where(_along_rows(hits, rows), 0).quantized_as(values.quantization), hits


def hash_bits(seeds: Tensor, items: Tensor, weights: Tensor | None) -> Tensor:
    """For each seed, 1 if the weighted hashes of the items sum to more than zero, or else 0."""
    functions, bits = seeds.type.expect_rank(2)
    count, facts = items.type.expect_axis(0), seeds.builder.facts
    facts.require(bits <= _SIGNATURE_BITS, because=f"a signature has at most 32 bits, not {bits}")
    facts.require(count >= 1, because="there must be an item to hash")
    prefixes = seeds.cast(f32).apply(ops.Bitcast(u8)).unsqueeze(2)
    contents = items.apply(ops.Bitcast(u8)).reshape(count, -1)
    prefixes, contents = (
        part.broadcast_to(functions, bits, count, part.shape[-1]) for part in (prefixes, contents)
    )
    hashes = prefixes.concat([contents], 3).apply(Fingerprint()).cast(f64)
    if weights is not None:
        facts.same_shape(weights.shape, (count,), because="each item needs a weight")
        hashes = hashes * weights.cast(f64)
    return hashes.reduce("add", [2], keep=False).compare(">", 0).cast(i32)


def signatures(bits: Tensor, *, apart: bool) -> Tensor:
    """Each row of bits as a number. Those kept `apart` are offset so that no two rows collide."""
    functions, width = bits.shape
    numbers = (bits << bits.iota(width).flip(0)).reduce("add", [1], keep=False)
    return numbers + (bits.iota(functions) << width) if apart else numbers


def _along_rows(per_row: Tensor, rows: Tensor) -> Tensor:
    return per_row.reshape(per_row.shape[0], *[1] * (rows.rank - 1))
