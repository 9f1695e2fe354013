"""The ONNX cases. Each function gives those of one kind, at one `Size`."""

import numpy as np
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import int8 as i8
from numpy import int32 as i32
from numpy import int64 as i64
from numpy import uint8 as u8
from onnx import TensorProto

from benchmarks.operators import detections
from benchmarks.operators.onnx_models import case, contrib, given, subgraph, weights, x

_CONTAINERS = """ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt
SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
SplitToSequence"""
_BLOCKED = (
    "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample"
)
_GPU_ONLY = (
    "BiasAdd BiasSplitGelu GemmFastGelu GroupNorm NhwcConv RelativePositionBias SkipGroupNorm"
)
_MAPS = "CastMap CategoryMapper DictVectorizer ZipMap"
UNTIMED = {
    "Constant": "it leaves no work in a plan",
    **dict.fromkeys(["Expm1", "Log1p"], "ONNX Runtime does not have it"),
    **dict.fromkeys(_CONTAINERS.split(), "it only puts tensors in a container, or takes them out"),
    **{
        f"com.microsoft.nchwc.{name}": "its layout is that of one processor's ONNX Runtime"
        for name in _BLOCKED.split()
    },
    **{
        f"ai.onnx.ml.{name}": "it takes or gives maps or text, not numbers"
        for name in _MAPS.split()
    },
    **{
        f"ai.onnx.ml.TreeEnsemble{kind}": "benchmarks/trees.py times it"
        for kind in ("", "Classifier", "Regressor")
    },
    **{f"com.microsoft.{name}": "ONNX Runtime has it only for a GPU" for name in _GPU_ONLY.split()},
}
_UNARY = """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish
Identity IsInf IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
Softplus Softsign Tan Tanh ThresholdedRelu"""
_DOMAINS = {"Acos Asin Atanh": (-0.99, 0.99), "Acosh Log Sqrt": (1, 9)}
_BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare Sum"
# A scale and a zero point. ONNX Runtime's integer kernels may be a step off its definitions.
_BYTES, _WEIGHTS, _SUMS, _STEP = (0.05, u8(128)), (0.002, i8(0)), (0.3, u8(128)), 0.004


def elementwise(s):
    image, channels = x(*s.nchw), weights(s.channels, 1, 1)
    yield from (case(name, image) for name in _UNARY.split())
    for names, span in _DOMAINS.items():
        yield from (case(name, x(*s.nchw, span=span)) for name in names.split())
    yield from (case(name, image, image) for name in _BINARY.split())
    yield from (case(name, image, channels) for name in ("Add", "Mul", "PRelu"))
    yield case("Add", x(*s.text), weights(s.width))
    yield case("Div", x(*s.text), x(1, s.tokens, 1, span=(1, 2)))
    yield case("Sub", x(1, s.side * 4, s.side * 4, 3), weights(3))
    yield case("Add", x(*s.nchw, dtype=f16), x(*s.nchw, dtype=f16), tolerance=1e-3)
    yield case("Swish", image, opset=24)
    yield case("Gelu", x(*s.text), approximate="tanh")
    yield case("Clip", image, 0.0, 6.0)
    yield case("Where", x(*s.nchw, dtype=bool), image, image)
    yield case("Where", x(1, 1, s.tokens, s.tokens, dtype=bool), x(1, 12, s.tokens, s.tokens), -1e4)
    yield from (case("Pow", x(*s.nchw, span=(0.1, 4)), e) for e in (2.0, 0.5, 1.7, image))
    yield case("Mod", image, x(*s.nchw, span=(1, 2)), fmod=1)
    for dtype in (i32, i64):
        whole = x(*s.text, dtype=dtype)
        yield from (case(name, whole, whole) for name in ("Add", "Mul", "Equal"))
        yield from (case(name, whole, dtype(7)) for name in ("Div", "Mod"))
    flags, bits = x(*s.nchw, dtype=bool), x(*s.nchw, dtype=u8)
    yield from (case(name, flags, flags) for name in ("And", "Or", "Xor"))
    yield from (case(f"Bitwise{name}", bits, bits) for name in ("And", "Or", "Xor"))
    yield from (case("Not", flags), case("BitwiseNot", bits))
    yield case("BitShift", bits, u8(3), direction="RIGHT")
    yield from (contrib(name, x(*s.text)) for name in ("Gelu", "QuickGelu"))
    yield from (contrib(name, x(*s.text), weights(s.width)) for name in ("BiasGelu", "FastGelu"))


