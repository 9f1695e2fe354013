"""Convolutions, matrix products, pools, resizing and reductions against LiteRT."""

import itertools

import numpy as np
import pytest

import ranvier
from ranvier.graph.types import f32, f64, i8, i16, i32, i64, u8
from tests.support.tflite_models import DEVICES, Spec, run_litert, run_ranvier, schema
from tests.tflite.cases import (
    PLAIN_KERNELS,
    QUANTIZED,
    RELU,
    RELU6,
    SAME,
    VALID,
    Operand,
    case,
    each,
    fixed,
    given,
    plain,
    stored,
    x,
)

# The types of the activations and of the weights.
SCHEMES = {
    "float": (f32, f32),
    "uint8": (u8, u8),
    "int8": (i8, i8),
    "int16": (i16, i8),
    "int4": (i8, "INT4"),
    "hybrid": (f32, i8),
    "hybrid4": (f32, "INT4"),
}


def parameters(scheme, shape, axis=0, per_channel=True, bias_type=None):
    """Weights and a bias, for an input made by `x` with its default reach."""
    dtype, kind = SCHEMES[scheme]
    outputs = shape[axis]
    if kind == f32:
        return fixed(x(*shape, span=(-0.3, 0.3))), fixed(x(outputs))
    scales = np.linspace(0.001, 0.003, outputs if per_channel and kind != u8 else 1, dtype=f32)
    if kind == "INT4":
        scales *= 16
        weights = Operand(Spec(shape, i8, scales, axis=axis, type=kind), (-7, 7))
    else:
        span = (-127, 127) if kind == i8 else None
        weights = Operand(Spec(shape, kind, scales, 120 if kind == u8 else 0, axis), span)
    if dtype == f32:
        return fixed(weights), fixed(x(outputs))
    bias_type = bias_type or (i64 if dtype == i16 else i32)
    bias = Spec((outputs,), bias_type, scales * f32.type(stored(dtype).scale))
    return fixed(weights), fixed(Operand(bias, (-9999, 9999)))


def image(scheme, *shape):
    return x(*shape, dtype=SCHEMES[scheme][0], offset=-11)


def result(scheme):
    return stored(SCHEMES[scheme][0], 7.0, offset=6)


def sliding(padding, stride, dilation=None, activation=0):
    options = {"padding": padding, "strideH": stride[0], "strideW": stride[1]}
    if dilation:
        options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    return options | {"fusedActivationFunction": activation}


def convolutions():
    windows = sliding(SAME, (2, 1), (1, 1), RELU6), sliding(VALID, (1, 2), (2, 3))
    for scheme, options in itertools.product(SCHEMES, windows):
        operand, out = image(scheme, 2, 8, 11, 6), result(scheme)
        yield case("CONV_2D", operand, *parameters(scheme, (5, 3, 2, 6)), out=out, **options)
        if scheme != "hybrid4":
            multiplier = 1 + options["padding"]
            weights = parameters(scheme, (1, 2, 3, 6 * multiplier), axis=3)
            options = options | {"depthMultiplier": multiplier, "loose": (0, 1, 2)}
            yield case("DEPTHWISE_CONV_2D", operand, *weights, out=out, **options)
    options = sliding(SAME, (1, 1), (1, 1))
    for scheme in ("float", "int8", "hybrid"):
        operand, out = image(scheme, 1, 5, 4, 6), result(scheme)
        grouped = parameters(scheme, (9, 3, 3, 2))
        yield case("CONV_2D", operand, *grouped, out=out, loose=(0, 1, 2), **options)
        alike = parameters(scheme, (7, 3, 3, 6), per_channel=False)
        yield case("CONV_2D", operand, *alike, out=out, **options)
    narrow = parameters("int16", (7, 3, 3, 6), bias_type=i32)
    options |= {"quantizedBiasType": schema.TensorType.INT32}
    yield case("CONV_2D", image("int16", 1, 5, 4, 6), *narrow, out=result("int16"), **options)
    options = sliding(SAME, (1, 1), (1, 1))
    yield case("CONV_2D", x(1, 5, 4, 3), x(2, 2, 2, 3), x(2), loose=(0,), **options)


