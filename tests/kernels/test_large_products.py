"""The arrangements that only large float layers get, against float64."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.lowering import lower_for
from ranvier.backends.llvm.machine_ops import Gemm, Winograd
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32
from ranvier.native.host import architecture, host_targets
from ranvier.ops.tensor import Tensor
from tests.support.native import Fenced, Native

SAME = ops.Conv2d(ops.Window(padding=((1, 1), (1, 1))))


def _graph(shape, op, weights, bias):
    builder = Builder()
    x = Tensor(builder, builder.input(TensorType(f32, shape)))
    return builder.finish([(x.apply(op, weights) + bias).value])


def _anchors(graph, kind):
    lowered = lower_for(target_named(host_targets()[0], architecture()), graph)
    return [node.op for node in lowered.nodes if isinstance(node.op, kind)]


@pytest.mark.parametrize(
    ("size", "channels", "outputs", "side", "is_open"),
    [((23, 30), 40, 50, 4, False), ((13, 6), 32, 32, 4, True), ((7, 8), 64, 384, 2, False)],
    ids=["large patches", "open size", "threads share the weights"],
)
def test_winograd_keeps_an_infinity_in_its_window_on_any_threads(
    monkeypatch, size, channels, outputs, side, is_open
):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, *size, channels), f32)
    x[0, 5, 4, 3] = np.inf
    weights = rng.standard_normal((outputs, 3, 3, channels), f32)
    bias = rng.standard_normal(outputs, f32)
    sizes = dict(zip("hw", size, strict=True)) if is_open else {}
    graph = _graph(
        (1, *(map(dims.symbol, sizes) if sizes else size), channels), SAME, weights, bias
    )
    assert [op.side for op in _anchors(graph, Winograd)] == [side]
    (alone,) = Native(graph)(x, sizes=sizes)
    (shared,) = Fenced(graph, monkeypatch, at_end=True, threads=3)(x, sizes=sizes)
    exact = SAME.reference(x.astype(float), weights.astype(float)) + bias
    np.testing.assert_allclose(alone, exact, rtol=0, atol=5e-6 * abs(exact[abs(exact) < 1e9]).max())
    np.testing.assert_array_equal(alone, shared)


def test_a_deep_product_is_summed_in_pieces_whatever_its_rows():
    rng = np.random.default_rng(1)
    x, weights = rng.standard_normal((1, 30, 2500), f32), rng.standard_normal((1, 2500, 40), f32)
    bias = rng.standard_normal(40, f32)
    graph = _graph((1, dims.symbol("rows"), 2500), ops.MatMul(), weights, bias)
    assert len(_anchors(graph, Gemm)) == 3
    run = Native(graph)
    (whole,), (one,) = run(x, sizes={"rows": 30}), run(x[:, :1], sizes={"rows": 1})
    np.testing.assert_allclose(whole, x.astype(float) @ weights + bias, rtol=0, atol=3e-4)
    np.testing.assert_array_equal(one, whole[:, :1])
