import pickle

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import DataError, LimitError, ShapeError, UnsupportedError
from ranvier.graph.limits import MAX_NESTING, MAX_RANK
from ranvier.graph.origin import Origin
from ranvier.graph.source import NeedsValues
from ranvier.graph.types import TensorType, f32, i32, i64
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import assert_same, random_graph, run
from tests.support.tracing import BATCH, LENGTH, graph_of, names, typed


def test_constants_fold_and_dead_nodes_go():
    def function(x):
        x.unary("exp")
        return x + (x.like([1, 2]) * 3).flip(0)

    (node,) = graph_of(function, typed(2)).nodes
    assert node.inputs[1].constant.tolist() == [6, 3]


def test_a_huge_fill_is_not_folded():
    graph = graph_of(lambda x: x + x.like(1).broadcast_to(1 << 20), typed(1))
    assert names(graph) == "BroadcastTo add"


def test_shape_arithmetic_needs_no_node():
    def function(x):
        shape = Tensor(x.builder, x.builder.sizes(x.shape))
        target = (shape.gather(np.array([0]), 0) * 2).concat([shape.like([3])], 0)
        return x.reshape(*x.builder.read_sizes(target.value))

    graph = graph_of(function, typed(BATCH, 6))
    assert (names(graph), graph.outputs[0].shape) == ("Reshape", (2 * BATCH, 3))


def test_sizes_from_data_are_bound_and_checked_when_they_appear():
    graph = graph_of(
        lambda x, count: x.slice(0, 0, *x.builder.read_sizes(count.value, low=0)),
        typed(4),
        typed(dtype=i64),
    )
    assert not graph.free_symbols
    assert run(graph, [np.arange(4, dtype=f32), np.array(2)])[0].tolist() == [0, 1]
    with pytest.raises(ShapeError, match="must lie inside"):
        run(graph, [np.zeros(4, f32), np.array(5)])
    with pytest.raises(DataError, match="out of range: -1"):
        run(graph, [np.zeros(4, f32), np.array(-1)])


def test_solved_symbols_are_replaced_throughout_and_remembered():
    graph = graph_of(lambda x: (-x).apply(ops.MatMul(), np.ones((5, 2))), typed(BATCH, LENGTH))
    assert graph.inputs[0].shape == graph.nodes[0].output.shape == (BATCH, 5)
    assert graph.declared == ((BATCH, LENGTH),)
    assert [str(requirement.condition) for requirement in graph.solved] == ["length == 5"]


def test_a_subgraph_solves_nothing():
    def function(x):
        return x.apply(ops.MatMul(), np.ones((5, 2)))

    graph = graph_of(function, typed(1, LENGTH), parent=Builder())
    assert graph.inputs[0].shape == (1, LENGTH)
    assert len(graph.requirements) == 1


def test_an_attribute_from_an_input_asks_for_its_value_even_in_a_subgraph():
    builder = Builder()
    builder.input(typed(3))
    axis = Tensor(builder, builder.input(typed(dtype=i32))) + 1
    child = builder.child()
    with pytest.raises(NeedsValues) as caught:
        child.static(child.capture(axis.value))
    assert caught.value.positions == {1}
    with pytest.raises(UnsupportedError, match="the axis is computed while the model runs"):
        child.static(child.input(typed(dtype=i32)), "the axis")


def test_errors_name_the_operator():
    builder = Builder()
    x = Tensor(builder, builder.input(typed(3)))
    with pytest.raises(ShapeError) as caught, builder.at(Origin("m.tflite", 4, "ADD", "sum")):
        x + np.ones(2)
    assert caught.value.where == "m.tflite, operator 4 (ADD 'sum')"


def test_limits_are_refused_before_any_memory_is_spent():
    for shape in ((1,) * (MAX_RANK + 1), (1 << 20, 1 << 20)):
        with pytest.raises(LimitError):
            Builder().input(typed(*shape))
    builder = Builder()
    with pytest.raises(LimitError, match="nests"):
        for _ in range(MAX_NESTING + 1):
            builder = builder.child()
    square = graph_of(lambda x: x.broadcast_to(BATCH, BATCH), typed(1))
    with pytest.raises(LimitError):
        run(square, [np.zeros(1, f32)], {"batch": 1 << 20})


def test_a_deep_graph_pickles():
    def function(x):
        for _ in range(3000):
            x += 1
        return x

    graph = pickle.loads(pickle.dumps(graph_of(function, typed(1))))
    assert graph.outputs[0].producer is graph.nodes[-1]
    assert run(graph, [np.zeros(1, f32)])[0] == 3000


def test_substituting_sizes_changes_no_result():
    for seed in range(100):
        case = random_graph(seed, symbolic="all")
        sizes, inputs = case.sample(seed)
        fixed = case.graph.substitute(sizes)
        assert not fixed.free_symbols
        assert dims.symbols_of(case.graph.inputs[0].shape) <= case.graph.free_symbols
        assert_same(run(fixed, inputs), run(case.graph, inputs, sizes), tolerance=0)


def test_a_layer_on_a_constant_table_is_folded():
    builder = Builder()
    table, weights = (builder.constant(np.ones(shape, f32)) for shape in [(512, 768), (768, 768)])
    assert np.all(builder.add(ops.MatMul(), table, weights).constant == 768)


def test_an_extent_from_numpy_becomes_a_python_integer():
    builder = Builder()
    x = Tensor(builder, builder.input(TensorType(f32, (BATCH, np.int32(6)))))
    halves = x.reshape(BATCH, np.int64(2), 3)
    assert [*map(type, (x.shape[1], *halves.shape[1:]))] == [int] * 3
    with pytest.raises(LimitError):
        builder.input(TensorType(f32, (np.int32(1 << 16),) * 4))
