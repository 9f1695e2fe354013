"""Ranking, suppression, pools, regions and short axes against their references, on every target."""

import numpy as np
import pytest

from ranvier import DataError, ops
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.emit import emit_listing
from ranvier.backends.llvm.entry import EntryOptions
from ranvier.formats.recipes.control import branch
from ranvier.graph.types import f32, i32, i64
from ranvier.native.host import architecture, host_targets
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.layers import Maker
from tests.support.native import Fenced, Native
from tests.support.operator_cases import KINDS, case

every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@every_kind
@pytest.mark.parametrize("target", host_targets())
def test_kernels_equal_the_reference(kind, target):
    order = host_targets().index(target)
    for seed in range(300 * order, 300 * order + (3 if order else 9)):
        graph, sizes, inputs = case(kind, seed)
        found = Native(graph, target)(*inputs, sizes=sizes, at_end=seed % 2)
        assert_same(found, run(graph, inputs, sizes))


@every_kind
def test_threads_change_nothing_and_stay_inside_their_memory(kind, monkeypatch):
    cases = [case(kind, seed) for seed in range(3)]
    alone = [Native(graph)(*inputs, sizes=sizes) for graph, sizes, inputs in cases]
    for seed, (graph, sizes, inputs) in enumerate(cases):
        found = Fenced(graph, monkeypatch, at_end=seed != 1, threads=3)(*inputs, sizes=sizes)
        np.testing.assert_equal(found, alone[seed])


@every_kind
def test_the_cases_reach_the_kernels_that_they_are_for(kind):
    target = target_named("avx2" if architecture() == "x86_64" else "neon", architecture())
    kernels = emit_listing(target, case(kind, 0).graph, EntryOptions()).kernels
    assert KINDS[kind] in {kernel.name.partition("_")[0] for kernel in kernels}


@pytest.mark.parametrize(
    ("box", "owner"), [([0, 0, 9, 2], 0), ([2, 0, 1, 2], 0), ([0, 0, 1, 1], 1)]
)
def test_a_region_outside_the_images_is_an_error(box, owner):
    make = Maker(0)
    operands = make.input(f32, 1, 4, 4, 3), make.input(f32, 1, 4), make.input(i32, 1)
    graph = make.case(operands[0].apply(ops.RoiPool((2, 2)), *operands[1:])).graph
    with pytest.raises(DataError, match="a box is"):
        Native(graph)(make.inputs[0], np.array([box], f32), np.array([owner], i32))


@pytest.mark.parametrize("length", [16383, 16384, 16385, 40_001])
def test_copies_of_whole_blocks_and_a_rest(length):
    make = Maker(0)
    x = make.input(f32, length)
    graph, _, inputs = make.case(x.concat([x], 0))
    assert_same(Native(graph)(*inputs), run(graph, inputs))


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_branch_may_pass_on_one_operand_or_read_a_view(seed, is_read_later):
    make = Maker(seed)
    x, flag = make.input(f32, 20, 20, free=(0,)), make.input(i32)
    doubled = x * 2
    (y,) = branch(
        flag.compare(">", 0),
        lambda _, given: [given[0]],
        lambda _, given: [given[1].flip(1) + given[1]],
        [doubled, x.flip(0)],
    )
    graph, sizes, (array, _) = make.case(y + doubled if is_read_later else y + 1)
    native = Native(graph)
    for inputs in ([array, np.array(number, i32)] for number in (0, 1, 0)):
        assert_same(native(*inputs, sizes=sizes), run(graph, inputs, sizes))


@pytest.mark.parametrize("wrong", [-1, 40])
@pytest.mark.parametrize("dtype", [i32, i64])
def test_one_wrong_index_in_a_vector_is_an_error(dtype, wrong):
    make = Maker(0)
    graph = make.case(make.input(f32, 2, 40).gather(make.input(dtype, 32), 1)).graph
    with pytest.raises(DataError, match="out of range"):
        Native(graph)(make.inputs[0], np.where(np.arange(32) == 21, wrong, 3).astype(dtype))
