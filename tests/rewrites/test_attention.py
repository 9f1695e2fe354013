"""Spelled-out attention becomes one operator whose mask has one row, and keeps its results."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, boolean, f32, i64
from ranvier.ops.tensor import Tensor
from ranvier.rewrites import simplify
from ranvier.testing.graphs import run
from tests.support.native import Native

LOWEST = float(np.finfo(f32).min)
B, S, P, M = map(dims.symbol, "BSPM")
SIZES = {"B": 2, "S": 40, "P": 70, "M": 110}


def softmax(x):
    return x.apply(ops.Softmax())


def product(a, b):
    return a.apply(ops.MatMul(), b)


def repeated(x):
    batch, heads, length, width = x.shape
    twice = x.unsqueeze(2).broadcast_to(batch, heads, 2, length, width)
    return twice.reshape(batch, 2 * heads, length, width)


def distances(q, k):
    """How far each key is after each query."""
    queries, keys = q.shape[2], k.shape[2]
    return q.iota(keys, i64) - (q.iota(queries, i64) + (keys - queries)).unsqueeze(1)


def eager(q, k, v, bias):
    scores = product(q, repeated(k).move_axis(2, 3)) * 0.3
    return product(softmax(scores + bias), repeated(v))


def causal_and_padded(q, k, v, kept):
    return eager(q, k, v, q.like(0).where(distances(q, k).compare("<=", 0) & kept, LOWEST))


def sliding_and_safe(q, k, v, kept):
    ahead = distances(q, k)
    bias = q.like(0).where(ahead.compare("<=", 0) & ahead.compare(">", -9) & kept, -np.inf)
    weights = softmax(product(q * 0.5, repeated(k).move_axis(2, 3) * 0.5) + bias)
    return product(q.like(0).where(weights.compare("!=", weights), weights), repeated(v))


def filled_in_steps(q, k, v, kept):
    ahead = distances(q, k)
    upper = q.like(LOWEST).where((ahead + (k.shape[2] - q.shape[2])).compare(">=", 1), 0)
    causal = upper * ahead.compare(">", 0).cast(f32)
    return eager(q, k, v, q.like(LOWEST).where((causal + kept.cast(f32)).compare("==", 0), causal))


def cut_from_a_constant(q, k, v, kept):
    queries, keys = q.shape[2], k.shape[2]
    table = q.like(np.triu(np.full((128, 128), -1e4), 1))
    return eager(q, k, v, table.slice(0, keys - queries, queries).slice(1, 0, keys))


def expanded_padding(q, k, v, kept):
    batch, _, _, keys = kept.shape
    return eager(q, k, v, (1 - kept.broadcast_to(batch, 1, q.shape[2], keys).cast(f32)) * LOWEST)


def capped_and_replaced(q, k, v, kept):
    scores = (product(q, repeated(k).move_axis(2, 3)) / 8).unary("tanh") * 3
    hidden = ~kept.broadcast_to(kept.shape[0], 1, *scores.shape[2:])
    return product(softmax(scores.like(-1e9).where(hidden, scores)), repeated(v))


def replaced_above_the_diagonal(q, k, v, kept):
    everywhere = q.like(1).broadcast_to(q.shape[2]).cast(boolean).unsqueeze(1)
    seen = everywhere & distances(q, k).compare("<=", 0) & kept
    scores = product(q, repeated(k).move_axis(2, 3)).where(seen, LOWEST)
    return product(softmax(scores), repeated(v))


def heads_in_the_batch(q, k, v, kept):
    batch, heads, queries, _ = q.shape
    q, k, v = (x.reshape(batch * heads, *x.shape[2:]) for x in (q, repeated(k), repeated(v)))
    scores = product(q, k.move_axis(1, 2)).reshape(batch, heads, queries, k.shape[1])
    scores = scores - (~kept).cast(f32) * 1e4
    return product(softmax(scores.reshape(batch * heads, queries, scores.shape[3])), v)


def keys_first(q, k, v, kept):
    batch, heads, queries, width = q.shape
    columns = q.reshape(batch, 2, 2, queries, width).transpose(0, 1, 4, 3, 2)
    scores = product(k, columns.reshape(batch, 2, width, 2 * queries))
    scores = scores.reshape(batch, 2, k.shape[2], queries, 2).transpose(0, 3, 1, 4, 2)
    weights = softmax(scores.reshape(batch, queries, heads, k.shape[2]))
    weights = weights.reshape(batch, queries, 2, 2, k.shape[2]).transpose(0, 2, 4, 1, 3)
    return product(v.move_axis(2, 3), weights.reshape(batch, 2, k.shape[2], 2 * queries))


def graph_of(spelling, mask_length=P + S):
    builder = Builder()
    types = [TensorType(f32, (B, 4, S, 8)), *[TensorType(f32, (B, 2, P + S, 8))] * 2]
    types.append(TensorType(boolean, (B, 1, 1, mask_length)))
    result = spelling(*(Tensor(builder, builder.input(type)) for type in types))
    return builder.finish([result.value])


def check(graph, simple):
    rng, native = np.random.default_rng(0), Native(simple)
    q, k, v = (rng.normal(size=dims.evaluate(x.shape, SIZES)).astype(f32) for x in graph.inputs[:3])
    # The second item is padded on the left, so its first queries have no key to see.
    kept = np.arange(110) >= np.array([0, 80]).reshape(2, 1, 1, 1)
    for spoilt in (None, k, v):
        if spoilt is not None:
            spoilt[0, int(spoilt is v), 109, 3] = np.nan
        expected = run(graph, [q, k, v, kept], SIZES)[0]
        np.testing.assert_allclose(native(q, k, v, kept, sizes=SIZES)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spelling", "extras"),
    [
        (causal_and_padded, "end bias"),
        (sliding_and_safe, "first end bias"),
        (filled_in_steps, "end bias"),
        (cut_from_a_constant, "end"),
        (expanded_padding, "bias"),
        (capped_and_replaced, "mask"),
        (replaced_above_the_diagonal, "end mask"),
        (heads_in_the_batch, "bias"),
        (keys_first, ""),
    ],
)
def test_no_scores_and_no_mask_are_left(spelling, extras):
    simple = simplify(graph := graph_of(spelling))
    (node,) = (node for node in simple.nodes if isinstance(node.op, ops.Attention))
    assert (node.op.extras, node.inputs[1].shape[1]) == (tuple(extras.split()), 2)
    assert not any({S, P + S} <= set(v.shape) for n in simple.nodes for v in n.outputs)
    check(graph, simple)


def test_a_mask_may_have_a_length_of_its_own():
    simple = simplify(graph := graph_of(expanded_padding, mask_length=M))
    assert not any(isinstance(node.op, ops.Softmax) for node in simple.nodes)
    check(graph, simple)


def test_a_mask_that_is_no_band_is_read_as_it_is():
    def chequered(q, k, v, kept):
        return eager(q, k, v, (distances(q, k) & 1).cast(f32) * -5)

    simple = simplify(graph := graph_of(chequered))
    assert [n.op.extras for n in simple.nodes if isinstance(n.op, ops.Attention)] == [("bias",)]
    check(graph, simple)


def test_one_querys_group_of_heads_may_be_the_rows():
    def decoding(q, k, v, kept):
        rows = q.slice(2, 0, 1).reshape(q.shape[0], 2, 2, 8)
        return product(softmax(product(rows, k.move_axis(2, 3)).where(kept, -1e9)), v)

    simple = simplify(graph := graph_of(decoding))
    (node,) = (node for node in simple.nodes if isinstance(node.op, ops.Attention))
    assert node.inputs[0].shape == (B, 4, 1, 8)
    check(graph, simple)


def test_weights_that_are_read_elsewhere_stay():
    def shown(q, k, v, kept):
        weights = softmax(product(q, repeated(k).move_axis(2, 3)))
        return product(weights, repeated(v)) + weights.reduce("max", [3])

    assert not any(isinstance(node.op, ops.Attention) for node in simplify(graph_of(shown)).nodes)
