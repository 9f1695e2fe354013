"""Whole graphs in generated code: control flow, failures, memory and threads."""

import os
import threading

import numpy as np
import pytest

from ranvier import ops, rewrites
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.backends.llvm.support import find_gap
from ranvier.formats.tflite import open_source
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import DataError, LimitError, ShapeError
from ranvier.graph.source import Argument
from ranvier.graph.types import TensorType, f32, i32, i64, u8
from ranvier.native.host import architecture, host_targets
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import assert_same, random_graph, run
from ranvier.testing.layers import CASES
from tests.support import needs
from tests.support.native import Fenced, Native


def graph_of(compute, *types):
    builder = Builder()
    results = compute(*(Tensor(builder, builder.input(TensorType(*type))) for type in types))
    return builder.finish([result.value for result in results])


@pytest.mark.parametrize("first", range(0, 80, 10))
def test_random_graphs_equal_the_reference(first, monkeypatch):
    for seed in range(first, first + 10):
        case = random_graph(seed)
        graph = rewrites.simplify(case.graph) if seed % 2 else case.graph
        if any(map(find_gap, graph.nodes)):
            continue
        options = {
            "target": host_targets()[seed // 2 % len(host_targets())],
            "threads": 1 + seed % 3,
        }
        for sample, native in enumerate(
            (Native(graph, **options), Fenced(graph, monkeypatch, at_end=seed % 4 > 0, **options))
        ):
            sizes, inputs = case.sample(sample)
            assert_same(native(*inputs, sizes=sizes, at_end=sample), run(case.graph, inputs, sizes))
        monkeypatch.undo()


@pytest.mark.parametrize("index", [-1, 5, 2**31 - 1, -(2**31), 2**32 + 1, -(2**63)])
@pytest.mark.parametrize(
    "compute",
    [
        lambda x, at: [x.gather(at, 0)],
        lambda x, at: [x.gather(at, 1) + 1],
        lambda x, at: [x.gather(at, 1).gather(np.array([4, 0]), 0).reduce("add", [1])],
        lambda x, at: [x.apply(ops.Scatter("add"), at, np.ones((9, 5)))],
    ],
)
def test_an_index_out_of_range_is_an_error(compute, index):
    native = Native(graph_of(compute, (f32, (5, 5)), (i64, (9,))))
    indices, x = np.zeros(9, i64), np.ones((5, 5), f32)
    indices[7] = index
    with pytest.raises(DataError, match="index is out of range"):
        native(x, indices)
    assert_same(native(x, indices * 0), run(native.graph, [x, indices * 0]))


def test_no_index_fits_an_empty_axis():
    graph = graph_of(lambda x, at: [x.gather(at, 0)], (f32, (dims.symbol("n"), 64)), (i32, (2,)))
    with pytest.raises(DataError, match="index is out of range"):
        Native(graph)(np.ones((0, 64), f32), np.zeros(2, i32), sizes={"n": 0})


def test_sizes_from_data_are_checked_before_they_are_used():
    def compute(x, numbers):
        start, size, before = x.builder.read_sizes(numbers.value)
        return [x.slice(0, start, size).pad([(before, 0)], 9)]

    native, x = Native(graph_of(compute, (i32, (6,)), (i64, (3,)))), np.arange(6, dtype=i32)
    assert native(x, np.array([2, 3, 1]))[0].tolist() == [9, 2, 3, 4]
    assert native(x, np.array([6, 0, 0]))[0].tolist() == []
    for numbers in ([4, 3, 0], [-1, 2, 0], [0, -1, 0], [0, 1, -1]):
        with pytest.raises(ShapeError):
            native(x, np.array(numbers))
    with pytest.raises(DataError, match="out of range"):
        native(x, np.array([2**40, 1, 0]))
    with pytest.raises(LimitError):
        native(x, np.array([0, 1, 2**31 - 1]))


def test_a_size_whose_bytes_would_wrap_round_is_refused():
    def compute(x, numbers):
        return [x.broadcast_to(*x.builder.read_sizes(numbers.value, low=0)) + 1]

    with pytest.raises(LimitError):
        Native(graph_of(compute, (u8, ()), (i32, (3,))))(np.array(1, u8), np.full(3, 2**30, i32))


def test_a_scans_results_outlast_its_temporaries():
    def compute(x):
        inner = x.builder.child()
        item = Tensor(inner, inner.input(TensorType(f32, (40,))))
        body = inner.finish(
            [item.apply(ops.Softmax()).apply(ops.Softmax()).apply(ops.Softmax()).value]
        )
        return [x.apply(ops.Scan(body, 3, carried=0, sliced=1)).reduce("max", [1])]

    graph, x = (
        graph_of(compute, (f32, (3, 40))),
        np.random.default_rng(0).normal(0, 9, (3, 40)).astype(f32),
    )
    assert_same(Native(graph)(x), run(graph, [x]))


@pytest.mark.parametrize("name", ["mobilenet_v2_224_f16", "mobilenet_v2_224_int8"])
def test_the_arena_is_within_a_tenth_of_the_live_tensors(name):
    source = open_source(
        needs.shared("models", "tflite", f"{name}.tflite").read_bytes(), name, None
    )
    graph = rewrites.simplify(source.lower([Argument(port.shape) for port in source.inputs]))
    layout = emit_listing(
        target_named(host_targets()[0], architecture()), graph, EntryOptions()
    ).schedule.layout
    assert layout.peak_bytes <= layout.arena_bytes <= 1.1 * layout.peak_bytes


def test_executions_contend_for_the_pool_and_survive_a_fork():
    graph, sizes, inputs = CASES["bottleneck"](0)
    natives = [Native(graph, threads=3) for _ in range(3)]
    expected, agreed = natives[0](*inputs, sizes=sizes)[0], []

    def agrees(native):
        return all((native(*inputs, sizes=sizes)[0] == expected).all() for _ in range(30))

    threads = [threading.Thread(target=lambda n=n: agreed.append(agrees(n))) for n in natives[1:]]
    for thread in threads:
        thread.start()
    if (child := os.fork()) == 0:
        os._exit(0 if agrees(natives[0]) else 1)
    for thread in threads:
        thread.join()
    assert agreed == [True, True]
    assert os.waitpid(child, 0)[1] == 0