def transposed_and_volumes():
    geometries = (
        (sliding(SAME, (2, 3)), [2, 8, 13, 5]),
        (sliding(VALID, (2, 1), None, RELU), [2, 9, 8, 5]),
    )
    for scheme in ("float", "uint8", "int8", "int16", "hybrid"):
        for options, shape in geometries:
            weights, bias = parameters(scheme, (5, 3, 4, 6))
            operand, out = image(scheme, 2, 4, 5, 6), result(scheme)
            yield case("TRANSPOSE_CONV", shape, weights, operand, bias, out=out, **options)
    operands = given([1, 6, 6, 2]), fixed(x(2, 3, 3, 4)), x(1, 3, 3, 4)
    yield case("TRANSPOSE_CONV", *operands, out=Spec(), **sliding(SAME, (2, 2)))
    for padding, shape in ((SAME, [1, 6, 4, 10, 3]), (VALID, [1, 6, 8, 10, 3])):
        options = sliding(padding, (1, 2), (2, 1), RELU) | {"strideD": 2, "dilationDFactor": 1}
        weights, bias = fixed(x(2, 3, 2, 3, 4)), fixed(x(4))
        yield case("CONV_3D", x(2, 5, 6, 7, 3), weights, bias, **options)
        yield case("CONV_3D_TRANSPOSE", shape, weights, x(1, 3, 4, 5, 4), fixed(x(3)), **options)


def matrix_products():
    for scheme, per_channel in itertools.product(SCHEMES, (False, True)):
        weights, bias = parameters(scheme, (19, 34), per_channel=per_channel)
        options = {"keepNumDims": per_channel, "fusedActivationFunction": int(per_channel)}
        operand = image(scheme, 2, 9, 34)
        yield case("FULLY_CONNECTED", operand, weights, bias, out=result(scheme), **options)
    for scheme in ("float", "int8", "int16", "hybrid"):
        weights, _ = parameters(scheme, (7, 12), per_channel=False)
        operand, out = image(scheme, 3, 2, 2, 6), result(scheme)
        yield case(
            "FULLY_CONNECTED", operand, weights, None, out=out, asymmetricQuantizeInputs=True
        )
    operands = image("uint8", 4, 32), *parameters("uint8", (8, 32))
    yield case("FULLY_CONNECTED", *operands, out=stored(i16, 8.0))
    weights = fixed(x(8, 32, dtype=i16, reach=0.11))
    for bias_type in (i32, i64):
        bias = fixed(Operand(Spec((8,), bias_type, stored(i16).scale * weights.spec.scale)))
        yield case("FULLY_CONNECTED", image("int16", 50, 32), weights, bias, out=result("int16"))
    for dtype, (flip_a, flip_b) in zip((f32, f32, i8, i16), np.ndindex(2, 2), strict=True):
        a = x(2, 1, *(5, 7)[:: -1 if flip_a else 1], dtype=dtype, offset=3)
        b = x(3, *(7, 9)[:: -1 if flip_b else 1], dtype=dtype, reach=0.7, offset=-4)
        yield case("BATCH_MATMUL", a, b, out=stored(dtype, 9.0), adjX=flip_a, adjY=flip_b)
    yield case("BATCH_MATMUL", plain(2, 5, 7, dtype=i8), plain(7, 3, dtype=i8), out=Spec((), i32))
    for asymmetric in (False, True):
        weights, _ = parameters("hybrid", (7, 9), per_channel=False)
        yield case("BATCH_MATMUL", x(2, 5, 7), weights, asymmetricQuantizeInputs=asymmetric)


def pools_and_resizing():
    windows = [
        sliding(SAME, (2, 1), activation=RELU6) | {"filterHeight": 3, "filterWidth": 4},
        sliding(VALID, (1, 2)) | {"filterHeight": 2, "filterWidth": 3},
        sliding(VALID, (1, 1)) | {"filterHeight": 6, "filterWidth": 7},
        sliding(SAME, (4, 1)) | {"filterHeight": 19, "filterWidth": 16},
    ]
    for options in windows:
        yield case("L2_POOL_2D", x(2, 6, 7, 5), **options)
        for name, dtype in itertools.product(("AVERAGE_POOL_2D", "MAX_POOL_2D"), (f32, *QUANTIZED)):
            yield case(name, x(2, 6, 7, 19, dtype=dtype, offset=-9), **options)
    for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
        for dtype in (f32, *QUANTIZED):
            yield case("RESIZE_BILINEAR", x(2, 5, 9, 7, dtype=dtype), [13, 6], **options)
        yield case("RESIZE_BILINEAR", x(1, 3, 4, 9, dtype=i8), given([1, 8]), **options)
        yield case("RESIZE_NEAREST_NEIGHBOR", x(2, 5, 9, 3), [13, 6], **options)
        yield case("RESIZE_NEAREST_NEIGHBOR", x(1, 3, 4, 2, dtype=i8), given([1, 8]), **options)


