import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.builder import Builder
from ranvier.graph.errors import DataError, Error, ShapeError
from ranvier.graph.origin import Origin
from ranvier.graph.state import State
from ranvier.graph.types import boolean, f32, i32
from ranvier.ops.tensor import Tensor
from ranvier.rewrites import Trace, simplify
from ranvier.rewrites.engine import apply_rules, rewrite
from ranvier.testing.graphs import run
from tests.support.tracing import BATCH, LENGTH, graph_of, names, simplified, typed


def test_twins_merge_even_with_separate_constants():
    assert names(simplified(lambda x: (x + 2) * (x + 2), typed(3))) == "add mul"


def test_constants_that_differ_only_in_the_sign_of_zero_stay_apart():
    graph = simplified(lambda x: [x * 0.0, x * -0.0], typed(1))
    assert [np.signbit(y[0]) for y in run(graph, [np.ones(1, f32)])] == [False, True]


def test_sizes_fold_once_they_are_known():
    graph = graph_of(lambda x: x + x.iota(BATCH, f32) * x.like(BATCH), typed(BATCH))
    assert names(simplify(graph.substitute({"batch": 4}))) == "add"


def test_subgraphs_are_simplified():
    def function(flag, x):
        branch = graph_of(lambda v: (v * 1).clamp(0).clamp(high=6), x.type, parent=x.builder)
        return flag.apply(ops.If(branch, branch, (x.shape,)), x)

    (node,) = simplified(function, typed(dtype=boolean), typed(BATCH)).nodes
    assert [names(branch) for branch in node.op.subgraphs] == ["Clamp", "Clamp"]


def test_everything_but_the_nodes_is_kept():
    builder = Builder()
    x = Tensor(builder, builder.input(typed(BATCH, LENGTH)))
    state = builder.input(typed(2))
    with builder.at(origin := Origin("model", 7, "SLICE")):
        y = x.slice(0, 2, 1).apply(ops.MatMul(), np.ones((5, 40))) + 0
    before = builder.finish([y.value, state], [State("memory", np.zeros(2, f32))])
    after = simplify(before)
    assert before.requirements and before.solved
    for field in ("inputs", "requirements", "state", "declared", "solved"):
        assert getattr(after, field) is getattr(before, field)
    assert [node.origin for node in after.nodes] == [origin, origin]
    assert names(before) == "Slice MatMul add"


def test_a_requirement_outlives_its_node():
    graph = simplified(lambda x: x.reshape(BATCH // 3, 3).reshape(BATCH), typed(BATCH))
    assert not graph.nodes
    with pytest.raises(ShapeError, match="keep the size"):
        run(graph, [np.zeros(4, f32)], {"batch": 4})


def test_checks_and_the_nodes_that_bind_sizes_stay():
    def function(x, count):
        x.compare("==", x).apply_many(ops.Check("not a number"))
        x.like(True, boolean).where(x.like(True, boolean), x.compare("<", 0)).apply_many(
            ops.Check("never")
        )
        return x.iota(*x.builder.read_sizes(count.clamp(0, 9).value, low=0))

    graph = simplified(function, typed(2), typed(dtype=i32))
    assert names(graph) == "Compare Check Clamp ReadSizes Iota"


def test_an_error_found_while_folding_waits_for_the_run():
    def function(index):
        chosen = index.like(9).where(index.like(True, boolean), index)
        return index.like([1, 2, 3]).gather(chosen, 0)

    graph = simplify(graph_of(function, typed(dtype=i32)))
    with pytest.raises(DataError, match="out of range"):
        run(graph, [np.zeros((), i32)])


def test_a_trace_names_the_rules_and_stops_them():
    graph = graph_of(lambda x: (x + 0).binary("max", 1), typed(3))
    simplify(graph, trace := Trace())
    assert [step.rule for step in trace.steps] == ["drop_neutral_operand", "extreme_to_clamp"]
    stages = [names(simplify(graph, Trace(limit))) for limit in range(3)]
    assert stages == ["add max", "max", "Clamp"]


def test_a_rule_that_changes_a_type_is_named():
    @rewrite(ops.Unary)
    def careless(graph, node):
        return graph.tensor(node.inputs[0]).cast(i32)

    with pytest.raises(Error, match=r"careless failed: it turned float32\[3\] into int32\[3\]"):
        apply_rules(graph_of(lambda x: -x, typed(3)), [careless])


def test_rules_that_undo_each_other_stop():
    @rewrite(ops.Binary)
    def swap(graph, node):
        return graph.add(node.op, *reversed(node.inputs))

    assert names(apply_rules(graph_of(lambda x: x + 2, typed(3)), [swap])) == "add"


def test_a_deep_graph_takes_steps_in_proportion_and_no_recursion():
    def function(x):
        x = x.transpose(1, 0)
        for _ in range(2500):
            x = (x * 1 + 2).unary("tanh")
        return x.transpose(1, 0)

    graph = simplify(graph_of(function, typed(2, 3)), trace := Trace())
    assert names(graph).split() == ["add", "tanh"] * 2500
    assert len(trace.steps) <= 7502
