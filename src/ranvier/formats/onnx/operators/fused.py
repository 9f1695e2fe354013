"""What ONNX Runtime's tools write into T5, diffusion, hybrid and quantized models."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
from ranvier.formats.onnx.operators.quantized import dequantize
from ranvier.formats.onnx.operators.windows import channels_first, channels_last
from ranvier.formats.recipes.elementary import gelu, widened
from ranvier.formats.recipes.packed import unpack
from ranvier.graph import dims
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import Array, f32, i32
from ranvier.ops.tensor import Tensor

_DOMAIN = "com.microsoft."
_LONGEST_DISTANCE = 1 << 20
# The values of bitsandbytes' sixteen codes: as a 4-bit float, and as quantiles of a normal curve.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip
_CODE_VALUES = np.concatenate([_FP4, -_FP4]), np.array(_NF4)


@lowers(_DOMAIN + "QEmbedLayerNormalization")
def quantized_embedding(op: OnnxOperator) -> list[Tensor]:
    """Inputs 2 to 6 are the three tables, a scale and a bias. Only rows in use become floats."""

    def real(position: int, rows: Tensor | None = None) -> Tensor:
        stored = op[position].gather(rows, 0) if rows else op[position]
        return dequantize(op, stored, op[position + 6].reshape(), op[position + 11].reshape())

    tokens, mask = op[0], op.optional(7)
    batch, length = tokens.type.expect_rank(2)
    total = real(2, tokens) + real(3, tokens.iota(length))
    total = total + real(4, op[1]) if op.optional(1) else total
    epsilon = op.real("epsilon", 1e-12)
    result = op.lower_as("LayerNormalization", total, real(5), real(6), epsilon=epsilon)
    kept = mask.compare("==", 1).cast(i32) if mask else tokens.like(0).broadcast_to(batch, 1)
    return [result, kept.reduce("add", [1], keep=False)]


@lowers(_DOMAIN + "RelativePositionBias", ranks=[2])
def relative_position_bias(op: OnnxOperator) -> Tensor:
    """T5's bias of (1, heads, queries, keys). The table is stored by columns."""
    (buckets, heads), is_two_sided = op[0].shape, op.flag("is_bidirectional")
    (queries,), (keys,) = (op.builder.read_sizes(op[i].value, 0) for i in (1, 2))
    longest = op.integer("max_distance")
    per_side = buckets // (1 + is_two_sided) if isinstance(buckets, int) else 0
    because = f"{buckets} buckets cannot cover a distance of {longest}"
    op.require(0 < per_side // 2 < longest <= _LONGEST_DISTANCE, because=because)
    offsets = op[0].iota(keys) - op[0].iota(queries).unsqueeze(1)
    distances = offsets.unary("abs").clamp(0, longest)
    chosen = op.constant(_buckets(per_side, longest)).gather(distances, 0)
    if is_two_sided:
        chosen = (chosen + per_side).where(offsets.compare(">", 0), chosen)
    return op[0].reshape(heads, buckets).gather(chosen, 1).unsqueeze(0)


def _buckets(count: int, longest: int) -> Array:
    """For each distance up to the longest. Half have one each, and the rest widen by a factor."""
    exact, distances = count // 2, np.arange(longest + 1)
    ratios = np.maximum(distances, exact).astype(f32) / exact
    wide = exact + (np.log(ratios) / np.float32(np.log(longest / exact)) * (count - exact))
    return np.where(distances < exact, distances, np.minimum(wide, count - 1)).astype(i32)


@lowers(_DOMAIN + "GroupNorm", _DOMAIN + "SkipGroupNorm", ranks=[4, 1, 1])
def group_normalization(op: OnnxOperator) -> list[Tensor]:
    is_last, groups = op.flag("channels_last", True), op.integer("groups")
    op.require(groups >= 1, because=f"there cannot be {groups} groups")
    total = op[0]
    for addend in filter(None, (op.optional(3), op.optional(4))):
        spread = addend.unsqueeze(-2).unsqueeze(-2) if addend.rank < 4 else addend
        total = total + (spread if is_last or addend.rank == 4 else spread.move_axis(-1, -3))
    x = widened(channels_first(total) if is_last else total)
    rows = x.reshape(x.shape[0], groups, dims.product(x.shape[1:]) // groups)
    normal = channels_last(rows.apply(ops.Normalize(op.real("epsilon", 1e-5))).reshape(*x.shape))
    result = normal * op[1].cast(x.dtype) + op[2].cast(x.dtype)
    result = op.lower_as("Swish", result) if op.flag("activation") else result
    return [(result if is_last else channels_first(result)).cast(total.dtype), total]


@lowers(_DOMAIN + "BiasSplitGelu", ranks=[at_least(1)])
def gated_gelu(op: OnnxOperator) -> Tensor:
    x = op[0] + op[1]
    half = x.shape[-1] // 2
    op.builder.facts.equal(2 * half, x.shape[-1], because="the features must split into halves")
    return x.slice(-1, 0, half) * gelu(x.slice(-1, half, half), approximate=False)


@lowers(_DOMAIN + "BiasAdd")
def biased_sum(op: OnnxOperator) -> Tensor:
    return op[0] + op[1] + op[2]


@lowers(_DOMAIN + "GemmFastGelu")
def product_with_gelu(op: OnnxOperator) -> Tensor:
    return op.lower_as(_DOMAIN + "FastGelu", op.lower_as("MatMul", op[0], op[1]), op.optional(2))


@lowers(_DOMAIN + "TransposeMatMul")
def transposed_product(op: OnnxOperator) -> Tensor:
    return op.lower_as(_DOMAIN + "FusedMatMul", op[0], op[1])


@lowers(_DOMAIN + "MatMulBnb4", ranks=[at_least(1)], no_effect=["training_mode"])
def product_with_coded_weights(op: OnnxOperator) -> Tensor:
    """The codes are not evenly spaced, so the weights become floats. Blocks run on across rows."""
    depth, columns, block, kind = map(op.integer, ("K", "N", "block_size", "quant_type"))
    op.require(block >= 1, kind in (0, 1), because="blocks must hold FP4 or NF4 codes")
    # The high half of a byte comes first.
    codes = unpack(op[1].reshape(-1, 1), 4).flip(1).reshape(-1).slice(0, 0, depth * columns)
    blocks = -(-depth * columns // block)
    values = op.constant(_CODE_VALUES[kind], f32).gather(codes, 0)
    whole = values.pad([(0, blocks * block - depth * columns)]).reshape(blocks, block)
    scaled = (whole * op[2].cast(f32).reshape(blocks, 1)).reshape(-1).slice(0, 0, depth * columns)
    weights = scaled.reshape(columns, depth).cast(op[0].dtype)
    return op.lower_as(
        "MatMul", op[0], weights.transpose(1, 0) if op.flag("transB", True) else weights
    )


@lowers(_DOMAIN + "CausalConvWithState", ranks=[3, 3])
def causal_convolution(op: OnnxOperator) -> list[Tensor]:
    """A depthwise convolution along time, whose state is the inputs that it has yet to finish."""
    if op.integer("ndim", 1) != 1 or op.integer("state_window", 0) or op.flag("channels_last"):
        raise UnsupportedError("only a state of (batch, channels, time) is supported")
    (batch, channels, length), dilation = op[0].shape, op.integer("dilation", 1)
    kept = (op[1].shape[2] - 1) * dilation
    past = op.optional(3) or op[0].like(0).broadcast_to(batch, channels, kept)
    op.builder.facts.equal(past.type.expect_axis(2), kept, because="the state must fill the kernel")
    joined = past.concat([op[0]], 2)
    layout = {"group": op[1].shape[0], "dilations": [dilation]}
    result = op.lower_as("Conv", joined, op[1], op.optional(2), **layout)
    if op.choice("activation", "none", "silu", "swish") != "none":
        result = op.lower_as("Swish", result)
    return [result, joined.slice(2, length, kept)]
