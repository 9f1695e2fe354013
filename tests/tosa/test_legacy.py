"""Text from before TOSA 1.0 gives what Arm's reference model gives for the same module today."""

import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import emit_mlir
from ranvier.model import internals
from tests.support import tosa_oracle
from tests.support.tosa_text import Function, array, load, run, tensor

IMAGE = np.random.default_rng(0).integers(-128, 128, (1, 4, 4, 2), np.int8)
WEIGHTS = np.arange(-8, 8).reshape(2, 2, 2, 2)
WINDOW = {"pad": array(1, 0, 0, 1), "stride": array(1, 1)}
CONV_QUANT = "#tosa.conv_quant<input_zp = -3, weight_zp = 2>"
UNARY_QUANT = "{input_zp = -3 : i32, output_zp = 2 : i32}"


def zeros(f):
    return f.constant([-3], "i8"), f.constant([2], "i8")


def convolution(kind, shape, **window):
    def both(f, x, is_old):
        operands = x, f.constant(WEIGHTS, "i8"), f.constant([5], "i32")
        type = tensor(shape, "i32")
        if is_old:
            return f.add(kind, *operands, type=type, quantization_info=CONV_QUANT, **window)
        return f.add(kind, *operands, *zeros(f), type=type, acc_type="i32", **window)

    return both


def fully_connected(f, x, is_old):
    weights, bias = np.arange(96).reshape(3, 32), f.constant([5, 6, 7], "i32")
    if is_old:
        rows = f.add("reshape", x, new_shape="[1, -1]", type=tensor((1, 32), "i8"))
        operands, type = (rows, f.constant(weights, "i8"), bias), tensor((1, 3), "i32")
        return f.add("fully_connected", *operands, quantization_info=CONV_QUANT, type=type)
    operands = x, f.constant(weights.reshape(3, 4, 4, 2), "i8"), bias, *zeros(f)
    window = {"pad": array(0, 0, 0, 0), "stride": array(1, 1), "dilation": array(1, 1)}
    sums = f.add("conv2d", *operands, acc_type="i32", type=tensor((1, 1, 1, 3), "i32"), **window)
    return f.add("reshape", sums, f.shape(1, 3), type=tensor((1, 3), "i32"))


def matmul(f, x, is_old):
    a, type = f.constant(WEIGHTS[0], "i8"), tensor((2, 2, 2), "i32")
    if is_old:
        info = "#tosa.matmul_quant<a_zp = -3, b_zp = 2>"
        return f.add("matmul", a, a, quantization_info=info, type=type)
    return f.add("matmul", a, a, *zeros(f), type=type)


def changed(kind, shape, old, new, element="i8", **common):
    """`old` and `new` give the operands after the first, then the attributes."""

    def both(f, x, is_old):
        *operands, attributes = (old if is_old else new)(f)
        return f.add(kind, x, *operands, type=tensor(shape, element), **common, **attributes)

    return both


def mul(f, x, is_old):
    wide = f.add("cast", x, type=tensor(IMAGE.shape, "i32"))
    operands = (wide, wide) if is_old else (wide, wide, f.constant([3], "i8"))
    return f.add("mul", *operands, type=f.types[wide], **({"shift": "3 : i8"} if is_old else {}))


