"""Symbolic shapes, the conditions on inputs, and contradictions."""

import random

import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import emit_mlir
from ranvier.graph import dims
from ranvier.model import internals
from tests.support import tosa_oracle
from tests.support.tosa_text import Function, array, load, run, tensor

IMAGE = (None, None, None, 3)


def test_an_extent_is_an_expression_with_its_conditions():
    f = Function()
    model = load(f.returning(f.conv2d(f.conv2d(f.input("x", None), stride=2))))
    shapes = {"x": ("batch", "height", 224, 3)}
    (port,) = model.compile(["reference"], shapes=shapes).outputs
    assert str(port.shape) == "(batch, (height - 5) // 2, 224, 3)"
    conditions = {str(r.condition) for r in internals.lower(model, shapes).requirements}
    assert conditions == {"height % 2 == 1", "height >= 7"}
    with pytest.raises(ranvier.ShapeError, match="must end at the edge"):
        model.compile(["reference"]).run(np.zeros((1, 8, 1, 3), np.float32))


def test_ranks_flow_backwards_and_past_unranked_tensors():
    f = Function()
    x, y = f.input("x", None), f.input("y", None)
    flat = f.add("reshape", f.add("exp", y), f.shape(-1, 4))
    model = load(f.returning(f.add("abs", x), f.conv2d(f.add("exp", x)), flat, f.add("abs", y)))
    ranks = [port.shape and len(port.shape) for port in model.outputs]
    assert ranks == [4, 4, 2, None]
    assert (model.outputs[0].shape[3], model.outputs[2].shape[1]) == (3, 4)


def test_declared_extents_do_not_bind_a_resized_input():
    f = Function()
    text = f.returning(f.add("abs", f.input("x", (1, 2)), type=tensor((1, 2))))
    assert run(text, np.zeros((5, 2), np.float32))[0].shape == (5, 2)


def window(f, x, rows):
    return f.add("slice", x, f.shape(0, 0, 0, 0), f.shape(1, rows, 1, 1))


def stacked(f, x, rows):
    return f.add("concat", x, f.ones(1, rows, 1, 3), axis="3 : i32")


def pooled(f, x):
    steps = {"kernel": array(2, 1), "stride": array(2, 1), "pad": array(0, 0, 0, 0)}
    return f.add("max_pool2d", x, **steps)


CONTRADICTIONS = {
    "channels": lambda f, x: (f.conv2d(x, channels=8), f.conv2d(x, channels=4)),
    "two extents": lambda f, x: (stacked(f, x, 4), f.conv2d(x, size=5)),
    "a bound, then an extent": lambda f, x: (window(f, x, 10), stacked(f, x, 5)),
    "an extent, then a bound": lambda f, x: (stacked(f, x, 5), window(f, f.add("abs", x), 10)),
    "odd and even": lambda f, x: (f.conv2d(x, stride=2), pooled(f, x)),
    "through a stride": lambda f, x: (stacked(f, pooled(f, x), 3), window(f, x, 9)),
    "an operand's maker": lambda f, x: (f.conv2d(f.conv2d(x, channels=3), channels=4),),
}
CULPRITS = [
    ("conv2d", "conv2d"), ("concat", "conv2d"), ("slice", "concat"), ("concat", "slice"),
    ("conv2d", "max_pool2d"), ("concat", "slice"), ("conv2d", "conv2d"),
]  # fmt: skip


@pytest.mark.parametrize(("case", "culprits"), list(zip(CONTRADICTIONS, CULPRITS, strict=True)))
def test_a_contradiction_that_mlir_misses_names_both_operators(case, culprits):
    f = Function()
    text = f.returning(*CONTRADICTIONS[case](f, f.input("x", (None,) * 4)))
    tosa_oracle.call("tosa-opt", input=text.encode())
    with pytest.raises(ranvier.ShapeError) as caught:
        load(text)
    for name in culprits:
        assert str(caught.value).count(f"(tosa.{name} ") >= culprits.count(name)


