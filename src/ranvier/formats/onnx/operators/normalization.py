"""Normalizations. Each computes narrow floats as float32."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.onnx.call import Call, lowers
from ranvier.formats.onnx.operators.elementwise import widening
from ranvier.formats.onnx.operators.reductions import merge_from, norm
from ranvier.formats.recipes.elementary import rsqrt, widened
from ranvier.formats.recipes.pooling import pool
from ranvier.formats.recipes.reduction import plain_mean
from ranvier.formats.recipes.volume import Slide
from ranvier.graph import dims
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor

_EPSILON = 1e-5


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    trailing = x.rank - 1 - parameter.rank
    return parameter.cast(x.dtype).reshape(*parameter.shape, *[1] * trailing)


def _moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    centre = plain_mean(x, axes)
    return centre, plain_mean((x - centre) * (x - centre), axes)


@lowers("BatchNormalization")
def batch_normalization(call: Call) -> list[Tensor]:
    x = widened(call[0])
    scale, bias, centre, variance = (_per_channel(call[i], x) for i in range(1, 5))
    running = []
    if call.flag("training_mode") or (call.opset < 14 and call.wants(1)):
        centre, variance = _moments(x, [0, *range(2, x.rank)])
        momentum = call.real("momentum", 0.9)
        for old, new in ((call[3], centre), (call[4], variance)):
            blend = old.cast(x.dtype) * momentum + new.reshape(*old.shape) * (1 - momentum)
            running.append(blend.cast(old.dtype))
    factor = scale / (variance + call.real("epsilon", _EPSILON)).unary("sqrt")
    return [(x * factor + (bias - centre * factor)).cast(call[0].dtype), *running]


@lowers("InstanceNormalization")
@widening
def instance_normalization(call: Call, x: Tensor) -> Tensor:
    centre, variance = _moments(x, list(range(2, x.rank)))
    factor = _per_channel(call[1], x) * rsqrt(variance + call.real("epsilon", _EPSILON))
    return (x - centre) * factor + _per_channel(call[2], x)


@lowers("GroupNormalization")
@widening
def group_normalization(call: Call, x: Tensor) -> Tensor:
    groups = call.integer("num_groups")
    rows = x.reshape(x.shape[0], groups, dims.product(x.shape[1:]) // groups)
    rows = rows.apply(ops.Normalize(call.real("epsilon", _EPSILON)))
    # Before opset 21 the scale and the bias are per group.
    rows = rows.reshape(*x.shape) if call.opset >= 21 else rows
    return (rows * _per_channel(call[1], rows) + _per_channel(call[2], rows)).reshape(*x.shape)


@lowers("LayerNormalization")
def layer_normalization(call: Call) -> list[Tensor]:
    x, axis, epsilon = widened(call[0]), call.integer("axis", -1), call.real("epsilon", _EPSILON)
    result = merge_from(x, axis).apply(ops.Normalize(epsilon)).reshape(*x.shape)
    result = result * call[1].cast(x.dtype)
    if bias := call.optional(2):
        result = result + bias.cast(x.dtype)
    results = [result.cast(call[0].dtype)]
    if call.wants(1) or call.wants(2):
        centre, variance = _moments(x, list(range(x.axis(axis), x.rank)))
        stashed = call.dtype("stash_type", f32)
        results += centre.cast(stashed), rsqrt(variance + epsilon).cast(stashed)
    return results


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def root_mean_square_normalization(call: Call) -> Tensor:
    x = widened(call[0])
    power = plain_mean(x * x, range(x.axis(call.integer("axis", -1)), x.rank))
    result = x * rsqrt(power + call.real("epsilon", _EPSILON))
    return (result * call[1].cast(x.dtype)).cast(call[1].dtype)


@lowers("LpNormalization")
@widening
def lp_normalization(call: Call, x: Tensor) -> Tensor:
    axis = call.integer("axis", -1)
    length = norm(x, call.integer("p", 2), lambda terms: terms.reduce("add", [axis]))
    return (x / length).where(length.compare("!=", 0), 0)


@lowers("LRN")
@widening
def local_response_normalization(call: Call, x: Tensor) -> Tensor:
    size = call.integer("size")
    squares = (x * x).reshape(x.shape[0], x.shape[1], dims.product(x.shape[2:]))
    sums = pool(squares, "add", [size], [Slide(before=(size - 1) // 2, after=size // 2)])
    base = sums.reshape(*x.shape) * (call.real("alpha", 1e-4) / size) + call.real("bias", 1)
    return x * base.binary("pow", -call.real("beta", 0.75))
