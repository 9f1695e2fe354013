"""The StableHLO operators that LiteRT runs, apart from the elementwise ones and control flow."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.recipes import movement, random
from ranvier.formats.tflite.operator import ANY, NUMBERS, TfliteOperator, builtin
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.types import i32, i64, u32, u64
from ranvier.ops.reduction import Combiner
from ranvier.ops.tensor import Tensor

_BODIES: dict[str, Combiner] = {
    "ADD": "add",
    "MUL": "mul",
    "MULTIPLY": "mul",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "LOGICAL_OR": "max",
    "LOGICAL_AND": "min",
}
_REDUCE_FUNCTIONS: dict[int, Combiner] = {
    1: "add",
    2: "mul",
    3: "min",
    4: "max",
    5: "min",
    6: "max",
}
# Promises about the indices, which only allow a faster kernel.
_HINTS = ("indices_are_sorted", "unique_indices")
_THREEFRY = 2
_THREEFRY_PARITY = 0x1BD11BDA
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _combiner(op: TfliteOperator, subgraph: int) -> Combiner:
    names = [operator.name for operator in op.frame.translation.file.subgraph(subgraph).operators]
    name = names[0].removeprefix("STABLEHLO_") if len(names) == 1 else ""
    if name not in _BODIES:
        raise UnsupportedError(
            f"it combines elements with {', '.join(names[:4]) or 'nothing'}",
            remedy="export it with one addition, multiplication, maximum or minimum",
        )
    return _BODIES[name]


def _framed(x: Tensor, before: Sequence[int], after: Sequence[int], fill: Tensor) -> Tensor:
    """Padded, or cropped where the width is negative."""
    if not len(before) == len(after) == x.rank:
        raise ShapeError(f"{x.type} needs padding for {x.rank} axes")
    widths = list(zip(before, after, strict=True))
    x = movement.pad(x, [(max(low, 0), max(high, 0)) for low, high in widths], fill)
    for axis, (low, high) in enumerate(widths):
        x = x.slice(axis, max(-low, 0), dims.maximum(x.shape[axis] + min(low, 0) + min(high, 0), 0))
    return x


@builtin("STABLEHLO_PAD", options="StablehloPad", types=ANY, partwise=True)
def pad(op: TfliteOperator) -> Tensor:
    options, fill = op.options, op.input(1)
    spread = movement.dilate(op.input(0), [gap + 1 for gap in options.interior_padding], fill)
    return _framed(spread, options.edge_padding_low, options.edge_padding_high, fill)


@builtin("STABLEHLO_REDUCE_WINDOW", options="StablehloReduceWindow", types=f"{NUMBERS}, bool")
def reduce_padded_window(op: TfliteOperator) -> Tensor:
    x, initial, options = op.input(0), op.input(1), op.options
    ones, padding = (1,) * x.rank, options.padding or (0,) * (2 * x.rank)
    spread = movement.dilate(x, options.base_dilations or ones, initial)
    return _reduce_windows(
        _framed(spread, padding[::2], padding[1::2], initial),
        initial,
        _combiner(op, options.body_subgraph_index),
        options.window_dimensions,
        options.window_strides or ones,
        options.window_dilations or ones,
    )


@builtin("REDUCE_WINDOW", options="ReduceWindow", types=f"{NUMBERS}, bool")
def reduce_window(op: TfliteOperator) -> Tensor:
    combine = _REDUCE_FUNCTIONS.get(op.options.reduce_function)
    if combine is None:
        raise ModelError(f"it has the unknown function {op.options.reduce_function}")
    window = (op.static_integers(position, "the window") for position in (2, 3, 4))
    return _reduce_windows(op.input(0), op.input(1), combine, *window)


def _reduce_windows(
    x: Tensor,
    initial: Tensor,
    combine: Combiner,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """One axis at a time, which gives the same as all at once."""
    is_complete = len(sizes) == len(strides) == len(dilations) == x.rank
    if not is_complete or min((*sizes, *strides, *dilations), default=1) < 1:
        raise ShapeError(f"{x.type} needs a positive size, stride and dilation for each axis")
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        if (size, stride) != (1, 1):
            count = dims.maximum((x.shape[axis] - (size - 1) * dilation - 1) // stride + 1, 0)
            taps = x.iota(size).unsqueeze(1) * dilation + x.iota(count) * stride
            x = x.gather(taps, axis).reduce(combine, [axis], keep=False)
    return x.binary(combine, initial.reshape())


class _Places:
    """For each element of a gather's result or a scatter's updates, a place in the operand.

    Those tensors have `window_axes`, which run along the operand's axes that are not `dropped`.
    Their other axes choose a vector of starts from the indices.
    """

    def __init__(
        self,
        x: Tensor,
        indices: Tensor,
        vector_axis: int,
        started: Sequence[int],
        window_axes: Sequence[int],
        dropped: Sequence[int],
    ) -> None:
        vectors = indices.unsqueeze(-1) if vector_axis == indices.rank else indices
        self.vectors = vectors.move_axis(vector_axis, -1).cast(i64)
        self.rank = self.vectors.rank - 1 + len(window_axes)
        self.started = [x.axis(axis) for axis in started]
        kept = [axis for axis in range(x.rank) if axis not in dropped]
        self.batch_axes = [axis for axis in range(self.rank) if axis not in window_axes]
        if len(kept) != len(window_axes) or len(self.batch_axes) != self.vectors.rank - 1:
            raise ShapeError(f"its lists of axes do not fit {x.type} and {indices.type}")
        self.window_axes = dict(zip(kept, window_axes, strict=True))

    def start(self, axis: int) -> Tensor:
        if axis not in self.started:
            return self.vectors.like(0)
        starts = self.vectors.slice(-1, self.started.index(axis), 1)
        return self._spread(starts, dict(zip(self.batch_axes, starts.shape, strict=False)))

    def offset(self, axis: int, size: Dim) -> Tensor:
        if axis not in self.window_axes:
            return self.vectors.like(0)
        return self._spread(self.vectors.iota(size, i64), {self.window_axes[axis]: size})

    def shape(self, sizes: Sequence[Dim]) -> Shape:
        extents = dict(zip(self.batch_axes, self.vectors.shape, strict=False))
        extents.update((place, sizes[axis]) for axis, place in self.window_axes.items())
        return tuple(extents[axis] for axis in range(self.rank))

    def _spread(self, x: Tensor, extents: dict[int, Dim]) -> Tensor:
        return x.reshape(*(extents.get(axis, 1) for axis in range(self.rank)))


@builtin("STABLEHLO_GATHER", options="StablehloGather", types=ANY, partwise=True, no_effect=_HINTS)
def gather(op: TfliteOperator) -> Tensor:
    """A start is moved as far as it must be for the slice to fit."""
    x, options = op.input(0), op.options
    places = _Places(
        x,
        op.input(1),
        vector_axis=options.index_vector_dim,
        started=options.start_index_map,
        window_axes=options.offset_dims,
        dropped=options.collapsed_slice_dims,
    )
    sizes, numbers = options.slice_sizes, x.like(0, i64)
    for axis, (extent, size) in enumerate(zip(x.type.expect_rank(len(sizes)), sizes, strict=True)):
        start = places.start(axis).binary("min", extent - size).clamp(low=0)
        numbers = numbers * extent + start + places.offset(axis, size)
    return x.reshape(x.type.size).gather(numbers.broadcast_to(*places.shape(sizes)), 0)


@builtin("STABLEHLO_SCATTER", options="StablehloScatter", types=NUMBERS, no_effect=_HINTS)
def scatter(op: TfliteOperator) -> Tensor:
    """An update that falls outside goes to one spare element, which is then dropped."""
    x, updates, options = op.input(0), op.input(2), op.options
    places = _Places(
        x,
        op.input(1),
        vector_axis=options.index_vector_dim,
        started=options.scatter_dims_to_operand_dims,
        window_axes=options.update_window_dims,
        dropped=options.inserted_window_dims,
    )
    extents, size = updates.type.expect_rank(places.rank), x.type.size
    numbers = x.like(0, i64)
    is_inside = numbers.compare("==", 0)
    for axis, extent in enumerate(x.shape):
        width = extents[places.window_axes[axis]] if axis in places.window_axes else 1
        place = places.start(axis) + places.offset(axis, width)
        is_inside = is_inside & place.compare(">=", 0) & place.compare("<", extent)
        numbers = numbers * extent + place
    numbers = numbers.where(is_inside, size).broadcast_to(*extents).reshape(updates.type.size)
    body = options.update_computation_subgraph_index
    is_plain = not op.frame.translation.file.subgraph(body).operators
    scatter = ops.Scatter("replace" if is_plain else _combiner(op, body))
    spare = x.reshape(size).pad([(0, 1)])
    result = spare.apply(scatter, numbers, updates.reshape(updates.type.size))
    return result.slice(0, 0, size).reshape(*x.shape)


@builtin(
    "STABLEHLO_RNG_BIT_GENERATOR",
    options="StablehloRngBitGenerator",
    types="int32, uint32, int64, uint64",
)
def random_bits(op: TfliteOperator) -> list[Tensor]:
    """The state is a key, a counter that each block of bits advances, and perhaps a stream."""
    state, declared = op.input(0), op.declared_result(1)
    state.type.expect_dtype(u64)
    if state.shape not in ((2,), (3,)) or declared.dtype not in (i32, u32, i64, u64):
        raise ShapeError(f"a state of {state.type} cannot make bits of {declared.type}")
    key, counter = state.slice(0, 0, 1), state.slice(0, 1, 1)
    is_threefry, width = op.code("algorithm", 3) == _THREEFRY, declared.dtype.itemsize // 4
    count = dims.product(declared.shape) * width
    blocks = dims.ceil_divide(count, 2 if is_threefry else 4)
    if is_threefry:
        counters = counter + state.iota(blocks).cast(u64)
        words = _threefry(random.split_words(counters), random.split_words(key))
    else:
        stream = state.slice(0, 2, 1) if state.shape == (3,) else key
        words = random.Generator(counter, key, stream).words(count)
    bits = random.interleave(words, count)
    result = bits.reshape(*declared.shape, *((2,) if width == 2 else ()))
    advanced = state.apply(ops.UpdateSlice((1,)), counter + blocks)
    return [advanced, result.apply(ops.Bitcast(declared.dtype))]


def _threefry(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011)."""
    keys = [*key, key[0].binary("xor", key[1]).binary("xor", _THREEFRY_PARITY)]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation).binary("xor", a)
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return [a, b]