def test_shape_operators_compute_on_symbols():
    f, one, two = Function(), "!tosa.shape<1>", "!tosa.shape<2>"
    x = f.input("x", (None, 6))
    rows = f.add("mul_shape", f.add("dim", x, axis=0, type=one), f.shape(4), type=one)
    sizes = f.add(
        "concat_shape", f.add("div_ceil_shape", rows, f.shape(2), type=one), f.shape(3), type=two
    )
    text = f.returning(f.add("reshape", x, sizes))
    assert str(load(text).outputs[0].shape) == "(2 * x_0, 3)"
    assert run(text, np.zeros((5, 6), np.float32))[0].shape == (10, 3)


def test_a_shape_may_be_an_input():
    text = """func.func @main(%x: tensor<6xf32>, %s: !tosa.shape<2>) -> tensor<*xf32> {
      %0 = tosa.reshape %x, %s : (tensor<6xf32>, !tosa.shape<2>) -> tensor<*xf32>
      return %0 : tensor<*xf32>
    }"""
    assert run(text, np.zeros(6, np.float32), np.int64([3, 2]))[0].shape == (3, 2)
    with pytest.raises(ranvier.ShapeError):
        run(text, np.zeros(6, np.float32), np.int64([3, 3]))


def grow(f, x, shape, rng):
    """A random operator that is valid on an image of this shape."""
    n, h, w, c = shape
    axis, k = f"{rng.randrange(4)} : i32", rng.randint(1, min(h, 3))
    stride = rng.choice([s for s in (1, 2, 3) if (h + 1 - k) % s == 0])
    slides = {"pad": array(1, 0, 0, 0), "stride": array(stride, 1)}
    dilated = {**slides, "dilation": array(1, 1)}
    order = rng.sample(range(4), 4)
    choices = [
        lambda: f.convolve("conv2d", x, (2, k, 1, c), **dilated),
        lambda: f.convolve("depthwise_conv2d", x, (k, 1, c, 2), **dilated),
        lambda: f.convolve(
            "transpose_conv2d", x, (2, 3, 2, c), out_pad=array(-1, 2, 0, -1), stride=array(k, 2)
        ),
        lambda: f.add("max_pool2d", x, kernel=array(k, 1), **slides) if k > 1 else f.add("exp", x),
        lambda: f.add("concat", x, x, axis=axis),
        lambda: f.add("add", x, f.add("reduce_sum", x, axis=axis)),
        lambda: f.add("reduce_max", x, axis=axis),
        lambda: f.add("pad", x, f.shape(*rng.choices(range(2), k=8)), f.ones(1)),
        lambda: f.add("tile", x, f.shape(*rng.choices((1, 1, 2), k=4))),
        lambda: f.add("transpose", x, perms=f"array<i32: {str(order)[1:-1]}>"),
        lambda: f.add("reshape", x, f.shape(1, -1, w, 1)),
        lambda: f.add("slice", x, f.shape(0, k - 1, 0, 0), f.shape(n, -1, -1, -1)),
        lambda: f.add("reverse", x, axis=axis),
        lambda: f.add(
            "resize", x, f.shape(4, 2, 1, 1), f.shape(-1, 0), f.shape(1, 0),
            mode="#tosa.resize_mode<BILINEAR>",
        ),
    ]  # fmt: skip
    return rng.choice(choices)()


@pytest.mark.parametrize("seed", range(25))
def test_symbolic_shapes_equal_those_of_a_run(seed):
    rng, f = random.Random(seed), Function()
    image = np.ones([rng.randint(1, 5) for _ in range(4)], np.float32)
    values, result = [f.input("x", rng.choice([IMAGE[:3] + image.shape[3:], (None,) * 4]))], image
    while len(values) < 7 and result.size < 5000:
        values.append(grow(f, values[-1], result.shape, rng))
        (result,) = run(f.returning(values[-1]), image)
    model = load(f.returning(*values))
    sizes = {str(dim): n for dim, n in zip(model.inputs[0].shape, image.shape, strict=True)}
    real = [result.shape for result in model.compile(["reference"]).run(image)]
    assert [dims.evaluate(port.shape, sizes) for port in model.outputs] == real

    # With fixed shapes MLIR's verifier checks every result type that we inferred.
    refined = emit_mlir(internals.source(model), {"x": image.shape})
    assert "?" not in refined
    tosa_oracle.call("tosa-opt", input=refined.encode())
