"""Normalizations. Each computes narrow floats as float32."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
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
# It asks for sums that are at least as exact as float32, as these always are.
_STASH = ["stash_type"]


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    trailing = x.rank - 1 - parameter.rank
    return parameter.cast(x.dtype).reshape(*parameter.shape, *[1] * trailing)


def _moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    centre = plain_mean(x, axes)
    # Callers subtract the other way round. A difference that both shared would be stored.
    return centre, plain_mean((centre - x) * (centre - x), axes)


@lowers("BatchNormalization", ranks=[at_least(1)], no_effect=["spatial"])
def batch_normalization(op: OnnxOperator) -> list[Tensor]:
    x = widened(op[0])
    scale, bias, centre, variance = (_per_channel(op[i], x) for i in range(1, 5))
    running, momentum = [], op.real("momentum", 0.9)
    if op.flag("training_mode") or (op.opset < 14 and op.wants(1)):
        centre, variance = _moments(x, [0, *range(2, x.rank)])
        for old, new in ((op[3], centre), (op[4], variance)):
            blend = old.cast(x.dtype) * momentum + new.reshape(*old.shape) * (1 - momentum)
            running.append(blend.cast(old.dtype))
    factor = scale / (variance + op.real("epsilon", _EPSILON)).unary("sqrt")
    return [(x * factor + (bias - centre * factor)).cast(op[0].dtype), *running]


@lowers("InstanceNormalization", ranks=[at_least(2)])
@widening
def instance_normalization(op: OnnxOperator, x: Tensor) -> Tensor:
    centre, variance = _moments(x, list(range(2, x.rank)))
    factor = _per_channel(op[1], x) * rsqrt(variance + op.real("epsilon", _EPSILON))
    return (x - centre) * factor + _per_channel(op[2], x)


@lowers("GroupNormalization", ranks=[at_least(2)], no_effect=_STASH)
@widening
def group_normalization(op: OnnxOperator, x: Tensor) -> Tensor:
    groups = op.integer("num_groups")
    op.require(groups >= 1, because=f"there cannot be {groups} groups")
    rows = x.reshape(x.shape[0], groups, dims.product(x.shape[1:]) // groups)
    rows = rows.apply(ops.Normalize(op.real("epsilon", _EPSILON)))
    # Before opset 21 the scale and the bias are per group.
    rows = rows.reshape(*x.shape) if op.opset >= 21 else rows
    return (rows * _per_channel(op[1], rows) + _per_channel(op[2], rows)).reshape(*x.shape)


@lowers("LayerNormalization", no_effect=_STASH)
def layer_normalization(op: OnnxOperator) -> list[Tensor]:
    x, axis, epsilon = widened(op[0]), op.integer("axis", -1), op.real("epsilon", _EPSILON)
    result = merge_from(x, axis).apply(ops.Normalize(epsilon)).reshape(*x.shape)
    result = result * op[1].cast(x.dtype)
    if bias := op.optional(2):
        result = result + bias.cast(x.dtype)
    results = [result.cast(op[0].dtype)]
    if op.wants(1) or op.wants(2):
        centre, variance = _moments(x, list(range(x.axis(axis), x.rank)))
        stashed = op.dtype("stash_type", f32)
        results += centre.cast(stashed), rsqrt(variance + epsilon).cast(stashed)
    return results


@lowers("RMSNormalization", "SimplifiedLayerNormalization", no_effect=_STASH)
def root_mean_square_normalization(op: OnnxOperator) -> Tensor:
    x = widened(op[0])
    normalize = ops.Normalize(op.real("epsilon", _EPSILON), centres=False)
    result = merge_from(x, op.integer("axis", -1)).apply(normalize).reshape(*x.shape)
    return (result * op[1].cast(x.dtype)).cast(op[1].dtype)


@lowers("LpNormalization")
@widening
def lp_normalization(op: OnnxOperator, x: Tensor) -> Tensor:
    axis = op.integer("axis", -1)
    length = norm(x, op.integer("p", 2), lambda terms: terms.reduce("add", [axis]))
    return (x / length).where(length.compare("!=", 0), 0)


@lowers("LRN", ranks=[at_least(2)])
@widening
def local_response_normalization(op: OnnxOperator, x: Tensor) -> Tensor:
    size = op.integer("size")
    op.require(size >= 1, because=f"a window of {size} channels is empty")
    squares = (x * x).reshape(x.shape[0], x.shape[1], dims.product(x.shape[2:]))
    sums = pool(squares, "add", [size], [Slide(before=(size - 1) // 2, after=size // 2)])
    base = sums.reshape(*x.shape) * (op.real("alpha", 1e-4) / size) + op.real("bias", 1)
    return x * base.binary("pow", -op.real("beta", 0.75))
