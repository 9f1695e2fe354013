"""Float products in 16-bit integers, against float64 and against bfloat16."""

import ml_dtypes
import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.lowering import normed
from ranvier.devices.cpu import compile as compiler
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32
from ranvier.native.host import host_targets
from ranvier.native.processor import Processor, _favours_halves
from ranvier.ops.tensor import Tensor
from tests.support.native import Fenced, Native

BEST = host_targets()[0]
pytestmark = pytest.mark.skipif("avx2" not in host_targets(), reason="only x86 has these kernels")
every_target = pytest.mark.parametrize("target", sorted({BEST, "avx2"}))
both_precisions = pytest.mark.parametrize("precision", ["fast", "full"])
DEPTH, COLUMNS = 384, 192


@pytest.fixture(autouse=True)
def _a_processor_that_gains(monkeypatch):
    """So that every machine tests the kernels. The best target crosses, and AVX2 does not."""

    def processor(target):
        return Processor(1 << 20, favours_halves=True, has_spare_adders=target == BEST)

    monkeypatch.setattr(compiler, "processor_for", processor)
    monkeypatch.setattr(normed, "_crosses", lambda tuning, dot: tuning.crosses_products)


def _graph(shape, layer):
    builder = Builder()
    return builder.finish([layer(Tensor(builder, builder.input(TensorType(f32, shape)))).value])


def _product(weights, target=BEST, threads=1, precision="fast"):
    """A function of any number of rows, which notes the kernels that it ran."""
    graph = _graph(
        (1, dims.symbol("rows"), len(weights)), lambda x: x.apply(ops.MatMul(), weights[None])
    )
    native = Native(graph, target, threads, profile=True, precision=precision)

    def run(x):
        (result,) = native(x[None], sizes={"rows": len(x)})
        run.kernels = {sample.kernel for sample in native.workspace.samples()}
        return result[0]

    return run


def _operands(seed, rows=13, depth=DEPTH, columns=COLUMNS):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, depth), f32), rng.standard_normal((depth, columns), f32)


def _exact(x, weights):
    with np.errstate(all="ignore"):
        return x.astype(float) @ weights.astype(float)


def _assert_no_worse_than_bfloat16(x, weights, target=BEST):
    """In each column, so that small ones count as much as large."""
    run, exact = _product(weights, target), _exact(x, weights)
    coarse = _exact(*(a.astype(ml_dtypes.bfloat16) for a in (x, weights)))
    ours, theirs = (np.linalg.norm(y - exact, axis=0) for y in (run(x), coarse))
    assert "normedkernel" in run.kernels
    assert (ours <= theirs).all()


@every_target
@pytest.mark.parametrize(("depth", "columns"), [(DEPTH, COLUMNS), (147, 70), (3001, 200)])
def test_a_product_is_several_times_closer_than_bfloat16(target, depth, columns):
    x, weights = _operands(0, 29, depth, columns)
    run, exact = _product(weights, target), _exact(x, weights)
    error = np.linalg.norm(run(x) - exact) / np.linalg.norm(exact)
    assert "normedkernel" in run.kernels
    assert 1e-5 < error < 1.1e-5 * np.sqrt(depth)


def test_whole_numbers_have_exact_sums_at_full_precision():
    x, weights = (np.rint(a * 20) for a in _operands(11))
    np.testing.assert_array_equal(_product(weights, precision="full")(x), _exact(x, weights))


@every_target
def test_the_largest_input_and_the_largest_weight_can_be_added(target):
    x, weights = _operands(12, rows=16)
    x[range(16), range(16)] = weights[range(16), range(16)] = 60
    weights[range(16), range(16, 32)] = 60
    weights[range(16), np.arange(16) ^ 2] = 60
    exact = _exact(x, weights)
    np.testing.assert_allclose(_product(weights, target)(x), exact, atol=1e-3 * abs(exact).max())


@every_target
def test_no_sum_overflows_where_a_row_and_a_column_are_alike(target):
    signs = np.sign(_operands(1, depth=16384, columns=64)[1])
    found = _product(signs, target)(signs.T[:7].copy())
    np.testing.assert_allclose(np.diag(found), 16384, rtol=3e-3)


@pytest.mark.parametrize("ratio", [1e3, 1e5, 1e-5, 1e12])
def test_a_feature_whose_weights_undo_its_size_does_no_harm(ratio):
    x, weights = _operands(2, rows=40)
    x[:, 5] *= ratio
    weights[5] /= ratio
    _assert_no_worse_than_bfloat16(x, weights)


@both_precisions
@pytest.mark.parametrize("shielded", [slice(7, 8), slice(0, None, 2), slice(48, None)])
@pytest.mark.parametrize("weight", [0, 1e-6])
def test_a_huge_feature_does_not_drown_columns_that_hardly_read_it(precision, shielded, weight):
    x, weights = _operands(3, rows=40)
    x[:, 5] = 1e6
    weights[5] = np.sign(weights[5])
    weights[5, shielded] = weight
    run, exact = _product(weights, precision=precision), _exact(x, weights)[:, shielded]
    np.testing.assert_allclose(run(x)[:, shielded], exact, atol=1e-4 * abs(exact).max())