RESCALE = {"multiplier": "array<i32: 1500000000, 1100000000>", "shift": "array<i8: 32, 31>"}
CASES = {
    "conv2d": convolution("conv2d", (1, 4, 4, 2), dilation=array(1, 1), **WINDOW),
    "depthwise": convolution("depthwise_conv2d", (1, 4, 4, 4), dilation=array(1, 1), **WINDOW),
    "transposed": convolution(
        "transpose_conv2d", (1, 8, 8, 2), out_pad=array(0, 0, 0, 0), stride=array(2, 2)
    ),
    "fully_connected": fully_connected,
    "matmul": matmul,
    "mul": mul,
    "avg_pool2d": changed(
        "avg_pool2d", IMAGE.shape, lambda f: [{"quantization_info": UNARY_QUANT}],
        lambda f: [*zeros(f), {"acc_type": "i32"}], kernel=array(2, 2), **WINDOW,
    ),
    "negate": changed(
        "negate", IMAGE.shape, lambda f: [{"quantization_info": UNARY_QUANT}],
        lambda f: [*zeros(f), {}],
    ),
    "clamp": changed(
        "clamp", IMAGE.shape,
        lambda f: [{"min_int": -5, "max_int": 50, "min_fp": "0.0 : f32", "max_fp": "6.0 : f32"}],
        lambda f: [{"min_val": "-5 : i8", "max_val": "50 : i8"}],
    ),
    "rescale": changed(
        "rescale", IMAGE.shape,
        lambda f: [{"input_zp": "-3 : i32", "output_zp": 2, "double_round": "true", **RESCALE}],
        lambda f: [
            f.constant([1500000000, 1100000000], "i32"), f.constant([32, 31], "i8"), *zeros(f),
            {"rounding_mode": "#tosa.rounding_mode<DOUBLE_ROUND>", "input_unsigned": "false",
             "output_unsigned": "false"},
        ],
        scale32="true", per_channel="true",
    ),
    "pad": changed(
        "pad", (1, 5, 6, 2),
        lambda f: [
            f.constant([[0, 0], [1, 0], [0, 2], [0, 0]], "i32"),
            {"quantization_info": "#tosa.pad_quant<input_zp = -3>"},
        ],
        lambda f: [f.shape(0, 0, 1, 0, 0, 2, 0, 0), zeros(f)[0], {}],
    ),
    "slice": changed(
        "slice", (1, 2, 3, 2), lambda f: [{"start": array(0, 1, 1, 0), "size": "[1, 2, -1, 2]"}],
        lambda f: [f.shape(0, 1, 1, 0), f.shape(1, 2, 3, 2), {}],
    ),
    "tile": changed(
        "tile", (2, 4, 4, 6), lambda f: [{"multiples": array(2, 1, 1, 3)}],
        lambda f: [f.shape(2, 1, 1, 3), {}],
    ),
    "transpose": changed(
        "transpose", (2, 1, 4, 4), lambda f: [f.constant([3, 0, 2, 1], "i32"), {}],
        lambda f: [{"perms": "array<i32: 3, 0, 2, 1>"}],
    ),
    "resize": changed(
        "resize", (1, 8, 8, 2),
        lambda f: [
            {"scale": array(4, 2, 4, 2), "offset": "[-1, -1]", "border": "[1, 1]",
             "mode": '"BILINEAR"'}
        ],
        lambda f: [
            f.shape(4, 2, 4, 2), f.shape(-1, -1), f.shape(1, 1),
            {"mode": "#tosa.resize_mode<BILINEAR>"},
        ],
        element="i32",
    ),
}  # fmt: skip


def written(case, is_old):
    f = Function()
    text = f.returning(CASES[case](f, f.input("x", IMAGE.shape, "i8"), is_old))
    return text.replace("{values =", "{value =") if is_old else text


@pytest.mark.parametrize("case", CASES)
def test_an_old_operator_means_what_the_new_one_does(case):
    (expected,) = tosa_oracle.run_text(written(case, is_old=False), IMAGE)
    old = written(case, is_old=True)
    for text in (old, emit_mlir(internals.source(load(old)))):
        assert run(text, IMAGE)[0].tobytes() == expected.tobytes()


def test_old_windows_may_leave_a_remainder():
    f = Function()
    window = {"kernel": "[3, 3]", "stride": "[2, 2]", "pad": "[0, 0, 0, 0]"}
    text = f.returning(f.add("max_pool2d", f.input("x", (1, 6, 6, 1)), **window))
    assert load(text).outputs[0].shape == (1, 2, 2, 1)


def test_a_permutation_may_be_an_input():
    f = Function()
    text = f.returning(f.add("transpose", f.input("x", None), f.input("order", (2,), "i32")))
    assert len(load(text).outputs[0].shape) == 2
    x = np.float32([[1, 2, 3]])
    assert run(text, x, np.int32([1, 0]))[0].tolist() == x.T.tolist()


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("shapes", [((2,), (3, 2)), ((3, 2), (2,)), ((), (1, 3, 2))])
def test_old_operands_may_differ_in_rank(shapes, device):
    f, shape = Function(), np.broadcast_shapes(*shapes)
    a, b = f.input("a", shapes[0]), f.input("b", shapes[1])
    text = f.returning(f.add("sub", a, f.add("sub", a, b, type=tensor(shape))))
    assert load(text).outputs[0].shape == shape
    x, y = (np.arange(np.prod(s), dtype=np.float32).reshape(s) for s in shapes)
    np.testing.assert_array_equal(run(text, x, y, device=device)[0], x - (x - y))


def test_new_operands_may_not_differ_in_rank():
    f = Function()
    flat = f.add("reshape", f.input("x", (3, 2)), f.shape(6), type=tensor((6,)))
    with pytest.raises(ranvier.ShapeError, match="2 dimensions, but must have 1"):
        load(f.returning(f.add("add", flat, f.ones(1, 6), type=tensor((1, 6)))))


def test_an_old_transposed_convolution_must_have_the_shape_that_it_states():
    def text(*shape):
        f, moves = Function(), {"out_pad": array(0, 0, 0, 0), "stride": array(2, 2)}
        operands = f.input("x", (1, 2, 2, 1)), f.ones(1, 2, 2, 1), f.ones(1)
        return f.returning(f.add("transpose_conv2d", *operands, out_shape=array(*shape), **moves))

    assert run(text(-1, 4, -1, 1), np.ones((1, 2, 2, 1), np.float32))[0].shape == (1, 4, 4, 1)
    with pytest.raises(ranvier.ShapeError, match="out_shape"):
        load(text(1, 5, 4, 1))