def conversions(s):
    pairs = (f32, "FLOAT16"), (f16, "FLOAT"), (u8, "FLOAT"), (i64, "FLOAT"), (f32, "INT64")
    for dtype, to in (*pairs, (f32, "INT32"), (bool, "FLOAT"), (f32, "BOOL"), (i64, "INT32")):
        yield case("Cast", x(*s.nchw, dtype=dtype), to=getattr(TensorProto, to))
    yield case("CastLike", x(*s.nchw), i32(0))
    yield case("BitCast", x(*s.nchw), to=TensorProto.INT32, opset=26)
    for make in (case, contrib):
        yield make("QuantizeLinear", x(*s.nchw), *_BYTES)
        yield make("DequantizeLinear", x(*s.nchw, dtype=u8), *_BYTES)
    scales = weights(s.channels, span=(0.02, 0.1)), np.zeros(s.channels, i8)
    yield case("QuantizeLinear", x(*s.nchw), *scales)
    yield case("DequantizeLinear", x(*s.nchw, dtype=i8), *scales)
    yield case("DynamicQuantizeLinear", x(*s.text), outputs=3)


def reductions(s):
    near_one = x(*s.text, span=(0.9, 1.1))
    yield from (case(f"Reduce{name}", near_one, [-1]) for name in _REDUCTIONS.split())
    for name in ("ReduceSum", "ReduceMax", "ReduceMean"):
        yield from (case(name, x(*s.nchw), axes) for axes in ([1], [2], [2, 3], [0, 1, 2, 3]))
    yield case("ReduceMax", x(1, s.boxes, s.classes), [2])
    yield case("ReduceSum", x(s.boxes, 4), [1])
    yield case("ReduceSum", x(*s.text, dtype=i64), [2])
    yield case("ArgMin", x(*s.text), axis=2)
    for shape, axis in (((1, s.vocabulary), 1), (s.nchw, 1), ((1, s.boxes, s.classes), 2)):
        yield case("ArgMax", x(*shape), axis=axis)
    for shape, axis in (((1, s.vocabulary), 1), (s.nchw, 1), ((12, s.tokens, s.tokens), 2)):
        yield from (case(name, x(*shape), axis=axis) for name in ("Softmax", "LogSoftmax"))
    yield case("Softmax", x(1, s.boxes, 2))
    yield case("Softmax", x(1, 16, 4, s.boxes), axis=1)
    yield case("Softmax", x(1, s.boxes, 4, 16))
    yield case("Hardmax", x(*s.text))
    yield from (case("CumSum", x(*s.text), axis) for axis in (1, 2))
    yield case("CumSum", x(1, s.vocabulary), 1, reverse=1, exclusive=1)
    yield case("CumSum", x(*s.text, dtype=i64), 2)
    yield case("CumProd", near_one, 2, opset=26)
    scores, labels = x(s.tokens, s.width), x(s.tokens, dtype=i64, span=(0, s.width))
    yield case("NegativeLogLikelihoodLoss", scores, labels)
    yield case("SoftmaxCrossEntropyLoss", scores, labels)


