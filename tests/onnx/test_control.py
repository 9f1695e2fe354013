"""Subgraphs, functions, sequences, recurrent layers and random numbers."""

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.model import internals
from tests.support.onnx_text import compare, compiled_on, floats, load, parse


def test_branches_may_differ_in_extent_and_read_outer_tensors():
    text = """(bool flag, float[n] x) => (float[?] y) {
        y = If(flag) <
            then_branch = a () => (float[?] twice) { twice = Concat<axis = 0>(x, x) },
            else_branch = b () => (float[?] less) { less = Neg(x) }>
    }"""
    feeds = [(flag, floats(n)) for flag in (True, False) for n in (2, 5)]
    assert compare(parse(text), *feeds) == 1


def test_a_branch_that_does_not_fit_the_shapes_may_go_untaken():
    text = """(bool flag, float[3] x) => (float[?] y) {
        y = If(flag) <
            then_branch = a () => (float[?] sum) { sum = Add(x, pair) },
            else_branch = b () => (float[?] less) { less = Neg(x) }>
    }"""
    model = parse(text, pair=floats(2))
    assert load(model).compile().run(False, np.float32([1, 2, 3]))[0].tolist() == [-1, -2, -3]
    with pytest.raises(ranvier.ShapeError):
        load(model).compile().run(True, floats(3))


def test_pytorchs_squeeze_takes_one_plan_for_each_rank():
    text = """(float[n, t] x) => (float[] y) {
        extent = Shape<end = 1>(x)  is_one = Equal(extent, one)
        y = If(is_one) <
            then_branch = a () => (float[] less) { less = Squeeze(x, first) },
            else_branch = b () => (float[] same) { same = Identity(x) }>
    }"""
    feeds = [floats(n, t) for n in (1, 2, 3) for t in (2, 5, 9)]
    assert compare(parse(text, one=[1], first=[0]), *feeds) == 2


def test_a_counted_loop_stacks_its_outputs():
    text = """(int64 count, float[n] x) => (float[n] last, float[?, n] each) {
        last, each = Loop(count, , x) <body = b (int64 i, bool go, float[n] old)
                => (bool more, float[n] new, float[n] item) {
            more = Identity(go)  step = Cast<to = 1>(i)  new = Add(old, step)  item = Mul(new, x)
        }>
    }"""
    assert compare(parse(text), (3, floats(2)), (1, floats(4)), (6, floats(1))) == 1


def test_a_loop_may_stop_by_data_and_grow_what_it_carries():
    text = """(float limit, float[n] x) => (float[?] grown, float[?] sums) {
        grown, sums = Loop(, start, x) <body = b (int64 i, bool go, float[?] old)
                => (bool more, float[?] new, float total) {
            size = Abs(x)  new = Concat<axis = 0>(old, size)
            total = ReduceSum<keepdims = 0>(new)  more = Less(total, limit)
        }>
    }"""
    feeds = [(np.float32(limit), abs(floats(n))) for limit in (-50, 9) for n in (2, 3)]
    assert compare(parse(text, start=True), *feeds) == 1


@pytest.mark.parametrize("count", ["count", "most"])
def test_a_loop_with_a_vast_count_may_stop_by_data(count):
    text = f"""(int64 count, float x) => (float last, float[?] each) {{
        last, each = Loop({count}, start, x) <body = b (int64 i, bool go, float old)
                => (bool more, float new, float item) {{
            new = Add(old, old)  item = Neg(new)  more = Less(new, limit)
        }}>
    }}"""
    model = parse(text, start=True, most=2**63 - 1, limit=np.float32(100))
    compare(model, (2**63 - 1, np.float32(3)))


def test_a_loops_body_may_declare_its_counter_as_a_vector():
    text = """(int64[1] count, float[n, 2] x) => (float[?, ?, ?] rows) {
        rows = Loop(count, start) <body = b (int64[1] i, bool[1] go)
                => (bool[1] more, float[1, 2] row) { more = Identity(go)  row = Gather(x, i) }>
    }"""
    compare(parse(text, start=[True]), ([3], floats(4, 2)))


def test_a_loop_that_builds_a_sequence():
    text = """(float[n] x) => (float[3, n] y) {
        empty = SequenceEmpty()
        items = Loop(count, , empty) <body = b (int64 i, bool go, seq(float[n]) old)
                => (bool more, seq(float[n]) new) {
            more = Identity(go)  k = Cast<to = 1>(i)  item = Mul(x, k)
            new = SequenceInsert(old, item)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(items)
    }"""
    assert compare(parse(text, count=3), floats(2), floats(4)) == 1


def test_sequences_inside_a_graph():
    text = """(float[7, n] x) => (float[?, n] y, float[?, n] last, int64 length) {
        parts = SplitToSequence(x, three)  last = SequenceAt(parts, minus)
        fewer = SequenceErase(parts, one)  length = SequenceLength(fewer)
        y = ConcatFromSequence<axis = 0>(fewer)
    }"""
    compare(parse(text, three=3, minus=-1, one=1), floats(7, 2))


def test_a_scan_with_axes_and_directions():
    text = """(float[2] start, float[2, t] x) => (float[2] last, float[2, t] y) {
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] old, float[2] item) => (float[2] new, float[2] out) {
            new = Add(old, item)  out = Mul(new, start)
        }>(start, x)
    }"""
    assert compare(parse(text), (floats(2), floats(2, 5)), (floats(2), floats(2, 1))) == 1


def test_functions_pass_attributes_and_call_one_another():
    text = """(float[n] x) => (float[n] y) { a = local.Twice<slope = 0.5>(x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (x) => (y) {
            a = local.Leak<slope: float = @slope>(x)  y = local.Leak<slope: float = @slope>(a)
        }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.3> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    """
    compare(parse(text), floats(9))


