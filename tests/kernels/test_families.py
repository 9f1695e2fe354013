"""Each kernel family against its NumPy reference, on every target."""

import re

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.codegen.compiler import assembly
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.backends.llvm.families.pipeline import Pipeline
from ranvier.backends.llvm.families.winograd import WinogradKernel
from ranvier.graph.types import f32, i8, u8
from ranvier.native.host import architecture, host_targets
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.layers import CASES, SAME, Maker
from tests.support.native import Fenced, Native
from tests.support.wide_targets import imitate

WIDE = "avx-vnni", "avx512", "avx512-vnni"
MISSING = [name for name in WIDE if name not in host_targets() and "avx2" in host_targets()]
SEEDS = {"convolution": 24, "depthwise": 15, "matrix_product": 15, "pool": 9, "movement": 12}
SEEDS |= {"winograd": 8, "activation": 16, "block_product": 16}


def seeds(family, target):
    """Each target gets seeds of its own, and the machine's best gets the most."""
    count, order = SEEDS.get(family, 6), [*host_targets(), *MISSING].index(target)
    return range(300 * order, 300 * order + (count if order == 0 else count // 2))


def check(family, seed, target):
    graph, sizes, inputs = CASES[family](seed)
    found = Native(graph, target)(*inputs, sizes=sizes, at_end=seed % 2)
    assert_same(found, run(graph, inputs, sizes))


@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("family", CASES)
def test_kernels_equal_the_reference(family, target):
    for seed in seeds(family, target):
        check(family, seed, target)


@pytest.mark.parametrize("family", CASES)
def test_kernels_stay_inside_their_temporaries(family, monkeypatch):
    for seed in seeds(family, host_targets()[0]):
        graph, sizes, inputs = CASES[family](seed)
        found = Fenced(graph, monkeypatch, at_end=seed % 4 > 0)(*inputs, sizes=sizes)
        assert_same(found, run(graph, inputs, sizes))


@pytest.mark.parametrize("target", MISSING)
@pytest.mark.parametrize("family", CASES)
def test_kernels_for_wider_processors_equal_the_reference(family, target, monkeypatch):
    imitation = imitate(monkeypatch, target)
    for seed in seeds(family, target):
        check(family, seed, imitation)


@pytest.mark.parametrize(
    "family", ["convolution", "depthwise", "bottleneck", "attention", "winograd", "float_edges"]
)
def test_results_do_not_depend_on_the_thread_count(family):
    for seed in range(4):
        graph, sizes, inputs = CASES[family](seed)
        alone = Native(graph)(*inputs, sizes=sizes)
        for threads in (2, 5):
            np.testing.assert_equal(Native(graph, threads=threads)(*inputs, sizes=sizes), alone)


@pytest.mark.parametrize(
    ("family", "kind"), [("bottleneck", Pipeline), ("winograd", WinogradKernel)]
)
def test_the_cases_reach_the_kernels_that_they_are_for(family, kind):
    target = target_named(host_targets()[0], architecture())
    listings = [
        emit_listing(target, CASES[family](seed).graph, EntryOptions()) for seed in range(3)
    ]
    assert any(isinstance(kernel, kind) for listing in listings for kernel in listing.kernels)


def inner_loops_of_products(target, graph):
    kernels = emit_listing(target, graph, EntryOptions()).kernels
    text = assembly(target, [k.generate(target) for k in kernels if k.name.startswith("gemm")])
    return [body for _, body in re.findall(r"(\.LBB\w+):\n((?:\t[^j].*\n)+)\tj\w+\t\1\n", text)]


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx2", "vpmaddwd.*ymm"),
        ("avx512", "vpmaddwd.*zmm"),
        ("avx-vnni", "vpdp.*ymm"),
        ("avx512-vnni", "vpdp.*zmm"),
    ],
)
def test_integer_products_use_the_targets_instruction_and_keep_sums_in_registers(name, instruction):
    target = target_named(name, "x86_64")
    make = Maker(0)
    sums = make.input(i8, 48, 256).apply(ops.MatMul(), make.array(i8, 256, 64))
    graph = make.case(make.finish_layer(sums, i8, 256)).graph
    loops = inner_loops_of_products(target, graph)
    assert any(re.search(instruction, loop) for loop in loops)
    # A tile that takes every register may keep one sum on the stack.
    assert all(len(re.findall(r"mm\d+, -?\d*\(%r[sb]p\)", loop)) <= 1 for loop in loops)