def rankings(s):
    logits = x(1, s.vocabulary)
    yield from (case("TopK", logits, [k], outputs=2) for k in (1, 50, s.vocabulary))
    yield case("TopK", x(1, s.boxes), [s.boxes // 8], outputs=2)
    yield case("TopK", x(1, s.boxes * s.classes), [300], outputs=2)
    yield case("TopK", x(s.tokens, s.width), [5], outputs=2, largest=0)
    yield case("TopK", x(s.tokens, s.width), [s.width], outputs=2)
    yield case("TopK", x(1, s.boxes, s.classes), [1], outputs=2)
    yield case("TopK", x(s.tokens * 4, 8), [2], outputs=2)
    yield case("TopK", x(*s.nchw), [3], outputs=2, axis=1)
    yield case("Unique", x(s.boxes, dtype=i64, span=(0, s.boxes)), outputs=4)
    boxes = given(detections.boxes(s.boxes)[None])
    for classes, limit, least in ((s.classes, 100, 0.25), (1, 300, 0.001), (1, s.boxes, None)):
        scores = given(detections.scores(1, classes, s.boxes))
        yield case("NonMaxSuppression", boxes, scores, [limit], [0.45], least and [least])
    # Most boxes are candidates here, and many must be tried to reach the limit.
    scattered, scores = x(1, s.boxes, 4, span=(1, 60)), x(1, s.classes, s.boxes, span=(0, 1))
    yield case("NonMaxSuppression", scattered, scores, [300], [0.45], [0.25], center_point_box=1)


def normalizations(s):
    image, text = x(*s.nchw), x(*s.text)
    each, row = weights(s.channels, span=(0.5, 2)), weights(s.width, span=(0.5, 2))
    yield case("BatchNormalization", image, each, each, each, each)
    yield case("InstanceNormalization", image, each, each)
    yield case("GroupNormalization", image, each, each, num_groups=s.channels // 2)
    yield case("LayerNormalization", text, row, row)
    yield case("LayerNormalization", x(*s.nhwc), each, each)
    yield case("RMSNormalization", text, row, opset=23)
    yield case("SimplifiedLayerNormalization", text, row)
    yield contrib("SkipLayerNormalization", text, text, row, row)
    yield contrib("SkipSimplifiedLayerNormalization", text, text, row)
    yield from (case("LpNormalization", text), case("LpNormalization", image, axis=1))
    yield case("MeanVarianceNormalization", image)
    yield case("LRN", image, size=5)
    tokens, tables = x(1, s.tokens, dtype=i32, span=(0, 2)), weights(s.tokens, s.width)
    yield contrib("EmbedLayerNormalization", tokens, tokens, *[tables] * 3, row, row, outputs=2)
    stored = *[weights(s.tokens, s.width, dtype=u8)] * 3, *[weights(s.width, dtype=u8)] * 2
    encodings = *[0.01] * 5, *[u8(128)] * 5
    yield contrib("QEmbedLayerNormalization", tokens, tokens, *stored, None, *encodings, outputs=2)


def pools(s):
    image, deep = x(*s.nchw), x(1, s.channels * 4, s.side // 3, s.side // 3)
    for name in ("MaxPool", "AveragePool"):
        yield case(name, image, kernel_shape=[2, 2], strides=[2, 2])
        yield case(name, image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        yield case(name, image, kernel_shape=[3, 3], pads=[1] * 4)
        yield case(name, deep, kernel_shape=[5, 5], pads=[2] * 4)
        yield case(name, x(1, s.channels, s.samples // 8), kernel_shape=[3], strides=[3])
    yield case("AveragePool", image, kernel_shape=[8, 8], strides=[8, 8])
    yield case("MaxPool", deep, kernel_shape=[13, 13], pads=[6] * 4)
    yield case("MaxPool", x(1, 1, s.side * 4, s.side * 4), kernel_shape=[9, 9], pads=[4] * 4)
    yield case("MaxPool", x(*s.nchw, dtype=u8), kernel_shape=[3, 3], strides=[2, 2])
    yield case("MaxPool", x(1, 16, 8, s.side, s.side), kernel_shape=[2] * 3, strides=[2] * 3)
    yield case("MaxPool", image, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    yield contrib("NhwcMaxPool", x(*s.nhwc, dtype=u8), kernel_shape=[3, 3], strides=[2, 2])
    yield case("LpPool", image, kernel_shape=[2, 2], strides=[2, 2])
    yield from (case(f"Global{name}Pool", image) for name in ("Average", "Max", "Lp"))
    yield case("GlobalAveragePool", x(1, s.channels * 32, 7, 7))
    places = given(np.arange(np.prod(s.nchw)).reshape(s.nchw) * 4)
    yield case("MaxUnpool", image, places, kernel_shape=[2, 2], strides=[2, 2])


def resampling(s):
    image, picture, twice = x(*s.nchw), x(1, 3, s.side * 8, s.side * 8), [1.0, 1, 2, 2]
    yield from (case("Resize", image, None, twice, mode=m) for m in ("nearest", "linear", "cubic"))
    smaller = [1, 3, s.side * 3, s.side * 5]
    yield from (case("Resize", picture, None, None, smaller, mode=m) for m in ("nearest", "linear"))
    yield case("Resize", picture, None, None, smaller, mode="linear", antialias=1)
    yield case("Resize", x(*s.nhwc), None, [1.0, 2, 2, 1], mode="linear")
    yield case("Resize", x(1, 21, s.side, s.side), None, [1.0, 1, 4, 4], mode="linear")
    yield case("Upsample", image, twice, opset=9)
    for source in (image, picture):
        grid = x(1, *source.shape[2:], 2, span=(-1.1, 1.1))
        yield from (case("GridSample", source, grid, mode=m) for m in ("linear", "nearest"))
    yield case("AffineGrid", x(1, 2, 3), list(picture.shape))
    boxes, owners = given(detections.boxes(s.tokens, s.side)), given(np.zeros(s.tokens, i64))
    bins = {"output_height": 7, "output_width": 7}
    yield from (case("RoiAlign", image, boxes, owners, sampling_ratio=n, **bins) for n in (2, 0))
    kernel, offsets = weights(s.channels, s.channels, 3, 3), x(1, 18, s.side, s.side)
    yield case("DeformConv", image, kernel, offsets, pads=[1] * 4, opset=22)


def movement(s):
    image, text, heads = x(*s.nchw), x(*s.text), x(1, s.tokens, 12, 64)
    picture = 1, s.side * 4, s.side * 4, 3
    for operand, order in (
        (image, [0, 2, 3, 1]),
        (x(*s.nhwc), [0, 3, 1, 2]),
        (x(*picture), [0, 3, 1, 2]),
        (x(*picture, dtype=u8), [0, 3, 1, 2]),
        (x(1, 3, *picture[1:3]), [0, 2, 3, 1]),
        (heads, [0, 2, 1, 3]),
        (heads, [0, 2, 3, 1]),
        (x(1, s.classes + 4, s.boxes), [0, 2, 1]),
        (x(*s.text, dtype=i64), [0, 2, 1]),
        (x(*s.text, dtype=f16), [0, 2, 1]),
    ):
        yield case("Transpose", operand, perm=order)
    yield from (case("Reshape", image, [1, s.channels, -1]), case("Flatten", image))
    yield from (case("Squeeze", image, [0]), case("Unsqueeze", image, [0]))
    yield from (case(name, image) for name in ("Shape", "Size"))
    yield from (case("Concat", image, image, axis=axis) for axis in (1, 3))
    yield case("Concat", x(s.boxes, 2), x(s.boxes, 2), axis=1)
    yield from (case("Split", text, axis=axis, num_outputs=2, outputs=2) for axis in (1, 2))
    yield case("Slice", image, [0], [s.channels // 2], [1])
    yield case("Slice", image, [0, 1], [s.side] * 2, [2, 3], [2, 2])
    yield case("Slice", text, [-1], [-s.width - 1], [2], [-1])
    for mode in ("constant", "reflect", "edge"):
        yield case("Pad", image, [0, 0, 1, 1] * 2, mode=mode)
    yield case("Expand", x(1, 1, s.tokens, s.tokens), [1, 12, s.tokens, s.tokens])
    yield from (case("Tile", text, repeats) for repeats in ([2, 1, 1], [1, 1, 2]))
    yield from (case("DepthToSpace", image, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield case("SpaceToDepth", image, blocksize=2)
    yield case("CenterCropPad", image, [s.side - 4, s.side + 4], axes=[2, 3])
    yield case("Trilu", x(12, s.tokens, s.tokens))
    yield case("Col2Im", x(1, 9 * 8, s.side**2), [s.side] * 2, [3, 3], pads=[1] * 4)
    yield case("Col2Im", x(1, 4 * s.channels, s.side**2), [2 * s.side] * 2, [2, 2], strides=[2, 2])


def indexing(s):
    def places(extent, *shape):
        return x(*shape, dtype=i64, span=(0, extent))

    text, rows = x(*s.text), x(s.boxes, s.classes)
    yield case("Gather", weights(s.boxes, s.width), places(s.boxes, 1, s.tokens))
    table = weights(s.boxes, s.width // 2, dtype=u8), places(s.boxes, 1, s.tokens)
    scales = weights(s.boxes, s.width // 32)
    yield contrib("GatherBlockQuantized", *table, scales, block_size=32, bits=4)
    yield case("Gather", rows, places(s.boxes, 300))
    yield case("Gather", text, places(s.width, s.width // 2), axis=2)
    yield case("Gather", text, 0, axis=1)
    yield from (case("GatherElements", text, places(s.tokens, *s.text), axis=a) for a in (1, 2))
    yield case("GatherND", rows, places(s.classes, s.boxes, 2))
    yield case("GatherND", rows, places(s.boxes, s.boxes // 4, 1))
    shuffled = given(np.random.default_rng(0).permuted(np.indices(s.text)[2], axis=2))
    yield case("ScatterElements", text, shuffled, text, axis=2)
    yield case("ScatterElements", text, places(s.tokens, *s.text), text, axis=1, reduction="add")
    yield case("Scatter", text, shuffled, text, axis=2, opset=10)
    every_fourth = given(np.arange(0, s.boxes, 4)[:, None])
    yield case("ScatterND", rows, every_fourth, x(s.boxes // 4, s.classes))
    yield case("TensorScatter", x(1, 8, s.tokens, 64), x(1, 8, 1, 64), given([3]), opset=24)
    yield case("OneHot", places(s.width, s.tokens), s.width, [0.0, 1.0])
    yield case("NonZero", x(s.side * 4, s.side * 4, dtype=bool))
    yield case("NonZero", given(detections.scores(s.boxes, s.classes) > 0.25))
    yield case("Compress", rows, x(s.boxes, dtype=bool), axis=0)
    lengths = x(4, dtype=i64, span=(1, s.tokens))
    yield case("ReverseSequence", x(s.tokens, 4, s.width // 4), lengths)


def creation(s):
    yield case("ConstantOfShape", given(s.nchw))
    yield case("Range", given(0), given(s.boxes), given(1))
    yield case("EyeLike", x(s.tokens, s.tokens))
    for name in ("RandomNormal", "RandomUniform"):
        yield case(name, shape=list(s.text), tolerance=None)
        yield case(f"{name}Like", x(*s.text), tolerance=None)
    yield case("Bernoulli", x(*s.text, span=(0, 1)), tolerance=None)
    yield case("Multinomial", x(1, s.vocabulary), tolerance=None)


def signals(s):
    yield from (case(f"{name}Window", given(s.width)) for name in ("Blackman", "Hamming", "Hann"))
    yield case("MelWeightMatrix", given(s.classes), s.width, 16000, 0.0, 8000.0)
    yield from (case("DFT", x(s.tokens, length, 1), onesided=1) for length in (400, 512))
    yield case("DFT", x(1, 1 << s.samples.bit_length(), 2), inverse=1)
    yield from (case("STFT", x(1, s.samples, 1), 160, weights(length)) for length in (400, 512))


def products(s):
    c, text, matrix, bias = s.channels, x(*s.text), weights(s.width, s.width), weights(s.width)
    image, square, same = x(*s.nchw), x(12, s.tokens, s.tokens), [1] * 4
    yield case("Conv", image, weights(c, c, 3, 3), weights(c), pads=same)
    yield case("Conv", image, weights(4 * c, c, 1, 1))
    yield case("Conv", image, weights(c, 1, 3, 3), group=c, pads=same)
    yield case("Conv", x(1, 3, s.side * 4, s.side * 4), weights(c, 3, 7, 7), strides=[2, 2])
    yield case("Conv", x(1, c, s.samples // 16), weights(c, c, 7), dilations=[3])
    yield case("Conv", x(1, 16, 8, s.side // 2, s.side // 2), weights(16, 16, 3, 3, 3))
    yield case("Conv", x(1, 16, 4, s.boxes), weights(1, 16, 1, 1))
    yield case("Conv", x(1, c // 2, s.samples), weights(1, c // 2, 7), pads=[3, 3])
    yield contrib("FusedConv", image, weights(c, c, 3, 3), activation="Relu")
    for outputs, size in ((c // 2, 2), (c // 2, 4), (3, 3)):
        yield case("ConvTranspose", image, weights(c, outputs, size, size), strides=[2, 2])
    yield case("ConvTranspose", image, weights(c, 1, 3, 3), strides=[2, 2], group=c)
    yield from (case("MatMul", a, matrix) for a in (text, x(1, s.width)))
    yield case("MatMul", square, x(12, s.tokens, 64))
    yield case("MatMul", x(12, 1, 64), x(12, 64, 4 * s.tokens))
    yield case("Gemm", x(s.tokens, s.width), matrix, bias, transB=1)
    yield contrib("FusedGemm", x(s.tokens, s.width), matrix, bias, activation="Relu")
    yield contrib("FusedMatMul", x(12, s.tokens, 64), x(12, s.tokens, 64), transB=1, alpha=0.125)
    yield case("Einsum", x(12, s.tokens, 64), x(12, s.tokens, 64), equation="hqd,hkd->hqk")
    yield case("Einsum", x(1, 100, c), image, equation="bqc,bchw->bqhw")
    yield case("Einsum", text, text, equation="btd,btd->bt")
    yield contrib("TransposeMatMul", x(12, s.tokens, 64), x(12, s.tokens, 64), transB=1)
    yield contrib("CausalConvWithState", x(1, s.width, s.tokens), weights(s.width, 1, 4), outputs=2)
    codes, scales = weights(s.width**2 // 2, dtype=u8), weights(s.width**2 // 64)
    sizes = {"K": s.width, "N": s.width, "block_size": 64, "quant_type": 1}
    yield contrib("MatMulBnb4", text, codes, scales, **sizes)
    yield case("Det", x(s.tokens, 3, 3))


def integer_products(s):
    c, image, text = s.channels, x(*s.nchw, dtype=u8), x(s.tokens, s.width, dtype=u8)
    kernel, matrix = weights(c, c, 3, 3, dtype=i8), weights(s.width, s.width, dtype=i8)
    yield case("ConvInteger", image, weights(c, c, 3, 3, dtype=u8), u8(128))
    yield case("MatMulInteger", text, matrix, u8(128))
    yield case("QLinearConv", image, *_BYTES, kernel, *_WEIGHTS, *_SUMS, tolerance=_STEP)
    operands = x(*s.nhwc, dtype=u8), *_BYTES, kernel, *_WEIGHTS, *_SUMS
    yield contrib("QLinearConv", *operands, channels_last=1, tolerance=_STEP)
    yield case("QLinearMatMul", text, *_BYTES, matrix, *_WEIGHTS, *_SUMS, tolerance=_STEP)
    yield contrib("QGemm", text, *_BYTES, matrix, *_WEIGHTS, None, *_SUMS, tolerance=_STEP)
    yield contrib("MatMulIntegerToFloat", text, matrix, 0.05, 0.002, u8(128))
    yield contrib("DynamicQuantizeMatMul", x(*s.text), matrix, *_WEIGHTS, tolerance=1e-3)
    blocks = s.width // 32
    packed, scales = weights(s.width, blocks, 16, dtype=u8), weights(s.width * blocks)
    sizes = {"K": s.width, "N": s.width, "block_size": 32}
    yield from (
        contrib("MatMulNBits", a, packed, scales, **sizes) for a in (x(1, s.width), x(*s.text))
    )
    one = image, *_BYTES
    for name, operands, attributes in (
        ("Add", (*one, *one, *_SUMS), {}),
        ("Mul", (*one, *one, *_SUMS), {}),
        ("LeakyRelu", (*one, *_BYTES), {"alpha": 0.1}),
        ("Sigmoid", (*one, 1 / 256, u8(0)), {}),
        ("Softmax", (text, *_BYTES, 1 / 4096, u8(0)), {"opset": 13}),
        ("AveragePool", (*one, *_BYTES), {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("GlobalAveragePool", (*one, *_BYTES), {}),
        ("Concat", (*_SUMS, *one, *one), {"axis": 1}),
        ("Where", (x(*s.nchw, dtype=bool), *one, *one, *_SUMS), {}),
    ):
        yield contrib(f"QLinear{name}", *operands, tolerance=_STEP)._replace(attributes=attributes)


def attention(s):
    heads, table = x(1, 12, s.tokens, 64, span=(-1, 1)), weights(s.tokens, 32, span=(-1, 1))
    yield from (case("Attention", *[heads] * 3, is_causal=flag, opset=23) for flag in (0, 1))
    yield case("RotaryEmbedding", heads, table, table, given([range(s.tokens)]), opset=23)
    merged, start = x(1, s.tokens, 12 * 64, span=(-1, 1)), given([0])
    yield contrib("RotaryEmbedding", merged, start, table, table)
    yield contrib("MultiHeadAttention", merged, merged, merged, num_heads=12)
    shared, lengths = x(1, s.tokens, 4 * 64), (given(i32([s.tokens - 1])), given(i32(s.tokens)))
    operands = merged, shared, shared, None, None, *lengths
    yield contrib("GroupQueryAttention", *operands, num_heads=12, kv_num_heads=4, outputs=3)
    shape, bias, count = (s.width, 3 * s.width), weights(3 * s.width), max(s.width // 64, 1)
    yield contrib("Attention", x(*s.text, span=(-1, 1)), weights(*shape), bias, num_heads=count)
    operands = x(*s.text, dtype=u8), weights(*shape, dtype=i8), bias, 0.005, 0.002, None, u8(128)
    yield contrib("QAttention", *operands, num_heads=count)


def recurrence(s):
    size = s.channels * 4
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        for steps, batch in ((1, 1), (s.tokens // 2, 1), (s.tokens // 4, 8)):
            matrices = [weights(1, gates * size, size, span=(-0.05, 0.05))] * 2
            operands = x(steps, batch, size), *matrices, weights(1, 2 * gates * size)
            yield case(name, *operands, hidden_size=size)
    operands = x(s.tokens // 2, 1, size), *[weights(2, 4 * size, size)] * 2
    yield case("LSTM", *operands, hidden_size=size, direction="bidirectional")
    operands = operands[0], *[weights(1, size, 4 * size, dtype=i8)] * 2, *[None] * 5
    encodings = [[0.001], np.zeros(1, i8)] * 2
    yield contrib("DynamicQuantizeLSTM", *operands, *encodings, hidden_size=size, tolerance=0.02)


def classical(s):
    def learned(name, *operands, **attributes):
        return case(f"ai.onnx.ml.{name}", *operands, **attributes)

    def numbers(count):
        return np.random.default_rng(count).uniform(-0.2, 0.2, count).tolist()

    count, width, labels = s.tokens * 8, s.channels, list(range(10))
    rows, codes = x(count, width), x(count, dtype=i64, span=(0, 10))
    yield from (learned("Binarizer", rows), learned("Normalizer", rows, norm="L2"))
    yield learned("Scaler", rows, offset=numbers(width), scale=numbers(width))
    yield learned("Imputer", rows, imputed_value_floats=numbers(width), replaced_value_float=np.nan)
    yield learned("ArrayFeatureExtractor", rows, [1, 2, 5])
    yield learned("FeatureVectorizer", rows, rows, inputdimensions=[width] * 2)
    yield learned("LabelEncoder", codes, keys_int64s=labels, values_floats=numbers(10))
    yield learned("OneHotEncoder", codes, cats_int64s=labels)
    yield learned("LinearRegressor", rows, coefficients=numbers(width), intercepts=[0.5])
    model = {"coefficients": numbers(10 * width), "intercepts": numbers(10)}
    yield learned("LinearClassifier", rows, classlabels_ints=labels, outputs=2, **model)
    model = {"kernel_type": "RBF", "kernel_params": [0.002, 0.0, 3.0], "rho": [0.1]}
    model |= {"support_vectors": numbers(s.tokens * width), "coefficients": numbers(s.tokens)}
    yield learned("SVMRegressor", rows, n_supports=s.tokens, **model)
    model |= {"vectors_per_class": [s.tokens // 2] * 2, "classlabels_ints": [0, 1]}
    yield learned("SVMClassifier", rows, outputs=2, **model)


def control(s):
    row = f"float[{s.width}]"
    ways = {"then_branch": "Neg", "else_branch": "Abs"}
    branches = {key: subgraph(f"() => ({row} r) {{ r = {op}(x1) }}") for key, op in ways.items()}
    yield case("If", given(True), x(s.width), **branches)
    step = "{ going = Identity(on) b = Tanh(a) }"
    body = subgraph(f"(int64 i, bool on, {row} a) => (bool going, {row} b) {step}")
    yield case("Loop", given(s.tokens), True, x(s.width), body=body)
    body = subgraph(
        f"({row} a, {row} item) => ({row} b, {row} c) {{ b = Add(a, item) c = Neg(b) }}"
    )
    yield case("Scan", x(s.width), x(s.tokens, s.width), body=body, num_scan_inputs=1, outputs=2)


KINDS = (
    elementwise, conversions, reductions, rankings, normalizations, pools, resampling, movement,
    indexing, creation, signals, products, integer_products, attention, recurrence,
    classical, control,
)  # fmt: skip
