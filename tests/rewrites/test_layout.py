import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.types import i32
from tests.support.tracing import BATCH, LENGTH, names, simplified, typed, weights


def padded(x, width, fill=0, mode="constant"):
    return x.pad([(0, 0), (width, width), (0, 0)], fill, mode)


CASES = {
    "reshapes": (lambda x: x.reshape(-1, 4).reshape(BATCH, 24).reshape(*x.shape), ""),
    "transposes": (lambda x: x.transpose(1, 2, 0).transpose(0, 2, 1), "Transpose"),
    "moved extent of 1": (lambda x: x.unsqueeze(1).transpose(0, 2, 3, 1), "Reshape"),
    "slices": (lambda x: x.slice(1, 1, 5).slice(1, 4, 2, -2).slice(2, 1, 2), "Slice"),
    "two flips": (lambda x: x.flip(0).flip(0), ""),
    "pads": (lambda x: padded(padded(x, 1), 2), "Pad"),
    "pads with two fills": (lambda x: padded(padded(x, 1), 2, fill=1), "Pad Pad"),
    "two reflections": (
        lambda x: padded(padded(x, 1, mode="reflect"), 2, mode="reflect"),
        "Pad Pad",
    ),
    "unpadded": (lambda x: padded(x, 2).slice(1, 2, 6), ""),
    "slice of one part": (lambda x: x.concat([-x, x], 1).slice(1, 6, 6), "neg"),
    "slice of two parts": (lambda x: x.concat([x, -x], 1).slice(1, 3, 6), "Concat Slice"),
    "symbolic parts": (lambda x: x.concat([-x], 0).slice(0, BATCH, BATCH), "neg"),
    "nested concats": (lambda x: x.concat([x.concat([-x], 1), x], 1), "neg Concat"),
    "split and joined": (lambda x: x.slice(1, 0, 2).concat([x.slice(1, 2, 4)], 1), ""),
    "rolled": (lambda x: x.slice(1, 2, 4).concat([x.slice(1, 0, 2)], 1), "Slice Slice Concat"),
    "evenly spaced gather": (lambda x: x.gather(np.array([5, 3, 1]), 1), "Slice"),
    "uneven gather": (lambda x: x.gather(np.array([5, 3, 2]), 1), "Gather"),
    "gather that may fail": (lambda x: x.gather(np.array([1]), 0), "Gather"),
}


@pytest.mark.parametrize("name", CASES)
def test_movement(name):
    function, expected = CASES[name]
    assert names(simplified(function, typed(BATCH, 6, 4))) == expected


def conv(x, channels=8):
    """A convolution of an NCHW image, as ONNX's is lowered."""
    window = ops.Window(padding=((1, 1), (1, 1)))
    image = x.transpose(0, 2, 3, 1).apply(ops.Conv2d(window), weights(channels, 3, 3, x.shape[1]))
    return image.transpose(0, 3, 1, 2) + weights(channels, 1, 1)


def squeeze_and_excite(x):
    return x * conv(conv(x.reduce("max", [2, 3]), 2).clamp(0)).clamp(0, 1)


def upsampled(x):
    n, c, h, w = x.shape
    return x.reshape(n, c, h, 1, w, 1).broadcast_to(n, c, h, 2, w, 2).reshape(n, c, 2 * h, 2 * w)


def instance_norm(x):
    centred = x - x.reduce("add", [2, 3]) / x.like(x.shape[2] * x.shape[3])
    return centred / ((centred * centred).reduce("add", [2, 3]) + 1).unary("sqrt")


BETWEEN_CONVOLUTIONS = {
    "batch norm and swish": lambda x: (y := x * weights(8, 1, 1) + 2) * y.clamp(0, 6),
    "residual": lambda x: (x + conv(x.clamp(0))).clamp(0),
    "squeeze and excite": squeeze_and_excite,
    "split and concat": lambda x: conv(x.slice(1, 0, 4)).concat([x.slice(1, 4, 4)], 1),
    "reflected": lambda x: x.pad([(0, 0), (0, 0), (1, 1), (1, 1)], mode="reflect"),
    "resized": lambda x: x.gather(x.iota(2 * LENGTH, i32) >> 1, 2).gather(np.array([0, 0, 3]), 3),
    "repeated": upsampled,
    "instance norm": instance_norm,
    "spatial attention": lambda x: (
        x * conv(x.reduce("max", [1]).concat([x.reduce("min", [1])], 1), 1)
    ),
    "flattened": lambda x: (x.reshape(BATCH, 8, -1) * weights(8, 1)).reshape(*x.shape),
}


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_channels_first_costs_no_transpose_between_convolutions(name):
    graph = simplified(
        lambda x: conv(BETWEEN_CONVOLUTIONS[name](conv(x))), typed(BATCH, 3, LENGTH, 4)
    )
    first, *between, last = names(graph).split()
    assert (first, last) == ("Transpose", "Transpose")
    assert "Transpose" not in between


def test_a_channel_shuffle_is_one_transpose():
    def function(x):
        groups = conv(x).reshape(BATCH, 2, 4, 5, 5).transpose(0, 2, 1, 3, 4)
        return conv(groups.reshape(BATCH, 8, 5, 5))

    graph = simplified(function, typed(BATCH, 3, 5, 5))
    assert names(graph) == "Transpose Conv2d add Reshape Transpose Reshape Conv2d add Transpose"


def test_the_input_joins_a_residual_in_the_new_layout():
    graph = simplified(lambda x: conv((conv(x) + x).clamp(0)), typed(BATCH, 8, 5, 5))
    assert names(graph) == "Transpose Conv2d add add Clamp Conv2d add Transpose"


def test_a_reshape_moves_past_the_epilogue():
    def function(x):
        y = x.reshape(-1, 4).apply(ops.MatMul(), weights(4, 4)).reshape(*x.shape) + weights(4)
        return (y * y.unary("erf") + x).clamp(0)

    graph = simplified(function, typed(BATCH, LENGTH, 4))
    assert names(graph) == "Reshape MatMul add erf mul add Clamp Reshape"
