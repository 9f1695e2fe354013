"""Seeded graphs for the kernels that rank, suppress, pool and interleave, on awkward data."""

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.forests import Trees, Votes, Walks
from ranvier.graph.types import boolean, f32, f64, i8, i16, i32, i64, is_float, u8, u64
from ranvier.testing.layers import CHANNELS, EXTENTS, Maker

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def awkward(make, dtype, *shape, free=()):
    """An input that is random, full of ties, in order, or strewn with special values."""
    x = make.input(u8 if dtype == boolean else dtype if dtype != u64 else i64, *shape, free=free)
    data, kind = make.inputs[-1], make.pick("random", "ties", "rising", "falling", "special")
    if kind == "ties":
        data[...] = make.random.choice(data.ravel()[:3], shape)
    elif kind == "special" and is_float(dtype):
        data.flat[make.random.integers(data.size, size=8)] = make.random.choice(SPECIAL, 8)
    elif kind != "random":
        data[...] = np.sort(data)[..., :: 1 if kind == "rising" else -1]
    return x.compare(">", 99) if dtype == boolean else x.cast(dtype)


def ranking(make):
    length = make.pick(1, 7, 16, 33, 97, 300, 2500)
    dtype = make.pick(f32, f32, f32, f64, i8, u8, i16, i32, i64, u64, boolean)
    x = awkward(make, dtype, make.pick(1, 3, 9), length, free=(0, 1))
    counts = {min(length, make.pick(1, 2, 5)), min(length, make.pick(50, 200)), x.shape[1]}
    return [y for count in sorted(counts, key=str) for y in x.apply_many(ops.TopK(count))]


def sampled_ranking(make):
    """Some rows have their best where a sample looks, and some where it does not."""
    x = awkward(make, make.pick(f32, u8, i64), 3, make.pick(1024, 1500, 5000), free=(1,))
    spacing = make.inputs[-1].shape[1] // 256 * 16
    make.inputs[-1][0].flat[np.arange(make.inputs[-1].shape[1]) % spacing < 16] = 255
    return x.apply_many(ops.TopK(make.pick(64, 250)))


def extremes(make):
    shape = make.pick(*EXTENTS), make.pick(*CHANNELS, 128, 200), make.pick(*CHANNELS, 40, 130, 300)
    x = awkward(make, make.pick(f32, f32, f64, i8, i32), *shape, free=(2,))
    axis, combine = make.pick(1, 2), make.pick("max", "min")
    return [
        x.reduce(combine, [axis]),
        x.apply(ops.ArgReduce(combine, axis)),
        x.apply(ops.Accumulate(combine, axis)),
    ]


def log_softmax(make):
    shape = make.pick(*EXTENTS, 40), make.pick(*CHANNELS, 128, 5000)
    x = awkward(make, make.pick(f32, f32, f64), *shape, free=(0, 1))
    return [(x * make.pick(1, 30)).apply(ops.LogSoftmax())]


def true_positions(make):
    x = make.input(f32, make.pick(1, 7, 64, 100, 1000), free=(0,))
    return [x.compare(">", make.pick(-9, 0, 2, 9)).apply(ops.NonZero(make.builder.fresh()))]


def _boxes(make, *shape):
    """Some have no area, and a few are no numbers."""
    boxes = make.input(f32, *shape, 4, free=(len(shape) - 1,))
    data = make.inputs[-1]
    data[..., 2:] = data[..., :2] + make.random.uniform(-0.1, make.pick(0.3, 9), (*shape, 2))
    data.flat[make.random.integers(data.size, size=2)] = make.random.choice(SPECIAL, 2)
    return boxes


def suppression(make):
    count = make.pick(1, 9, 40, 700)
    boxes, scores = _boxes(make, count), awkward(make, f32, make.pick(1, 3), count, free=(1,))
    return [boxes.apply(ops.Suppress(make.pick(1, 20, 800)), scores, make.pick(-1, 0, 0.1, 0.5))]


