"""The kernel families as HVX code, against the reference."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.codegen.compiler import assembly, compile_object
from ranvier.backends.llvm.codegen.hexagon import Hvx
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.graph.errors import DataError
from ranvier.graph.types import f32, i8, i32, u8
from ranvier.native.elf import read_object
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.layers import CASES
from tests.support.dsp import run_on_dsp
from tests.support.random_layers import random_layers
from tests.support.tracing import BATCH, LENGTH, graph_of, typed, weights


def modules_of(graph):
    listing = emit_listing(Hvx(), graph, EntryOptions(hosted=False), pipelines=False)
    return [listing.entry.module, *(kernel.generate(Hvx()) for kernel in listing.kernels)]


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed):
    graph, inputs = random_layers(seed)
    assert_same(run_on_dsp(graph, inputs), run(graph, inputs))


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "instruction"),
    [
        (ops.Conv2d(), (64, 1, 1, 64), i8, "vrmpy"),
        (ops.Conv2d(weight_zero_point=3), (64, 1, 1, 64), u8, "vdmpy"),
        (ops.DepthwiseConv2d(), (3, 3, 64, 1), i8, "vdmpy"),
    ],
)
def test_products_use_hvx_multipliers(op, shape, dtype, instruction):
    data = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    graph = graph_of(lambda x: x.apply(op, x.like(data, dtype)), typed(1, 3, 4, 64, dtype=dtype))
    assert f"{instruction}(v" in assembly(Hvx(), modules_of(graph))


@pytest.mark.parametrize("seed", range(3))
def test_floats_at_their_edges(seed):
    graph, sizes, inputs = CASES["float_edges"](seed)
    assert_same(run_on_dsp(graph, inputs, sizes), run(graph, inputs, sizes))


def test_code_needs_no_library():
    graph = graph_of(
        lambda x, n: [x / x.unary("sqrt"), x.binary("pow", x), n / (n + 1)],
        typed(9),
        typed(9, dtype=i32),
    )
    symbols = read_object(compile_object(Hvx(), modules_of(graph))).symbols
    assert [symbol.name for symbol in symbols if symbol.name and not symbol.section] == []


def test_a_partial_vector_leaves_its_neighbours_alone():
    def interleaved(a, b):
        return (a + 1).concat([b + 2, a + 3], 1)

    graph = graph_of(interleaved, typed(40, 7, dtype=u8), typed(40, 131, dtype=u8))
    inputs = [weights(*value.shape, dtype=u8) for value in graph.inputs]
    assert_same(run_on_dsp(graph, inputs), run(graph, inputs))


@pytest.mark.parametrize("sizes", [{"batch": 1, "length": 3}, {"batch": 2, "length": 0}])
def test_symbols_are_fixed_when_a_call_is_bound(sizes):
    graph = graph_of(lambda x: x * x + 1, typed(BATCH, LENGTH))
    x = np.ones((sizes["batch"], sizes["length"]), f32)
    assert_same(run_on_dsp(graph, [x], sizes), [x + 1])


def test_an_index_out_of_range_is_the_data_s_fault():
    graph = graph_of(lambda x, i: x.gather(i, 0), typed(4, dtype=u8), typed(1, dtype=i32))
    with pytest.raises(DataError):
        run_on_dsp(graph, [np.zeros(4, u8), np.array([4], i32)])
