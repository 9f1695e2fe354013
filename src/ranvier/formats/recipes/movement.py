"""Joining, splitting, repeating and regrouping tensors."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.recipes.quantization import Encoding, affine, is_quantized, single
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import boolean, f32, is_integer
from ranvier.ops.tensor import Operand, Tensor

Widths = Sequence[tuple[Dim, Dim]]


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """One extent may be -1, even one that is read only at run time."""
    if any(map(_may_be_open, shape)) and -1 not in shape:
        given = dims.product(dims.maximum(dim, -dim) for dim in shape)
        shape = _filled(shape, dims.floor_divide(x.type.size, given))
    return x.reshape(*shape)


def _may_be_open(size: Dim) -> bool:
    """Whether a size that is read at run time could be -1."""
    return isinstance(size, Expr) and size.range[0] < 0


def _filled(sizes: Sequence[Dim], rest: Dim) -> Shape:
    """The sizes, with `rest` in place of any that turns out to be -1."""
    return tuple(dims.maximum(size, -size * rest) if _may_be_open(size) else size for size in sizes)


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The stored numbers, one part after another."""
    first, *others = parts
    return first.concat(others, axis) if others else first


def concatenate(parts: Sequence[Tensor], axis: int, output: Encoding) -> Tensor:
    """Parts in another quantization than the output's are converted, through float32."""
    return join([_converted(part, output) for part in parts], axis)


def _converted(x: Tensor, output: Encoding) -> Tensor:
    if not (is_quantized(x) and is_quantized(output)) or x.quantization == output.quantization:
        return x
    (scale, zero_point), (new_scale, new_zero_point) = affine(x), affine(output)
    ratio = single(scale * single(1 / new_scale))
    steps = (x.cast(f32) * ratio + single(-zero_point * ratio)).unary("round_away")
    return (steps + new_zero_point).cast(x.dtype).quantized_as(output.quantization)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return join([part.unsqueeze(axis) for part in parts], axis)


def split(x: Tensor, axis: int, count: int) -> list[Tensor]:
    extent = x.shape[x.axis(axis)]
    because = f"an extent of {extent} cannot be split into {count} equal parts"
    x.builder.facts.require(count >= 1 and dims.equals(extent % count, 0), because=because)
    size = extent // count
    return [x.slice(axis, part * size, size) for part in range(count)]