def test_a_product_over_windows_of_open_sounds_keeps_sums_in_registers():
    target = target_named("avx512-vnni", "x86_64")
    make = Maker(2)
    assert make.symbolic
    sounds = make.input(f32, 2, 1, 2000, 1, free=(0, 2))
    frames = ops.Conv2d(window=ops.Window(stride=(1, 160)))
    graph = make.case(sounds.apply(frames, make.array(f32, 257, 1, 512, 1))).graph
    loops = [loop for loop in inner_loops_of_products(target, graph) if "vfmadd" in loop]
    assert loops
    assert not any(re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop) for loop in loops)


@pytest.mark.parametrize(
    ("dtype", "rows", "seed"), [(f32, 1, 0), (f32, 3, 0), (i8, 1, 0), (u8, 2, 2)]
)
def test_weights_that_are_read_in_streams(dtype, rows, seed):
    make = Maker(seed)
    x = make.input(dtype, rows, 1030, free=(0,))
    graph, sizes, inputs = make.case(x.apply(ops.MatMul(), make.array(x.dtype, 1030, 523)))
    assert_same(Native(graph)(*inputs, sizes=sizes), run(graph, inputs, sizes))


@pytest.mark.parametrize("floats_come_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (ops.Conv2d, (16, 1, 1, 16)),
        (ops.Conv2d, (16, 3, 3, 16)),
        (ops.DepthwiseConv2d, (3, 3, 16, 1)),
    ],
)
def test_floats_beside_a_quantized_layer_round_to_nearest(kind, shape, floats_come_first):
    make = Maker(0)
    x = make.input(i8, 1, 8, 8, 16)
    early = (x.cast(f32) * (1 / 3) * 3).cast(i8)
    sums = x.apply(kind(window=SAME if 3 in shape else ops.Window()), make.array(i8, *shape))
    scaling = sums.like(1 << 30), sums.like(40)
    y = sums.apply(ops.Requantize(ops.Rounding.DOUBLE, i8), *scaling)
    graph, sizes, inputs = make.case(y + early if floats_come_first else y.cast(f32) * 0.1)
    np.testing.assert_equal(Native(graph)(*inputs), run(graph, inputs, sizes))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_float_sum_keeps_its_low_bits(axis):
    make, x = Maker(0), np.moveaxis(np.full((200_000, 16), 0.1, f32), 0, axis).copy()
    graph = make.case(make.input(f32, *x.shape).reduce("add", [axis])).graph
    np.testing.assert_allclose(Native(graph)(x)[0], 20_000, rtol=1e-6)


@pytest.mark.parametrize("depth", [1840, 1842], ids=["with room", "without"])
def test_integer_winograd_is_exact_on_the_largest_sums(depth):
    make = Maker(0)
    weights = np.full((16, 3, 3, depth), 127, i8) * np.resize([1, -1], (16, 1, 1, 1))
    conv = ops.Conv2d(input_zero_point=-128, window=SAME)
    graph = make.case(make.input(i8, 1, 8, 8, depth).apply(conv, weights)).graph
    kernels = emit_listing(target_named("portable", architecture()), graph, EntryOptions()).kernels
    has_room = 4 * 9 * depth * 127 * 255 < 1 << 31
    assert any(isinstance(kernel, WinogradKernel) for kernel in kernels) == has_room
    x = np.full((1, 8, 8, depth), 127, i8)
    assert_same(Native(graph)(x), run(graph, [x], {}))


@pytest.mark.parametrize("seed", [0, 2])
def test_attention_runs_as_one_kernel(seed):
    graph, sizes, inputs = CASES["attention"](seed)
    native = Native(graph, profile=True)
    native(*inputs, sizes=sizes)
    ran = [sample.kernel for sample in native.workspace.samples() if sample.executions]
    assert ran.count("pipeline") == 1
    assert not {"gemmkernel", "softmax"} & set(ran)
