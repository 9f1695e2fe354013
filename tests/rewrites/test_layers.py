import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.types import f16, f32, i8, i32
from tests.support.tracing import BATCH, LENGTH, names, simplified, typed, weights

IMAGE, BYTES = typed(BATCH, LENGTH, 6, 4), typed(BATCH, LENGTH, 6, 4, dtype=i8)
BORDER = [(0, 0), (1, 1), (0, 1), (0, 0)]


def conv(x, channels=40, size=3, **attributes):
    depth = x.shape[3] // attributes.get("groups", 1)
    return x.apply(ops.Conv2d(**attributes), weights(channels, size, size, depth, dtype=x.dtype))


def quantized(sums, zero_point=0):
    channels = sums.shape[-1]
    requantize = ops.Requantize(ops.Rounding.DOUBLE, i8, zero_point)
    biased = sums + weights(channels, dtype=i32)
    return biased.apply(requantize, (1 << 30) + np.arange(channels), 39).clamp(-100)


def max_pool(x, size=3):
    return x.apply(ops.Pool2d("max", (size, size), ops.Window(stride=(2, 2))))


def batch_norm(x):
    channels = x.shape[-1]
    return (x - weights(channels)) / (abs(weights(channels)) + 1) * weights(1, channels) + 0.5


CASES = {
    "quantized layer": (BYTES, lambda x: quantized(conv(x)), "Conv2d add Requantize"),
    "zero padding": (IMAGE, lambda x: conv(x.pad(BORDER)), "Conv2d"),
    "zero point padding": (BYTES, lambda x: conv(x.pad(BORDER, 5), input_zero_point=5), "Conv2d"),
    "other padding": (BYTES, lambda x: conv(x.pad(BORDER), input_zero_point=5), "Pad Conv2d"),
    "padded signal": (
        IMAGE,
        lambda x: conv(x.reshape(-1, 6, 4).pad([(0, 0), (1, 1), (0, 0)]).unsqueeze(1), size=1),
        "Reshape Conv2d",
    ),
    "batch of weights": (
        IMAGE,
        lambda x: x.apply(ops.MatMul(), weights(1, 1, 1, 4, 5)),
        "MatMul Reshape",
    ),
    "weights on the left": (
        BYTES,
        lambda x: x.like(weights(5, 4, dtype=i8)).apply(
            ops.MatMul(input_zero_point=3), x.move_axis(2, 3)
        ),
        "MatMul Transpose",
    ),
    "one hot": (
        BYTES,
        lambda x: (
            x.unsqueeze(-1)
            .compare("==", np.arange(90))
            .cast(f32)
            .apply(ops.MatMul(), weights(90, 3))
        ),
        "Clamp Cast add Gather",
    ),
    "masked after a reshape": (
        IMAGE,
        lambda x: (
            conv(x, size=1).reshape(BATCH, -1, 40) * x.reduce("max", [3]).reshape(BATCH, -1, 1)
        ),
        "Conv2d Reduce mul Reshape",
    ),
    "least padding": (BYTES, lambda x: max_pool(x.pad(BORDER, -128)), "Pool2d"),
    "zeros that can win": (IMAGE, lambda x: max_pool(x.pad(BORDER)), "Pad Pool2d"),
    "zeros round a relu": (IMAGE, lambda x: max_pool(x.clamp(0).pad(BORDER)), "Clamp Pool2d"),
    "window of zeros": (IMAGE, lambda x: max_pool(x.clamp(0).pad(BORDER), 1), "Clamp Pad Slice"),
    "global pool": (typed(BATCH, 3, 3, 4), max_pool, "Reduce"),
    "depthwise": (BYTES, lambda x: conv(x, 8, groups=4, weight_zero_point=2), "DepthwiseConv2d"),
    "grouped": (IMAGE, lambda x: conv(x, 8, groups=2), "Conv2d"),
    "batch norm": (IMAGE, lambda x: -batch_norm(conv(x)), "Conv2d add"),
    "depthwise norm": (IMAGE, lambda x: batch_norm(conv(x, 8, groups=4)), "DepthwiseConv2d add"),
    "dense norm": (IMAGE, lambda x: batch_norm(x.apply(ops.MatMul(), weights(4, 5))), "MatMul add"),
    "half weights": (IMAGE, lambda x: conv(x.cast(f16)) * 0.3, "Cast Conv2d mul"),
    "scale per column": (IMAGE, lambda x: conv(x) * weights(4, 1), "Conv2d mul"),
    "shared sums": (IMAGE, lambda x: (y := conv(x)) + y * 0.3, "Conv2d mul add"),
    "scaled input": (IMAGE, lambda x: conv(x * weights(4)), "Conv2d"),
    "scaled depthwise input": (
        IMAGE,
        lambda x: conv(x * weights(4), 8, groups=4),
        "DepthwiseConv2d",
    ),
    "integer scale": (BYTES, lambda x: conv(x) * 3, "Conv2d mul"),
    "crop": (IMAGE, lambda x: (conv(x.pad(BORDER)) + 1).slice(2, 0, 4), "Conv2d add"),
    "crop past the padding": (IMAGE, lambda x: conv(x).slice(2, 1, 2), "Conv2d Slice"),
    "narrow heads": (
        BYTES,
        lambda x: [quantized(conv(x, n)) for n in (2, 5, 3)],
        "Conv2d add Requantize Slice Slice Slice",
    ),
    "unlike heads": (
        BYTES,
        lambda x: [quantized(conv(x, n), n) for n in (2, 5)],
        "Conv2d add Requantize Conv2d add Requantize",
    ),
    "wide heads": (IMAGE, lambda x: [conv(x, 16), conv(x, 32)], "Conv2d Conv2d"),
    "gates": (
        IMAGE,
        lambda x: [
            (x.apply(ops.MatMul(), weights(4, n)) + weights(n)).unary(f)
            for n, f in ((3, "tanh"), (4, "sigmoid"))
        ],
        "MatMul add Slice tanh Slice sigmoid",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_layer(name):
    type, function, expected = CASES[name]
    assert names(simplified(function, type)) == expected


def test_a_large_table_is_not_copied_for_each_product_that_shares_it():
    def function(*steps):
        table = steps[0].like(weights(100, 200), f32)
        hot = (x.unsqueeze(-1).compare("==", np.arange(100)).cast(f32) for x in steps)
        return [x.apply(ops.MatMul(), table) for x in hot]

    graph = simplified(function, *[typed(4, dtype=i8)] * 3)
    assert len({v for node in graph.nodes for v in node.inputs if v.shape[-1:] == (200,)}) == 1


def test_a_scale_that_would_overflow_the_weights_stays():
    def function(x):
        return x.apply(ops.MatMul(), np.full((4, 40), 1e30)) * 1e30

    with np.errstate(all="ignore"):
        assert names(simplified(function, IMAGE)) == "MatMul mul"


@pytest.mark.parametrize("batch", [1, 2, BATCH])
@pytest.mark.parametrize("block", [(2, 2), (3, 1), (1, 2), (2, 3)])
@pytest.mark.parametrize("dtype", [f32, i8])
def test_space_to_batch_becomes_dilation(batch, block, dtype):
    down, across = block

    def function(x):
        rows, columns = (-11 - 2 * down) % down, (-7 - 2 * across) % across
        x = x.pad([(0, 0), (down, down + rows), (across, across + columns), (0, 0)])
        height, width = x.shape[1] // down, x.shape[2] // across
        parts = x.reshape(batch, height, down, width, across, 4).transpose(2, 4, 0, 1, 3, 5)
        y = conv(parts.reshape(-1, height, width, 4))
        y = (quantized(y) if dtype == i8 else y + 1).reshape(down, across, batch, *y.shape[1:])
        y = y.transpose(2, 3, 0, 4, 1, 5).reshape(batch, -1, (width - 2) * across, 40)
        return y.slice(1, 0, 11).slice(2, 0, 7)

    graph = simplified(function, typed(batch, 11, 7, 4, dtype=dtype))
    assert names(graph) == ("Conv2d add Requantize" if dtype == i8 else "Conv2d add")
    assert graph.nodes[0].op.window == ops.Window((1, 1), block, ((down,) * 2, (across,) * 2))


@pytest.mark.parametrize("seed", range(60))
def test_taps_that_see_only_padding_are_dropped(seed):
    random = np.random.default_rng(seed)
    image, size, stride, dilation = (tuple(random.integers(1, n, 2).tolist()) for n in (5, 6, 4, 7))
    padding = []
    for taps, gap in zip(size, dilation, strict=True):
        before = int(random.integers(0, taps * gap))
        padding.append((before, max((taps - 1) * gap - before, 0)))
    window = ops.Window(stride, dilation, tuple(padding))
    op, *operands = [
        (ops.Conv2d(window, input_zero_point=3), weights(2, *size, 4, dtype=i8)),
        (ops.DepthwiseConv2d(window), weights(*size, 4, 1, dtype=i8)),
        (ops.Pool2d("max", size, window),),
    ][seed % 3]
    graph = simplified(lambda x: x.apply(op, *operands), typed(1, *image, 4, dtype=i8))
    for node in graph.nodes:
        for axis, taps in enumerate(taps_of(node)):
            window = node.op.window
            positions = np.arange(node.output.shape[axis + 1]) * window.stride[axis]
            ends = np.array([[0], [taps - 1]]) * window.dilation[axis] - window.padding[axis][0]
            first, last = positions + ends
            # A tap can go only with a whole gap of the padding, which is never negative.
            before, after = (width >= window.dilation[axis] for width in window.padding[axis])
            assert taps == 1 or not before or first.max() >= 0
            assert taps == 1 or not after or last.min() < image[axis] + window.stride[axis] - 1


def taps_of(node):
    match node.op:
        case ops.Pool2d():
            return node.op.size
        case ops.Conv2d():
            return node.inputs[1].shape[1:3]
        case ops.DepthwiseConv2d():
            return node.inputs[1].shape[:2]
    return ()


@pytest.mark.parametrize("kind", range(3))
def test_a_window_of_nine_over_an_image_of_two_keeps_three_taps(kind):
    window = ops.Window(padding=((4, 4), (4, 4)))
    op, *operands = [
        (ops.Conv2d(window), weights(2, 9, 9, 4)),
        (ops.DepthwiseConv2d(window), weights(9, 9, 4, 1)),
        (ops.Pool2d("max", (9, 9), window),),
    ][kind]
    (node,) = simplified(lambda x: x.apply(op, *operands), typed(1, 2, 2, 4)).nodes
    assert (taps_of(node), node.op.window.padding) == ((3, 3), ((1, 1), (1, 1)))


def test_a_vast_dilation_leaves_the_middle_tap():
    window = ops.Window(dilation=(500, 500), padding=((500, 500), (500, 500)))
    (node,) = simplified(lambda x: conv(x, window=window), typed(1, 6, 6, 4)).nodes
    assert node.inputs[1].shape[1:3] == (1, 1)