def split_sizes(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    """One size may be -1, for what is left."""
    extent = x.shape[x.axis(axis)]
    if list(sizes).count(-1) == 1:
        rest = extent - sum(sizes) - 1
        sizes = [rest if size == -1 else size for size in sizes]
    elif any(map(_may_be_open, sizes)):
        sizes = _filled(sizes, extent - sum(dims.maximum(size, 0) for size in sizes))
    x.builder.facts.equal(sum(sizes), extent, because="the parts must add up to the whole")
    parts: list[Tensor] = []
    start: Dim = 0
    for size in sizes:
        parts.append(x.slice(axis, start, size))
        start = start + size
    return parts


def tile(x: Tensor, multiples: Sequence[Dim]) -> Tensor:
    pairs = list(zip(multiples, x.type.expect_rank(len(multiples)), strict=True))
    apart: list[Dim] = []
    repeated: list[Dim] = []
    for count, extent in pairs:
        # Only an axis that repeats needs a second one beside it.
        apart += [extent] if count == 1 else [1, extent]
        repeated += [extent] if count == 1 else [count, extent]
    tiled = (count * extent for count, extent in pairs)
    return x.reshape(*apart).broadcast_to(*repeated).reshape(*tiled)


def pad(x: Tensor, widths: Widths, fill: Operand | None = None) -> Tensor:
    """The default fill is a real zero."""
    if fill is None:
        fill = x.quantization.zero_point if x.quantization and is_integer(x.dtype) else 0
    return x.pad(widths, x.like(fill).reshape())


def pad_axis(x: Tensor, axis: int, before: Dim, after: Dim, fill: Operand = 0) -> Tensor:
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    widths[x.axis(axis)] = before, after
    return pad(x, widths, fill)


def dilate(x: Tensor, factors: Sequence[int], fill: Operand = 0) -> Tensor:
    """Put `factor - 1` fills between neighbours along each axis."""
    x.type.expect_rank(len(factors))
    x.builder.facts.require(min(factors, default=1) >= 1, because="a dilation starts at 1")
    spread, is_own = x, x.like(True, boolean)
    # Gathers are views, so all the axes take one pass.
    for axis, factor in enumerate(factors):
        if factor > 1:
            places = x.iota(dims.maximum((x.shape[axis] - 1) * factor + 1, 0))
            spread = spread.gather(places / factor, axis)
            is_step = places.binary("rem", factor).compare("==", 0)
            is_own = is_own & is_step.reshape(*places.shape, *[1] * (x.rank - 1 - axis))
    return x if spread is x else spread.where(is_own, fill).quantized_as(x.quantization)


def dilate_axis(x: Tensor, axis: int, factor: int, fill: Operand = 0) -> Tensor:
    x.builder.facts.require(factor >= 1, because="a dilation starts at 1")
    if factor == 1:
        return x
    spread = x.type.with_extent(axis, x.shape[axis] * factor).shape
    spaced = pad_axis(x.unsqueeze(axis + 1), axis + 1, 0, factor - 1, fill).reshape(*spread)
    return spaced.slice(axis, 0, dims.maximum(spread[axis] - factor + 1, 0))


def space_to_depth(x: Tensor, block: int) -> Tensor:
    n, height, width, channels = x.type.expect_rank(4)
    rows, columns = _blocks(x, height, block), _blocks(x, width, block)
    blocks = x.reshape(n, rows, block, columns, block * channels).transpose(0, 1, 3, 2, 4)
    return blocks.reshape(n, rows, columns, block * block * channels)


def depth_to_space(x: Tensor, block: int) -> Tensor:
    n, rows, columns, depth = x.type.expect_rank(4)
    channels = _blocks(x, _blocks(x, depth, block), block)
    blocks = x.reshape(n, rows, columns, block, block * channels).transpose(0, 1, 3, 2, 4)
    return blocks.reshape(n, rows * block, columns * block, channels)


def space_to_batch(x: Tensor, blocks: Sequence[Dim], paddings: Widths) -> Tensor:
    """The spatial axes follow the first, with one block size and one padding for each."""
    count = _spatial_axes(x, blocks, paddings)
    padded = pad(x, [(0, 0), *paddings, *[(0, 0)] * (x.rank - count - 1)])
    n, extents, rest = padded.shape[0], padded.shape[1 : count + 1], padded.shape[count + 1 :]
    outer = [_blocks(x, extent, block) for extent, block in zip(extents, blocks, strict=True)]
    apart = padded.reshape(n, *_interleaved(outer, blocks), *rest)
    end = 2 * count + 1
    moved = apart.transpose(*range(2, end, 2), 0, *range(1, end, 2), *range(end, apart.rank))
    return moved.reshape(n * dims.product(blocks), *outer, *rest)


def batch_to_space(x: Tensor, blocks: Sequence[Dim], crops: Widths) -> Tensor:
    count = _spatial_axes(x, blocks, crops)
    x.builder.facts.require(*(block >= 1 for block in blocks), because="a block starts at 1")
    n = _blocks(x, x.shape[0], dims.product(blocks))
    outer, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    apart, end = x.reshape(*blocks, n, *outer, *rest), 2 * count + 1
    order = (axis for block in range(count) for axis in (count + 1 + block, block))
    moved = apart.transpose(count, *order, *range(end, apart.rank))
    extents = (extent * block for extent, block in zip(outer, blocks, strict=True))
    x = moved.reshape(n, *extents, *rest)
    for axis, (before, after) in enumerate(crops, 1):
        x = x.slice(axis, before, x.shape[axis] - before - after)
    return x


def _blocks(x: Tensor, extent: Dim, block: Dim) -> Dim:
    """How many whole blocks make up the extent."""
    x.builder.facts.require(block >= 1, because="a block starts at 1")
    x.builder.facts.equal(extent % block, 0, because=f"blocks of {block} must divide {extent}")
    return extent // block


def _interleaved(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [dim for pair in zip(first, second, strict=True) for dim in pair]


def _spatial_axes(x: Tensor, blocks: Sequence[Dim], widths: Widths) -> int:
    if len(blocks) != len(widths) or len(blocks) >= x.rank:
        raise ShapeError(f"{len(blocks)} blocks and {len(widths)} margins do not fit {x.type}")
    return len(blocks)
