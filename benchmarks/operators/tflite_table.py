"""The TFLite cases. Each function gives those of one kind, at one `Size`."""

import struct
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from benchmarks.operators import detections
from benchmarks.operators.tflite_models import case
from ranvier.graph.types import f32, i8, i16, i32, i64, u8, u32, u64
from tests.support.tflite_models import Spec
from tests.tflite.cases import SAME, VALID, Operand, c64, fixed, given, plain, stored, x
from tests.tflite.test_layers import image, parameters, result, sliding

UNTIMED = {
    **dict.fromkeys(
        ["ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"],
        "it only names or copies state, which leaves no work in a plan",
    ),
    "DENSIFY": "its operand is a constant, which leaves no work in a plan",
    "MaxPoolingWithArgmax2D": "LiteRT has it only inside a larger part that its delegate takes",
    "LSH_PROJECTION": "only text models hash, and it runs on `reference`",
    **dict.fromkeys(
        ["Landmarks2TransformMatrix", "Resampler", "TransformLandmarks", "TransformTensorBilinear"],
        "LiteRT does not have it",
    ),
}
_FLOATS = "CEIL COS FLOOR NEG RELU_0_TO_1 ROUND SIGN SIN SQUARE ZEROS_LIKE"
_ALSO_BYTES = "ABS ELU EXP GELU HARD_SWISH RELU RELU6 RELU_N1_TO_1"
_ARITHMETIC = "ADD MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_FLAGS, _WHOLE, _UNIT = Spec((), bool), Spec((), i32), Spec((), i8, 1 / 256, -128)
_TANH = 4


def _places(extent, *shape):
    return plain(*shape, dtype=i32, span=(0, extent - 1))


def elementwise(s):
    floats, bytes = x(*s.nhwc), x(*s.nhwc, dtype=i8)
    positive, whole = x(*s.nhwc, span=(0.5, 4)), plain(*s.nhwc, dtype=i32, span=(1, 30))
    yield from (case(name, floats) for name in _FLOATS.split())
    yield from (case(name, positive) for name in ("LOG", "RSQRT", "SQRT"))
    yield case("RSQRT", x(*s.nhwc, dtype=i8, span=(1, 127)))
    for operand in (floats, bytes):
        dtype = operand.spec.dtype
        yield from (case(name, operand) for name in _ALSO_BYTES.split())
        yield case("LOGISTIC", operand, out=_UNIT if dtype == i8 else None)
        yield case("TANH", operand, out=Spec((), i8, 1 / 128) if dtype == i8 else None)
        yield case("LEAKY_RELU", operand, alpha=0.1)
        yield case("PRELU", operand, fixed(x(1, 1, s.channels, dtype=dtype, reach=0.5)))
        yield from (case(name, operand, operand) for name in _ARITHMETIC.split())
        yield from (
            case(name, operand, x(1, 1, 1, s.channels, dtype=dtype)) for name in ("ADD", "MUL")
        )
        yield case("GREATER", operand, operand, out=_FLAGS)
    yield from (case(name, floats, floats, out=_FLAGS) for name in _COMPARISONS.split())
    for dtype in (u8, i16):
        yield from (case(name, *[x(*s.nhwc, dtype=dtype)] * 2) for name in ("ADD", "MUL"))
    for name in ("ATAN2", "DIV", "FLOOR_DIV", "FLOOR_MOD", "POW"):
        yield case(name, positive, positive)
    for name in ("ADD", "BITWISE_XOR", "FLOOR_DIV", "FLOOR_MOD", "RIGHT_SHIFT"):
        yield case(name, whole, whole)
    for name in ("ADD", "MAXIMUM", "MINIMUM", "MULTIPLY"):
        yield case(f"STABLEHLO_{name}", floats, floats)
    yield from (case(f"STABLEHLO_{name}", whole, whole) for name in ("AND", "SHIFT_LEFT"))
    flags = x(*s.nhwc, dtype=bool)
    yield from (case(name, flags, flags) for name in ("LOGICAL_AND", "LOGICAL_OR"))
    yield from (case(name, flags, floats, floats, out=Spec()) for name in ("SELECT", "SELECT_V2"))
    yield from (case("LOGICAL_NOT", flags), case("ADD_N", floats, floats, floats))
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield case(name, x(*s.text, dtype=c64), out=Spec())
    yield case("BUCKETIZE", floats, out=_WHOLE, boundaries=np.linspace(-4, 4, 16).tolist())