def test_a_function_that_calls_itself_is_refused():
    text = """(float[1] x) => (float[1] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local" : 1]> Again (x) => (y) { y = local.Again(x) }
    """
    with pytest.raises(ranvier.LimitError, match="nest"):
        load(parse(text)).compile()


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("RNN", 1, 'activations = ["LeakyRelu", "Tanh"], activation_alpha = [0.2]'),
        ("GRU", 3, "linear_before_reset = 0"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("LSTM", 4, "clip = 0.8"),
        ("LSTM", 4, "input_forget = 1"),
    ],
)
def test_recurrent_layers_in_both_directions_over_ragged_batches(operator, gates, attributes):
    more = ", h, peepholes" if operator == "LSTM" else ""
    text = f"""(float[t, n, 3] x, int32[n] lengths, float[2, n, 4] h) => (float[] y, float[] z) {{
        y, z = {operator}<hidden_size = 4, direction = "bidirectional", {attributes}>
            (x, w, r, b, lengths, h{more})
    }}"""
    weights = {"w": floats(2, 4 * gates, 3), "r": floats(2, 4 * gates, 4) / 2}
    model = parse(text, **weights, b=floats(2, 8 * gates), peepholes=floats(2, 12))
    feeds = [
        (floats(max(lengths), len(lengths), 3), np.int32(lengths), floats(2, len(lengths), 4))
        for lengths in ([5, 2, 0], [1])
    ]
    assert compare(model, *feeds) == 1


def test_random_numbers_differ_between_operators_steps_and_runs():
    text = """(float[n] x) => (float[n] a, float[n] b, float[2, n] each) {
        a = RandomUniformLike<low = 2.0, high = 4.0>(x)
        b = RandomUniformLike<low = 2.0, high = 4.0>(x)
        each = Loop(two, ) <body = g (int64 i, bool go) => (bool more, float[n] item) {
            more = Identity(go)  item = RandomNormalLike<mean = 3.0, scale = 0.5>(x)
        }>
    }"""
    execution, draws = load(parse(text, two=2)).compile().execution(), []
    execution.set_input(0, floats(2000))
    for _ in range(2):
        execution.compute()
        draws += np.vstack([execution.output(i) for i in range(3)]).tolist()
    np.testing.assert_allclose(np.mean(draws, 1), 3, atol=0.05)
    np.testing.assert_allclose(np.std(draws, 1), [0.577, 0.577, 0.5, 0.5] * 2, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(8), atol=0.1)


@pytest.mark.parametrize("fault", ["Gather(pair, far)", "Reshape(pair, far)"])
def test_an_error_in_a_branch_waits_until_that_runs(fault):
    text = f"""(float[n] x) => (float[?] y) {{
        total = ReduceSum<keepdims = 0>(x)  flag = Less(total, zero)
        y = If(flag) <
            then_branch = a () => (float[?] bad) {{ bad = {fault} }},
            else_branch = b () => (float[?] less) {{ less = Neg(x) }}>
    }}"""
    compiled = compiled_on(parse(text, pair=floats(2), far=[7], zero=np.float32(0)))
    assert compiled.run(np.float32([1, 2, 3]))[0].tolist() == [-1, -2, -3]
    with pytest.raises((ranvier.DataError, ranvier.ShapeError), match="7"):
        compiled.run(np.float32([-1]))


@pytest.mark.parametrize("rows", ["n", "0"])
@pytest.mark.parametrize("condition", ["Identity(go)", "Less(i, count)"])
@pytest.mark.parametrize("row", ["Gather(x, i)", "Gather(x, zero)"])
def test_a_loop_of_no_trips_may_have_a_body_that_cannot_run(rows, condition, row):
    text = f"""(float[{rows}, 3] x, int64 count) => (float[3] last, float[?, 3] each) {{
        last, each = Loop(count, true, start) <body = b (int64 i, bool go, float[3] old)
                => (bool more, float[3] new, float[3] row) {{
            more = {condition}  row = {row}  new = Add(old, row)
        }}>
    }}"""
    model = parse(text, true=True, start=floats(3), zero=0)
    compare(model, (floats(0, 3), 0))
    with pytest.raises((ranvier.DataError, ranvier.ShapeError)):
        compiled_on(model).run(floats(0, 3), np.array(1))


def test_a_loop_over_a_sequence_may_have_no_trips():
    text = """(float[2] x) => (int64 length, float[?, 2] each) {
        empty = SequenceEmpty()
        items, each = Loop(zero, , empty) <body = b (int64 i, bool go, seq(float[2]) old)
                => (bool more, seq(float[2]) new, float[2] item) {
            more = Identity(go)  item = Neg(x)  new = SequenceInsert(old, item)
        }>
        length = SequenceLength(items)
    }"""
    compare(parse(text, zero=0), floats(2))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_loop_that_stops_by_data_appends_its_items_without_carrying_them(device):
    text = """(int64 last, float[n] x) => (float[?, n] rows, int64[?] steps) {
        y, rows, steps = Loop(, true, x) <body = b (int64 i, bool go, float[n] old)
                => (bool more, float[n] new, float[n] row, int64 step) {
            more = Less(i, last)  k = Cast<to = 1>(i)  new = Sub(k, old)
            row = Neg(new)  step = Identity(i)
        }>
    }"""
    model = parse(text, true=True)
    feeds = [(last, floats(n)) for last, n in [(0, 3), (700, 33), (5, 0), (64, 1)]]
    assert compare(model, *feeds, device=device) == 1
    (loop,) = (n.op for n in internals.lower(load(model)).nodes if isinstance(n.op, ops.While))
    assert (len(loop.lengths), loop.varying) == (2, ())
