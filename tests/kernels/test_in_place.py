"""Updates that write into their operand's memory, and those that must not."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import assert_same, run
from tests.support.native import Native

AT = dims.symbol("at")
SHAPES = (6, 40), (2, 40)


def graph_of(compute):
    builder = Builder()
    x, part = (Tensor(builder, builder.input(TensorType(f32, shape))) for shape in SHAPES)
    return builder.finish([result.value for result in compute(x, part)])


def inputs():
    return [np.random.default_rng(0).normal(size=shape).astype(f32) for shape in SHAPES]


def updated(x, part, row=1):
    return x.apply(ops.UpdateSlice((row, 0)), part)


def bytes_moved(graph):
    native = Native(graph, profile=True)
    assert_same(native(*inputs()), run(graph, inputs()))
    return sum(sample.bytes_moved * sample.executions for sample in native.workspace.samples())


def test_one_array_may_be_the_input_and_the_output():
    def compute(x, part):
        new = updated(updated(x, part, AT), part + 1, 4)
        return [new.slice(0, 0, AT + 2).reduce("add", [0]), new]

    graph, (x, part) = graph_of(compute), inputs()
    native, expected = Native(graph, profile=True), run(graph, [x, part], {"at": 1})
    assert native.executable.in_place == ((0, 1),)
    total = np.empty((1, 40), f32)
    assert native.workspace.bind([x, part], [total, x], {"at": 1}).launch() == 0
    assert_same([total, x], expected)
    assert [sample.executions for sample in native.workspace.samples()].count(0) == 1
    assert_same(native(*inputs(), sizes={"at": 1}), expected)


@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize(
    "compute",
    [
        lambda x, part: [updated(x, part), x],
        lambda x, part: [updated(x, part), x + 1],
        lambda x, part: [updated(x, x.slice(0, 0, 2))],
        lambda x, part: [(early := x * x, new := updated(x, part))[1], early + new],
        lambda x, part: [(early := x.slice(0, 1, 1), new := updated(x, part))[1], early + new],
        lambda x, part: [updated(x, part), updated(x, part, 3), x.reshape(240)],
    ],
)
def test_what_is_read_later_is_not_overwritten(compute, is_temporary):
    graph = graph_of(lambda x, part: compute(x.apply(ops.Softmax()) if is_temporary else x, part))
    native = Native(graph)
    assert native.executable.in_place == ()
    assert_same(native(*inputs()), run(graph, inputs()))


def test_a_temporary_is_not_copied():
    graph = graph_of(lambda x, part: [updated(x + 1, part)])
    assert bytes_moved(graph) == 2 * sum(array.nbytes for array in inputs())


def test_a_loop_does_not_copy_what_it_carries():
    def compute(x, part):
        inner = x.builder.child()
        carried, row = (Tensor(inner, inner.input(TensorType(f32, s))) for s in [(6, 40), (40,)])
        body = inner.finish([updated(carried, carried.slice(0, 1, 1) + row).value])
        return [x.apply(ops.Scan(body, 2, carried=1, sliced=1), part)]

    x, part = inputs()
    assert bytes_moved(graph_of(compute)) == 2 * x.nbytes + (3 + 2) * part.nbytes
