"""Activations and other functions of one tensor."""

from __future__ import annotations

from collections.abc import Callable

from ranvier.formats.recipes import activations, softmax
from ranvier.formats.recipes.quantization import RELU, RELU1, RELU6, Bounds, Encoding
from ranvier.formats.tflite.operator import FLOAT, NUMBERS, QUANTIZED, TfliteOperator, builtin
from ranvier.ops.elementwise import UnaryFunction
from ranvier.ops.tensor import Tensor

_SIGNED = "float32, int8, int16"
_BOUNDS = {"RELU": RELU, "RELU6": RELU6, "RELU_N1_TO_1": RELU1, "RELU_0_TO_1": Bounds(0.0, 1.0)}
_ENCODED: dict[str, Callable[[Tensor, Encoding], Tensor]] = {
    "ABS": activations.absolute,
    "ELU": activations.elu,
    "EXP": activations.exp,
    "HARD_SWISH": activations.hard_swish,
    "LOG": activations.log,
    "LOGISTIC": activations.logistic,
    "RSQRT": activations.rsqrt,
    "SQRT": activations.sqrt,
    "TANH": activations.tanh,
}
_PLAIN: dict[str, UnaryFunction] = {
    "CEIL": "ceil",
    "COS": "cos",
    "FLOOR": "floor",
    "LOGICAL_NOT": "not",
    "NEG": "neg",
    "ROUND": "round_even",
    "SIGN": "sign",
    "SIN": "sin",
}


@builtin(*_BOUNDS, types=QUANTIZED)
def relu(op: TfliteOperator) -> Tensor:
    return activations.relu(op.input(0), _BOUNDS[op.name], op.output)


@builtin("LEAKY_RELU", options="LeakyRelu", types=QUANTIZED)
def leaky_relu(op: TfliteOperator) -> Tensor:
    return activations.leaky_relu(op.input(0), op.options.alpha, op.output)


@builtin("ELU", "HARD_SWISH", "LOGISTIC", "TANH", types=QUANTIZED)
@builtin("EXP", "LOG", "RSQRT", "SQRT", types=_SIGNED)
@builtin("ABS", types=f"{_SIGNED}, int32")
def on_reals(op: TfliteOperator) -> Tensor:
    return _ENCODED[op.name](op.input(0), op.output)


@builtin("CEIL", "COS", "FLOOR", "ROUND", "SIN", types=FLOAT)
@builtin("NEG", "SIGN", types=NUMBERS)
@builtin("LOGICAL_NOT", types="bool")
def on_stored_numbers(op: TfliteOperator) -> Tensor:
    return op.input(0).unary(_PLAIN[op.name])


@builtin("SQUARE", types=FLOAT)
def square(op: TfliteOperator) -> Tensor:
    return op.input(0) * op.input(0)


@builtin("GELU", options="Gelu", types=QUANTIZED)
def gelu(op: TfliteOperator) -> Tensor:
    return activations.gelu(op.input(0), op.output, approximate=op.options.approximate)


@builtin("SOFTMAX", options="Softmax", types=QUANTIZED)
def probabilities(op: TfliteOperator) -> Tensor:
    return softmax.softmax(op.input(0), op.output, op.options.beta)


@builtin("LOG_SOFTMAX", types="float32, int8, uint8")
def log_probabilities(op: TfliteOperator) -> Tensor:
    return softmax.log_softmax(op.input(0), op.output)