def test_two_branches_of_very_different_sizes_keep_their_own_accuracy():
    x, weights = _operands(4, rows=40)
    x[:, :128] *= 1e5
    weights[:128, 48:] = weights[128:, :48] = 0
    _assert_no_worse_than_bfloat16(x, weights)


def test_a_large_offset_that_the_weights_cancel_is_done_in_floats():
    x, weights = _operands(5)
    x, weights = x + 2000, weights - weights.mean(0)
    exact = _exact(x, weights)
    np.testing.assert_allclose(_product(weights)(x), exact, atol=3e-3 * abs(exact).max())


@every_target
@both_precisions
def test_rows_of_any_size_and_rows_that_are_not_finite_keep_to_themselves(target, precision):
    x, weights = _operands(6)
    weights[9, :3] = 0, 1e-20, -1e-20
    run = _product(weights, target, precision=precision)
    before = run(x)
    x[0], x[2], x[3], x[4] = 0, x[2] * 1e-30, x[3] * 1e30, x[4] * 1e-17
    x[6, 9], x[8, 200], x[11, 0] = np.inf, np.nan, -np.inf
    found, exact = run(x), _exact(x, weights)
    for ours, theirs in zip(found, exact, strict=True):
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * scale)
    untouched = [1, 5, 7, 9, 10, 12]
    np.testing.assert_array_equal(found[untouched], before[untouched])


@both_precisions
def test_weights_that_are_zero_or_not_finite_mean_what_they_do_in_floats(precision):
    x, weights = _operands(7)
    weights[3], weights[:, 4], x[2] = 0, 0, 0
    found = _product(weights, precision=precision)(x)
    np.testing.assert_allclose(found, _exact(x, weights), atol=0.03)
    assert not found[2].any() and not found[:, 4].any()
    weights[3, 8], weights[10, 20], weights[11, 4] = np.inf, np.nan, -np.inf
    found = _product(weights, precision=precision)(x)
    np.testing.assert_allclose(found, _exact(x, weights), atol=1e-3)


@both_precisions
def test_a_rows_bits_depend_on_neither_other_rows_nor_threads(precision):
    x, weights = _operands(8, rows=150, depth=1024, columns=330)
    x[::7, 3] *= 1e4
    alone, shared = (_product(weights, BEST, threads, precision) for threads in (1, 3))
    whole = alone(x)
    for rows in (1, 2, 3, 5, 9, 150):
        for run in (alone, shared):
            np.testing.assert_array_equal(run(x[-rows:]), whole[-rows:])


def test_a_bank_of_filters_and_a_small_or_dead_layer_stay_in_floats():
    bands = np.maximum(4 - abs(np.arange(DEPTH)[:, None] - 1.9 * np.arange(COLUMNS)), 0)
    dead = _operands(9)[1] * np.where(np.arange(COLUMNS) < 40, f32.type(1), f32.type(1e-20))
    for weights in (bands.astype(f32), dead, _operands(9, depth=8, columns=32)[1]):
        run = _product(weights)
        run(np.ones((3, len(weights)), f32))
        assert "normedkernel" not in run.kernels


@every_target
@pytest.mark.parametrize(
    ("size", "channels", "outputs", "taps", "stride", "dilation"),
    [(23, 3, 64, 7, 2, 1), (9, 40, 72, 3, 1, 2), (9, 250, 200, 3, 1, 1), (7, 100, 90, 1, 2, 1)],
)
def test_a_convolution_keeps_a_nan_in_its_window_and_itself_in_its_buffers(
    monkeypatch, target, size, channels, outputs, taps, stride, dilation
):
    rng = np.random.default_rng(10)
    x = rng.standard_normal((2, size, size, channels), f32)
    x[1, 4, 4, 1] = np.nan
    weights = rng.standard_normal((outputs, taps, taps, channels), f32)
    bias = rng.standard_normal(outputs, f32)
    op = ops.Conv2d(ops.Window((stride,) * 2, (dilation,) * 2, ((taps // 2,) * 2,) * 2))
    graph = _graph(x.shape, lambda image: image.apply(op, weights) + bias)
    options = {"target": target, "threads": 2, "precision": "fast"}
    (found,) = Fenced(graph, monkeypatch, at_end=True, **options)(x)
    exact = op.reference(x.astype(float), weights.astype(float)) + bias
    np.testing.assert_array_equal(np.isnan(found), np.isnan(exact))
    assert 1e-5 < np.nanmax(abs(found - exact)) / np.nanmax(abs(exact)) < 1e-3


@pytest.mark.parametrize(
    ("target", "features", "expected"),
    [
        ("avx2", {"sse4a", "clflushopt"}, False),
        ("avx2", {"sse4a", "clflushopt", "vaes"}, True),
        ("avx2", set(), False),
        ("avx2", {"clflushopt"}, True),
        ("avx512", {"clflushopt"}, False),
        ("neon-dot", {"asimddp"}, False),
    ],
    ids=["Zen 1", "Zen 3", "Haswell", "Skylake", "Skylake-X", "Arm"],
)
def test_only_processors_that_gain_are_given_integers(target, features, expected):
    assert _favours_halves(target, features) == expected
