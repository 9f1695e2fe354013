import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.facts import Facts
from ranvier.graph.types import integer_range, is_integer
from ranvier.rewrites import Trace, simplify
from ranvier.rewrites.batch import per_item
from ranvier.testing import moves
from ranvier.testing.graphs import assert_same, random_graph, run

# Fewer kinds of move meet each other more often.
MIXES = {
    "everything": moves.MOVES,
    "elementwise": moves.ELEMENTWISE,
    "movement": moves.MOVEMENT,
    "layout": (moves.reshape, moves.transpose, moves.binary, moves.concat, moves.reduce),
    "pieces": (moves.cut, moves.concat, moves.pad),
    "layers": (moves.multiply, moves.convolve, moves.convolve_channels_first, moves.binary),
}


@pytest.mark.parametrize("mix", MIXES)
def test_rewriting_changes_no_result_and_settles(mix):
    for seed in range(150):
        case = random_graph(seed, steps=10, moves=MIXES[mix])
        sizes, inputs = case.sample(seed)
        after = simplify(case.graph)
        assert_same(run(after, inputs, sizes), run(case.graph, inputs, sizes))
        simplify(after, again := Trace())
        assert not again.steps, seed
        for node in after.nodes:
            node.op.infer(Facts(), *(value.type for value in node.inputs))


@pytest.mark.parametrize("mix", MIXES)
def test_rewriting_keeps_infinities_nans_and_the_ends_of_integer_ranges(mix):
    for seed in range(1000, 1040):
        case, rng = random_graph(seed, steps=10, moves=MIXES[mix]), np.random.default_rng(seed)
        sizes, inputs = case.sample(seed)
        for x in inputs:
            is_odd = rng.random(x.shape) < 0.05
            edges = integer_range(x.dtype) if is_integer(x.dtype) else (np.nan, np.inf, -np.inf)
            x[is_odd] = rng.choice(np.array(edges, x.dtype), is_odd.sum())
        assert_same(run(simplify(case.graph), inputs, sizes), run(case.graph, inputs, sizes))


def test_running_each_item_alone_changes_no_result():
    split = 0
    for seed in range(400):
        case = random_graph(seed, steps=4, symbolic=("batch", "all")[seed % 2])
        if (mapped := per_item(case.graph)) is not None:
            split += 1
            assert [type(node.op) for node in mapped.nodes] == [ops.Scan]
            sizes, inputs = case.sample(seed)
            assert_same(run(mapped, inputs, sizes), run(case.graph, inputs, sizes))
    assert split > 100
