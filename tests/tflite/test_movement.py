"""Operators that move or make elements, against LiteRT."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

from ranvier.graph.types import f32, i8, i16, i32, i64, u8, u32, u64
from tests.support.tflite_models import Model, Spec, check, schema
from tests.tflite.cases import PLAIN_KERNELS, c64, case, each, fixed, given, plain, stored, x


def reshaping():
    for known in (lambda values: values, given):
        yield case("RESHAPE", x(2, 3, 4), known([4, -1, 2]))
        yield case("BROADCAST_TO", x(3, 1, dtype=i8), known([2, 3, 4]))
        yield case("TILE", x(2, 3, 2), known([2, 1, 3]))
        yield case("SLICE", x(4, 5, 6), known([1, 0, 2]), known([2, -1, -1]))
        yield case(
            "SPLIT_V", x(2, 9), known([2, -1, 3]), -1, out=[Spec()] * 3, table="SplitV", numSplits=3
        )
        yield case("PAD", x(2, 3, 4, dtype=i8, offset=9), known([[0, 1], [2, 0], [1, 3]]))
        yield case("FILL", known([2, 3]), x(dtype=i64), out=Spec((), i64))
        for mode in (0, 1):
            yield case("MIRROR_PAD", x(3, 4), known([[2, 1], [0, 3]]), mode=mode)
    yield case("RESHAPE", x(2, 3, 4, dtype=c64), newShape=[6, 4])
    yield case("RESHAPE", x(1, 1), newShape=[0])
    yield case("RESHAPE", x(0, 3), [3, 0, 2], loose=None)
    yield case("SQUEEZE", x(1, 3, 1, 2), squeezeDims=[-2])
    yield case("SQUEEZE", x(1, 3, 1, 2))
    yield case("EXPAND_DIMS", x(3, 2), -2)
    yield case("TRANSPOSE", x(2, 3, 4, 5, dtype=i16), [2, 0, -1, 1])
    yield case("TRANSPOSE", x(2, 3), given([1, 0]), loose=None)
    yield case("REVERSE_V2", x(2, 3, 4), [1, 2])
    yield case("CONCATENATION", x(2, 3), x(2, 0), x(2, 1), axis=-1)
    parts = x(9, 30, dtype=u8), x(4, 30, dtype=u8, reach=2.7, offset=19)
    yield case("CONCATENATION", *parts, out=stored(u8, 3.1, offset=-4))
    yield case("CONCATENATION", x(9, dtype=i16), x(4, dtype=i16, reach=2.7))
    yield case("PACK", x(2, 3), x(2, 3), axis=-2, valuesCount=2)
    yield case("UNPACK", x(2, 3, 4), out=[Spec()] * 3, axis=-2, num=3)
    yield case("SPLIT", 1, x(2, 6), out=[Spec()] * 3, table="Split", numSplits=3)
    yield case("PADV2", x(2, 3), [[1, 1], [0, 2]], x())
    yield case("DILATE", x(3, 2, 4), [2, 1, 3], x())
    yield case("SPACE_TO_DEPTH", x(2, 4, 6, 3), blockSize=2)
    yield case("DEPTH_TO_SPACE", x(2, 2, 3, 18, dtype=i8), blockSize=3)
    yield case("SPACE_TO_BATCH_ND", x(2, 5, 4, 3, dtype=u8), [2, 3], [[1, 0], [0, 2]])
    yield case("SPACE_TO_BATCH_ND", x(2, 5, 3), [3], [[1, 0]])
    yield case("BATCH_TO_SPACE_ND", x(12, 3, 2, 3), [2, 3], [[1, 0], [1, 2]])


def strided_slices():
    random = np.random.default_rng(0)
    for number in range(24):
        begins, ends = random.integers(-7, 8, (2, 3)).tolist()
        strides = random.choice([-2, -1, 1, 1, 3], 3).tolist()
        masks = {name: int(random.integers(8)) for name in ("beginMask", "endMask")}
        known = given if number % 3 == 0 else list
        yield case("STRIDED_SLICE", x(5, 4, 6), known(begins), known(ends), strides, **masks)
    operand, ones = x(5, 4, 6, 3), [1, 1, 1]
    yield case("STRIDED_SLICE", operand, [-1, 1, 2], [0, 3, 3], ones, shrinkAxisMask=5)
    yield case("STRIDED_SLICE", operand, given([-2, 1, 2]), [0, 3, 3], ones, shrinkAxisMask=1)
    yield case("STRIDED_SLICE", operand, [1, 0, 1], [3, 0, 2], ones, ellipsisMask=2)
    yield case("STRIDED_SLICE", operand, [0, 0, 1], [0, 0, 2], ones, ellipsisMask=2, newAxisMask=1)
    yield case("STRIDED_SLICE", operand, [-2, 0, 2, 1], [2, 3, 3, 1], [1] * 4, offset=True)
    yield case("STRIDED_SLICE", operand, [1], [2**31 - 1], [2])


def indexing():
    yield case("GATHER", x(4, 5, 3), given([[4, 0], [1, 1]]), axis=-2)
    yield case("GATHER", x(2, 5, 3, dtype=i8), given([[2, 0], [1, 1]], i64), axis=2, batchDims=-1)
    yield case("GATHER_ND", x(4, 5, 3), given([[[3, 0]], [[1, 4]]]))
    yield case("SCATTER_ND", given([[1, 2], [0, 0], [1, 2]]), x(3, 4), [2, 3, 4], out=Spec())
    yield case("SPARSE_TO_DENSE", given([[1, 2], [0, 0]]), [2, 3], x(2), x(), out=Spec())
    yield case("SPARSE_TO_DENSE", given([3, 1]), given([5]), x(), x(), out=Spec())
    for starts in ([1, 1], [9, -3]):
        yield case("DYNAMIC_UPDATE_SLICE", x(4, 5), x(2, 3), given(starts))
    for axis in (-1, 0):
        yield case("ONE_HOT", given([[0, 3], [-1, 7]]), 4, 2.5, -1.0, out=Spec(), axis=axis)
    yield case("WHERE", x(3, 4, dtype=bool), out=Spec((), i64))
    yield case("WHERE", x(9, dtype=i32, span=(0, 1)), out=Spec((), i64))
    yield case("REVERSE_SEQUENCE", x(5, 3, 2), given([2, 5, 0]), seqDim=0, batchDim=1)
    yield case("MATRIX_DIAG", x(2, 3))
    yield case("MATRIX_SET_DIAG", x(2, 4, 3), x(2, 3))
    yield case("MATRIX_SET_DIAG", x(2, 5), x(2))


def creation():
    yield case(
        "SHAPE", x(2, 0, 3), out=Spec((), i64), table="Shape", outType=schema.TensorType.INT64
    )
    yield case("RANK", x(2, 3), out=Spec((), i32))
    yield case("ZEROS_LIKE", x(2, 3))
    yield case("BROADCAST_ARGS", given([3, 1, 2]), given([4, 1]))
    for bounds in ((2, 11, 3), (5, -4, -2), (3, 3, 1), (0.5, 2.0, 0.25)):
        yield case("RANGE", *map(given, bounds))
    for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        yield case(name, given([3, 5]), out=Spec(), seed=7, seed2=11)
    yield case("MULTINOMIAL", x(2, 6), 9, out=Spec((), i64), seed=7, seed2=11)
    for algorithm, words, dtype in ((0, 2, u32), (1, 3, u64), (2, 2, i32), (2, 2, u64)):
        outputs = [Spec((words,), u64), Spec((3, 3), dtype)]
        state = given([2**40 + 5, 2**32 - 2, 77][:words], u64)
        yield case("STABLEHLO_RNG_BIT_GENERATOR", state, out=outputs, algorithm=algorithm)


def signals():
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield case(name, x(3, 5, dtype=c64), out=Spec())
    for lengths in ([4, 8], [2, 16], [1, 4]):
        yield case("RFFT2D", x(2, 3, 10), lengths, out=Spec((), c64))
    for squared in (False, True):
        options = {"window_size": 24, "stride": 10, "magnitude_squared": squared}
        yield case("AudioSpectrogram", x(99, 2), custom=flexbuffers.Dumps(options))
    options = {
        "upper_frequency_limit": 4000,
        "lower_frequency_limit": 20,
        "filterbank_channel_count": 40,
        "dct_coefficient_count": 13,
    }
    power = x(1, 3, 257, span=(0, 9))
    yield case("Mfcc", power, [16000], custom=flexbuffers.Dumps(options), loose=(0, 1))
    for size in (8, 256):
        custom = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * size})
        operand = x(2, 3, 512)
        yield case(
            "aeq.hadamard_rotation",
            operand,
            out=operand.spec,
            custom=custom,
            resolver=PLAIN_KERNELS,
        )


def stablehlo():
    padding = {"edgePaddingLow": [1, -2], "edgePaddingHigh": [-1, 3], "interiorPadding": [0, 2]}
    yield case("STABLEHLO_PAD", x(4, 3), x(), **padding)
    for function, dtype in ((1, f32), (2, i32), (4, i8), (6, bool)):
        operands = plain(7, 9, dtype=dtype), plain(dtype=dtype), *np.array([[2, 3], [2, 1], [1, 2]])
        yield case("REDUCE_WINDOW", *operands, reduceFunction=function)
    yield case(
        "STABLEHLO_GATHER",
        x(3, 4, 2),
        given([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [9, -1]]], i64),
        out=Spec((2, 3, 2, 2)),
        offsetDims=[2, 3],
        collapsedSliceDims=[0],
        startIndexMap=[1, 0],
        indexVectorDim=2,
        sliceSizes=[1, 2, 2],
    )
    options = {"offsetDims": [0], "collapsedSliceDims": [1], "startIndexMap": [1]}
    yield case(
        "STABLEHLO_GATHER",
        x(3, 4),
        given([3, 0]),
        out=Spec((2, 2)),
        indexVectorDim=1,
        sliceSizes=[2, 1],
        **options,
    )


CASES = [*reshaping(), *strided_slices(), *indexing(), *creation(), *signals(), *stablehlo()]


@each(CASES)
def test_matches_litert(case, devices):
    case.check(devices)


def with_body(case, name):
    """The case's model, with a second subgraph that combines two scalars."""
    model, inputs = case.build()
    body = model.subgraph()
    a, b = body.input(Spec()), body.input(Spec())
    body.outputs(body.op(name, [a, b]) if name else b)
    return model.to_bytes(), inputs