def soft_suppression(make):
    rows, count, decay = (
        make.pick(1, 3),
        make.pick(1, 9, 40),
        make.pick("hard", "linear", "gaussian"),
    )
    boxes, scores = _boxes(make, rows, count), awkward(make, f32, rows, count, free=(1,))
    groups = make.input(i32, count, free=(0,)) & make.pick(0, 1)
    scalars = -2 if decay == "gaussian" else 0.2, make.pick(0.5, np.inf), make.pick(-1, 0, 0.3)
    return boxes.apply_many(ops.SoftSuppress(decay, make.pick(3, 50)), scores, groups, *scalars)


def regions(make):
    (height, width), count = (make.pick(*EXTENTS) for _ in range(2)), make.pick(1, 5)
    image = make.input(f32, 2, height, width, make.pick(*CHANNELS), free=(1, 2, 3))
    boxes = make.input(f32, count, 4)
    corners = np.sort(make.random.uniform(-0.2, 1.2, (count, 2, 2)).clip(0, 1), 1)
    make.inputs[-1][...] = (corners * [width, height]).reshape(count, 4)
    operands, size = (boxes, make.input(i32, count) & 1), (make.pick(1, 3), make.pick(2, 7))
    samples = make.pick(0, 2), make.pick(0, 1, 3)
    return [image.apply(op, *operands) for op in (ops.RoiAlign(size, samples), ops.RoiPool(size))]


def forests(make):
    """Each tree's branches lead to later ones, which they may share, or to its leaves."""
    trees, size, features = make.pick(1, 3, 8, 19), make.pick(1, 6, 40), make.pick(1, 7, 200)
    x, random = (
        awkward(make, make.pick(f32, f64), make.pick(*EXTENTS), features, free=(0,)),
        make.random,
    )
    count, targets = trees * size, make.pick(1, 3, 21)
    onward = np.arange(count) % size + random.integers(1, 4, (2, count))
    firsts = np.arange(count) // size * size
    sides = np.where(onward < size, firsts + onward, ~(firsts + onward % size))
    tests = random.integers(0, 6, count), random.integers(0, features, count)
    limits = random.integers(-2, 3, count) / 2, random.random(count) < 0.5
    walks = Walks(x, Trees(*tests, *limits, *sides, firsts[::size], count, {}))
    leaves = np.repeat(np.arange(count), make.pick(1, 4))
    weights = random.normal(size=len(leaves)).astype(x.dtype)
    votes = Votes(leaves, random.integers(0, targets, len(leaves)), weights)
    return [walks.tally(votes, targets, make.pick("add", "min", "max"))]


def two_pass_pools(make):
    size, combine = make.pick((2, 2), (3, 3), (5, 5), (1, 13), (9, 4)), make.pick("max", "add")
    window, (height, width) = make.window(size)
    dtype, channels = make.pick(f32, f32, i8 if combine == "max" else i32), make.pick(*CHANNELS)
    pool, width = ops.Pool2d(combine, size, window), width + make.pick(12, 40)
    planes = awkward(make, dtype, make.pick(1, 2), make.pick(1, 3), height, width, free=(0, 2, 3))
    pixels = awkward(make, dtype, 1, height, width, channels, free=(1, 2))
    return [planes.move_axis(1, -1).apply(pool).move_axis(-1, 1), pixels.apply(pool) * 3]


def short_axes(make):
    strands, length = make.pick(2, 3, 4), make.pick(16, 17, 50, 131)
    x = make.input(make.pick(f32, u8, i16, i64, np.dtype("f2")), 3, strands, length, free=(2,))
    places = make.input(make.pick(i32, i64), make.pick(*CHANNELS))
    make.inputs[-1] %= length
    fixed = make.input(f32, 2, length)
    return [
        x.transpose(0, 2, 1),
        x.transpose(0, 2, 1) + x.slice(1, 0, 1).transpose(0, 2, 1),
        x.gather(places, 2),
        x.gather(x.iota(x.shape[2] * strands) / strands, 2),
        x + make.input(x.dtype, make.pick(1, length) if make.symbolic else 1, free=(0,)),
        make.input(x.dtype, make.pick(5, 9), 2, strands, length).transpose(3, 1, 0, 2) + 1,
        make.input(x.dtype, make.pick(9, 16, 35), length, free=(0,)).transpose(1, 0),
        fixed.gather(np.arange(length).repeat(strands), 1).gather(np.array([1, 1, 0]), 0),
    ]


