"""Branches, loops and scans built from Python functions."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.formats.recipes.control import branch, loop, scan
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.source import NeedsValues
from ranvier.graph.types import TensorType, boolean, i32
from ranvier.ops.tensor import Tensor


def inputs(*types):
    builder = Builder()
    return [Tensor(builder, builder.input(TensorType(*type))) for type in types]


def run(results, *arrays, **sizes):
    graph = results[0].builder.finish([result.value for result in results])
    return [a.tolist() for a in evaluate(graph, list(map(np.asarray, arrays)), Context(sizes))]


def doubled(_, operands):
    return [operands[0].concat(operands, 0)]


def unchanged(_, operands):
    return operands


def test_a_constant_condition_inlines_its_branch():
    (x,) = inputs((i32, (2,)))
    (result,) = branch(x.like(True, boolean), doubled, unchanged, [x])
    assert result.value.produced_by(ops.Concat)


@pytest.mark.parametrize(("flag", "expected"), [(True, [[1, 2], [1, 2]]), (False, [[1, 2]])])
def test_branches_may_differ_in_extent(flag, expected):
    condition, x = inputs((boolean, ()), (i32, (dims.symbol("n"), 2)))
    results = branch(condition, doubled, unchanged, [x])
    assert results[0].shape[1] == 2
    assert run(results, flag, np.int32([[1, 2]]), n=1) == [expected]


def test_branches_that_differ_in_rank_ask_for_the_condition():
    condition, x = inputs((boolean, ()), (i32, (2,)))
    with pytest.raises(NeedsValues):
        branch(condition, lambda _, xs: [xs[0].unsqueeze(0)], unchanged, [x])


def test_a_loop_keeps_invariants_known_and_finds_growing_extents():
    limit, x = inputs((i32, ()), (i32, (1, 2)))

    def body(builder, operands):
        i, limit, axis, grown, _ = operands
        longer = grown.concat([grown], builder.static(axis.value).item())
        return [i + 1, limit, axis, longer, grown]

    operands = [x.like(0), limit, x.like(0), x, x]
    results = loop(lambda _, xs: [xs[0].compare("<", xs[1])], body, operands)
    assert results[1] is limit
    assert [result.shape[1] for result in results[3:]] == [2, 2]
    assert run(results[3:], np.int32(2), np.int32([[1, 2]])) == [[[1, 2]] * 4, [[1, 2]] * 2]


def test_a_loop_cannot_change_a_rank():
    flag, x = inputs((boolean, ()), (i32, (2,)))
    with pytest.raises(UnsupportedError, match="rank of operand 1"):
        loop(lambda _, xs: xs[:1], lambda _, xs: [xs[0], xs[1].unsqueeze(0)], [flag, x])


def test_nested_loops_are_not_traced_exponentially_often():
    depth, calls = 20, []

    def body(builder, operands):
        calls.append(builder.depth)
        flag, x = operands
        if builder.depth == depth:
            return [~flag, x.concat([x], 0)]
        return loop(lambda _, xs: xs[:1], body, operands)

    results = loop(lambda _, xs: xs[:1], body, inputs((boolean, ()), (i32, (1,))))
    assert len(calls) <= depth * depth
    assert run(results, True, np.int32([7])) == [False, [7, 7]]


def test_a_scan_carries_slices_and_stacks():
    (x,) = inputs((i32, (dims.symbol("n"),)))

    def body(_, operands):
        total, item, scale = operands
        return [total + item * scale, total]

    results = scan(body, x.shape[0], [x.like(0)], [x], [x.like(10)], backwards=True)
    assert run(results, np.int32([1, 2, 3]), n=3) == [60, [50, 30, 0]]