@pytest.mark.parametrize("body", ["STABLEHLO_ADD", "STABLEHLO_MAXIMUM", "MUL"])
def test_reduce_window_pads_with_the_initial_value(body):
    windows = case(
        "STABLEHLO_REDUCE_WINDOW",
        x(5, 6),
        x(),
        windowDimensions=[2, 3],
        windowStrides=[2, 1],
        baseDilations=[2, 1],
        windowDilations=[1, 2],
        padding=[1, 2, -1, 1],
        bodySubgraphIndex=1,
    )
    check(*with_body(windows, body))


@pytest.mark.parametrize("body", [None, "STABLEHLO_ADD", "STABLEHLO_MINIMUM"])
def test_scatter_drops_updates_that_fall_outside(body):
    scatter = case(
        "STABLEHLO_SCATTER",
        x(3, 4, 2),
        given([[[0, 2], [1, 0], [2, 1]], [[0, 1], [3, 0], [0, 9]]], i64),
        x(2, 3, 2, 2),
        updateWindowDims=[2, 3],
        insertedWindowDims=[0],
        scatterDimsToOperandDims=[1, 0],
        indexVectorDim=2,
        updateComputationSubgraphIndex=1,
    )
    check(*with_body(scatter, body))


@pytest.mark.parametrize(("padding", "size"), [(1, (8, 10)), (2, (9, 11))])
def test_mediapipe_transposed_convolution(padding, size):
    operands = x(1, 4, 5, 3), fixed(x(2, 3, 3, 3)), fixed(x(2))
    out, custom = Spec((1, *size, 2)), struct.pack("<3i", padding, 2, 2)
    case("Convolution2DTransposeBias", *operands, out=out, custom=custom, resolver="AUTO").check()


def test_mediapipe_unpooling_puts_each_maximum_back():
    model, custom = Model(), struct.pack("<10i", 2, 3, 2, 3, 2, *[0] * 5)
    image, small = Spec((1, 4, 6, 5)), Spec((1, 2, 2, 5))
    pooled = model.op("MaxPoolingWithArgmax2D", [model.input(image)], [small] * 2, custom=custom)
    model.outputs(pooled[0], model.op("MaxUnpooling2D", pooled, image, custom=custom))
    pixels = np.random.default_rng(0).random(image.shape, f32)
    check(model.to_bytes(), [pixels], resolver="AUTO")