def transposes(make):
    """The longer axis goes in strips. A last axis of strands is one with the axis before it."""
    dtype, strands = make.pick(f32, u8, i16, i64), make.pick(2, 4)
    shape = make.pick(64, 77, 261), make.pick(8, 19, 130)
    matrix = make.input(dtype, *shape, free=(make.pick(0, 1),))
    pixels = make.input(dtype, make.pick(1, 3, 9, 141), strands, make.pick(3, 8, 21), free=(0, 2))
    moved = make.input(np.dtype(make.pick("f2", "?", "u4")), 17, 40, free=(1,)).transpose(1, 0)
    return [matrix.transpose(1, 0), moved, pixels.transpose(2, 0, 1) + 1]


def repeats(make):
    x = make.input(make.pick(f32, u8), 2, make.pick(1, 5), make.pick(3, 21), free=(1, 2))
    down, across = make.pick(2, 3), make.pick(2, 4)
    wide = x.gather(x.iota(x.shape[2] * across) / across, 2)
    return [wide.gather(x.iota(x.shape[1] * down) / down, 1), x.slice(2, 0, x.shape[2] // 3, 3)]


def long_reductions(make):
    length = make.pick(3, 31, 32, 45, 100, 2100)
    x, codes = (make.input(dtype, 9, length, free=(1,)) for dtype in (f32, make.pick(i8, u8)))
    matrices = make.input(f32, 9, length, make.pick(1, 5, 40), free=(1,))
    flags, axis = x.compare(">", make.pick(-2, 2)), make.pick(0, 1)
    sums = x.reduce("add", [1]), codes.cast(i32).reduce("add", [axis])
    logical = (flags.reduce(combine, [axis]) for combine in ("max", "min"))
    lone_rows = x.unsqueeze(1).apply(ops.MatMul(), matrices)
    return [*sums, *logical, x.reduce("max", [1]), x.apply(ops.ArgReduce("min", 1)), lone_rows]


def pooled_blocks(make):
    size = make.pick(1, 3, 17), make.pick(5, 20)
    planes = make.input(f32, 2, 3, make.pick(17, 40), make.pick(20, 47), free=(0, 2, 3))
    pool = ops.Pool2d(make.pick("max", "add"), size, ops.Window(size))
    return [planes.move_axis(1, -1).apply(pool).move_axis(-1, 1)]


def lone_filters(make):
    size, channels = make.pick((1, 1), (3, 3), (1, 5), (2, 4)), make.pick(*CHANNELS)
    window, image = make.window(size)
    x = awkward(make, f32, make.pick(1, 2), *image, channels, free=(0, 1, 2))
    filtered = x.apply(ops.Conv2d(window=window), make.array(f32, 1, *size, channels))
    return [(filtered + 0.5).clamp(0), x.apply(ops.MatMul(), make.array(f32, channels, 1))]


def mirrored_borders(make):
    x = make.input(make.pick(f32, u8), 2, make.pick(2, 5), make.pick(3, 9), 11, free=(1, 3))
    widths = [(make.pick(0, 0, 1, 3), make.pick(0, 2, 7)) for _ in x.shape]
    return [x.pad(widths, mode=mode) for mode in ("reflect", "symmetric", "edge", "wrap")]


def real_spectra(make):
    x = make.input(f32, make.pick(1, 5), make.pick(7, 40, 400), free=(0,))
    return x.apply_many(ops.Fourier(), x.like(0).broadcast_to(*x.shape))


# Each with the kernel that it is for.
KINDS = {
    ranking: "topk",
    sampled_ranking: "topk",
    extremes: "reduction",
    log_softmax: "logsoftmax",
    true_positions: "compact",
    suppression: "suppress",
    soft_suppression: "softsuppress",
    regions: "regions",
    forests: "forestwalk",
    two_pass_pools: "separablepool",
    short_axes: "weave",
    transposes: "turn",
    repeats: "weave",
    long_reductions: "reduction",
    pooled_blocks: "reduction",
    lone_filters: "reduction",
    mirrored_borders: "loop",
    real_spectra: "gemmkernel",
}


def case(kind, seed):
    make = Maker(seed)
    return make.case(*kind(make))
