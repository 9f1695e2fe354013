"""The operators of the random ONNX graphs, and the comparison with ONNX Runtime.

Each move adds an operator. It declines (`need`) operands for which ONNX Runtime's answer is not the
standard's, or depends on the order of the elements; docs/onnx.md lists those. An operator that
jumps, or that magnifies an error, takes only operands that are exact.
"""

from contextlib import suppress

import numpy as np

import ranvier
from tests.support.onnx_graphs import Graph, Unfit, need
from tests.support.onnx_text import load, onnx

FLOAT, INTEGERS, BYTES = ("float32",), ("int32", "int64"), ("uint8", "int8")
NUMBERS = (*FLOAT, *FLOAT, *INTEGERS)
ANY = (*NUMBERS, "bool", "uint8")
TOLERANCE = 1e-4
MOVES = []


def move(function):
    MOVES.append(function)
    return function


def has_no_nan(x):
    return x.all(lambda array: array == array)


def is_finite(x):
    return x.all(np.isfinite)


def is_small(x):
    return x.all(lambda array: np.abs(array.astype(float)) < 1000)


def is_filled(x):
    return x.all(np.size)


@move
def smooth_function(g):
    names = "Sigmoid Tanh Erf Softplus Softsign Elu Selu HardSigmoid Atan Asinh Gelu Mish HardSwish"
    name, x = g.choose(*names.split()), g.pick(*FLOAT)
    need(is_finite(x) or name not in ("Gelu", "Mish", "HardSwish"))
    g.add(name, x, exact=False)


@move
def steep_function(g):
    names = "Exp Log Sqrt Reciprocal Sin Cos Asin Acos Sinh Cosh Acosh Atanh"
    g.add(g.choose(*names.split()), g.pick(*FLOAT, exact=True), exact=False)


@move
def exact_function(g):
    if g.chance(0.5):
        g.add(g.choose("Abs", "Neg", "Relu", "Identity"), g.pick(*NUMBERS))
    else:
        names = "Floor Ceil Round Sign IsNaN IsInf ThresholdedRelu Shrink"
        g.add(g.choose(*names.split()), g.pick(*FLOAT, exact=True))


@move
def arithmetic(g):
    name = g.choose("Add", "Sub", "Mul", "Max", "Min", "PRelu")
    x = g.pick(*NUMBERS, exact=name == "Mul")
    y = g.partner(x, exact=name in ("Mul", "PRelu"))
    need(name != "PRelu" or is_finite(y))
    g.add(name, x, y)


@move
def division(g):
    x = g.pick(*NUMBERS, exact=True)
    y, is_real = g.partner(x, exact=True), x.dtype.kind == "f"
    need(is_real or y.all(lambda array: (array != 0) & (array != -1)))
    if g.chance(0.5):
        g.add("Div", x, y, exact=False)
    else:
        need(is_real or (is_small(x) and is_small(y)))
        g.add("Mod", x, y, fmod=1 if is_real else g.integer(0, 1))


@move
def power(g):
    x = g.pick(*NUMBERS, exact=True)
    if x.dtype.kind == "f":
        exponent = g.choose(2, 3, -1, 0, 2**24 + 1, -(2**40) - 1, 2.0, 1.5)
        g.add("Pow", x, g.given(exponent), exact=False)
    else:
        need(is_small(x))
        g.add("Pow", x, g.given(g.integer(0, 3), g.choose(np.int64, np.float32)))


