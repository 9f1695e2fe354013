"""A sample of damaged node tests. conformance/fuzz.py tries many more, under limits."""

import random
from collections import Counter

import pytest

import ranvier
from tests.fuzz.trial import attempt
from tests.support.onnx_mutants import mutant
from tests.support.onnx_text import load, parse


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