def conversions(s):
    for dtype, to in ((f32, i32), (u8, f32), (i64, i32), (bool, f32)):
        yield case("CAST", plain(*s.nhwc, dtype=dtype), out=Spec((), to))
    yield case("BITCAST", x(*s.nhwc), out=_WHOLE)
    yield from (case("QUANTIZE", x(*s.nhwc, dtype=t), out=stored(i8, 3.0)) for t in (f32, u8, i8))
    yield from (case("DEQUANTIZE", x(*s.nhwc, dtype=t), out=Spec()) for t in (i8, u8, np.float16))
    yield case("FAKE_QUANT", x(*s.nhwc), min=-3.0, max=3.0, numBits=8)


def reductions(s):
    for dtype in (f32, i8):
        for name in ("MEAN", "SUM", "REDUCE_MAX"):
            yield from (case(name, x(*s.nhwc, dtype=dtype), axes) for axes in ([1, 2], [3]))
        for shape in ((1, s.vocabulary), (1, s.side * 4, s.side * 4, 21)):
            yield case("ARG_MAX", x(*shape, dtype=dtype), -1, out=_WHOLE, outputType=2)
        for shape in ((1, s.vocabulary // 32), (12, s.tokens, s.tokens), (1, s.boxes, 2)):
            out = _UNIT if dtype == i8 else None
            yield case("SOFTMAX", x(*shape, dtype=dtype), out=out, beta=1.0)
        out = Spec((), i8, 1 / 16, 127) if dtype == i8 else None
        yield case("LOG_SOFTMAX", x(*s.text, dtype=dtype), out=out)
        out = Spec((), i8, 1 / 128) if dtype == i8 else None
        yield case("L2_NORMALIZATION", x(*s.text, dtype=dtype), out=out, table="L2Norm")
    yield case("ARG_MIN", x(*s.text), 1, out=_WHOLE, outputType=2)
    yield from (
        case(name, x(*s.text, span=(0.9, 1.1)), [2]) for name in ("REDUCE_MIN", "REDUCE_PROD")
    )
    yield from (case(name, x(*s.text, dtype=bool), [2]) for name in ("REDUCE_ALL", "REDUCE_ANY"))
    yield from (case("CUMSUM", x(*s.text), axis) for axis in (1, 2))
    yield case(
        "LOCAL_RESPONSE_NORMALIZATION", x(*s.nhwc), radius=2, bias=1.0, alpha=0.01, beta=0.75
    )
    rows = x(s.tokens, s.width, span=(0.5, 1.5))
    yield case("SEGMENT_SUM", rows, given(np.arange(s.tokens, dtype=i32) // 4))
    for name in ("MAX", "MIN", "PROD", "SUM"):
        yield case(f"UNSORTED_SEGMENT_{name}", rows, _places(4, s.tokens), 4)


def rankings(s):
    for dtype, k in ((f32, 5), (f32, s.vocabulary), (u8, 5)):
        logits = x(1, s.vocabulary, dtype=dtype)
        yield case("TOPK_V2", logits, k, out=[logits.spec, _WHOLE])
    yield case("UNIQUE", _places(s.boxes, s.boxes), out=[_WHOLE] * 2)
    found = given(detections.boxes(s.boxes)), given(detections.scores(s.boxes))
    yield case("NON_MAX_SUPPRESSION_V4", *found, 100, 0.45, 0.1, out=[_WHOLE] * 2)
    for sigma in (0.0, 0.5):
        outputs = [_WHOLE, Spec(), _WHOLE]
        yield case("NON_MAX_SUPPRESSION_V5", *found, 100, 0.45, 0.1, sigma, out=outputs, table="")
    count, classes = s.boxes // 4, s.classes
    anchors = fixed(x(count, 4, span=(0.1, 0.9)))
    operands = x(1, count, 4), given(detections.scores(1, count, classes + 1)), anchors
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": classes}
    options |= {"nms_score_threshold": 0.01, "nms_iou_threshold": 0.6}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    for is_regular in (False, True):
        custom = flexbuffers.Dumps(options | {"use_regular_nms": is_regular})
        yield case("TFLite_Detection_PostProcess", *operands, out=[Spec()] * 4, custom=custom)


def pools(s):
    def window(size, stride):
        return {"filterHeight": size, "filterWidth": size} | sliding(SAME, (stride, stride))

    for dtype in (f32, i8):
        operand = x(*s.nhwc, dtype=dtype)
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
            yield from (case(name, operand, **window(*each)) for each in ((2, 2), (3, 2), (5, 1)))
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
            yield case(name, operand, [2 * s.side] * 2, halfPixelCenters=True)
            yield case(name, x(1, s.side * 8, s.side * 8, 3, dtype=dtype), [3 * s.side] * 2)
    yield case("RESIZE_BILINEAR", x(1, s.side, s.side, 21), [4 * s.side] * 2, alignCorners=True)
    yield case("L2_POOL_2D", x(*s.nhwc), **window(2, 2))
    half = Spec((1, s.side // 2, s.side // 2, s.channels))
    custom = struct.pack("<10i", 2, 2, 2, 2, 2, *[0] * 5)
    chosen = given(np.zeros(half.shape, f32))
    yield case("MaxUnpooling2D", x(*half.shape), chosen, out=Spec(s.nhwc), custom=custom)
    sizes = np.array([[1, 2, 2, 1], [1, 2, 2, 1], [1] * 4])
    yield case("REDUCE_WINDOW", x(*s.nhwc), x(), *sizes, reduceFunction=4)
    options = dict(zip(("windowDimensions", "windowStrides", "baseDilations"), sizes, strict=True))
    options |= {"windowDilations": [1] * 4, "padding": [0] * 8, "bodySubgraphIndex": 1}
    yield case("STABLEHLO_REDUCE_WINDOW", x(*s.nhwc), x(), complete=_adding, **options)


def _adding(model):
    body = model.subgraph()
    body.outputs(body.op("STABLEHLO_ADD", [body.input(Spec()), body.input(Spec())]))


def movement(s):
    border = [[0, 0], [1, 1], [1, 1], [0, 0]]
    for dtype in (f32, i8):
        a, picture = x(*s.nhwc, dtype=dtype), x(1, s.side * 4, s.side * 4, 3, dtype=dtype)
        halves = [replace(a.spec, shape=())] * 2
        yield from (case("TRANSPOSE", operand, [0, 3, 1, 2]) for operand in (a, picture))
        yield case("TRANSPOSE", x(1, s.tokens, 12, 64, dtype=dtype), [0, 2, 1, 3])
        yield case("RESHAPE", a, [1, -1, s.channels])
        yield from (case("CONCATENATION", a, a, axis=axis) for axis in (1, 3))
        yield case("SPLIT", 3, a, out=halves, table="Split", numSplits=2)
        yield from (case("PAD", operand, border) for operand in (a, picture))
        yield case("MIRROR_PAD", a, border)
        yield case("SLICE", a, [0, 1, 1, 0], [1, s.side - 2, s.side - 2, -1])
        yield case("STRIDED_SLICE", picture, [0] * 4, list(picture.spec.shape), [1, 2, 2, 1])
        yield from (case(name, a, blockSize=2) for name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"))
    a, text = x(*s.nhwc), x(*s.text)
    yield from (case("SQUEEZE", a), case("EXPAND_DIMS", a, 0), case("RANK", a, out=_WHOLE))
    yield case("SHAPE", a, out=_WHOLE, table="Shape", outType=2)
    yield case("SPLIT_V", text, [2, -1], 2, out=[Spec()] * 2, table="SplitV", numSplits=2)
    yield from (case("PACK", text, text, axis=axis, valuesCount=2) for axis in (0, 3))
    yield case("UNPACK", x(s.boxes, 4), out=[Spec()] * 4, axis=1, num=4)
    yield case("PADV2", a, border, 1.0)
    edges = {"edgePaddingLow": [0, 1, 1, 0], "edgePaddingHigh": [0, 1, 1, 0]}
    yield case("STABLEHLO_PAD", a, x(), interiorPadding=[0] * 4, **edges)
    yield from (case("TILE", text, [2, 1, 1]), case("DILATE", a, [1, 2, 2, 1], 0.0))
    yield case("BROADCAST_TO", x(1, s.tokens, s.tokens), [12, s.tokens, s.tokens])
    yield from (case("REVERSE_V2", a, [axis]) for axis in (2, 3))
    yield case("SPACE_TO_BATCH_ND", a, [2, 2], [[0, 0]] * 2)
    yield case(
        "BATCH_TO_SPACE_ND", x(4, s.side // 2, s.side // 2, s.channels), [2, 2], [[0, 0]] * 2
    )
    yield case("MATRIX_DIAG", x(12, s.tokens))
    yield case("MATRIX_SET_DIAG", x(12, s.tokens, s.tokens), x(12, s.tokens))


def indexing(s):
    rows, table, tokens = x(s.boxes, s.classes), fixed(x(s.boxes // 4, s.width)), s.tokens
    words = _places(s.boxes // 4, tokens)
    yield from (case("GATHER", table, words), case("EMBEDDING_LOOKUP", words, table, out=Spec()))
    yield case("GATHER", x(*s.text), _places(s.width, s.width // 2), axis=2)
    yield case("GATHER_ND", rows, _places(s.classes, s.boxes, 2))
    gather = {"offsetDims": [1], "collapsedSliceDims": [0], "startIndexMap": [0]}
    gather |= {"indexVectorDim": 1, "sliceSizes": [1, s.width], "out": Spec((tokens, s.width))}
    yield case("STABLEHLO_GATHER", table, _places(s.boxes // 4, tokens, 1), **gather)
    scatter = {"updateWindowDims": [1], "insertedWindowDims": [0], "scatterDimsToOperandDims": [0]}
    scatter |= {"indexVectorDim": 1, "updateComputationSubgraphIndex": 1, "complete": _adding}
    updates = _places(s.boxes, tokens, 1), x(tokens, s.classes)
    yield case("STABLEHLO_SCATTER", rows, *updates, **scatter)
    yield case("SCATTER_ND", *updates, [s.boxes, s.classes], out=Spec())
    places = given(np.arange(0, s.boxes, 4, dtype=i32))
    yield case("SPARSE_TO_DENSE", places, [s.boxes], x(s.boxes // 4), 0.0, out=Spec())
    yield case("DYNAMIC_UPDATE_SLICE", x(1, tokens, 8, 64), x(1, 1, 8, 64), given([0, 3, 0, 0]))
    yield case("ONE_HOT", _places(s.width, tokens), s.width, 1.0, 0.0, out=Spec(), axis=-1)
    yield case("WHERE", x(s.side * 4, s.side * 4, dtype=bool), out=Spec((), i64))
    yield case("REVERSE_SEQUENCE", x(4, tokens, s.width // 4), _places(tokens, 4), seqDim=1)
    keys, hits = np.arange(s.boxes // 4, dtype=i32), Spec((), u8)
    yield case("HASHTABLE_LOOKUP", words, keys, table, out=[Spec(), hits])
    places = given(np.argwhere(np.ones((tokens // 4, 4))).astype(i32))
    operands = words, places, given([tokens // 4, 4]), x(tokens), table
    yield case("EMBEDDING_LOOKUP_SPARSE", *operands, out=Spec())


def creation(s):
    yield case("FILL", list(s.nhwc), x())
    yield case("RANGE", given(0), given(s.boxes), given(1))
    yield case("BROADCAST_ARGS", given(s.nhwc), given([s.channels]))
    seeds = {"seed": 7, "seed2": 11, "tolerance": None}
    for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        yield case(name, list(s.text), out=Spec(), **seeds)
    yield case("MULTINOMIAL", x(1, s.vocabulary), 1, out=Spec((), i64), **seeds)
    outputs = [Spec((2,), u64), Spec(s.text, u32)]
    yield case("STABLEHLO_RNG_BIT_GENERATOR", given([5, 7], u64), out=outputs)


def signals(s):
    yield case("RFFT2D", x(s.tokens, 1, 512), [1, 512], out=Spec((), c64))
    options = {"window_size": 480, "stride": 160, "magnitude_squared": True}
    yield case("AudioSpectrogram", x(s.samples, 1), custom=flexbuffers.Dumps(options))
    options = {"upper_frequency_limit": 4000, "lower_frequency_limit": 20}
    options |= {"filterbank_channel_count": 40, "dct_coefficient_count": 13}
    yield case("Mfcc", x(1, s.tokens, 257, span=(0, 9)), [16000], custom=flexbuffers.Dumps(options))
    custom = flexbuffers.Dumps({"hadamard_size": 32, "random_binary_vector": [1] * 32})
    yield case("aeq.hadamard_rotation", x(*s.text), out=Spec(s.text), custom=custom)


def products(s):
    c, same, twice = s.channels, sliding(SAME, (1, 1), (1, 1)), sliding(SAME, (2, 2))
    for scheme in ("float", "int8", "uint8", "hybrid"):
        a, out = image(scheme, *s.nhwc), {"out": result(scheme)}
        for shape in ((c, 3, 3, c), (4 * c, 1, 1, c)):
            yield case("CONV_2D", a, *parameters(scheme, shape), **out, **same)
        taps = parameters(scheme, (1, 3, 3, c), axis=3)
        yield case("DEPTHWISE_CONV_2D", a, *taps, **out, **same, depthMultiplier=1)
        matrix = parameters(scheme, (s.width, s.width), per_channel=False)
        for rows in (1, s.tokens):
            yield case("FULLY_CONNECTED", image(scheme, rows, s.width), *matrix, **out)
    for scheme in ("float", "int8"):
        a, out = image(scheme, *s.nhwc), {"out": result(scheme)}
        for outputs, size in ((c // 2, 2), (c // 2, 4), (3, 3)):
            kernel, bias = parameters(scheme, (outputs, size, size, c))
            shape = [1, 2 * s.side, 2 * s.side, outputs]
            yield case("TRANSPOSE_CONV", shape, kernel, a, bias, **out, **twice)
        heads = x(12, s.tokens, 64, dtype=a.spec.dtype, reach=1.0)
        yield case("BATCH_MATMUL", heads, heads, **out, adjY=True)
    operands, out = (x(*s.nhwc), *parameters("float", (2, 2, 2, c))), (1, 2 * s.side, 2 * s.side, 2)
    custom = struct.pack("<3i", 1, 2, 2)
    yield case("Convolution2DTransposeBias", *operands, out=Spec(out), custom=custom)
    side, deep = s.side // 2, sliding(VALID, (1, 1), (1, 1)) | {"strideD": 1, "dilationDFactor": 1}
    volume, kernel = x(1, 8, side, side, 16), fixed(x(3, 3, 3, 16, 16))
    yield case("CONV_3D", volume, kernel, **deep)
    yield case("CONV_3D_TRANSPOSE", [1, 10, side + 2, side + 2, 16], kernel, volume, **deep)


def recurrence(s):
    size = s.channels * 4
    matrix, bias = fixed(x(size, size, span=(-0.05, 0.05))), fixed(x(size, span=(-0.1, 0.1)))
    state = Operand(Spec((1, size), is_variable=True))
    step, steps, tanh = x(1, size), x(s.tokens // 2, 1, size), {"fusedActivationFunction": _TANH}
    gates, cell = (
        [*[matrix] * 8, *[None] * 3, *[bias] * 4, None, None],
        [matrix, matrix, bias, state],
    )
    yield case("LSTM", step, *gates, state, state, *[None] * 4, **tanh)
    yield case("RNN", step, *cell, **tanh)
    options = tanh | {"timeMajor": True}
    yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", steps, *gates, state, state, *[None] * 4, **options)
    yield case("UNIDIRECTIONAL_SEQUENCE_RNN", steps, *cell, **options)
    options |= {"out": [Spec()] * 2}
    yield case(
        "BIDIRECTIONAL_SEQUENCE_LSTM", steps, *gates * 2, *[state] * 4, *[None] * 9, **options
    )
    yield case("BIDIRECTIONAL_SEQUENCE_RNN", steps, *cell * 2, *[None] * 3, **options)
    memory = Operand(Spec((1, size * 8), is_variable=True))
    yield case("SVDF", step, matrix, fixed(x(size, 8)), bias, memory, rank=1)


def control(s):
    row = Spec((s.width,))

    def branches(model):
        for name in ("NEG", "ABS"):
            graph = model.subgraph()
            graph.outputs(graph.op(name, [graph.input(row)], row))

    def loop(model):
        test, body = model.subgraph(), model.subgraph()
        count, _ = map(test.input, (_WHOLE, row))
        test.outputs(test.op("LESS", [count, test.constant(s.tokens)], _FLAGS))
        count, a = map(body.input, (_WHOLE, row))
        body.outputs(body.op("ADD", [count, body.constant(1)], _WHOLE), body.op("TANH", [a], row))

    a, either = x(s.width), {"out": row, "complete": branches}
    yield case("IF", given(True), a, thenSubgraphIndex=1, elseSubgraphIndex=2, **either)
    yield case("STABLEHLO_CASE", given(1), a, branchSubgraphIndices=[1, 2], **either)
    composite = case("STABLEHLO_COMPOSITE", a, decompositionSubgraphIndex=1, **either)
    composite.described.options |= {"name": "example.negate", "compositeAttributes": [0, 0, 0]}
    yield composite
    indices = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    yield case("WHILE", given(0), a, out=[_WHOLE, row], complete=loop, **indices)


KINDS = (
    elementwise, conversions, reductions, rankings, pools, movement, indexing, creation, signals,
    products, recurrence, control,
)  # fmt: skip
