"""ONNX Runtime's own operators, which its quantizer and its optimizer write into models."""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.onnx.operators.linear import multiply, multiply_integers
from ranvier.formats.onnx.operators.pools import Pooling
from ranvier.formats.onnx.operators.quantized import (
    along,
    dequantize,
    quantize,
    quantize_dynamically,
)
from ranvier.formats.onnx.operators.reductions import merge_from
from ranvier.formats.onnx.operators.windows import channels_first, channels_last
from ranvier.formats.recipes.elementary import gelu
from ranvier.graph.types import DType, f32, i32
from ranvier.ops.tensor import Tensor

_DOMAIN = "com.microsoft."
# Each with the names of its parameters.
_FUSED_ACTIVATIONS = {
    "Identity": (), "Relu": (), "Sigmoid": (), "Tanh": (), "HardSwish": (), "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max"), "Elu": ("alpha",),
    "Selu": ("alpha", "gamma"), "Softplus": (), "Softsign": (), "ThresholdedRelu": ("alpha",),
}  # fmt: skip


def _names(*names: str) -> list[str]:
    return [_DOMAIN + name for name in names]


def _operand(op: OnnxOperator, position: int, axis: int = -1) -> Tensor:
    """The floats of an operand that is followed by its scale and its zero point."""
    x, zero = op[position], op.optional(position + 2)
    scale = along(op[position + 1], x, axis)
    return dequantize(op, x, scale, along(zero, x, axis) if zero else None)


def _result(op: OnnxOperator, x: Tensor, position: int, dtype: DType) -> Tensor:
    """The floats quantized by the scale at this position and the zero point after it."""
    zero = op.optional(position + 1)
    scale = op[position].reshape()
    return quantize(op, x, scale, zero.reshape() if zero else None, zero.dtype if zero else dtype)


def _plain_name(op: OnnxOperator) -> str:
    return op.name.removeprefix(_DOMAIN + "QLinear")


@lowers(*_names("QLinearAdd", "QLinearMul"))
def quantized_binary(op: OnnxOperator) -> Tensor:
    result = op.lower_as(_plain_name(op), _operand(op, 0), _operand(op, 3))
    return _result(op, result, 6, op[0].dtype)


@lowers(*_names("QLinearAveragePool", "QLinearGlobalAveragePool"))
@lowers(*_names("QLinearLeakyRelu", "QLinearSigmoid"))
def quantized_unary(op: OnnxOperator) -> Tensor:
    x, name, is_moved = _operand(op, 0), _plain_name(op), op.flag("channels_last")
    x = channels_first(x) if is_moved else x
    if name == "AveragePool" and op.flag("count_include_pad"):
        # Unlike AveragePool, it counts even the taps that `ceil_mode` puts past the padding.
        pooling = Pooling.of(op, x)
        result = pooling.pool(x, "add") / math.prod(pooling.window)
    else:
        result = op.lower_as(name, x)
    return _result(op, channels_last(result) if is_moved else result, 3, op[0].dtype)


@lowers(_DOMAIN + "QLinearSoftmax")
def quantized_softmax(op: OnnxOperator) -> Tensor:
    x, axis = _operand(op, 0), op.integer("axis", -1)
    # The attribute, not the model, says which version of Softmax this stands for.
    if op.integer("opset") < 13:
        result = merge_from(x, axis).apply(ops.Softmax()).reshape(*x.shape)
    else:
        result = x.move_axis(axis, -1).apply(ops.Softmax()).move_axis(-1, axis)
    return _result(op, result, 3, op[0].dtype)


@lowers(_DOMAIN + "QLinearConcat")
def quantized_concat(op: OnnxOperator) -> Tensor:
    starts = range(2, op.operand_count, 3)
    parts = [_result(op, _operand(op, start), 0, op[2].dtype) for start in starts]
    return op.lower_as("Concat", *parts)


@lowers(_DOMAIN + "QLinearWhere")
def quantized_where(op: OnnxOperator) -> Tensor:
    a, b = (_result(op, _operand(op, start), 7, op[1].dtype) for start in (1, 4))
    return a.where(op[0], b)


