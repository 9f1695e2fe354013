"""Generated shaders against the operators' references."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from ranvier import DataError, ShapeError, ops
from ranvier.backends.wgsl.builder import FLOAT, Shader
from ranvier.devices.gpu import GpuDevice
from ranvier.devices.protocol import Refusal
from ranvier.formats.recipes.control import branch
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f16, f32, f64, i8, i16, i32, i64, u8
from ranvier.ops.attending import attend
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor
from ranvier.testing import check_device, functions, layers
from ranvier.testing.graphs import assert_same, run
from tests.support import quantized_cases
from tests.support.gpu import Shaders, accepts

CASES = layers.CASES | quantized_cases.CASES
ROWS = dims.symbol("rows")


def graph_of(compute, *types):
    builder = Builder()
    results = compute(*(Tensor(builder, builder.input(TensorType(*type))) for type in types))
    return builder.finish([result.value for result in results])


def both(compute, *arrays, on=None):
    graph = graph_of(compute, *((array.dtype, array.shape) for array in arrays))
    with np.errstate(all="ignore"):
        return Shaders(graph, on)(*arrays), run(graph, arrays)


def any_floats(seed, count=1 << 14):
    """All exponents, with ties, subnormals and special values among them."""
    random = np.random.default_rng(seed)
    floats = random.integers(0, 1 << 32, count, np.uint32).view(f32)
    floats[: count // 2] = random.normal(size=count // 2) * 100
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 3.4e38, 0.5, 1, 1.5, 2**-24]
    floats[-512:] = random.choice(special, 512)
    return floats


@pytest.mark.parametrize("name", CASES)
def test_kernel_cases_equal_the_reference(name):
    # The last seed has symbolic sizes.
    cases = [case for case in map(CASES[name], (3, 5)) if accepts(case.graph)]
    assert cases
    for graph, sizes, inputs in cases:
        with np.errstate(all="ignore"):
            assert_same(Shaders(graph)(*inputs, sizes=sizes), run(graph, inputs, sizes))


def test_the_kit_for_devices_passes(gpu):
    assert check_device(gpu, seeds=[0])["Conv2d"]


@pytest.mark.parametrize("dtype", [i8, f16, i64, np.dtype("u4")], ids=str)
def test_every_function_equals_the_reference(dtype):
    graph, sizes, inputs = functions.every_function(dtype, 0)
    alone = {y: replace(graph, outputs=(y,)).without_dead_code() for y in graph.outputs}
    kept = tuple(y for y in graph.outputs if accepts(alone[y]))
    assert len(kept) > len(graph.outputs) * 3 // 4
    graph = replace(graph, outputs=kept).without_dead_code()
    with np.errstate(all="ignore"):
        found, expected = Shaders(graph)(*inputs, sizes=sizes), run(graph, inputs, sizes)
    assert_same(found, expected, 2**-10 if dtype == f16 else 1e-4)


def test_float_steps_before_a_rounding_are_exact():
    def compute(a, b):
        steps = [a + b, a - b, a * b, a / b, a.unary("sqrt"), a * b + a]
        return [*steps, *(step.cast(i32) for step in steps), a.cast(f16), a.cast(i64)]

    for found, expected in zip(*both(compute, any_floats(0), any_floats(1)), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("rounding", ops.Rounding)
def test_requantizing_is_exact_for_any_operands(rounding):
    random, count = np.random.default_rng(0), 1 << 14
    x, multiplier = (
        random.integers(-(2**31), 2**31, (2, count)) >> random.integers(32, size=count)
    ).astype(i32)
    x[:64], multiplier[:64] = random.choice([-(2**31), 2**31 - 1, 0, 1, -1], (2, 64))
    shift, dtype = random.integers(-2, 66, count).astype(i32), i32
    if rounding is ops.Rounding.REAL:
        # Products within a unit in the last place of a half.
        multiplier, dtype = (random.integers(-3000, 3000, count) + 0.5) / np.where(x, x, 1), i16
        multiplier = np.nextafter(multiplier, multiplier * random.choice([0, 1, 2], count))
        multiplier[:64] = random.choice([np.nan, np.inf, 0, 1e-320, -1e12, 2.0**19], 64)
    op = ops.Requantize(rounding, dtype, -7)
    assert_same(*both(lambda x, *others: [x.apply(op, *others)], x, multiplier, shift))


@pytest.mark.parametrize("zeroes", ["none", "empty", "undefined"])
def test_attention_reads_nothing_outside_its_spans(zeroes):
    random = np.random.default_rng(0)
    query, (key, value) = random.normal(size=(1, 4, 5, 70)), random.normal(size=(2, 1, 2, 200, 70))
    key[:, :, 150:] = value[:, :, 150:] = np.nan
    spans = np.array([[0, 3, 70, 9, -4], [150, 4, 149, 9, 65]], i32)[..., None]

    def compute(query, key, value, first, end):
        op = ops.Attention(0.1, cap=5.0, zeroes=zeroes)
        return [attend(op, Operands(query, key, value, first, end))]

    assert_same(*both(compute, query.astype(f32), key.astype(f16), value.astype(f16), *spans))


def test_attention_in_float16_is_rounded_once():
    operands = np.random.default_rng(0).normal(size=(3, 1, 2, 9, 8)).astype(f16)
    found, expected = both(lambda *x: [attend(ops.Attention(0.3), Operands(*x))], *operands)
    assert_same(found, expected, 2**-10)


def test_a_new_shape_makes_no_new_shader(gpu):
    weights = np.random.default_rng(0).normal(size=(24, 20)).astype(f32)
    graph = graph_of(
        lambda x: [x.apply(ops.MatMul(), weights).apply(ops.Softmax())], (f32, (ROWS, 24))
    )
    shaders = Shaders(graph)
    before = gpu.adapter.traffic.shaders
    for rows in (1, 70, 0, 4, 5, 300, 1):
        x = np.random.default_rng(rows).normal(size=(rows, 24)).astype(f32)
        assert_same(shaders(x, sizes={"rows": rows}), run(graph, [x], {"rows": rows}))
    assert gpu.adapter.traffic.shaders == before


@pytest.fixture
def cramped(gpu):
    """With limits that small tensors pass."""
    adapter = copy.copy(gpu.adapter)
    adapter.binding_bytes, adapter.most_groups = 100_000, 7
    return GpuDevice(adapter)


def test_weights_past_one_binding_are_cut_into_pieces(cramped):
    random = np.random.default_rng(0)
    table = random.normal(size=(1100, 64)).astype(f32)

    def compute(ids):
        rows = ids.like(table, f32).gather(ids, 0)
        return [rows, rows.apply(ops.MatMul(), table.T)]

    assert_same(*both(compute, np.array([0, 371, 372, 1099, 744, 5], i64), on=cramped))
    for wrong in (-1, 1100, 1 << 32):
        with pytest.raises(DataError, match="out of range"):
            Shaders(graph_of(compute, (i64, (1,))), cramped)([wrong])


def test_more_workgroups_than_an_axis_holds(cramped):
    assert_same(*both(lambda x: [x + 1], np.arange(9001).astype(u8), on=cramped))


def test_a_bad_index_fails_only_its_own_run():
    shaders = Shaders(graph_of(lambda x, at: [x.gather(at, 0)], (f32, (3,)), (i64, (2,))))
    for wrong in (3, -1, 1 << 32):
        with pytest.raises(DataError, match="out of range"):
            shaders(np.arange(3, dtype=f32), [0, wrong])
    assert shaders(np.arange(3, dtype=f32), [2, 1])[0].tolist() == [2, 1]


def test_sizes_from_data_and_requirements():
    def compute(x, count):
        (length,) = x.builder.read_sizes((count + count).value, 0)
        return [x.slice(0, 0, length) * 2]

    shaders = Shaders(graph_of(compute, (f32, (8,)), (i32, (1,))))
    for count in (1, 4, 0, 3):
        (found,) = shaders(np.arange(8, dtype=f32), np.array([count], i32))
        assert found.tolist() == list(range(0, 4 * count, 2))
    with pytest.raises(ShapeError, match="must lie inside"):
        shaders(np.arange(8, dtype=f32), np.array([5], i32))


def test_branches_whose_results_differ_in_shape(gpu):
    def compute(x, flag):
        def block(function):
            return lambda _, operands: [function(*operands)]

        def longer(x):
            is_positive = x.reduce("add", [0], keep=False).compare(">", 0)
            doubled = block(lambda x: x.concat([x * 2], 0))
            return branch(is_positive, doubled, block(lambda x: -x), [x])[0]

        (y,) = branch(flag, block(longer), block(lambda x: x.slice(0, 0, 1) + 1), [x + x])
        return [y, y * 3]

    graph = graph_of(compute, (f32, (ROWS,)), (np.dtype(bool), ()))
    shaders = Shaders(graph)
    for flag, sign, rows in [(False, 1, 3), (True, -1, 3), (True, 1, 50), (False, 1, 50)]:
        inputs = [np.arange(rows, dtype=f32) * sign, np.array(flag)]
        before = gpu.adapter.traffic.submissions
        assert_same(shaders(*inputs, sizes={"rows": rows}), run(graph, inputs, {"rows": rows}))
        assert gpu.adapter.traffic.submissions - before == 1 + flag


@pytest.mark.parametrize(
    ("compute", "dtype", "found"),
    [
        (lambda x: x + x, f64, "float64"),
        (lambda x: x.binary("atan2", x), f32, "atan2"),
        (lambda x: x.apply(ops.MatMul(), x), i64, "int64"),
    ],
)
def test_refusals_say_why(gpu, compute, dtype, found):
    (node,) = graph_of(lambda x: [compute(x)], (dtype, (2, 2))).nodes
    refusal = gpu.assess(node)
    assert isinstance(refusal, Refusal)
    assert found in refusal.found


def test_the_builder_checks_types():
    shader = Shader("test", 1, 1)
    with pytest.raises(TypeError, match="expected i32"):
        shader.thread + shader.constant(1, FLOAT)
    with pytest.raises(TypeError, match="exact_div takes"):
        shader.call("exact_div", shader.thread, shader.thread)
