"""Ranks that depend on data, as when a detector finds no object, one, or several."""

import itertools

import numpy as np
import pytest

import ranvier
from ranvier.model import internals
from tests.support.onnx_text import compare, compiled_on, floats, load, parse

CONSTANTS = {"zero": np.float32(0), "one": [1], "first": [0], "flat": [-1], "boxes": floats(3, 4)}
SCORES = list(map(np.float32, itertools.product([-1, 1], [-2, 2], [-3, 3])))
FOUND = "mask = Greater(x, zero)  where = NonZero(mask)  column = Transpose(where)"
SQUEEZES = {
    "all": f"{FOUND}  found = Squeeze(column)",
    "pytorch": f"""{FOUND}  list = Reshape(column, flat)  count = Shape(list)
        is_one = Equal(count, one)
        found = If(is_one) <
            then_branch = a () => (int64[] less) {{ less = Squeeze(list, first) }},
            else_branch = b () => (int64[] same) {{ same = Identity(list) }}>""",
}
USES = [
    "picked = Gather(boxes, found)  y = ReduceSum<keepdims = 0>(picked)",
    "picked = Gather(x, found)  twice = Add(picked, picked)  y = Reshape(twice, flat)",
    "picked = Gather(boxes, found)  shape = Shape(picked)  y = Cast<to = 1>(shape)",
    """picked = Gather(boxes, found)  shape = Shape(picked)  ones = ConstantOfShape(shape)
    both = Add(ones, picked)  y = Flatten<axis = 0>(both)""",
    """picked = Gather(boxes, found)  shape = Shape(picked)  rank = Shape(shape)
    is_flat = Equal(rank, one)
    y = If(is_flat) <
        then_branch = c () => (float[] more) { more = Unsqueeze(picked, first) },
        else_branch = d () => (float[] kept) { kept = Identity(picked) }>""",
    "picked = Gather(boxes, found)  again = Squeeze(picked)  y = Reshape(again, flat)",
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("squeeze", SQUEEZES)
def test_operators_after_a_squeeze_see_the_rank_that_it_gave(squeeze, use):
    text = f"(float[3] x) => (float[] y) {{ {SQUEEZES[squeeze]}  {use} }}"
    assert compare(parse(text, **CONSTANTS), *SCORES) == 1


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("squeeze", SQUEEZES)
def test_an_output_has_the_rank_that_the_data_give_it(squeeze, device):
    text = f"""(float[3] x) => (int64[] found, float[] y) {{
        {SQUEEZES[squeeze]}  y = Gather(boxes, found)
    }}"""
    assert compare(parse(text, **CONSTANTS), *SCORES, device=device) == 1


def test_an_operator_that_cannot_take_one_rank_fails_only_when_it_gets_that():
    text = f"""(float[3] x) => (int64[?] y) {{
        {SQUEEZES["all"]}  y = Concat<axis = 0>(found, found)
    }}"""
    model = parse(text, **CONSTANTS)
    compare(model, SCORES[0], SCORES[3], SCORES[7])
    with pytest.raises(ranvier.DataError, match="no axis 0"):
        compiled_on(model).run(SCORES[1])


def test_a_squeeze_inside_a_loop():
    text = f"""(float[n, 3] rows) => (float[n] y) {{
        y = Scan<num_scan_inputs = 1, body = b (float[3] x) => (float total) {{
            {SQUEEZES["all"]}  picked = Gather(x, found)  total = ReduceSum<keepdims = 0>(picked)
        }}>(rows)
    }}"""
    compare(parse(text, **CONSTANTS), np.stack(SCORES))


def test_a_loop_may_carry_what_it_squeezes_while_that_keeps_its_rank():
    text = f"""(float[n] start, int64 count) => (float[?] y) {{
        y = Loop(count, , start) <body = b (int64 i, bool go, float[?] x)
                => (bool more, float[] new) {{
            {SQUEEZES["all"]}  kept = Gather(x, found)  new = Sub(kept, step)  more = Identity(go)
        }}>
    }}"""
    model, start = parse(text, **CONSTANTS, step=np.float32(1)), np.float32([1, 2, 3])
    compare(model, (start, 2))
    with pytest.raises(ranvier.DataError, match="must stay 1"):
        compiled_on(model).run(start, np.array(3))


def test_a_loop_stacks_items_whose_extent_comes_from_data():
    text = f"""(float[3] x, int64 count) => (int64[] y) {{
        y = Loop(count, true) <body = b (int64 i, bool go) => (bool more, int64[?, 1] item) {{
            {FOUND}  item = Add(column, i)  more = Identity(go)
        }}>
    }}"""
    assert compare(parse(text, **CONSTANTS, true=True), *((x, 40) for x in SCORES)) == 1


def test_a_sequence_takes_a_squeezed_tensor_that_keeps_its_rank():
    text = f"""(float[3] x) => (int64[?] y) {{
        {SQUEEZES["all"]}  both = SequenceConstruct(found, found)
        y = ConcatFromSequence<axis = 0>(both)
    }}"""
    compare(parse(text, **CONSTANTS), SCORES[0], SCORES[3], SCORES[7])


def test_branches_on_data_may_give_different_ranks():
    text = """(float[n, 2] x) => (float[] y) {
        total = ReduceSum<keepdims = 0>(x)  flag = Less(total, zero)
        either = If(flag) <
            then_branch = a () => (float[] sum) { sum = Identity(total) },
            else_branch = b () => (float[] same) { same = Identity(x) }>
        y = Abs(either)
    }"""
    feeds = [sign * abs(floats(n, 2)) for sign in (1, -1) for n in (1, 3)]
    assert compare(parse(text, **CONSTANTS), *feeds) == 1


def test_the_graph_grows_in_step_with_the_number_of_squeezes():
    def model(count):
        steps = (
            f"""k{i} = Constant<value_float = {i / 4}>()  m{i} = Greater(x, k{i})
            w{i} = NonZero(m{i})  f{i} = Squeeze(w{i})  p{i} = Gather(x, f{i})
            r{i} = Reshape(p{i}, flat)"""
            for i in range(count)
        )
        parts = ", ".join(f"r{i}" for i in range(count))
        text = f"(float[3] x) => (float[?] y) {{ {' '.join(steps)} y = Concat<axis = 0>({parts}) }}"
        return parse(text, flat=[-1])

    few, many = (len(list(internals.lower(load(model(n))).walk())) for n in (2, 16))
    assert many < 10 * few
    compare(model(16), *SCORES, device="reference")


def test_a_model_that_needs_an_open_extent_to_be_squeezed_waits_for_its_inputs():
    text = "(float[n, 3] x) => (float[4] y) { row = Squeeze(x)  y = Concat<axis = 0>(row, last) }"
    compare(parse(text, last=floats(1)), floats(1, 3))
