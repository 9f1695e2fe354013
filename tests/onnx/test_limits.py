"""A small file cannot make lowering take more time or memory than the job that it describes."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import ranvier
from ranvier.formats.onnx.translate import RULES
from ranvier.graph.limits import MAX_SEQUENCE
from tests.support.onnx_text import compare, floats, load, parse


@pytest.fixture
def negations(monkeypatch):
    """Grows each time that a Neg is lowered."""
    calls, rule = [], RULES["Neg"]
    counting = replace(rule, lower=lambda op: calls.append(op) or rule.lower(op))
    monkeypatch.setitem(RULES, "Neg", counting)
    return calls


def loops_over_a_sequence(*counts, condition="Identity(go)"):
    """Nested loops that replace the one item of a sequence by its negative."""
    step = "item = SequenceAt(old0, zero)  less = Neg(item)  new0 = SequenceConstruct(less)"
    for i in range(len(counts)):
        step = f"""new{i + 1} = Loop(count{i}, true, old{i + 1}) <body = b
            (int64 i{i}, bool go{i}, seq(float[2]) old{i}) => (bool more{i}, seq(float[2]) new{i})
            {{ more{i} = {condition.replace("go", f"go{i}").replace("step", f"i{i}")}  {step} }}>"""
    text = f"""(float[2] x) => (float[2] y) {{
        old{len(counts)} = SequenceConstruct(x)  {step}  y = SequenceAt(new{len(counts)}, zero)
    }}"""
    return parse(text, zero=0, two=2, true=True, **{f"count{i}": n for i, n in enumerate(counts)})


@pytest.mark.parametrize("condition", ["Identity(go)", "Cast<to = 9>(true)"])
@pytest.mark.parametrize("counts", [[MAX_SEQUENCE + 1], [MAX_SEQUENCE] * 2, [4] * 10])
def test_loops_over_sequences_are_refused_before_they_are_unrolled(negations, counts, condition):
    with pytest.raises(ranvier.LimitError, match=r"steps|expand"):
        load(loops_over_a_sequence(*counts, condition=condition)).compile()
    assert len(negations) < 10


def test_loops_over_sequences_may_nest_and_stop_long_before_their_counts():
    compare(loops_over_a_sequence(3, 5), floats(2))
    compare(loops_over_a_sequence(2**63 - 1, 2**63 - 1, condition="Less(step, two)"), floats(2))


@pytest.mark.parametrize("conditions", [["Identity"], ["Not"], ["Identity", "Not"]])
def test_nested_loops_that_stack_items_are_not_traced_exponentially_often(negations, conditions):
    depth, step = 12, "item0 = Neg(x)"
    for i in range(depth):
        step = f"""all{i} = Loop(one, true) <body = b (int64 i{i}, bool go{i})
            => (bool more{i}, float[2] item{i}) {{
                more{i} = {conditions[i % len(conditions)]}(go{i})  {step}
            }}>  item{i + 1} = ReduceSum<keepdims = 0>(all{i}, first)"""
    text = f"(float[2] x) => (float[2] item{depth}) {{ {step} }}"
    compare(parse(text, one=1, true=True, first=[0]), floats(2), device="reference")
    assert len(negations) < 2 * depth**2


def test_calls_that_double_a_costly_operator_are_refused_after_the_first(negations):
    header, depth = '<domain: "local", opset_import: ["" : 18, "local" : 1]>', 15
    text = f"""(float[1] x) => (float[1] y) {{ y = local.F{depth}(x) }}
        {header} F0 (x) => (y) {{ less = Neg(x)  y = Sum({", ".join(["less"] * 200)}) }}"""
    for i in range(depth):
        text += f"{header} F{i + 1} (x) => (y) {{ a = local.F{i}(x)  y = local.F{i}(a) }}"
    with pytest.raises(ranvier.LimitError, match="2,000,000"):
        load(parse(text)).compile()
    assert len(negations) < 10


def test_a_sequence_cannot_be_built_past_the_limit():
    text = f"""(float[1] x) => (int64 y) {{
        full = SequenceConstruct({", ".join(["x"] * MAX_SEQUENCE)})
        more = SequenceInsert(full, x)  y = SequenceLength(more)
    }}"""
    with pytest.raises(ranvier.LimitError, match="4,096 items"):
        load(parse(text)).compile()


@pytest.mark.parametrize("operator", ["Reshape", "Expand", "Pad", "Unsqueeze", "ReduceSum"])
def test_a_list_of_sizes_that_keeps_doubling_is_refused(operator):
    doublings = "  ".join(f"s{i + 1} = Concat<axis = 0>(s{i}, s{i})" for i in range(28))
    text = f"(float[1] x, int64[1] s0) => (float[] y) {{ {doublings}  y = {operator}(x, s28) }}"
    with pytest.raises(ranvier.ShapeError, match="268435456"):
        load(parse(text)).compile()


def test_a_size_may_pass_through_many_reshapes():
    steps = (f"t{i} = Squeeze(s{i})  s{i + 1} = Unsqueeze(t{i}, first)" for i in range(600))
    text = f"(int64[1] s0) => (float[] y) {{ {' '.join(steps)}  y = ConstantOfShape(s600) }}"
    compare(parse(text, first=[0]), np.array([3]), device="reference")


@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        ("Col2Im(x, block, block)", [1, 6400, 1]),
        ("AveragePool<kernel_shape = [4000], pads = [2000, 2000]>(x)", [1, 1, 4000]),
    ],
)
def test_memory_does_not_grow_as_the_square_of_a_window(operator, shape):
    model = parse(f"(float{shape} x) => (float[] y) {{ y = {operator} }}", block=[80, 80])
    tracemalloc.start()
    try:
        compare(model, floats(*shape), device="reference")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
