import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.types import f32, i32, u8
from ranvier.rewrites.batch import per_item
from ranvier.testing.graphs import run
from tests.support.tracing import BATCH, LENGTH, assert_equivalent, graph_of, typed, weights


def time_major_cell(x):
    """The batch is the inner factor of a merged axis, and then the second axis of a scan."""
    steps = x.transpose(1, 0, 2).reshape(-1, 6).apply(ops.MatMul(), weights(6, 5))
    state = x.like(0).broadcast_to(BATCH, 5)

    def cell(h, step):
        return [(h.apply(ops.MatMul(), weights(5, 5)) + step).unary("tanh")] * 2

    body = graph_of(cell, state.type, state.type, parent=x.builder)
    last, every = state.apply_many(ops.Scan(body, 4, 1, 1), steps.reshape(4, BATCH, 5))
    return last, every.transpose(1, 0, 2)


APART = {
    "attention": lambda x: x.apply(ops.MatMul(), x.transpose(0, 2, 1)).apply(ops.Softmax()),
    "fused attention": lambda x: x.unsqueeze(1).apply(ops.Attention(0.5), *[x.unsqueeze(1)] * 2),
    "merged rows": lambda x: x.reshape(-1, 6).apply(ops.Normalize(0.1)).reshape(BATCH, 24),
    "lookup": lambda x: x.like(weights(2, 3)).gather(x.compare(">", 0).cast(i32), 0),
    "shared token": lambda x: x.like(weights(1, 6)).broadcast_to(BATCH, 1, 6).concat([x], 1),
    "packed weights": lambda x: x.apply(
        ops.BlockMatMul(4, 8), x.like(np.arange(12).reshape(3, 1, 4), u8), weights(3, 1)
    ),
    "recurrent": time_major_cell,
}
MIXED = {
    "mean over the batch": lambda x: x - x.reduce("add", [0]),
    "attention across": lambda x: (
        x.reshape(1, 1, BATCH, 24).apply(ops.Attention(0.5), *[x.reshape(1, 1, BATCH, 24)] * 2)
    ).reshape(BATCH, 24),
    "reversed": lambda x: x.flip(0),
    "running total": lambda x: x.apply(ops.Accumulate("add", 0)),
    "item's number": lambda x: x + x.iota(BATCH, f32).reshape(BATCH, 1, 1),
    "size of the batch": lambda x: x / x.like(BATCH),
    "reinterpreted": lambda x: x.reshape(4, BATCH, 6).transpose(1, 0, 2),
    "interleaved": lambda x: x.transpose(1, 0, 2).reshape(BATCH, 24),
    "softmax across": lambda x: x.transpose(1, 2, 0).apply(ops.Softmax()).transpose(2, 0, 1),
    "pairs": lambda x: x.reshape(BATCH, 24).apply(
        ops.MatMul(), x.reshape(BATCH, 24).transpose(1, 0)
    ),
    "first item": lambda x: x + x.gather(np.array([0]), 0),
}


@pytest.mark.parametrize("name", APART)
def test_items_that_stay_apart_run_one_at_a_time(name):
    graph = graph_of(APART[name], typed(BATCH, 4, 6))
    mapped = per_item(graph)
    assert_equivalent(mapped, graph)
    assert mapped.nodes[0].op.body.free_symbols == frozenset()


@pytest.mark.parametrize("name", MIXED)
def test_items_that_mix_do_not(name):
    assert per_item(graph_of(MIXED[name], typed(BATCH, 4, 6))) is None


def test_a_fixed_or_unshared_first_axis_is_no_batch():
    assert per_item(graph_of(lambda x: -x, typed(3, 4))) is None
    assert per_item(graph_of(lambda x, y: [-x, -y], typed(BATCH), typed(LENGTH))) is None


def test_an_empty_batch_gives_empty_results():
    mapped = per_item(graph_of(lambda x: -x, typed(BATCH, LENGTH)))
    assert run(mapped, [np.zeros((0, 2), f32)], {"batch": 0, "length": 2})[0].shape == (0, 2)
