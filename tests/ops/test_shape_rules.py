"""Each operator's shape rule, against the arrays that its reference really gives."""

from dataclasses import replace

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.errors import ShapeError
from ranvier.graph.evaluate import evaluate
from ranvier.graph.facts import Facts
from ranvier.graph.op import Context, Op
from ranvier.graph.types import boolean, f32, i8, i32
from ranvier.testing.graphs import random_graph
from tests.support.tracing import LENGTH, graph_of, typed


def test_every_operator_gives_the_types_that_it_promised():
    seen = set()
    for seed in range(600):
        case = random_graph(seed)
        values = tuple(value for node in case.graph.nodes for value in node.outputs)
        sizes, inputs = case.sample(seed)
        context = Context(sizes)
        arrays = evaluate(replace(case.graph, outputs=values), inputs, context)
        for value, array in zip(values, arrays, strict=True):
            promised = value.dtype, dims.evaluate(value.shape, context.sizes)
            assert (array.dtype, array.shape) == promised, value.producer
        seen.update(type(node.op) for node in case.graph.nodes)
    exported = (getattr(ops, name) for name in ops.__all__)
    abstract = {ops.Elementwise, ops.Product, ops.RegionOp}
    # Its operands must be laid out by a lowering, so tests/kernels/test_operators.py draws them.
    assert seen | {ops.Forest} == {kind for kind in exported if issubclass(kind, Op)} - abstract


IMAGE = typed(1, 4, 4, 3)
REFUSED = [
    (ops.Binary("add"), [typed(2), typed(3)], "must broadcast"),
    (ops.Binary("add"), [typed(2), typed(2, dtype=i32)], "one element type"),
    (ops.Unary("exp"), [typed(2, dtype=i32)], "not defined on int32"),
    (ops.Select(), [typed(2)] * 3, "must be bool"),
    (ops.Table(), [typed(2, dtype=i8), typed(255)], "an entry per value"),
    (ops.Requantize(ops.Rounding.SINGLE, i8, 200), [typed(dtype=i32)] * 3, "does not fit"),
    (ops.Conv2d(), [IMAGE, typed(8, 5, 1, 3)], "window of 5 must fit"),
    (ops.Conv2d(), [IMAGE, typed(8, 1, 1, 2)], "channels"),
    (ops.Conv2d(groups=3), [IMAGE, typed(8, 1, 1, 1)], "groups must divide"),
    (ops.DepthwiseConv2d(ops.Window(stride=(0, 1))), [IMAGE, typed(1, 1, 3, 1)], "start at 1"),
    (ops.MatMul(), [typed(2, 3), typed(4, 2)], "features"),
    (ops.Pool2d("max", (2, 2)), [typed(4, 4)], "4 dimensions"),
    (ops.Reshape((5,)), [typed(2, 3)], "keep the size"),
    (ops.Transpose((0, 0)), [typed(2, 2)], "not a permutation"),
    (ops.BroadcastTo((4,)), [typed(2)], "must broadcast"),
    (ops.Slice((1,), (2,), (2,)), [typed(3)], "must lie inside"),
    (ops.Slice((0,), (2,), (-1,)), [typed(3)], "must lie inside"),
    (ops.Pad(((-1, 0),)), [typed(3), typed()], "cannot be negative"),
    (ops.Concat(0), [typed(1, 2), typed(1, 3)], "differ only along axis 0"),
    (ops.UpdateSlice((2,)), [typed(3), typed(2)], "must lie inside"),
    (ops.Gather(0), [typed(3), typed(2)], "indices cannot be float32"),
    (ops.Scatter(), [typed(3, 2), typed(2, dtype=i32), typed(2, 3)], "one row of updates"),
    (ops.Reduce("add", (1,)), [typed(3)], "no axis 1"),
    (ops.Reduce("add", (0,)), [typed(3, dtype=boolean)], "booleans"),
    (ops.ArgReduce("max", 0), [typed(0)], "no extreme"),
    (ops.TopK(4), [typed(3)], "top 4 of 3"),
    (ops.Softmax(), [typed(3, dtype=i8)], "must be a float"),
    (ops.Bitcast(f32), [typed(3, dtype=i8)], "one element"),
]


@pytest.mark.parametrize(("op", "types", "message"), REFUSED, ids=[op.name for op, *_ in REFUSED])
def test_operands_that_do_not_fit_are_refused(op, types, message):
    with pytest.raises(ShapeError, match=message):
        op.infer(Facts(), *types)


def test_a_window_says_how_large_the_image_must_be():
    window = ops.Window(stride=(2, 1), dilation=(3, 1))
    graph = graph_of(lambda x: x.apply(ops.Pool2d("max", (3, 1), window)), typed(1, LENGTH, 1, 1))
    assert str(graph.requirements[0].condition) == "length >= 7"
    with pytest.raises(ShapeError, match="length is 6"):
        evaluate(graph, [np.zeros((1, 6, 1, 1), f32)], Context({"length": 6}))