@lowers(_DOMAIN + "QGemm")
def quantized_general_product(op: OnnxOperator) -> Tensor:
    a, b = _operand(op, 0), _operand(op, 3, 0 if op.flag("transB") else 1)
    bias = op.optional(6)
    if bias is not None:
        scale = op[1].reshape() * op.real("alpha", 1) * along(op[4], bias, -1)
        bias = dequantize(op, bias, scale, None)
    result = op.lower_as("Gemm", a, b, bias)
    return _result(op, result, 7, op[0].dtype) if op.optional(7) else result


def dynamic_product(x: Tensor, weights: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Floats times quantized weights, with the floats quantized over their own range."""
    integers, x_scale, x_zero = quantize_dynamically(x)
    return multiply_integers(integers, weights, x_zero, zero).cast(f32) * (x_scale * scale)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + bias if bias else x


@lowers(_DOMAIN + "DynamicQuantizeMatMul")
def dynamically_quantized_product(op: OnnxOperator) -> Tensor:
    return _plus(dynamic_product(op[0], op[1], op[2], op.optional(3)), op.optional(4))


@lowers(_DOMAIN + "MatMulIntegerToFloat")
def integer_product_as_float(op: OnnxOperator) -> Tensor:
    sums = op.lower_as("MatMulInteger", op[0], op[1], op.optional(4), op.optional(5))
    scale = op[2].cast(f32) * op[3].cast(f32)
    return _plus((sums.cast(f32) * scale).cast(op[2].dtype), op.optional(6))


@lowers(_DOMAIN + "FusedMatMul")
def fused_product(op: OnnxOperator) -> Tensor:
    def oriented(x: Tensor, letter: str) -> Tensor:
        x = x.move_axis(0, -2) if op.flag(f"transBatch{letter}") else x
        return x.move_axis(-1, -2) if op.flag(f"trans{letter}") and x.rank > 1 else x

    sums = multiply(oriented(op[0], "A"), oriented(op[1], "B"))
    return (sums * op.real("alpha", 1)).cast(op[0].dtype)


@lowers(*_names("FusedConv", "FusedGemm"))
def fused_layer(op: OnnxOperator) -> Tensor:
    layer = op.lower_as(op.name.removeprefix(_DOMAIN + "Fused"), *op.operands[:3])
    result, name = _plus(layer, op.optional(3)), op.choice("activation", *_FUSED_ACTIVATIONS)
    keys = _FUSED_ACTIVATIONS[name]
    if op.name.endswith("Conv"):
        numbers = op.several("activation_params", float, [])
        op.require(len(numbers) == len(keys), because=f"{name} takes {len(keys)} parameters")
        parameters = dict(zip(keys, numbers, strict=True))
    else:
        parameters = {key: op.real(f"activation_{key}") for key in keys}
    return op.lower_as(name, result, **parameters)


@lowers(_DOMAIN + "EmbedLayerNormalization", no_effect=["mask_index_type", 4])
def embedding(op: OnnxOperator) -> list[Tensor]:
    tokens, mask = op[0], op.optional(7)
    batch, length = tokens.type.expect_rank(2)
    total = op[2].gather(tokens, 0) + op[3].gather(op.optional(8) or tokens.iota(length), 0)
    total = total + op[4].gather(op[1], 0) if op.optional(1) else total
    epsilon = op.real("epsilon", 1e-12)
    result = op.lower_as("LayerNormalization", total, op[5], op[6], epsilon=epsilon)
    kept = mask.compare("==", 1).cast(i32) if mask else tokens.like(0).broadcast_to(batch, 1)
    return [result, kept.reduce("add", [1], keep=False), total]


@lowers(*_names("BiasGelu", "FastGelu"))
def biased_gelu(op: OnnxOperator) -> Tensor:
    return gelu(_plus(op[0], op.optional(1)), approximate="Fast" in op.name)


@lowers(_DOMAIN + "QuickGelu")
def quick_gelu(op: OnnxOperator) -> Tensor:
    return op.lower_as("Swish", op[0], alpha=op.real("alpha", 1.702))


@lowers(*_names("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_normalization(op: OnnxOperator) -> list[Item]:
    epsilon, simplified = op.real("epsilon", 1e-12), "Simplified" in op.name
    total = _plus(op[0] + op[1], op.optional(3 if simplified else 4))
    name = "RMSNormalization" if simplified else "LayerNormalization"
    result = op.lower_as(name, total, op[2], op.optional(3), epsilon=epsilon)
    return [result, None, None, total]
