"""The NEON targets' machine code, run by QEMU through Ranvier's own loader and thread pool."""

import re

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.backends.llvm.codegen.compiler import assembly
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.backends.llvm.families.gemm import GemmKernel
from ranvier.backends.llvm.families.stencil import StencilKernel
from ranvier.graph.types import i8
from ranvier.testing.graphs import assert_same, random_graph, run
from ranvier.testing.layers import CASES, Maker
from ranvier.tools.export import fixed_graph
from ranvier.tools.samples import random_array
from tests.support import operator_cases, quantized_cases
from tests.support.arm import TARGETS, arm_python, compile_for, run_on
from tests.support.commands import DIGITS, tflite

SEEDS = {"convolution": 12, "depthwise": 9, "matrix_product": 9, "bottleneck": 2, "winograd": 1}
SEEDS |= {"block_product": 12}
MODELS = (
    *(f"mlperf_{name}_int8" for name in ("ad", "kws", "resnet8", "vww")),
    *("mobilenet_v1_025_128_uint8", "mobilenet_v2_224_int8", "mobilenet_v2_224_uint8"),
)
# A Raspberry Pi 5 has pages of 16 KiB, and some servers of 64.
PAGE_BYTES = {"cortex-a53": 4096, "cortex-a76": 65536}


def cases(first_seed):
    for family, make in CASES.items():
        for seed in range(first_seed, first_seed + SEEDS.get(family, 3)):
            yield f"{family} {seed}", *make(seed)
    for kind in operator_cases.KINDS:
        yield f"{kind.__name__} {first_seed}", *operator_cases.case(kind, first_seed)
    for seed in range(first_seed, first_seed + 8):
        case = random_graph(seed)
        yield f"random graph {seed}", case.graph, *case.sample(0)


@pytest.mark.parametrize(("processor", "first_seed"), [("cortex-a53", 0), ("cortex-a76", 30)])
def test_kernels_equal_the_reference(processor, first_seed):
    chosen = list(cases(first_seed))
    jobs = [
        (compile_for(processor, graph, threads=1 + number % 3), inputs, sizes)
        for number, (_, graph, sizes, inputs) in enumerate(chosen)
    ]
    results = run_on(processor, jobs, PAGE_BYTES[processor])
    for (name, graph, sizes, inputs), found in zip(chosen, results, strict=True):
        print(name)
        assert_same(found, run(graph, inputs, sizes))


def test_the_matrix_instruction_and_the_integer_shortcuts_equal_the_reference():
    graphs = []
    # Odd and single rows, depths that end inside a group, and rows counted as the step runs.
    for seed, shape in enumerate([(1, 64, 9), (7, 37, 21), (16, 8, 8), (33, 100, 50), (3, 5, 2)]):
        make, (rows, depth, columns) = Maker(seed), shape
        x = make.input(i8, rows, depth, free=(0,) if seed > 2 else ())
        sums = x.apply(ops.MatMul(input_zero_point=seed), make.array(i8, depth, columns))
        graphs.append(make.case(make.finish_layer(sums, i8, depth)))
    graphs += (CASES["convolution"](seed) for seed in range(60, 69))
    graphs += (make(seed) for make in quantized_cases.CASES.values() for seed in range(3))
    jobs = [(compile_for("max", graph, threads=2), x, sizes) for graph, sizes, x in graphs]
    for (graph, sizes, inputs), found in zip(graphs, run_on("max", jobs), strict=True):
        assert_same(found, run(graph, inputs, sizes))


@pytest.fixture(scope="module")
def models():
    """Each model's graph, inputs, and outputs on this machine."""
    found, rng = [], np.random.default_rng(0)
    for name in MODELS:
        model = ranvier.load(tflite(name))
        graph = fixed_graph(model)
        inputs = [random_array(rng, value.dtype, value.shape) for value in graph.inputs]
        found.append((graph, inputs, model.compile(threads=1).run(*inputs)))
    return found


@pytest.mark.parametrize("processor", TARGETS)
def test_quantized_models_give_the_same_bits(processor, models):
    jobs = [(compile_for(processor, graph), inputs, {}) for graph, inputs, _ in models]
    for name, found, (*_, expected) in zip(MODELS, run_on(processor, jobs), models, strict=True):
        np.testing.assert_equal(found, expected, err_msg=name)


def inner_loops(text):
    blocks = re.findall(r"(\.LBB\w+):.*\n((?:\t.*\n)+)", text)
    return [body[: body.index(label + "\n")] for label, body in blocks if label + "\n" in body]


@pytest.mark.parametrize(
    ("name", "model", "product"),
    [
        ("neon", "mlperf_kws_int8", r"smlal\t.*\.h\[3\]"),
        ("neon-dot", "mobilenet_v2_224_int8", r"sdot\t.*\.4b\[3\]"),
        ("neon-i8mm", "mobilenet_v2_224_int8", "smmla"),
        ("neon", "mlperf_resnet8_f32", r"fmla\t.*\.s\[3\]"),
    ],
)
def test_inner_loops_multiply_by_lane_and_do_not_spill(name, model, product):
    target = target_named(name, "aarch64")
    graph = fixed_graph(ranvier.load(tflite(model)))
    kernels = emit_listing(target, graph, EntryOptions()).kernels
    modules = [k.generate(target) for k in kernels if isinstance(k, GemmKernel | StencilKernel)]
    loops = inner_loops(assembly(target, modules))
    assert any(re.search(product, loop) for loop in loops)
    assert not [loop for loop in loops if re.search(r"\t(ld|st)\w+\t[qds]\d+.*\[sp", loop)]


WHOLE_PACKAGE = """
import sys
import numpy as np
import ranvier
from ranvier.native.host import host_targets

compiled = ranvier.load(sys.argv[1]).compile(threads=2, fallback=False)
(scores,) = compiled.run(np.frombuffer(sys.stdin.buffer.read(), np.int8).reshape(1, 28, 28, 1))
print(host_targets()[0], "llvmlite" in sys.modules, *scores[0])
"""


def test_the_package_compiles_caches_and_runs_on_an_arm_python():
    image = random_array(np.random.default_rng(1), np.dtype(np.int8), (1, 28, 28, 1))
    (expected,) = ranvier.load(DIGITS).compile(devices=["reference"]).run(image)
    for compiles in (True, False):
        printed = arm_python("cortex-a76", "-c", WHOLE_PACKAGE, DIGITS, given=image.tobytes())
        assert printed.decode().split() == ["neon-dot", str(compiles), *map(str, expected[0])]


def test_the_emulator_gives_the_page_size_that_the_tests_ask_for():
    script = "import mmap; print(mmap.PAGESIZE)"
    assert int(arm_python("cortex-a76", "-c", script, page_bytes=65536)) == 65536


@pytest.mark.parametrize(("processor", "count"), [("cortex-a53", 2), ("cortex-a76", 3), ("max", 4)])
def test_a_processor_is_given_only_the_targets_that_it_has(processor, count):
    script = "from ranvier.native.host import host_targets; print(*host_targets())"
    every = ["neon-i8mm", "neon-dot", "neon", "portable"]
    assert arm_python(processor, "-c", script).decode().split() == every[-count:]
