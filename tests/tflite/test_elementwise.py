"""Elementwise operators against LiteRT. A quantized function of one tensor sees every value."""

from dataclasses import replace

import numpy as np

from ranvier.graph.types import f16, f32, f64, i8, i16, i32, i64, u8, u16, u32
from tests.support.tflite_models import Spec
from tests.tflite.cases import (
    PLAIN_KERNELS,
    QUANTIZED,
    RELU,
    RELU1,
    RELU6,
    Operand,
    c64,
    case,
    each,
    every_value,
    fixed,
    given,
    plain,
    stored,
    x,
)

BOOL = Spec(dtype=bool)
RELUS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
RELATIONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def unit_range(dtype, low):
    """The quantization that an operator with results from `low` to 1 must have."""
    if dtype == i16:
        return Spec((), dtype, 2**-15)
    return Spec((), dtype, (1 - low) / 256, np.iinfo(dtype).min + (128 if low else 0))


def float_functions():
    for name in (*RELUS, "ABS", "COS", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LOGISTIC", "NEG"):
        yield case(name, x(3, 37, span=(-8, 8)))
    for name in ("SIGN", "SIN", "SQUARE", "TANH"):
        yield case(name, x(3, 37))
    for name in ("LOG", "RSQRT", "SQRT"):
        yield case(name, x(3, 37, span=(0.01, 9)))
    for name in ("CEIL", "ELU", "ROUND"):
        yield case(name, given(np.arange(-9, 9) / 4, f32), resolver=PLAIN_KERNELS)
    yield case("GELU", x(41), approximate=True)
    yield case("LEAKY_RELU", x(41), alpha=1.5)
    yield case("FAKE_QUANT", x(200), min=-1.3, max=2.9, numBits=5)
    for name in ("ABS", "NEG", "SIGN"):
        yield case(name, x(19, dtype=i32))
    yield case("LOGICAL_NOT", x(19, dtype=bool))


def quantized_functions():
    for dtype in QUANTIZED:
        values, out = every_value(dtype, 7.137, offset=-9), stored(dtype, 5.291, offset=20)
        for name in RELUS[: 2 if dtype == i16 else 4]:
            yield case(name, values, out=out)
        yield case("RELU", values)
        yield case("LEAKY_RELU", values, out=out, alpha=0.2)
        yield case("LEAKY_RELU", values, out=out, alpha=-1.3)
        yield case("LOGISTIC", values, out=unit_range(dtype, 0))
        yield case("TANH", values, out=unit_range(dtype, -1))
        yield case("GELU", values, out=out)
        yield case("GELU", values, out=out, approximate=True)
    # With these scales, an entry of the table depends on the last bit of a float32 step.
    for approximate, reach, result_reach in (
        (False, 5.8202944055, 4.4021065334),
        (False, 3.5136175086, 3.2645882522),
        (True, 1.9302380379, 0.7362889661),
        (True, 3.4673996958, 3.5368975850),
    ):
        out = stored(i16, result_reach)
        yield case("GELU", every_value(i16, reach), out=out, approximate=approximate)
    for dtype in (i8, u8):
        for reach in (0.7, 3.0, 40.0):
            out = stored(dtype, reach * 0.6, offset=-70)
            yield case("HARD_SWISH", every_value(dtype, reach, offset=11), out=out)
    for dtype in (i8, i16):
        values, out = every_value(dtype, 3.137, offset=-30), stored(dtype, 5.291, offset=-7)
        for name in ("ABS", "EXP", "LOG"):
            yield case(name, values, out=out)
        for name in ("SQRT", "RSQRT"):
            positive = every_value(dtype, 3.0, offset=-128, least=-128 if dtype == i8 else 0)
            yield case(name, positive, out=out)
    for scale in (2**-12, 2**-11, 2**-9):
        values = replace(every_value(i16), spec=Spec((1 << 16,), i16, scale))
        yield case("LOGISTIC", values, out=unit_range(i16, 0))
        yield case("TANH", values, out=unit_range(i16, -1))
    yield case("ELU", every_value(i8), out=stored(i8, 3.0, offset=-60), resolver=PLAIN_KERNELS)


def softmaxes():
    yield case("SOFTMAX", x(2, 3, 11), beta=0.7)
    yield case("LOG_SOFTMAX", x(5, 11))
    for dtype in QUANTIZED:
        for reach, beta in ((2.0, 1.0), (9.0, 0.6), (70.0, 1.0)):
            operand = x(40, 23, dtype=dtype, reach=reach, offset=5)
            yield case("SOFTMAX", operand, out=unit_range(dtype, 0), beta=beta)
    yield case("SOFTMAX", x(40, 7, dtype=i8), out=Spec((), i16, 2**-16, -32768), beta=1.0)
    for dtype in (i8, u8):
        for reach in (2.0, 9.0, 70.0):
            out = Spec((), dtype, 1 / 16, np.iinfo(dtype).max)
            yield case("LOG_SOFTMAX", x(90, 23, dtype=dtype, reach=reach), out=out)


def arithmetic():
    for name in ("ADD", "SUB", "MUL"):
        for dtype in (f32, i32, i64, *QUANTIZED):
            a, b = x(2, 1, 61, dtype=dtype, offset=3), x(17, 61, dtype=dtype, reach=1.7, offset=-8)
            yield case(name, a, b, out=stored(dtype, 5.0, offset=-20))
        for dtype, activation in (
            (f32, RELU1),
            (i32, RELU6),
            (i8, RELU),
            (u8, RELU6),
            (i16, RELU1),
        ):
            a, b = x(999, dtype=dtype), fixed(x(999, dtype=dtype, reach=6.0, offset=40))
            yield case(name, a, b, out=stored(dtype, 7.0), fusedActivationFunction=activation)
    for name in ("ADD", "MUL"):
        yield case(name, *[plain(30, dtype=i16, span=(-99, 99))] * 2)
    for name in ("ADD", "SUB"):
        fine, coarse = (Operand(Spec((999,), i16, scale)) for scale in (2**-13, 2**-12))
        yield case(name, coarse, fine)
        yield case(name, coarse, fine, potScaleInt16=False)
    # Only many 16-bit results show the last bits of a multiplier.
    a, b = x(50_000, dtype=i16, reach=3.137), x(50_000, dtype=i16, reach=1.713, span=(9999, 32767))
    yield case("MUL", a, b, out=stored(i16, 5.291))
    yield case("DIV", replace(a, span=b.span), b, out=stored(i16, 5.291))
    yield case("PRELU", a, x(50_000, dtype=i8, reach=0.713), out=stored(i16, 5.291))
    yield case("SOFTMAX", x(5000, 9, dtype=i16, reach=3.137), out=unit_range(i16, 0), beta=0.7)
    fraction = Operand(Spec((999,), i16, 2**-15))
    yield case("MUL", fraction, fraction, out=Spec((), i8, 2**-7))
    yield case("MUL", x(3, 5, dtype=c64), x(5, dtype=c64))
    for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        for dtype in (f32, i32):
            yield case(name, x(9, 4, dtype=dtype), given([3, -7, 1, -2], dtype))
    for dtype in QUANTIZED:
        divisor = x(700, dtype=dtype, reach=2.0, span=(-128, -1) if dtype == i8 else (1, 127))
        # For a quotient far below one step, LiteRT shifts by more than 31 bits and gives noise.
        dividend = x(700, dtype=dtype, offset=-9, span=(9999, 32767) if dtype == i16 else (30, 100))
        yield case("DIV", dividend, divisor, out=stored(dtype, 30.0, offset=4))
    for dtype in (f32, i32, i8):
        a, b = x(9, 70, dtype=dtype, offset=-5), x(70, dtype=dtype, reach=2.3)
        yield case("SQUARED_DIFFERENCE", a, b, out=stored(dtype, 15.0, offset=-128))
    for dtype in (f32, *QUANTIZED):
        alpha = fixed(x(1, 1, 19, dtype=i8 if dtype == i16 else dtype, reach=0.9, offset=0))
        yield case("PRELU", x(2, 3, 5, 19, dtype=dtype, offset=7), alpha, out=stored(dtype, 3.0))
    for name in ("MAXIMUM", "MINIMUM", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"):
        for dtype in (f32, i8, i64):
            yield case(name, x(4, 9, dtype=dtype), x(4, 9, dtype=dtype))
    for name in ("STABLEHLO_ADD", "STABLEHLO_MULTIPLY"):
        for dtype in (f16, f64, i32):
            yield case(name, x(4, 9, dtype=dtype), x(4, 9, dtype=dtype))
    yield case("POW", x(3, 9, span=(0.1, 3)), x(9))
    yield case("POW", x(3, 9, dtype=i32, span=(-5, 5)), x(9, dtype=i32, span=(0, 6)))
    yield case("ATAN2", x(30), x(30))
    yield case("ADD_N", x(3, 5), x(3, 5), x(3, 5))


def logic():
    for name in RELATIONS:
        yield case(name, x(4, 9, dtype=i32, span=(0, 3)), x(9, dtype=i32, span=(0, 3)), out=BOOL)
        a, b = x(40, 1, dtype=i8, reach=0.2), x(50, dtype=i8, reach=0.3, offset=9)
        yield case(name, a, b, out=BOOL)
        # Neighbouring steps are much closer than 1/256.
        near = x(99, dtype=i16, span=(-3, 3))
        yield case(name, near, near, out=BOOL)
    yield case("LESS", x(4, 9), x(), out=BOOL)
    yield case("EQUAL", x(9, dtype=bool), x(9, dtype=bool), out=BOOL)
    for name in ("LOGICAL_AND", "LOGICAL_OR"):
        yield case(name, x(4, 9, dtype=bool), x(9, dtype=bool))
    for dtype in (i8, u16, u32):
        yield case("BITWISE_XOR", plain(4, 9, dtype=dtype), plain(9, dtype=dtype))
        yield case("RIGHT_SHIFT", plain(99, dtype=dtype), plain(99, dtype=dtype, span=(0, 40)))
    a, b = x(30, dtype=i32), x(30, dtype=i32, span=(0, 9))
    for name in ("STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT"):
        yield case(name, a, b, resolver=PLAIN_KERNELS)
    a, b = plain(99, dtype=i8), plain(99, dtype=i8, span=(0, 20))
    yield case("STABLEHLO_SHIFT_LEFT", a, b, resolver=PLAIN_KERNELS)
    yield case("SELECT", x(4, dtype=bool), x(4, 4), x(4, 4), out=Spec())
    yield case("SELECT", x(4, 3, dtype=bool), x(4, 3), x(4, 3), out=Spec())
    yield case("SELECT_V2", x(4, dtype=bool), x(4, 1, dtype=i8), x(dtype=i8), out=stored(i8))


def conversions():
    for dtype in QUANTIZED:
        halves = given(np.arange(-600, 600) / 8, f32)
        yield case("QUANTIZE", halves, out=Spec((), dtype, 0.25, 0 if dtype == i16 else 9))
        yield case("QUANTIZE", x(999), out=stored(dtype, 3.0, offset=-3))
        yield case("DEQUANTIZE", every_value(dtype, offset=5), out=Spec())
    for source, target in ((i8, i8), (i8, u8), (u8, i8), (i8, i16), (i16, i8), (i16, i16)):
        yield case("QUANTIZE", every_value(source, offset=7), out=stored(target, 3.3, offset=-2))
    for source, target in ((i8, u8), (u8, i8)):
        yield case("QUANTIZE", every_value(source, offset=7), out=stored(target, offset=7))
    yield case("QUANTIZE", every_value(i16), out=Spec((), i32, 3e-5))
    channels = Spec((2, 3, 4), i8, [0.1, 0.02, 0.3], [1, -5, 9], axis=1)
    yield case("QUANTIZE", x(2, 3, 4), out=channels)
    yield case("DEQUANTIZE", Operand(channels), out=Spec())
    yield case("DEQUANTIZE", x(9, dtype=f16), out=Spec())
    for type, span in (("INT4", (-8, 7)), ("INT2", (-2, 1))):
        packed = fixed(Operand(Spec((3, 5), i8, 0.3, 1, type=type), span))
        yield case("DEQUANTIZE", packed, out=Spec())
    pairs = (f32, i32), (i32, f32), (i64, u8), (f32, bool), (bool, f32), (u8, i16), (f32, f16)
    for source, target in (*pairs, (f64, i64), (f32, c64), (c64, f32), (i32, u32)):
        yield case("CAST", plain(19, dtype=source), out=Spec((), target))
    for target in (u8, i8, i16, i32):
        yield case("CAST", given([-3e9, -300.7, -1.5, 0.9, 200.5, 7e4, 3e9]), out=Spec((), target))
    yield case("BITCAST", x(3, 5), out=Spec((), u32))
    yield case("BITCAST", x(3, 5, dtype=i32), out=Spec((), u8))
    yield case("BITCAST", plain(3, 2, dtype=i16), out=Spec((), u32))


CASES = [
    *float_functions(),
    *quantized_functions(),
    *softmaxes(),
    *arithmetic(),
    *logic(),
    *conversions(),
]


@each(CASES)
def test_matches_litert(case, devices):
    case.check(devices)
