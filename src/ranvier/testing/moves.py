"""The steps from which random graphs grow.

A move takes the dice and a tensor. It returns a tensor to go on from, a tuple of tensors that
can only be outputs, or None if it does not apply.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from typing import cast as cast_type

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import (
    Array,
    DType,
    TensorType,
    boolean,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    integer_range,
    is_integer,
    u8,
)
from ranvier.ops.tensor import Tensor

# A graph accepts these sizes and any larger ones.
LEAST_SIZES = {"batch": 1, "length": 3}
_EXACT_UNARY = ("abs", "neg", "sign", "ceil", "floor", "round_even", "round_away")
_SUMS = (
    ops.Product,
    ops.Reduce,
    ops.Pool2d,
    ops.Accumulate,
    ops.Attention,
    ops.Softmax,
    ops.LogSoftmax,
    ops.RoiAlign,
    ops.Normalize,
)


def random_array(rng: np.random.Generator, shape: Any, dtype: DType) -> Array:
    if is_integer(dtype):
        least, most = integer_range(dtype)
        low, high = max(least, -40000), min(most, 40000)
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    normal = rng.standard_normal(shape)
    return np.asarray(normal > 0 if dtype == boolean else normal, dtype)


class Dice:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.tensors: list[Tensor] = []
        self._approximate: set[Value] = set()

    def below(self, limit: int) -> int:
        return int(self.rng.integers(limit))

    def pick(self, *choices: Any) -> Any:
        return choices[self.below(len(choices))]

    def one_of(self, *tensors: Tensor) -> Tensor:
        return tensors[self.below(len(tensors))]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def extent(self) -> int:
        return int(self.pick(1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17))

    def least(self, dim: Dim) -> int:
        return cast_type("int", dims.substitute(dim, LEAST_SIZES))

    def constant(self, x: Tensor, shape: Any, dtype: DType | None = None) -> Tensor:
        dtype = dtype or x.dtype
        return x.like(random_array(self.rng, shape, dtype), dtype)

    def partner(self, x: Tensor) -> Tensor:
        """Something that broadcasts to `x`: an earlier tensor, a constant or a notable number."""
        fitting = [t for t in self.tensors if t.dtype == x.dtype and _broadcasts(t, x)]
        if fitting and self.chance(0.4):
            return self.one_of(*fitting)
        if self.chance(0.3):
            return x.like(self.pick(0, 1, 2))
        kept = [n if isinstance(n, int) and self.chance(0.5) else 1 for n in x.shape]
        return self.constant(x, kept[self.below(x.rank + 1) :])

    def is_exact(self, *tensors: Tensor) -> bool:
        return self._approximate.isdisjoint(x.value for x in tensors)

    def note_approximations(self, nodes: Iterable[Node[Op]]) -> None:
        for node in nodes:
            op = node.op
            transcendental = isinstance(op, ops.Unary) and op.function not in _EXACT_UNARY
            power = isinstance(op, ops.Binary) and op.function in ("pow", "atan2")
            rounds = (
                transcendental or power or isinstance(op, (*_SUMS, ops.Fourier, ops.BlockMatMul))
            )
            if rounds or op.subgraphs or not self._approximate.isdisjoint(node.inputs):
                self._approximate.update(v for v in node.outputs if v.dtype.kind == "f")


def _broadcasts(small: Tensor, large: Tensor) -> bool:
    pairs = zip(reversed(small.shape), reversed(large.shape), strict=False)
    return small.rank <= large.rank and all(a in (1, b) for a, b in pairs)


def _is_real(x: Tensor) -> bool:
    return x.dtype.kind == "f"


def unary(dice: Dice, x: Tensor) -> Tensor | None:
    if not _is_real(x):
        return ~x if x.dtype == boolean else x.unary(dice.pick("abs", "neg", "sign", "not", "clz"))
    if dice.chance(0.4):
        return x.unary(dice.pick(*_EXACT_UNARY[: None if dice.is_exact(x) else 2]))
    if dice.chance(0.3):
        return (x.unary("abs") + 1).unary(dice.pick("sqrt", "log"))
    return x.clamp(-3, 3).unary(dice.pick("exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos"))


def binary(dice: Dice, x: Tensor) -> Tensor | None:
    other = dice.partner(x)
    a, b = (x, other) if dice.chance(0.7) else (other, x)
    if x.dtype == boolean:
        return a.binary(dice.pick("and", "or", "xor", "max", "min"), b)
    if dice.chance(0.7):
        return a.binary(dice.pick("add", "add", "sub", "mul", "mul", "max", "min"), b)
    if is_integer(x.dtype):
        dividing = ("div", "rem", "floor_div", "floor_mod", "pow")
        return a.binary(dice.pick(*dividing, "and", "or", "xor", "shift_left", "shift_right"), b)
    if dice.chance(0.3):
        return (x.clamp(-2, 2).unary("abs") + 1).binary("pow", dice.pick(2, 0.5, 3, -0.5, 1.7))
    stepping = ("rem", "floor_mod") if dice.is_exact(a, b) else ()
    return a.binary(dice.pick("div", "div", "atan2", *stepping), b.unary("abs") + 1)


def clamp(dice: Dice, x: Tensor) -> Tensor | None:
    low, high = dice.pick(-np.inf, -5, -1, 0, 0), dice.pick(np.inf, np.inf, 1, 6, 100)
    return x.clamp(low, high) if x.dtype != boolean else None


def cast(dice: Dice, x: Tensor) -> Tensor | None:
    dtype = dice.pick(f32, f32, i8, u8, i16, i32, i64, boolean) if dice.is_exact(x) else f32
    result = x.cast(dtype)
    return result.clamp(-256, 256) / 64 if dtype == f32 and x.dtype != f32 else result


def select(dice: Dice, x: Tensor) -> Tensor | None:
    other = dice.partner(x)
    if not dice.is_exact(x, other):
        return x.where(dice.constant(x, (), boolean), other)
    condition = x.compare(dice.pick("==", "!=", "<", "<=", ">", ">="), other)
    return condition if dice.chance(0.2) else x.where(condition, dice.partner(x))


def table(dice: Dice, x: Tensor) -> Tensor | None:
    if not is_integer(x.dtype) or x.dtype.itemsize > 2:
        return None
    return x.apply(ops.Table(), dice.constant(x, 1 << 8 * x.dtype.itemsize, dice.pick(i8, u8, i16)))


def through_floats(dice: Dice, x: Tensor) -> Tensor | None:
    """Dequantize, some exact arithmetic, and quantize."""
    if x.dtype not in (i8, u8):
        return None
    real = (x.cast(i32) - dice.pick(0, 3)).cast(f32) * 0.125
    real = dice.one_of(real, real.clamp(0), real * (real + 3).clamp(0, 6) / 6)
    return ((real / float(dice.pick(0.125, 0.3))).unary("round_away") + 3).cast(dice.pick(i8, u8))


def requantize(dice: Dice, x: Tensor, shift: int | None = None) -> Tensor | None:
    if x.dtype != i32:
        return None
    last = dims.static_shape(x.shape[-1:])
    channels = last if last and dice.chance(0.5) else ()
    rounding, dtype = dice.pick(*ops.Rounding), dice.pick(i8, i8, u8, i16, i32)
    multiplier = dice.rng.integers(1 << 30, 1 << 31, channels)
    shifts = dice.rng.integers(0, 3, channels) + (shift or dice.pick(29, 31, 38))
    if rounding is ops.Rounding.REAL:
        scale = x.like(multiplier / 2.0**shifts, f64)
    else:
        scale = x.like(multiplier)
    return x.apply(ops.Requantize(rounding, dtype, dice.pick(0, 5)), scale, shifts)


def bitcast(dice: Dice, x: Tensor) -> Tensor | None:
    if not is_integer(x.dtype) or x.rank > 4:
        return None
    narrow = x.apply(ops.Bitcast(dice.pick(i8, u8)))
    return narrow.apply(ops.Bitcast(x.dtype)) if dice.chance(0.5) else narrow


def reshape(dice: Dice, x: Tensor) -> Tensor | None:
    shape, axis = list(x.shape), dice.below(x.rank + 1)
    if axis + 1 < x.rank and dice.chance(0.6):
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    elif axis < x.rank and isinstance(shape[axis], int):
        factor = dice.pick(*(n for n in range(1, 9) if shape[axis] % n == 0))
        shape[axis : axis + 1] = [factor, shape[axis] // factor]
    else:
        shape.insert(axis, 1)
    return x.reshape(*shape) if len(shape) <= 6 else None


def transpose(dice: Dice, x: Tensor) -> Tensor | None:
    return x.apply(ops.Transpose(tuple(dice.rng.permutation(x.rank).tolist())))


def broadcast(dice: Dice, x: Tensor) -> Tensor | None:
    shape = [dice.pick(1, 3) if extent == 1 else extent for extent in (1, *x.shape)]
    return x.apply(ops.BroadcastTo(tuple(shape[x.rank > 3 or dice.chance(0.6) :])))


def cut(dice: Dice, x: Tensor) -> Tensor | None:
    starts, sizes, steps = [], [], []
    for extent in x.shape:
        skip, drop, step = 0, 0, 1
        if dice.chance(0.5):
            skip, step = dice.below(dice.least(extent)), dice.pick(1, 1, 1, 2, 3, -1, -2)
            drop = dice.below(dice.least(extent) - skip)
        starts.append(skip if step > 0 else extent - 1 - skip)
        sizes.append(dims.ceil_divide(extent - skip - drop, abs(step)))
        steps.append(step)
    return x.apply(ops.Slice(tuple(starts), tuple(sizes), tuple(steps)))


def pad(dice: Dice, x: Tensor) -> Tensor | None:
    mode = dice.pick("constant", "constant", "constant", "reflect", "symmetric", "edge", "wrap")
    limits = (3 if mode == "constant" else min(3, dice.least(extent)) for extent in x.shape)
    widths = [(dice.below(n), dice.below(n)) if dice.chance(0.4) else (0, 0) for n in limits]
    return x.apply(ops.Pad(tuple(widths), mode), dice.pick(0, 0, 1))


def concat(dice: Dice, x: Tensor) -> Tensor | None:
    if not x.rank:
        return None
    axis = dice.below(x.rank)
    kind = x.type.with_extent(axis, 1)
    fitting = [t for t in dice.tensors if t.rank == x.rank and t.type.with_extent(axis, 1) == kind]
    return x.concat([dice.pick(x, *fitting) for _ in range(dice.below(3))], axis)


def update(dice: Dice, x: Tensor) -> Tensor | None:
    starts = tuple(dice.below(dice.least(extent)) for extent in x.shape)
    shape = [1 + dice.below(dice.least(n) - s) for n, s in zip(x.shape, starts, strict=True)]
    return x.apply(ops.UpdateSlice(starts), dice.constant(x, shape))


def positions(dice: Dice, x: Tensor) -> Tensor | None:
    """Sizes and counting as tensors."""
    if not x.rank or x.dtype == boolean:
        return None
    return x + dice.one_of(x.iota(x.shape[-1], x.dtype), x.like(x.shape[0] % 100))


def gather(dice: Dice, x: Tensor) -> Tensor | None:
    if not 0 < x.rank < 6:
        return None
    axis = dice.below(x.rank)
    if axis and dice.is_exact(x) and x.dtype != boolean and dice.chance(0.3):
        best = x.apply(ops.ArgReduce("max", axis)).reshape(x.shape[0], -1).slice(1, 0, 1)
        return x.gather(best, axis, batch_dims=1)
    shape = dice.pick((), (1,), (2,), (5,), (2, 3))
    return x.gather(dice.rng.integers(dice.least(x.shape[axis]), size=shape), axis)


def scatter(dice: Dice, x: Tensor) -> Tensor | None:
    if not x.rank or x.dtype == boolean:
        return None
    rows = [x.like(dice.rng.integers(dice.least(x.shape[0]), size=3), i32) for _ in range(2)]
    combine = dice.pick("replace", "add", "mul", "max", "min")
    return x.apply(ops.Scatter(combine), rows[0], x.gather(rows[1], 0))


def reduce(dice: Dice, x: Tensor) -> Tensor | None:
    axes = [axis for axis in range(x.rank) if dice.chance(0.4)]
    combine = dice.pick("max", "min", *(("add", "add", "mul") if x.dtype != boolean else ()))
    x = x.clamp(-1, 1) if combine == "mul" and _is_real(x) else x
    return x.reduce(combine, axes, keep=dice.chance(0.6))


def along_axis(dice: Dice, x: Tensor) -> Tensor | None:
    if not x.rank or x.dtype == boolean:
        return None
    axis, combine = dice.below(x.rank), dice.pick("max", "min")
    if not dice.is_exact(x) or dice.chance(0.4):
        return x.apply(ops.Accumulate(dice.pick("add", combine), axis))
    if dice.chance(0.5):
        return x.apply(ops.ArgReduce(combine, axis))
    return dice.one_of(*x.apply_many(ops.TopK(1 + dice.below(dice.least(x.shape[-1])))))


def rows(dice: Dice, x: Tensor) -> Tensor | None:
    if not x.rank or not _is_real(x):
        return None
    x = x.clamp(-8, 8) if dice.chance(0.5) else x.unary("tanh")
    if dice.chance(0.2):
        return dice.one_of(*x.apply_many(ops.Fourier(), -x))
    if x.rank == 4 and dice.chance(0.4):
        ends = (x.iota(x.shape[2]) + 1).reshape(1, 1, x.shape[2], 1)
        return x.apply(ops.Attention(0.1, ("end",)), x.flip(2), x, ends)
    return x.apply(dice.pick(ops.Softmax(), ops.LogSoftmax(), ops.Normalize(0.01)))


def _window(dice: Dice, x: Tensor) -> tuple[Tensor, ops.Window, Any]:
    """The image, perhaps padded first, a window and a size that fits."""
    if dice.chance(0.3):
        x = x.pad([(0, 0), (1, dice.below(2)), (dice.below(2), 1), (0, 0)], dice.pick(0, 0, 3))
    padding: Any = tuple(
        (dice.below(2), dice.below(3)) if dice.chance(0.5) else (0, 0) for _ in "yx"
    )
    stride, dilation = ((dice.pick(1, 1, 2), dice.pick(1, 1, 2)) for _ in range(2))
    room = [dice.least(x.shape[1 + axis]) + sum(padding[axis]) - 1 for axis in range(2)]
    size = tuple(min(dice.pick(1, 2, 3, 3, 5), room[a] // dilation[a] + 1) for a in range(2))
    return x, ops.Window(stride, dilation, padding), size


def _layer(
    dice: Dice, x: Tensor, kind: Callable[..., Op], shape: Any, depth: Any, **attributes: Any
) -> Tensor | None:
    """A product, usually with its bias and the rest of its epilogue."""
    weights = dice.constant(x, shape, f32 if _is_real(x) else dice.pick(i8, i8, u8))
    if _is_real(x):
        sums = x.apply(kind(**attributes), weights / float(np.sqrt(depth)))
    else:
        zero_points = {"input_zero_point": dice.pick(0, 3), "weight_zero_point": dice.pick(0, 0, 7)}
        sums = x.apply(kind(**attributes, **zero_points, wide=dice.chance(0.1)), weights)
    if dice.chance(0.2):
        return sums
    sums += dice.constant(sums, sums.shape[-1:])
    result = requantize(dice, sums, shift=39) or sums
    return clamp(dice, result) if dice.chance(0.5) else result


def _can_multiply(x: Tensor) -> bool:
    return x.dtype in (f32, i8, u8, i16) and x.rank >= 2 and isinstance(x.shape[-1], int)


def convolve(dice: Dice, x: Tensor) -> Tensor | None:
    if x.rank != 4 or not _can_multiply(x):
        return None
    x, window, size = _window(dice, x)
    channels, taps = x.shape[3], size[0] * size[1]
    if dice.chance(0.3):
        shape = (*size, channels, dice.pick(1, 1, 2))
        return _layer(dice, x, ops.DepthwiseConv2d, shape, taps, window=window)
    groups = dice.pick(1, 1, 1, channels, 2 - channels % 2)
    shape = (groups * (dice.extent() if groups < 3 else dice.pick(1, 2)), *size, channels // groups)
    return _layer(dice, x, ops.Conv2d, shape, taps * shape[3], window=window, groups=groups)


def convolve_channels_first(dice: Dice, x: Tensor) -> Tensor | None:
    result = convolve(dice, x.transpose(0, 2, 3, 1)) if x.rank == 4 else None
    return result and result.transpose(0, 3, 1, 2)


def multiply(dice: Dice, x: Tensor) -> Tensor | None:
    if not _can_multiply(x):
        return None
    if dice.chance(0.2):
        x = x.clamp(-2, 2) if _is_real(x) else x
        return x.apply(ops.MatMul(), x.move_axis(-1, -2))
    if x.dtype == f32 and x.shape[-1] in (9, 17):
        return _multiply_by_blocks(dice, x)
    return _layer(dice, x, ops.MatMul, (x.shape[-1], dice.extent()), x.shape[-1])


def _multiply_by_blocks(dice: Dice, x: Tensor) -> Tensor | None:
    bits, block = dice.pick(2, 4, 8), dice.pick(4, 16)
    grid = dice.extent(), -(-x.shape[-1] // block)
    codes = x.like(dice.rng.integers(0, 256, (*grid, block * bits // 8)), u8)
    return x.apply(ops.BlockMatMul(bits, block), codes, dice.rng.normal(size=grid) / 2**bits)


def pool(dice: Dice, x: Tensor) -> Tensor | None:
    if x.rank != 4 or x.dtype == boolean:
        return None
    x, window, size = _window(dice, x)
    result = x.apply(ops.Pool2d(dice.pick("max", "add"), size, window))
    # A window that sees only padding gives minus infinity.
    return result.clamp(-1000) if _is_real(x) else result


def _subgraph(x: Tensor, function: Callable[..., list[Tensor]], *types: TensorType) -> Graph:
    builder = x.builder.child()
    results = function(*(Tensor(builder, builder.input(type)) for type in types))
    return builder.finish([result.value for result in results])


def _stir(x: Tensor) -> Tensor:
    return ~x if x.dtype == boolean else (x * 1 + 1).clamp(-100).clamp(high=100)


def control(dice: Dice, x: Tensor) -> Tensor | None:
    start = x.like(0, i32)
    kind = dice.pick(ops.If, ops.While, ops.Scan)
    if kind is ops.If and dice.is_exact(x):
        flag = x.compare(">", 0).reshape(-1).slice(0, 0, 1)
        then, otherwise = (_subgraph(x, f, x.type) for f in (lambda v: [_stir(v)], lambda v: [v]))
        return flag.apply(ops.If(then, otherwise, (x.shape,)), x)
    if kind is ops.While:
        trips = dice.below(4)
        condition = _subgraph(x, lambda i, v: [i.compare("<", trips)], start.type, x.type)
        body = _subgraph(x, lambda i, v: [i + 1, _stir(v)], start.type, x.type)
        return start.apply_many(ops.While(condition, body), x)[1]
    if not x.rank:
        return None
    first = x.slice(0, 0, 1).squeeze(0)
    body = _subgraph(x, lambda a, v: [a.binary("max", v), _stir(a)], first.type, first.type)
    return dice.one_of(*first.apply_many(ops.Scan(body, x.shape[0], 1, 1, dice.chance(0.5)), x))


def data_sized(dice: Dice, x: Tensor) -> tuple[Tensor] | None:
    """Results whose sizes only the data decides."""
    if not dice.is_exact(x) or dice.chance(0.5):
        return None
    flat = x.reshape(-1)
    mask = flat.compare(">", 0)
    (mask | ~mask).apply_many(ops.Check("a boolean is neither true nor false"))
    if dice.chance(0.5):
        return (flat.gather(mask.apply(ops.NonZero(x.builder.fresh())), 0),)
    (count,) = x.builder.read_sizes(mask.cast(i32).reduce("add", [0]).value, low=0)
    return (flat.slice(0, 0, count),)


def suppress(dice: Dice, x: Tensor) -> Tensor | None:
    if x.dtype != f32 or x.rank != 2 or not isinstance(x.shape[1], int) or not dice.is_exact(x):
        return None
    corners = dice.rng.integers(0, 8, (x.shape[1], 2))
    boxes = np.hstack([corners, corners + dice.rng.integers(1, 6, corners.shape)])
    if dice.chance(0.5):
        each = x.like(boxes).broadcast_to(*x.shape, 4)
        operands = x, x.iota(x.shape[1]) & 1, 0.3, 0.8, -1
        return each.apply_many(ops.SoftSuppress("hard", dice.pick(1, 4)), *operands)[0]
    return x.like(boxes).apply(ops.Suppress(dice.pick(1, 4)), x, 0.3)


def regions(dice: Dice, x: Tensor) -> Tensor | None:
    if x.dtype != f32 or x.rank != 4 or min(map(dice.least, x.shape)) < 1 or not dice.is_exact(x):
        return None
    corner = [dice.least(x.shape[2]), dice.least(x.shape[1])]
    boxes = np.sort(dice.rng.random((3, 2, 2)), 1).reshape(3, 4) * np.tile(corner, 2)
    op = dice.pick(ops.RoiAlign((2, 3), (0, 2)), ops.RoiPool((2, 3)))
    return x.clamp(-8, 8).apply(op, boxes, x.like(np.zeros(3), i32))


ELEMENTWISE = (unary, binary, binary, clamp, cast, select, table, through_floats, requantize)
MOVEMENT = (reshape, reshape, transpose, transpose, broadcast, cut, pad, concat, update, gather)
ANCHORS = (convolve, convolve_channels_first, multiply, pool, reduce, along_axis, rows)
OTHERS = (bitcast, positions, scatter, control, data_sized, suppress, regions)
MOVES = ELEMENTWISE + MOVEMENT + ANCHORS + OTHERS
