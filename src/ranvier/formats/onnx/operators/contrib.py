"""ONNX Runtime's own operators, which its quantizer and its optimizer write into models."""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.formats.onnx.call import Call, Item, lowers
from ranvier.formats.onnx.operators.elementwise import widening
from ranvier.formats.onnx.operators.linear import multiply, multiply_integers
from ranvier.formats.onnx.operators.pools import Pooling
from ranvier.formats.onnx.operators.quantized import (
    along,
    dequantize,
    quantize,
    quantize_dynamically,
)
from ranvier.formats.onnx.operators.reductions import merge_from
from ranvier.formats.onnx.operators.slicing import pieces
from ranvier.formats.onnx.operators.windows import channels_first, channels_last
from ranvier.formats.recipes.elementary import gelu, rsqrt, widened
from ranvier.graph.dims import Dim
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import DType, f32, i32, u8
from ranvier.ops.tensor import Tensor

_DOMAIN = "com.microsoft."
# Each with the names of its parameters.
_FUSED_ACTIVATIONS = {
    "Identity": (), "Relu": (), "Sigmoid": (), "Tanh": (), "HardSwish": (), "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max"),
}  # fmt: skip


def _names(*names: str) -> list[str]:
    return [_DOMAIN + name for name in names]


def _operand(call: Call, position: int, axis: int = -1) -> Tensor:
    """The floats of an operand that is followed by its scale and its zero point."""
    x, zero = call[position], call.optional(position + 2)
    scale = along(call[position + 1], x, axis)
    return dequantize(call, x, scale, along(zero, x, axis) if zero else None)


def _result(call: Call, x: Tensor, position: int, dtype: DType) -> Tensor:
    """The floats quantized by the scale at this position and the zero point after it."""
    zero = call.optional(position + 1)
    scale = call[position].reshape()
    return quantize(call, x, scale, zero.reshape() if zero else None, zero.dtype if zero else dtype)


def _plain_name(call: Call) -> str:
    return call.name.removeprefix(_DOMAIN + "QLinear")


@lowers(*_names("QLinearAdd", "QLinearMul"))
def quantized_binary(call: Call) -> Tensor:
    result = call.lower_as(_plain_name(call), _operand(call, 0), _operand(call, 3))
    return _result(call, result, 6, call[0].dtype)


@lowers(*_names("QLinearAveragePool", "QLinearGlobalAveragePool"))
@lowers(*_names("QLinearLeakyRelu", "QLinearSigmoid"))
def quantized_unary(call: Call) -> Tensor:
    x, name, is_moved = _operand(call, 0), _plain_name(call), call.flag("channels_last")
    x = channels_first(x) if is_moved else x
    if name == "AveragePool" and call.flag("count_include_pad"):
        # Unlike AveragePool, it counts even the taps that `ceil_mode` puts past the padding.
        pooling = Pooling.of(call, x)
        result = pooling.pool(x, "add") / math.prod(pooling.window)
    else:
        result = call.lower_as(name, x)
    return _result(call, channels_last(result) if is_moved else result, 3, call[0].dtype)


@lowers(_DOMAIN + "QLinearSoftmax")
def quantized_softmax(call: Call) -> Tensor:
    x, axis = _operand(call, 0), call.integer("axis", -1)
    # The attribute, not the model, says which version of Softmax this stands for.
    if call.integer("opset") < 13:
        result = merge_from(x, axis).apply(ops.Softmax()).reshape(*x.shape)
    else:
        result = x.move_axis(axis, -1).apply(ops.Softmax()).move_axis(-1, axis)
    return _result(call, result, 3, call[0].dtype)


@lowers(_DOMAIN + "QLinearConcat")
def quantized_concat(call: Call) -> Tensor:
    starts = range(2, len(call.operands), 3)
    parts = [_result(call, _operand(call, start), 0, call[2].dtype) for start in starts]
    return call.lower_as("Concat", *parts)


@lowers(_DOMAIN + "QLinearWhere")
def quantized_where(call: Call) -> Tensor:
    a, b = (_result(call, _operand(call, start), 7, call[1].dtype) for start in (1, 4))
    return a.where(call[0], b)


@lowers(_DOMAIN + "QGemm")
def quantized_general_product(call: Call) -> Tensor:
    a, b = _operand(call, 0), _operand(call, 3, 0 if call.flag("transB") else 1)
    bias = call.optional(6)
    if bias is not None:
        scale = call[1].reshape() * call.real("alpha", 1) * along(call[4], bias, -1)
        bias = dequantize(call, bias, scale, None)
    result = call.lower_as("Gemm", a, b, bias)
    return _result(call, result, 7, call[0].dtype) if call.optional(7) else result