@move
def comparison(g):
    x = g.pick(*NUMBERS, exact=True)
    name = g.choose("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    flags = g.add(name, x, g.partner(x, exact=True))
    g.add("Where", flags, g.partner(x), x)


@move
def logic(g):
    x = g.pick("bool", *INTEGERS)
    prefix = "" if x.dtype == bool else "Bitwise"
    g.add(prefix + g.choose("And", "Or", "Xor"), g.add(prefix + "Not", x), g.partner(x))


@move
def cast(g):
    x, target = g.pick(*ANY, exact=True), np.dtype(g.choose(*ANY))
    if x.dtype.kind == "f" and target.kind in "iu":
        need(x.all(lambda array: (array >= (0 if target.kind == "u" else -99)) & (array < 200)))
    g.add("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(target), exact=is_small(x))


@move
def clip(g):
    x = g.pick(*NUMBERS)
    g.add("Clip", x, g.given(g.integer(-3, 1), x.dtype), g.given(g.integer(-1, 3), x.dtype))


@move
def reduction(g):
    name = g.choose(*["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
    x = g.pick(*NUMBERS, exact=name == "Prod")
    if x.dtype.kind != "f":
        # ONNX Runtime sums in float64, and saturates what does not fit.
        is_safe = name in ("Max", "Min") or (name in ("Mean", "L2") and x.dtype == np.int32)
        need(name not in ("Prod", "LogSumExp") and (is_safe or is_small(x)))
    need(name not in ("Max", "Min") or has_no_nan(x))
    need(name not in ("Prod", "LogSumExp") or (is_finite(x) and max(a.size for a in x.arrays) < 40))
    need(is_filled(x) or name != "Mean")
    axes = sorted({g.axis(x) % x.rank for _ in range(g.integer(1, 2))})
    keeps, exact = g.integer(0, 1), name in ("Max", "Min")
    g.add("Reduce" + name, x, g.constant(axes), keepdims=keeps, exact=exact)


@move
def ranking(g):
    x = g.pick(*NUMBERS, exact=True)
    need(is_filled(x))
    if g.chance(0.5):
        k = g.given([g.integer(1, 3)])
        g.add("TopK", x, k, axis=g.axis(x), largest=g.integer(0, 1), outputs=2)
    else:
        need(has_no_nan(x))
        options = {"keepdims": g.integer(0, 1), "select_last_index": g.integer(0, 1)}
        g.add(g.choose("ArgMax", "ArgMin"), x, axis=g.axis(x), **options)


@move
def running_sum(g):
    x, options = g.pick(*NUMBERS), {"exclusive": g.integer(0, 1), "reverse": g.integer(0, 1)}
    g.add("CumSum", x, g.constant(g.axis(x)), exact=False, **options)


@move
def normalization(g):
    x = g.pick(*FLOAT, ranks=(2, 3, 4), exact=True)
    need(is_small(x) and is_filled(x))
    name = g.choose("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "Layer", "RMS", "Batch")
    if name in ("Layer", "RMS"):
        g.add(f"{name}Normalization", x, g.weights(x.shape[-1]), epsilon=0.01, exact=False)
    elif name == "Batch":
        parameters = [g.weights(x.shape[1]) for _ in range(3)]
        variance = g.constant(np.full(x.shape[1], 2), np.float32)
        g.add("BatchNormalization", x, *parameters, variance, exact=False)
    else:
        g.add(name, x, axis=g.axis(x), exact=False)


@move
def rearrangement(g):
    x = g.pick(*ANY)
    match g.integer(0, 7):
        case 0:
            need(x.rank)
            g.add("Transpose", x, perm=g.rng.permutation(x.rank).tolist())
        case 1:
            g.add("Reshape", x, g.given(g.choose([-1], [0, -1], [-1, 1], [0, 1, -1])))
        case 2:
            g.add("Flatten", x, axis=g.axis(x))
        case 3:
            g.add(g.choose("Unsqueeze", "Squeeze"), x, g.constant([g.axis(x)]))
        case 4:
            need(x.rank)
            g.add("Tile", x, g.given(g.integers(1, 2, x.rank)))
        case 5:
            g.add("Expand", x, g.given([2] + [1] * x.rank))
        case 6:
            g.add("Concat", x, g.partner(x), x, axis=g.axis(x))
        case 7:
            g.add("Trilu", x, g.given(g.integer(-2, 2)), upper=g.integer(0, 1))


@move
def cut(g):
    x = g.pick(*ANY)
    match g.integer(0, 2):
        case 0:
            start, end = (g.given([g.choose(*range(-4, 5), 2**40, -(2**40))]) for _ in range(2))
            g.add("Slice", x, start, end, g.constant([g.axis(x)]), g.constant([g.choose(1, 2, -1)]))
        case 1:
            g.add("Split", x, axis=g.axis(x), num_outputs=2, outputs=2)
        case 2:
            need(x.rank and is_filled(x))
            mode = g.choose("constant", "edge", "reflect", "wrap")
            g.add("Pad", x, g.given(g.integers(0, 2, 2 * x.rank)), mode=mode)


@move
def indexing(g):
    x = g.pick(*ANY, ranks=(1, 2, 3), exact=True)
    need(is_filled(x))
    axis = g.axis(x)
    extent = min(array.shape[axis] for array in x.arrays)
    indices = g.given(g.rng.integers(-extent, extent, g.integers(1, 2, x.rank)))
    match g.integer(0, 4):
        case 0 | 1:
            g.add(g.choose("Gather", "GatherElements"), x, indices, axis=axis)
        case 2:
            updates = g.weights(*indices.shape, dtype=x.dtype)
            g.add("ScatterElements", x, indices, updates, axis=axis, reduction="add")
        case 3:
            g.add("NonZero", x)
        case 4:
            g.add("Compress", x, g.weights(extent, dtype=bool), axis=axis)


@move
def product(g):
    x = g.pick(*NUMBERS, ranks=(1, 2, 3, 4))
    depth, columns = x.shape[-1], g.choose(1, 3, 20)
    need(is_filled(x))
    if x.rank == 2 and g.chance(0.5):
        weights, bias = g.weights(columns, depth), g.weights(columns)
        g.add("Gemm", x, weights, bias, transB=1, alpha=0.5, beta=g.choose(1.0, 2.0), exact=False)
    else:
        shape = g.choose([depth], [depth, columns], [2, depth, columns])
        g.add("MatMul", x, g.weights(*shape, dtype=x.dtype), exact=False)


@move
def integer_product(g):
    x = g.pick("uint8", ranks=(1, 2, 3))
    need(is_filled(x))
    shape = g.choose([x.shape[-1]], [x.shape[-1], 3], [2, x.shape[-1], 3])
    # Pairs of products of larger weights saturate in ONNX Runtime on some processors.
    weights = g.given(g.data(shape, np.int8, plain=True) // 2)
    zero, weight_zero = g.weights(dtype=np.uint8), g.given(g.integer(-1, 1), np.int8)
    if g.chance(0.5):
        g.add("MatMulInteger", x, weights, zero, weight_zero)
    else:
        step, out = g.given(0.25, np.float32), g.given(16, np.float32)
        g.add("QLinearMatMul", x, step, zero, weights, step, weight_zero, out, zero)


@move
def quantization(g):
    x = g.pick(*FLOAT, exact=True)
    need(has_no_nan(x))
    parameters = g.given(g.choose(0.5, 0.03125), np.float32), g.weights(dtype=g.choose(*BYTES))
    g.add("DequantizeLinear", g.add("QuantizeLinear", x, *parameters), *parameters)


def sliding(g, x):
    count = x.rank - 2
    window = g.integers(1, 4, count)
    return window, {
        "strides": g.integers(1, 3, count),
        "dilations": g.integers(1, g.choose(1, 2), count),
        "pads": [g.integer(0, size - 1) for size in window * 2],
    }


@move
def convolution(g):
    x = g.pick(*FLOAT, ranks=(3, 4, 4))
    need(is_filled(x))
    (window, options), channels = sliding(g, x), x.shape[1]
    groups = g.choose(1, 1, channels)
    outputs = g.choose(1, 3, 16)
    if g.chance(0.5):
        name, weights = "Conv", g.weights(groups * outputs, channels // groups, *window)
    else:
        name, weights = "ConvTranspose", g.weights(channels, outputs, *window)
    bias = g.weights(groups * outputs) if g.chance(0.5) else None
    g.add(name, x, weights, bias, group=groups, exact=False, **options)


@move
def pool(g):
    name = g.choose("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool")
    x = g.pick(*FLOAT, ranks=(3, 4, 4), exact=name == "MaxPool")
    need(is_filled(x) and ("Max" not in name or is_finite(x)))
    if "Global" in name:
        g.add(name, x, exact=False)
        return
    window, options = sliding(g, x)
    if g.chance(0.2):
        window = options["strides"] = [g.choose(9, 300)] * len(window)
    # A dilated window may step over a small image, and see nothing.
    need(max(options["dilations"]) == 1 or x.all(lambda array: min(array.shape[2:]) > 1))
    if name == "AveragePool":
        options["count_include_pad"] = g.integer(0, 1)
    options |= {"outputs": g.integer(1, 2)} if name == "MaxPool" else {"exact": False}
    g.add(name, x, kernel_shape=window, ceil_mode=g.integer(0, 1), **options)


@move
def resize(g):
    x, mode = g.pick(*FLOAT, ranks=(4,)), g.choose("nearest", "linear", "cubic")
    need(is_filled(x) and (mode == "nearest" or is_finite(x)))
    transforms = "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    options = {
        "coordinate_transformation_mode": g.choose(*transforms, "half_pixel_symmetric"),
        "nearest_mode": g.choose("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    if g.chance(0.5):
        target = [g.given([1, 1, g.choose(2, 3), g.choose(0.5, 1.7, 2)], np.float32)]
    else:
        front = g.add("Shape", x, end=2)
        target = [None, g.add("Concat", front, g.given(g.integers(1, 22, 2)), axis=0)]
    g.add("Resize", x, None, *target, mode=mode, exact=mode == "nearest", **options)


@move
def grid_sample(g):
    x = g.pick(*FLOAT, ranks=(4,))
    need(is_filled(x) and is_finite(x))
    points = g.data((x.shape[0], 2, 3, 2), np.float32, plain=True) * g.choose(0.5, 0.5, 1024)
    options = {
        "mode": g.choose("linear", "nearest", "cubic"),
        "padding_mode": g.choose("zeros", "border", "reflection"),
    }
    g.add("GridSample", x, g.given(points), align_corners=g.integer(0, 1), exact=False, **options)


@move
def attention(g):
    x = g.pick(*FLOAT, ranks=(4,), exact=True)
    need(is_filled(x) and is_small(x))
    (batch, heads, queries, width), keys = x.shape, g.integer(1, 5)
    shared = g.choose(1, heads)
    key, value = g.weights(batch, shared, keys, width), g.weights(batch, shared, keys, 3)
    mask = g.weights(queries, keys, dtype=g.choose(bool, np.float32)) if g.chance(0.6) else None
    options = {"is_causal": g.integer(0, 1), "softcap": g.choose(0.0, 2.0)}
    g.add("Attention", x, key, value, mask, exact=False, **options)


@move
def image_layer(g):
    x = g.pick(*FLOAT, ranks=(4,), exact=True)
    need(is_filled(x))
    match g.integer(0, 3):
        case 0:
            g.add("DepthToSpace", g.add("Tile", x, g.constant([1, 4, 1, 1])), blocksize=2)
        case 1:
            need(is_finite(x))
            g.add("LRN", x, size=g.choose(1, 3, 41), alpha=0.01, exact=False)
        case 2:
            need(is_small(x))
            scale, bias = g.weights(x.shape[1]), g.weights(x.shape[1])
            g.add("InstanceNormalization", x, scale, bias, epsilon=0.01, exact=False)
        case 3:
            equation = g.choose("abcd,abed->abce", "abcd,abcd->ba", "...c,...d->...cd")
            g.add("Einsum", x, x, equation=equation, exact=False)


@move
def recurrence(g):
    x, (name, gates) = g.pick(*FLOAT, ranks=(3,)), g.choose(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    need(is_filled(x) and is_small(x))
    (steps, batch, depth), direction = x.shape, g.choose("forward", "reverse", "bidirectional")
    rows = (2 if direction == "bidirectional" else 1, 2 * gates)
    weights = (g.given(g.data((*rows, n), np.float32, plain=True) / 8) for n in (depth, 2))
    lengths = g.given(g.integers(1, steps, batch), np.int32) if g.chance(0.5) else None
    options = {"hidden_size": 2, "direction": direction, "outputs": 2, "exact": False}
    g.add(name, x, *weights, None, lengths, **options)


@move
def counting(g):
    x = g.pick("int64", ranks=(1, 2))
    match g.integer(0, 2):
        case 0:
            g.add("OneHot", x, g.given(4), g.constant([-1, 2], np.float32), axis=g.axis(x))
        case 1:
            g.add("Unique", x, sorted=g.integer(0, 1), outputs=4)
        case 2:
            g.add("Range", g.constant(g.integer(-2, 3)), g.add("Size", x), g.given(g.integer(1, 3)))


def random_graph(seed):
    g = Graph(seed)
    length = g.integer(2, 10)
    while len(g.nodes) < length:
        with suppress(Unfit):
            g.choose(*MOVES)(g)
    return g.finish()


def search(seed, device="cpu"):
    """How the device alone differs from ONNX Runtime on this seed's graph, or None."""
    model, feeds, outputs = random_graph(seed)
    try:
        compiled = load(model).compile([device], 1, False)
        for number, feed in enumerate(feeds):
            for found, x in zip(compiled.run(feed), outputs, strict=True):
                room = 0 if x.is_exact else TOLERANCE * x.scale
                if problem := _difference(found, x.arrays[number], room):
                    (maker,) = (node.op_type for node in model.graph.node if x.name in node.output)
                    return f"feed {number}, {x.name} of {maker}: {problem}"
    except ranvier.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def _difference(found, expected, room):
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{found.shape} is not {expected.dtype}{expected.shape}"
    if found.dtype.kind == "f":
        wrong = ~np.isclose(found, expected, rtol=1e-6, atol=room, equal_nan=True)
    else:
        wrong = found != expected
    return f"{found[wrong][:4]} is not {expected[wrong][:4]}" if wrong.any() else None
