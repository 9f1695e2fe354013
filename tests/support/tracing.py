"""Small graphs, written as functions of tensors."""

import numpy as np

from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32
from ranvier.ops.tensor import Tensor
from ranvier.rewrites import simplify
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.moves import random_array

BATCH, LENGTH = dims.symbol("batch"), dims.symbol("length")
SIZES = {"batch": 3, "length": 11}


def typed(*shape, dtype=f32):
    return TensorType(dtype, shape)


def weights(*shape, dtype=f32):
    return random_array(np.random.default_rng(shape), shape, dtype)


def graph_of(function, *types, parent=None):
    builder = parent.child() if parent else Builder()
    results = function(*(Tensor(builder, builder.input(type)) for type in types))
    results = [results] if isinstance(results, Tensor) else results
    return builder.finish([result.value for result in results])


def assert_equivalent(after, before):
    rng = np.random.default_rng(0)
    inputs = [random_array(rng, dims.evaluate(v.shape, SIZES), v.dtype) for v in before.inputs]
    assert_same(run(after, inputs, SIZES), run(before, inputs, SIZES), tolerance=1e-5)


def simplified(function, *types):
    """The function's graph after rewriting, which is checked to compute the same."""
    before = graph_of(function, *types)
    after = simplify(before)
    assert_equivalent(after, before)
    return after


def names(graph):
    """The operators in order, with elementwise functions by their own names."""
    return " ".join(getattr(node.op, "function", node.op.name) for node in graph.nodes)