def dynamic_product(x: Tensor, weights: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Floats times quantized weights, with the floats quantized over their own range."""
    integers, x_scale, x_zero = quantize_dynamically(x)
    return multiply_integers(integers, weights, x_zero, zero).cast(f32) * (x_scale * scale)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + bias if bias else x


@lowers(_DOMAIN + "DynamicQuantizeMatMul")
def dynamically_quantized_product(call: Call) -> Tensor:
    return _plus(dynamic_product(call[0], call[1], call[2], call.optional(3)), call.optional(4))


@lowers(_DOMAIN + "MatMulIntegerToFloat")
def integer_product_as_float(call: Call) -> Tensor:
    sums = call.lower_as("MatMulInteger", call[0], call[1], call.optional(4), call.optional(5))
    scale = call[2].cast(f32) * call[3].cast(f32)
    return _plus((sums.cast(f32) * scale).cast(call[2].dtype), call.optional(6))


@lowers(_DOMAIN + "MatMulNBits")
def block_quantized_product(call: Call) -> Tensor:
    x, bits, zero = call[0], call.integer("bits", 4), call.optional(3)
    depth, columns, block = call.integer("K"), call.integer("N"), call.integer("block_size")
    if bits not in (2, 4, 8) or call.optional(4):
        raise UnsupportedError("MatMulNBits must have 2, 4 or 8 bits, and no group indices")

    def fields(packed: Tensor) -> Tensor:
        shifts = x.iota(8 // bits) * bits
        spread = (packed.reshape(columns, -1, 1).cast(i32) >> shifts) & (1 << bits) - 1
        return spread.reshape(columns, -1).cast(f32)

    scales = call[2].reshape(columns, -1, 1).cast(f32)
    centres = scales.like(1 << bits - 1)
    if zero is not None:
        centres = fields(zero) if zero.dtype == u8 else zero.reshape(columns, -1).cast(f32)
        centres = centres.slice(1, 0, scales.shape[1]).unsqueeze(2)
    weights = (fields(call[1]).reshape(columns, -1, block) - centres) * scales
    weights = weights.reshape(columns, -1).slice(1, 0, depth).transpose(1, 0).cast(x.dtype)
    return _plus(multiply(x, weights).cast(x.dtype), call.optional(5))


@lowers(_DOMAIN + "FusedMatMul")
def fused_product(call: Call) -> Tensor:
    def oriented(x: Tensor, letter: str) -> Tensor:
        x = x.move_axis(0, -2) if call.flag(f"transBatch{letter}") else x
        return x.move_axis(-1, -2) if call.flag(f"trans{letter}") and x.rank > 1 else x

    sums = multiply(oriented(call[0], "A"), oriented(call[1], "B"))
    return (sums * call.real("alpha", 1)).cast(call[0].dtype)


@lowers(*_names("FusedConv", "FusedGemm"))
def fused_layer(call: Call) -> Tensor:
    layer = call.lower_as(call.name.removeprefix(_DOMAIN + "Fused"), *call.operands[:3])
    result, name = _plus(layer, call.optional(3)), call.choice("activation", *_FUSED_ACTIVATIONS)
    keys = _FUSED_ACTIVATIONS[name]
    if call.name.endswith("Conv"):
        parameters = dict(zip(keys, call.several("activation_params", float, []), strict=True))
    else:
        parameters = {key: call.real(f"activation_{key}") for key in keys}
    return call.lower_as(name, result, **parameters)


@lowers(_DOMAIN + "EmbedLayerNormalization")
def embedding(call: Call) -> list[Tensor]:
    tokens, mask = call[0], call.optional(7)
    batch, length = tokens.type.expect_rank(2)
    total = call[2].gather(tokens, 0) + call[3].gather(call.optional(8) or tokens.iota(length), 0)
    total = total + call[4].gather(call[1], 0) if call.optional(1) else total
    epsilon = call.real("epsilon", 1e-12)
    result = call.lower_as("LayerNormalization", total, call[5], call[6], epsilon=epsilon)
    kept = mask.compare("==", 1).cast(i32) if mask else tokens.like(0).broadcast_to(batch, 1)
    return [result, kept.reduce("add", [1], keep=False), total]


@lowers(_DOMAIN + "Attention")
@widening
def self_attention(call: Call, x: Tensor) -> Tensor:
    if call.optional(4) or call.flag("unidirectional") or call.flag("do_rotary"):
        raise UnsupportedError(
            "com.microsoft.Attention is supported only as an encoder's",
            remedy="use the model as it was before ONNX Runtime optimized it",
        )
    (batch, length, _), heads = x.type.expect_rank(3), call.integer("num_heads")
    widths: list[Dim] = [*call.several("qkv_hidden_sizes", int, [])] or [call[1].shape[1] // 3] * 3
    projected = _plus(multiply(x, widened(call[1])), widened(call[2]) if call.optional(2) else None)
    query, key, value = (
        part.reshape(batch, length, heads, part.shape[2] // heads).move_axis(2, 1)
        for part in pieces(projected, 2, widths)
    )
    scale = call.real("scale", 0) or rsqrt(x.like(query.shape[3]))
    scores = multiply(query, key.move_axis(2, 3)) * scale
    if mask := call.optional(3):
        penalty = x.like(call.real("mask_filter_value", -10000))
        scores = scores + penalty.where(_hidden_keys(mask, batch, length), 0)
    scores = scores + widened(call[5]) if call.optional(5) else scores
    context = multiply(scores.apply(ops.Softmax()), value)
    return context.move_axis(1, 2).reshape(batch, length, widths[2])


def _hidden_keys(mask: Tensor, batch: Dim, length: Dim) -> Tensor:
    """The mask is each item's length, or has a flag for each key, or for each query and key."""
    if mask.rank == 1:
        return mask.iota(length).compare(">=", mask.reshape(batch, 1, 1, 1))
    return (mask.unsqueeze(1) if mask.rank == 2 else mask).unsqueeze(1).compare("<=", 0)


@lowers(*_names("BiasGelu", "FastGelu"))
def biased_gelu(call: Call) -> Tensor:
    return gelu(_plus(call[0], call.optional(1)), approximate="Fast" in call.name)


@lowers(_DOMAIN + "QuickGelu")
def quick_gelu(call: Call) -> Tensor:
    return call.lower_as("Swish", call[0], alpha=call.real("alpha", 1.702))


@lowers(*_names("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_normalization(call: Call) -> list[Item]:
    epsilon, simplified = call.real("epsilon", 1e-12), "Simplified" in call.name
    total = _plus(call[0] + call[1], call.optional(3 if simplified else 4))
    name = "RMSNormalization" if simplified else "LayerNormalization"
    result = call.lower_as(name, total, call[2], call.optional(3), epsilon=epsilon)
    return [result, None, None, total]
