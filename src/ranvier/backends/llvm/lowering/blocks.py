"""Products with weights that are quantized in blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.block_ops import BlockGemm, PackBlocks, Panels, StageRows
from ranvier.backends.llvm.codegen.block_dots import MOST_STEPS, WORD_BITS, block_dot
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.families.sums import PRODUCTS_PER_BLOCK
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node
from ranvier.graph.types import Array, DType, f16, f32, i8, u16, u32
from ranvier.ops.blocks import LEAST_PEAK, PEAK_STEPS
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, Rule

# A block is padded to a multiple of this, which is whole words at any number of bits.
_GRAIN = 16
# The kernel adds a term for every eight products or more. Longer sums are taken by halves.
_LONGEST_SUM = MOST_STEPS * PRODUCTS_PER_BLOCK


def block_rule(target: Target) -> Rule:
    return Rule("pack_blocks", (ops.BlockMatMul,), partial(_lower, target))


def _lower(target: Target, graph: Rewriter, node: Node[ops.BlockMatMul]) -> Tensor:
    # Panels count their scales in bytes, which in a large model would use up the room for folds.
    room, graph.growth_left = graph.growth_left, math.inf
    try:
        return _product(target, node.op, *map(graph.tensor, node.inputs))
    finally:
        graph.growth_left = room


def _product(target: Target, op: ops.BlockMatMul, x: Tensor, *weights: Tensor) -> Tensor:
    is_packable = all(w.is_constant and w.type.size != 0 for w in weights)
    if not is_packable:
        return _expanded(op, x, *weights)
    # A narrowed block has one step, so it cannot be cut.
    may_cut = weights[0].shape[1] != 1 or not op.narrows
    if may_cut and (x.shape[-1] > _LONGEST_SUM) is True:
        halves = _halves(op, x, *weights)
        first, second = (_product(target, half, *operands) for half, operands in halves)
        return first + second
    return _packed(target, op, x, *weights) or _expanded(op, x, *weights)


def _halves(
    op: ops.BlockMatMul, x: Tensor, codes: Tensor, *tables: Tensor
) -> Iterator[tuple[ops.BlockMatMul, list[Tensor]]]:
    """Two products over half of the depth each: of the blocks, or else of the only one."""
    (depth,), (_, count, _) = concrete(x.shape[-1:]), concrete(codes.shape)
    grain = op.block if count > 1 else _GRAIN
    middle = -(-depth // grain) // 2 * grain
    for start, length in ((0, middle), (middle, depth - middle)):
        part, grains = x.slice(-1, start, length), -(-length // grain)
        if count > 1:
            yield op, [part, *(w.slice(1, start // grain, grains) for w in (codes, *tables))]
        else:
            nbytes = -(-length * op.bits // 8)
            cut = codes.slice(2, start * op.bits // 8, nbytes)
            yield replace(op, block=nbytes * 8 // op.bits), [part, cut, *tables]


def _packed(
    target: Target, op: ops.BlockMatMul, x: Tensor, codes: Tensor, scales: Tensor, *zeros: Tensor
) -> Tensor | None:
    has_fractions = any(table.dtype == f32 for table in zeros)
    dot = block_dot(target, op.bits, f32 if has_fractions else i8 if op.narrows else x.dtype)
    block = op.block + -op.block % _GRAIN
    run = max(math.gcd(block, MOST_STEPS * dot.group), WORD_BITS // op.bits)
    assert scales.constant is not None
    panels = Panels(
        width=dot.vectors(target, run // dot.group) * target.lanes(f32),
        words=block * op.bits // WORD_BITS,
        scales=_narrowest(target, scales.constant),
        zero_points=zeros[0].dtype if zeros else None,
    )
    codes = _padded(codes, block * op.bits // 8)
    weights = codes.apply(PackBlocks(panels), scales, *zeros)
    if not weights.is_constant:
        return None
    columns, count = scales.shape
    if dot.inputs == f32:
        x = _as_floats(op, x, count)
    if (block, count * block) != (op.block, x.shape[-1]):
        x = _padded(_in_blocks(op, x, count), block).reshape(*x.shape[:-1], count * block)
    stage = StageRows(dot, block, run, centre=1 if zeros else op.midpoint - dot.lowering)
    return x.apply(stage).apply(BlockGemm(stage, panels, (*x.shape[:-1], columns)), weights)


def _narrowest(target: Target, scales: Array) -> DType:
    """A type that holds the scales exactly. Those of a model trained in 16 bits often fit 16."""
    if not (scales.view(u32) & 0xFFFF).any():
        return u16
    with np.errstate(over="ignore"):
        return f16 if target.converts_halves and (scales.astype(f16) == scales).all() else f32


def _expanded(
    op: ops.BlockMatMul, x: Tensor, codes: Tensor, scales: Tensor, *zeros: Tensor
) -> Tensor:
    """Weights that arrive as the model runs are made floats each time."""
    (columns, count), depth = scales.shape, x.shape[-1]
    fields = (codes.unsqueeze(3) >> np.arange(0, 8, op.bits)) & (1 << op.bits) - 1
    centres = zeros[0].cast(f32).unsqueeze(2) if zeros else op.midpoint
    weights = (fields.reshape(columns, count, op.block).cast(f32) - centres) * scales.unsqueeze(2)
    matrix = weights.reshape(columns, count * op.block).slice(1, 0, depth).transpose(1, 0)
    return _as_floats(op, x, count).unsqueeze(0).apply(ops.MatMul(), matrix).squeeze(0)


def _in_blocks(op: ops.BlockMatMul, x: Tensor, count: Dim) -> Tensor:
    return _padded(x, count * op.block).reshape(*x.shape[:-1], count, op.block)


def _padded(x: Tensor, length: Dim) -> Tensor:
    return x.pad([*[(0, 0)] * (x.rank - 1), (0, length - x.shape[-1])])


def _as_floats(op: ops.BlockMatMul, x: Tensor, count: Dim) -> Tensor:
    """The input for a product in floats, which does no narrowing of its own."""
    if not op.narrows:
        return x.cast(f32)
    runs = _in_blocks(op, x, count)
    peaks = runs.unary("abs").reduce("max", [-1]).clamp(low=LEAST_PEAK)
    rounded = (runs * (PEAK_STEPS / peaks)).unary("round_even") * (peaks / PEAK_STEPS)
    return rounded.reshape(*x.shape[:-1], count * op.block).slice(-1, 0, x.shape[-1])
