"""Resizing, one axis at a time: each output position is a weighted sum of a few input ones."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import OnnxOperator, lowers
from ranvier.formats.recipes.elementary import widened
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError, ShapeError
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.types import DType, f32, f64, i32, is_float
from ranvier.ops.tensor import Tensor

_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
# A scale with no more binary places than this gives exact products in float32.
_SIMPLE_DENOMINATOR = 16
# ONNX Runtime takes a position this close to the middle between two pixels for a tie.
_TIE = 1e-6


class _Change(NamedTuple):
    """What happens to one axis. `crop` is the start and the end, as fractions of the input."""

    old: Dim
    new: Dim
    scale: Tensor
    crop: tuple[Tensor, Tensor] | None = None


@lowers("Resize", "Upsample")
def resize(op: OnnxOperator) -> Tensor:
    x, changes = op[0], _changes(op)
    mode = op.choice("mode", "nearest", "linear", "bilinear", "cubic")
    # Exporters write all of these, though each matters in some modes only. Input 1 is the region.
    op.no_effect("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value", 1)
    op.no_effect("keep_aspect_ratio_policy", "nearest_mode")
    # Between convolutions the channels are last, so it saves transposes to leave them there.
    moved = x.rank > 2 and 1 not in changes
    order = [0, *range(2, x.rank), 1] if moved else list(range(x.rank))
    result = x.transpose(*order)
    if mode != "nearest":
        result = widened(result) if is_float(x.dtype) else result.cast(_holding(x.dtype))
    inside = op.constant(True)
    for axis, change in sorted(changes.items(), key=_turn):
        place, sources = order.index(axis), _sources(op, change)
        if not change.crop and not change.scale.is_constant:
            # An axis may turn out to keep its size, as the batch does. Its items must not meet.
            sources = sources.where(change.scale.compare("!=", 1), x.iota(change.new).cast(f32))
        if mode == "nearest" and (repeats := _repeats(op, change)):
            result = result.gather(x.iota(change.new) / repeats, place)
        elif mode == "nearest":
            result = result.gather(_held(_nearest(op, sources, change), change), place)
        else:
            result = _interpolate(op, result, place, sources, change)
        if change.crop:
            within = sources.compare(">=", 0) & sources.compare("<=", change.old - 1)
            inside = inside & _on_axis(within, result, place)
    if inside.rank:
        result = result.where(inside, op.real("extrapolation_value", 0))
    if mode != "nearest" and not is_float(x.dtype):
        result = _whole(result, rounds=op.flag("antialias") or mode == "cubic")
    result = result.cast(x.dtype)
    return result.move_axis(-1, 1) if moved else result


def _turn(item: tuple[int, _Change]) -> int:
    """Inner axes are fetched one element at a time, so they go while the tensor is smallest."""
    axis, change = item
    scale = change.scale.constant
    # A picture of any size that is brought to a fixed one is usually larger.
    shrinks = isinstance(change.new, int) if scale is None else scale < 1
    return axis - MAX_RANK * 2 if shrinks else -axis


def _holding(integers: DType) -> DType:
    return f32 if integers.itemsize == 1 else f64


def _whole(x: Tensor, rounds: bool) -> Tensor:
    """Ready to be truncated, as ONNX Runtime does, yet not from just below a whole number."""
    return x.unary("round_away") if rounds else x * (1 + 4 * float(np.finfo(x.dtype).eps))


def _is_legacy(op: OnnxOperator) -> bool:
    return op.name == "Upsample" or op.opset < 11


def _transform(op: OnnxOperator) -> str:
    if _is_legacy(op):
        return "asymmetric"
    return op.choice("coordinate_transformation_mode", *_TRANSFORMS)


def _changes(op: OnnxOperator) -> dict[int, _Change]:
    x = op[0]
    axes = [x.axis(axis) for axis in op.several("axes", int, range(x.rank))]
    old = [x.shape[axis] for axis in axes]
    given = op.listed("scales", 1 if _is_legacy(op) else 2)
    if given is not None and given.type.size != 0:
        scales = _elements(op, given.cast(f32), len(axes))
        if (unused := op.optional(3)) and unused.type.size != 0:
            raise ModelError("a resize takes scales or sizes, but not both")
        new = [_scaled(extent, scale) for extent, scale in zip(old, scales, strict=True)]
    else:
        new, scales = _fitted(op, old, sizes.read(op[3], 0))
    crops: list[tuple[Tensor, Tensor] | None] = [None] * len(axes)
    if _transform(op) == "tf_crop_and_resize":
        region = _elements(op, op[1].cast(f32), 2 * len(axes))
        crops = list(zip(region[: len(axes)], region[len(axes) :], strict=True))
    changes = dict(zip(axes, map(_Change, old, new, scales, crops), strict=True))
    return {axis: c for axis, c in changes.items() if c.crop or c.scale.constant != 1}


def _elements(op: OnnxOperator, x: Tensor, count: int) -> list[Tensor]:
    if x.shape != (count,):
        op.builder.facts.same_shape(x.shape, (count,), because="each axis needs its numbers")
    return [x.slice(0, i, 1).reshape() for i in range(count)]


def _scaled(extent: Dim, scale: Tensor) -> Dim:
    if scale.constant is not None:
        if not 0 < scale.constant < float("inf"):
            raise ShapeError(f"cannot resize by {scale.constant}")
        top, bottom = float(scale.constant).as_integer_ratio()
        if bottom <= _SIMPLE_DENOMINATOR:
            return extent * top // bottom
    return sizes.read_one(scale * extent)


def _fitted(op: OnnxOperator, old: list[Dim], new: list[Dim]) -> tuple[list[Dim], list[Tensor]]:
    """The new extents and the scales, given the extents that the model asks for."""
    if len(old) != len(new):
        raise ModelError(f"there are {len(new)} sizes for {len(old)} axes")
    one = op.constant(1, f32)

    def ratio(before: Dim, after: Dim) -> Tensor:
        times = 1 if before == after else dims.floor_divide(after, before)
        is_whole = isinstance(times, int) and times * before == after
        return one.like(times) if is_whole else one.like(after) / before

    scales = list(map(ratio, old, new))
    policy = op.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return new, scales
    scale = op.lower_as("Min" if policy == "not_larger" else "Max", *scales)
    return [sizes.read_one((scale * e).unary("round_away")) for e in old], [scale] * len(old)


def _sources(op: OnnxOperator, change: _Change) -> Tensor:
    """For each output position, the float32 position in the input that it shows."""
    scale = change.scale
    places = scale.iota(change.new).cast(f32)
    old, new = scale.like(change.old), scale.like(change.new)
    centred = (places + 0.5) / scale - 0.5
    is_single = new.compare("<=", 1)
    if change.crop:
        start, end = change.crop
        spread = start * (old - 1) + places * (end - start) * (old - 1) / (new - 1)
        return ((start + end) * 0.5 * (old - 1)).where(is_single, spread)
    match _transform(op):
        case "asymmetric":
            return places / scale
        case "align_corners":
            return (places * (old - 1) / (new - 1)).where(~is_single, 0)
        case "pytorch_half_pixel":
            return centred.where(~is_single, 0)
        case "half_pixel_symmetric":
            # ONNX Runtime rounds once here, which decides ties.
            offset = (old / 2 * (1 - new / (scale * old))).cast(f64)
            return (offset + (places.cast(f64) + 0.5) / scale.cast(f64) - 0.5).cast(f32)
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
    return centred


def _repeats(op: OnnxOperator, change: _Change) -> int | None:
    """How many times each element appears, if the resize is no more than that."""
    rounding = op.attribute("nearest_mode", str, "floor" if _is_legacy(op) else "round")
    floors = _transform(op) == "asymmetric" and rounding == "floor"
    rounds = _transform(op) in ("half_pixel", "pytorch_half_pixel") and "round" in rounding
    times = dims.floor_divide(change.new, change.old)
    if not (floors or rounds) or not isinstance(times, int) or change.scale.constant != times:
        return None
    return times


def _nearest(op: OnnxOperator, sources: Tensor, change: _Change) -> Tensor:
    if _is_legacy(op):
        return sources.unary("ceil").where(change.scale.compare("<", 1), sources.unary("floor"))
    below = sources.unary("floor")
    past_middle = sources - below - 0.5
    match op.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
        case "round_prefer_floor":
            return below + past_middle.compare(">", _TIE).cast(f32)
        case "round_prefer_ceil":
            return below + past_middle.compare(">=", -_TIE).cast(f32)
        case "floor":
            return below
    return sources.unary("ceil")


def _held(positions: Tensor, change: _Change) -> Tensor:
    return positions.cast(i32).binary("min", change.old - 1).binary("max", 0)


def _on_axis(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (x.rank - 1 - axis))


def _interpolate(
    op: OnnxOperator, x: Tensor, axis: int, sources: Tensor, change: _Change
) -> Tensor:
    is_cubic = op.attributes["mode"] == "cubic"
    # Against aliasing, the filter widens as the image shrinks.
    sharpness = change.scale.clamp(high=1) if op.flag("antialias") else sources.like(1)
    radius = sizes.read_one(((2 if is_cubic else 1) / sharpness).unary("ceil"))
    # With the taps on a first axis, vectors can lie along the outputs.
    taps = sources.unary("floor") + (x.iota(2 * radius) + (1 - radius)).cast(f32).unsqueeze(1)
    distances = ((taps - sources) * sharpness).unary("abs")
    distances = distances.cast(x.dtype)
    if is_cubic:
        weights = cubic_weights(distances, op.real("cubic_coeff_a", -0.75))
    else:
        weights = (1 - distances).clamp(0)
    if op.flag("exclude_outside"):
        weights = weights.where(taps.compare(">=", 0) & taps.compare("<", change.old), 0)
    if op.flag("exclude_outside") or op.flag("antialias") or x.dtype == f64:
        weights = weights / weights.reduce("add", [0])
    # Zero times an infinity is NaN. So a tap that does not count reads the nearest pixel, which
    # does, with a weight too small to change the sum.
    counts = weights.compare("!=", 0)
    indices = _held(taps.where(counts, sources.unary("round_even")), change)
    weights = weights.where(counts, float(np.finfo(x.dtype).eps) ** 2)
    if radius not in (1, 2):
        terms = x.gather(indices, axis) * _on_axis(weights, x, axis)
        return terms.reduce("add", [axis], keep=False)

    def term(tap: int) -> Tensor:
        index, weight = (each.slice(0, tap, 1).squeeze(0) for each in (indices, weights))
        return x.gather(index, axis) * _on_axis(weight, x, axis)

    return functools.reduce(Tensor.__add__, map(term, range(2 if radius == 1 else 4)))


def cubic_weights(distances: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = (distances * (a + 2) - (a + 3)) * distances * distances + 1
    far = ((distances * a - 5 * a) * distances + 8 * a) * distances - 4 * a
    is_far = distances.compare(">", 1) & distances.compare("<", 2)
    return near.where(distances.compare("<", 1), far.where(is_far, 0))