def reductions():
    for name, dtype in itertools.product(("MEAN", "SUM"), (f32, i32, *QUANTIZED)):
        operand = x(3, 5, 7, 19, dtype=dtype, offset=9)
        out = stored(dtype, 2.0 if name == "MEAN" else 30.0, -6)
        yield case(name, operand, [1, 2], out=out, keepDims=True)
        yield case(name, operand, [-1, 0, 0], out=out)
    for name, dtype in itertools.product(("REDUCE_MAX", "REDUCE_MIN"), (f32, i8, i64)):
        yield case(name, x(3, 5, 7, dtype=dtype), [0, 2])
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        yield case(name, x(9, 2, dtype=bool), 1, keepDims=True)
    yield case("SUM", x(3, 4), [])
    yield case("SUM", x(3, 4), given([1]), loose=None)
    yield case("REDUCE_PROD", x(3, 5, 2), [1])
    for dtype in (i8, i16):
        operand = x(2, 30, 2, dtype=dtype, reach=2.0, offset=4)
        yield case("REDUCE_PROD", operand, [0, 2], out=stored(dtype, 6.0), loose=(1,))
    for name, table in (("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin")):
        for dtype, index, axis in ((f32, "INT32", -1), (i8, "INT64", 1)):
            operand, code = x(3, 9, 5, dtype=dtype, span=(0, 3)), getattr(schema.TensorType, index)
            yield case(name, operand, axis, out=Spec(type=index), table=table, outputType=code)
    for exclusive, reverse in np.ndindex(2, 2):
        yield case("CUMSUM", x(3, 5, 2), -2, exclusive=exclusive, reverse=reverse)
    yield case("TOPK_V2", x(3, 19), 4, out=[Spec(), Spec((), i32)])
    ties = x(3, 19, dtype=i8, span=(0, 5))
    yield case("TOPK_V2", ties, given(7), out=[stored(i8), Spec((), i16)])
    for dtype in (f32, f64, i32):
        operand = x(9, 5, dtype=dtype, span=(-4, 4))
        yield case("BUCKETIZE", operand, out=Spec((), i32), boundaries=[-2, 0, 0.5, 3])
    outputs = [Spec((), i32), Spec((), i32)]
    yield case("UNIQUE", x(19, dtype=i32, span=(0, 6)), out=outputs, table="Unique")
    yield case("SEGMENT_SUM", x(5, 3), given([0, 0, 1, 2, 2]), resolver=PLAIN_KERNELS)
    for kind, dtype in zip(("SUM", "PROD", "MAX", "MIN"), (f32, i32, f32, i32), strict=True):
        yield case(f"UNSORTED_SEGMENT_{kind}", x(2, 2, 3, dtype=dtype), given([[3, -1], [0, 3]]), 5)


CASES = [
    *convolutions(),
    *transposed_and_volumes(),
    *matrix_products(),
    *pools_and_resizing(),
    *reductions(),
]


@each(CASES)
def test_matches_litert(case, devices):
    case.check(devices)


def test_unsigned_scales_multiply_in_float64():
    """With these scales, some sums round the other way if the product is taken in float32."""
    sums, scales = np.arange(20_000), (0.0296, 0.0491, 0.123)
    pixel, weights, bias = (
        Operand(Spec((1, 1, 1, 1), u8, scales[0]), values=np.zeros((1, 1, 1, 1))),
        Operand(Spec((len(sums), 1, 1, 1), u8, scales[1])),
        Operand(Spec(sums.shape, i32, scales[0] * scales[1]), values=sums),
    )
    options = sliding(VALID, (1, 1), (1, 1))
    out = Spec((), u8, scales[2])
    case("CONV_2D", pixel, fixed(weights), fixed(bias), out=out, **options).check()


@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_hybrid_layer_gives_literts_bits(asymmetric):
    """A last bit here can become a whole step in the next layer, so no tolerance will do."""
    operands = x(4000, 37, span=(-3, 5)), *parameters("hybrid", (5, 37))
    model, inputs = case("FULLY_CONNECTED", *operands, asymmetricQuantizeInputs=asymmetric).build()
    data = model.to_bytes()
    for device in DEVICES:
        found = run_ranvier(ranvier.load(data), [inputs], device)
        np.testing.assert_array_equal(found, run_litert(data, [inputs]))
