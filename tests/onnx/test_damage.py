"""A sample of damaged node tests. conformance/fuzz.py tries many more, under limits."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import ranvier
from ranvier.formats.onnx.operator import RULES
from tests.fuzz.trial import attempt
from tests.support.onnx_mutants import mutant
from tests.support.onnx_text import compare, floats, load, parse


def test_a_damaged_file_runs_or_gives_an_error():
    seen, reached = set(), Counter()
    for number in range(120):
        attempt(mutant(random.Random(number)), seen, lambda stage: reached.update([stage]))
    assert 20 < reached["ran"] < 100


def test_operands_that_do_not_fit_are_described():
    text = "(float[2, 3] x) => (float[] y) { y = Tile(x, repeats) }"
    with pytest.raises(ranvier.ShapeError, match=r"(?s)Tile.*1 repeats.*float32\[2, 3\]"):
        load(parse(text, repeats=[2])).compile()


@pytest.mark.parametrize("value", ["1.5", '"yes"', "[1]"])
def test_a_standard_function_checks_the_types_of_its_attributes(value):
    text = f"(float[1, 1, 2, 2] x) => (float[] y) {{ y = Attention<is_causal = {value}>(x, x, x) }}"
    with pytest.raises(ranvier.ModelError, match="'is_causal' has the wrong type"):
        load(parse(text, 23)).compile()


def test_operators_in_a_circle_are_refused():
    text = "(float[2] x) => (float[2] y) { a = Add(x, y)  y = Neg(a) }"
    with pytest.raises(ranvier.ModelError, match="its own results"):
        load(parse(text)).compile()


def one_operator(operator, opset=18, **constants):
    return parse(f"(float[1, 2, 4, 4] x) => (float[] y) {{ y = {operator} }}", opset, **constants)


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        ("Relu<slope = 0.5>(x)", "attribute slope = 0.5"),
        ("Softmax<axis = 1, mode = 2>(x)", "attribute mode"),
        ("com.microsoft.QuickGelu(x, x)", "input 1"),
        ("com.microsoft.FusedMatMul<beta = 2.0>(x, x)", "attribute beta"),
        ("Mish<beta = 2.0>(x)", "no attribute 'beta'"),
    ],
)
@pytest.mark.parametrize("type", ["float", "float16"])
def test_what_a_lowering_does_not_read_is_refused(operator, cause, type):
    model = parse(f"({type}[2, 2] x) => ({type}[] y) {{ y = {operator} }}")
    with pytest.raises(ranvier.UnsupportedError, match=cause):
        load(model).compile()


@pytest.mark.parametrize(
    "operator",
    [
        'Resize<cubic_coeff_a = -0.5, nearest_mode = "floor", mode = "linear">(x, region, twice)',
        "Dropout<seed = 3>(x, half)",
        "ReduceSum<noop_with_empty_axes = 1>(x, last)",
        "Cast<to = 1, saturate = 1>(x)",
        "BatchNormalization<momentum = 0.5>(x, pair, pair, pair, pair)",
    ],
)
def test_what_has_no_effect_is_accepted(operator):
    constants = {"region": np.float32([0] * 8), "twice": np.float32([1, 1, 2, 2])}
    constants |= {"half": np.float32(0.5), "last": [-1], "pair": np.float32([1, 2])}
    compare(one_operator(operator, 19, **constants), floats(1, 2, 4, 4), device="reference")


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        ("Add(x)", "number of inputs"),
        ("Relu(x, x)", "number of inputs"),
        ("Gather(x, x)", "input 1 cannot be float32"),
        ("Max(x, last)", "input 1 must be float32"),
        ("Flatten<axis = 1.0>(x)", "'axis' has the wrong type"),
        ("Conv(x, row)", "input 1 must have at least 3 dimensions"),
        ("Conv<kernel_shape = [3, 3]>(x, x)", "kernel_shape"),
        ("Conv<group = 0>(x, x)", "group"),
        ('Einsum<equation = "abcd->z">(x)', "labels"),
        ("Pad(x, last)", "amounts"),
    ],
)
def test_an_operator_that_breaks_its_signature_is_refused(operator, cause):
    with pytest.raises((ranvier.ModelError, ranvier.ShapeError), match=cause):
        load(one_operator(operator, last=[-1], row=floats(2))).compile()


def test_a_version_that_is_not_known_is_refused():
    model = one_operator("com.microsoft.QuickGelu(x)")
    model.opset_import[1].version = 2
    with pytest.raises(ranvier.UnsupportedError, match="version 2"):
        load(model).compile()
    text = """(float[1] x) => (float[1] y) { y = local.New(x) }
        <domain: "local", opset_import: ["" : 99]> New (x) => (y) { y = Neg(x) }"""
    with pytest.raises(ranvier.UnsupportedError, match="opset 99"):
        load(parse(text))


def test_a_fault_in_a_lowering_is_ours(monkeypatch):
    monkeypatch.setitem(RULES, "Neg", replace(RULES["Neg"], lower=lambda op: [][0]))
    with pytest.raises(ranvier.InternalError) as raised:
        load(one_operator("Neg(x)")).compile()
    assert isinstance(raised.value.__cause__, IndexError)


def test_an_extent_past_the_limit_is_refused():
    with pytest.raises(ranvier.LimitError, match="2,147,483,647"):
        load(parse(f"(int8[{2**31}] x) => (int8[] y) {{ y = Abs(x) }}")).compile()
