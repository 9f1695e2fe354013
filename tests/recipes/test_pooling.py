"""Pools of every format, with windows from small to far wider than the image."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.formats.recipes import pooling, windows
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.types import TensorType, f32
from ranvier.ops.tensor import Tensor

IMAGE = np.random.default_rng(0).normal(size=(1, 5, 7, 3)).astype(f32)


def same_pool(pool, size, is_open):
    builder = Builder()
    shape = (1, dims.symbol("h", 1), dims.symbol("w", 1), 3) if is_open else IMAGE.shape
    x = Tensor(builder, builder.input(TensorType(f32, shape)))
    window = windows.window(x, (size, size), (2, 2), same=True)
    return builder.finish([pool(x, (size, size), window).value])


@pytest.mark.parametrize("is_open", [False, True])
def test_an_ordinary_window_stays_one_operator(is_open):
    graph = same_pool(pooling.max_pool, 3, is_open)
    assert [type(node.op) for node in graph.nodes] == [ops.Pool2d]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("pool", "whole"), [(pooling.max_pool, np.max), (pooling.average_pool, np.mean)]
)
def test_a_vast_window_sees_the_whole_image(pool, whole, is_open):
    context = Context()
    context.sizes.update(h=5, w=7)
    (y,) = evaluate(same_pool(pool, 1_000_001, is_open), [IMAGE], context)
    np.testing.assert_allclose(y, np.broadcast_to(whole(IMAGE, (1, 2)), (1, 3, 4, 3)), atol=1e-6)
