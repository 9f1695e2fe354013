"""A seeded sample of every operator from Arm's generator. conformance/tosa.py runs many more."""

import numpy as np
import pytest

import ranvier
from tests.support import tosa_oracle
from tests.support.tosa_text import Function, array, run, tensor

DEVICES = ["reference", "cpu"]


@pytest.mark.parametrize("operator", tosa_oracle.OPERATORS)
def test_results_satisfy_arms_tools(operator, tmp_path):
    problems = {
        case.name: tosa_oracle.check(case, DEVICES)
        for case in tosa_oracle.cases(tmp_path, operator, each=1, most=3)
    }
    assert problems
    assert problems == dict.fromkeys(problems, [None] * len(DEVICES))


@pytest.mark.parametrize(
    "operator",
    ["add", "argmax", "cast", "clamp", "concat", "cond_if", "depthwise_conv2d", "fft2d", "matmul",
     "pad", "rescale", "reshape", "slice", "transpose", "while_loop"],
)  # fmt: skip
def test_what_the_specification_calls_an_error_is_refused(operator, tmp_path):
    cases = list(tosa_oracle.cases(tmp_path, operator, each=1, negative=True))
    assert cases
    assert [case.name for case in cases if any(tosa_oracle.check(case, ["reference"]))] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("wrong", [-1, 3, 2**31 - 1])
@pytest.mark.parametrize("kind", ["gather", "scatter"])
def test_an_index_out_of_range_is_an_error(kind, wrong, device):
    f = Function()
    operands = [f.input("x", (2, 3, 1)), f.input("indices", (2, 1), "i32")]
    operands += [f.ones(2, 1, 1)] * (kind == "scatter")
    text = f.returning(f.add(kind, *operands))
    with pytest.raises(ranvier.DataError):
        run(text, np.zeros((2, 3, 1), np.float32), np.int32([[wrong], [0]]), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_zero_points_may_be_inputs(device):
    def layer(zero):
        f = Function()
        x, point = f.input("x", (1, 3, 3, 2), "i8"), zero(f)
        weights, bias = f.constant(np.arange(8).reshape(1, 2, 2, 2), "i8"), f.constant([9], "i32")
        sums = f.add(
            "conv2d", x, weights, bias, point, point, type=tensor((1, 3, 3, 1), "i32"),
            pad=array(1, 0, 1, 0), stride=array(1, 1), dilation=array(1, 1), acc_type="i32",
        )  # fmt: skip
        scaled = f.add(
            "rescale", sums, f.constant([1 << 30], "i32"), f.constant([36], "i8"),
            f.constant([0], "i32"), point, type=tensor((1, 3, 3, 1), "i8"), scale32="true",
            rounding_mode="#tosa.rounding_mode<DOUBLE_ROUND>", per_channel="false",
            input_unsigned="false", output_unsigned="false",
        )  # fmt: skip
        pooled = f.add(
            "avg_pool2d", scaled, point, point, type=f.types[scaled], acc_type="i32",
            kernel=array(2, 2), pad=array(0, 1, 1, 0), stride=array(1, 1),
        )  # fmt: skip
        return f.returning(pooled)

    x = np.random.default_rng(0).integers(-128, 128, (1, 3, 3, 2), np.int8)
    (expected,) = tosa_oracle.run_text(layer(lambda f: f.constant([-7], "i8")), x)
    (found,) = run(layer(lambda f: f.input("zero", (1,), "i8")), x, np.int8([-7]), device=device)
    assert found.tobytes() == expected.tobytes()


def test_a_zero_point_that_must_be_zero_is_checked_when_it_arrives():
    f = Function()
    x, zero = f.input("x", (1,)), f.input("zero", (1,))
    text = f.returning(f.add("negate", x, zero, zero))
    assert run(text, np.float32([2]), np.float32([0]))[0].tolist() == [-2]
    with pytest.raises(ranvier.DataError, match="must be 0"):
        run(text, np.float32([2]), np.float32([1]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("element", ["i8", "f32"])
def test_a_pool_costs_what_its_input_does(element, device):
    """Padded to the window, the image would have a million million pixels."""
    f, wide = Function(), 1 << 20
    x, type = f.input("x", (1, 2, 2, 1), element), tensor(None, element)
    zero = f.constant([0 if element == "i8" else 0.0], element)
    window = {
        "kernel": array(wide, wide),
        "stride": array(1, 1),
        "pad": array(wide - 2, 1, 0, wide - 2),
    }
    sums = "i32" if element == "i8" else "f32"
    text = f.returning(
        f.add("max_pool2d", x, type=type, **window),
        f.add("avg_pool2d", x, zero, zero, type=type, acc_type=sums, **window),
    )
    image = np.array([-8, -4, 10, 2], "int8" if element == "i8" else "float32").reshape(1, 2, 2, 1)
    results = run(text, image, device=device)
    assert [result.ravel().tolist() for result in results] == [[10, 10], [0, 0]]


@pytest.mark.parametrize("device", DEVICES)
def test_a_zero_point_from_an_input_does_not_wrap_a_large_value(device):
    f = Function()
    scaled = f.add(
        "rescale", f.input("x", (2,), "i32"), f.constant([1 << 30], "i32"), f.constant([30], "i8"),
        f.constant([0], "i32"), f.input("zero", (1,), "i8"), type=tensor((2,), "i8"),
        scale32="true", rounding_mode="SINGLE_ROUND",
    )  # fmt: skip
    (found,) = run(f.returning(scaled), np.int32([2**31 - 1, 1]), np.int8([5]), device=device)
    assert found.tolist() == [127, 6]
