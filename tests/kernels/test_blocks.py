"""What products with packed weights promise beyond agreeing with their reference."""

import re

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.codegen.compiler import assembly
from ranvier.backends.llvm.codegen.targets import TARGETS, target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.backends.llvm.families.blocks import BlockProduct, Staging
from ranvier.graph.types import f32, i8, u8
from ranvier.native.host import host_targets
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.layers import Maker
from tests.support.native import Native

DEPTH, COLUMNS = 128, 200
SYMBOLIC = 2


def product(make, x, bits=4, narrows=True, has_zeros=False):
    grid = COLUMNS, DEPTH // 32
    codes, zeros = make.array(u8, *grid, 4 * bits), make.array(u8, *grid) >> 8 - bits
    tables = [make.array(f32, *grid) / 2**bits, *[x.like(zeros, u8)] * has_zeros]
    return x.apply(ops.BlockMatMul(bits, 32, narrows), x.like(codes, u8), *tables)


def any_rows(**options):
    make = Maker(SYMBOLIC)
    return make.case(product(make, make.input(f32, 150, DEPTH, free=(0,)), **options))


@pytest.mark.parametrize("narrows", [False, True])
@pytest.mark.parametrize("target", host_targets())
def test_a_rows_bits_depend_on_that_row_alone(target, narrows):
    graph, sizes, (x,) = any_rows(narrows=narrows)
    x[1, 5], x[2, 70], x[3] = np.nan, np.inf, 0
    x[4:7] *= np.float32([[1e-30], [1e30], [1e-40]])
    alone, shared = Native(graph, target), Native(graph, target, threads=3)
    (whole,) = alone(x, sizes=sizes)
    assert np.isnan(whole[1]).all()
    assert np.isnan(whole[2]).all() if narrows else not np.isfinite(whole[2]).any()
    (expected,) = run(graph, [x], sizes)
    for row in (0, 3, 4, 5, 149):
        np.testing.assert_allclose(whole[row], expected[row], atol=1e-5 * abs(expected[row]).max())
    assert abs(whole[6]).max() < 1e-37
    for rows in (slice(0, 1), slice(7, 10), slice(60, 125), slice(0, 150)):
        for native in (alone, shared):
            (part,) = native(x[rows], sizes={"n0": len(x[rows])})
            np.testing.assert_array_equal(part, whole[rows])


@pytest.mark.parametrize("target", host_targets())
def test_the_largest_codes_and_inputs_do_not_saturate(target):
    make = Maker(0)
    x, outputs = make.input(i8, 2, DEPTH), []
    make.inputs[0][:] = [[-128], [127]]
    for bits in (2, 4, 8):
        codes = x.like(np.full((3, 1, DEPTH * bits // 8), 255), u8)
        tables = x.like(np.ones((3, 1)), f32), x.like([[0], [1], [255]], u8)
        outputs.append(x.apply(ops.BlockMatMul(bits, DEPTH), codes, *tables))
    graph, _, inputs = make.case(*outputs)
    assert_same(Native(graph, target)(*inputs), run(graph, inputs), tolerance=0)


@pytest.mark.parametrize("block", [32, 1 << 19])
def test_the_error_of_a_sum_does_not_grow_with_its_length(block):
    make, depth = Maker(0), 1 << 19
    x, count = make.input(f32, 1, depth), depth // block
    make.inputs[0][:] = 0.1
    codes = x.like(np.full((2, count, block // 2), 0xBB), u8)
    graph, _, inputs = make.case(x.apply(ops.BlockMatMul(4, block), codes, np.ones((2, count))))
    assert_same(Native(graph)(*inputs), run(graph, inputs))


def test_products_of_one_input_stage_it_once_and_finish_their_own_results():
    make = Maker(SYMBOLIC)
    x, residual = make.input(f32, 3, DEPTH, free=(0,)), make.input(f32, COLUMNS)
    gate, up = product(make, x), product(make, x)
    graph = make.case(gate * gate.unary("sigmoid") * up + residual).graph
    listing = emit_listing(target_named("avx2", "x86_64"), graph, EntryOptions())
    kernels = [type(launch.kernel) for launch in listing.entry.launches]
    assert kernels == [Staging, BlockProduct, BlockProduct]


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "portable"])
@pytest.mark.parametrize(("bits", "narrows"), [(4, True), (4, False), (8, True)])
def test_the_loops_over_rows_do_not_spill(name, bits, narrows):
    target = target_named(name, "aarch64" if name.startswith("neon") else "x86_64")
    graph = any_rows(bits=bits, narrows=narrows, has_zeros=bits == 8).graph
    (kernel,) = (
        k for k in emit_listing(target, graph, EntryOptions()).kernels if type(k) is BlockProduct
    )
    blocks = re.findall(
        r"(\.LBB\w+):.*\n((?:\t.*\n)+)", assembly(target, [kernel.generate(target)])
    )
    loops = [body[: body.index(label + "\n")] for label, body in blocks if label + "\n" in body]
    loops = [loop for loop in loops if re.search("fmadd|fmla", loop)]
    assert loops
    assert not [loop for loop in loops if re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm|q\d.*\[sp", loop)]
