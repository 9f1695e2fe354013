"""Values at the edges: NaN, infinities, ties, extreme integers and oversized windows."""

import math

import numpy as np
import pytest

from tests.support.onnx_text import assert_agree, compare, floats, load, onnx, oracle, parse

NAN, INF = np.nan, np.inf


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


def single(call, x, outputs=None, *, is_open=False, opset=21, **constants):
    """A model of the nodes `call`, from `x` to outputs that default to `y` of the same type."""
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    shape = ",".join(f"n{axis}" if is_open else str(n) for axis, n in enumerate(x.shape))
    return parse(
        f"({kind}[{shape}] x) => ({outputs or kind + '[] y'}) {{ {call} }}", opset, **constants
    )


def run(device, call, x, *others, **options):
    return load(single(call, x, *others, **options)).compile([device], 1, False).run(x)


def agree(device, call, x, *others, **options):
    expected = oracle(single(call, x, *others, **options), optimize=False).run(None, {"x": x})
    assert_agree(run(device, call, x, *others, **options), expected)


def row(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 1), (2, 2)])
@pytest.mark.parametrize(("size", "stride", "gap"), [(3, 2, 1), (2, 3, 1), (3, 2, 2), (4, 3, 2)])
def test_a_transposed_convolution_keeps_nan_in_its_window(
    device, channels, groups, size, stride, gap
):
    x = floats(2, 4, 5, 6)
    x[0, 3, 2, 2], x[1, 0, 4, 0] = NAN, INF
    options = (
        f"strides=[{stride},{stride}], dilations=[{gap},{gap}], pads=[1,0,0,1], group={groups}"
    )
    weights = floats(4, channels, size, size)
    agree(device, f"y = ConvTranspose<{options}>(x, w)", x, w=weights, is_open=size == 3)


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize(("size", "stride", "gap", "groups"), [(3, 2, 1, 1), (4, 2, 2, 2)])
def test_a_transposed_convolutions_infinite_weight_meets_no_padding(
    device, size, stride, gap, groups, is_input
):
    x, weights = floats(2, 4, 5, 6), floats(4, 3, size, size)
    weights[1, 0, 0, 0], weights[2, 2, -1, 1] = INF, NAN
    options = (
        f"strides=[{stride},{stride}], dilations=[{gap},{gap}], pads=[1,0,0,1], group={groups}"
    )
    inputs = "float[2, 4, h, 6] x" + f", float[4, 3, {size}, {size}] w" * is_input
    text = f"({inputs}) => (float[?, ?, ?, ?] y) {{ y = ConvTranspose<{options}>(x, w) }}"
    if is_input:
        compare(parse(text), (x, weights), (x, floats(*weights.shape)), device=device)
    else:
        compare(parse(text, w=weights), x, device=device)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
def test_resizing_keeps_items_and_channels_apart(device, mode, transform):
    x = np.ones((3, 2, 2, 2), np.float32)
    x[1, 1, 0, 0] = NAN
    call = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{transform}">(x, , , s)'
    (y,) = run(device, call, x, s=[3, 2, 5, 4], is_open=True)
    assert np.argwhere(np.isnan(y).any((2, 3))).tolist() == [[1, 1]]


@pytest.mark.parametrize("is_open", [False, True])
def test_a_tap_of_weight_zero_does_not_turn_infinity_into_nan(device, is_open):
    call = 'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , , s)'
    (y,) = run(device, call, row(1, -INF, 2), s=[1, 1, 1, 6], is_open=is_open)
    assert y.ravel().tolist() == [1, -INF, -INF, -INF, 2, 2]


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("transform", ["half_pixel", "half_pixel_symmetric", "asymmetric"])
def test_nearest_resizing_breaks_ties_as_onnx_runtime_does(device, rounding, transform):
    options = f'nearest_mode="{rounding}", coordinate_transformation_mode="{transform}"'
    model = parse(
        f"(float[n] x, int64[1] s) => (float[m] y) {{ y = Resize<{options}>(x,,,s) }}", 19
    )
    ours, theirs = load(model).compile([device], 1, False), oracle(model)
    for old, new in [(20, 6), (22, 13), (42, 49), (48, 56), (56, 38), (112, 76), (14, 4)]:
        feed = {"x": np.arange(old, dtype=np.float32), "s": np.array([new])}
        assert_agree(ours.run(feed), theirs.run(None, feed), 0)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("level", [np.uint8(100), np.int8(-77), np.int32(2**30 + 1)])
def test_a_flat_picture_of_integers_stays_flat(device, mode, level):
    call = f'y = Resize<mode="{mode}">(x, , , s)'
    (y,) = run(device, call, np.full((1, 1, 5, 5), level), s=[1, 1, 13, 11])
    assert np.unique(y) == [level]


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize(("padding", "ends"), [("zeros", [0, 0]), ("border", [8, 1])])
def test_sampling_far_outside_the_picture(device, mode, padding, ends):
    far = np.outer([6e4, 1e9, 3e38, INF], [1, -1]).astype(np.float32)
    grid = np.stack([far, np.zeros_like(far)], -1)[None]
    call = f'y = GridSample<mode="{mode}", padding_mode="{padding}">(x, g)'
    np.testing.assert_allclose(run(device, call, row(1, 2, 4, 8), g=grid)[0][0, 0], [ends] * 4)


def test_a_far_reflection_of_a_flat_picture_is_flat(device):
    grid = np.array([[[[6e6, 0], [-1e12, 0]]]], np.float32)
    call = 'y = GridSample<mode="cubic", padding_mode="reflection">(x, g)'
    np.testing.assert_allclose(run(device, call, row(5, 5, 5), g=grid)[0], 5, rtol=1e-6)


def test_the_index_of_a_pooled_nan_is_its_own(device):
    call = "y, i = MaxPool<kernel_shape=[1,2], strides=[1,2], pads=[0,1,0,1]>(x)"
    agree(device, call, row(NAN, 5, 1, NAN), "float[] y, int64[] i")
    agree(device, call, row(-INF, -INF, -INF, -INF), "float[] y, int64[] i")


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_ranks_above_every_number(device, largest, dtype):
    x = np.array([3, NAN, -1, INF, 0.0, -0.0, -INF, 2], dtype)
    agree(device, f"v, y = TopK<largest={largest}>(x, k)", x, "int64[] y", k=[8])


@pytest.mark.parametrize("bounds", [", zero", ", , zero", ""])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_missing_bound_of_a_clip_is_the_largest_number(device, bounds, dtype):
    agree(device, f"y = Clip(x{bounds})", np.array([INF, -INF, 1], dtype), zero=dtype(0))


def test_is_inf_sees_float16_overflow(device):
    agree(device, "e = Exp(x) y = IsInf(e)", np.array([12, 1], np.float16), "bool[] y")


@pytest.mark.parametrize("bias", [1.0, 1.5])
@pytest.mark.parametrize("x", [np.uint8([0, 1, 2, 200]), np.int32([-7, -1, 1, 2])])
def test_shrinking_integers(device, x, bias):
    agree(device, f"y = Shrink<lambd=1.5, bias={bias}>(x)", x)


def extreme_rows(dtype):
    """Rows of every magnitude, among them perfect squares and their neighbours."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    rows = rng.integers(limits.min, limits.max, (200, 3), dtype, endpoint=True)
    rows >>= rng.integers(0, limits.bits, (200, 1)).astype(dtype)
    n = limits.max // 5
    special = [[3 * n, 4 * n, 0], [3 * n, 4 * n - 1, 0], [limits.max, 0, 0], [limits.max, 1, 1]]
    return np.vstack([rows, np.array([*special, [limits.min] * 3, [0] * 3], dtype)])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_means_and_lengths_are_exact(device, dtype):
    x, most = extreme_rows(dtype), np.iinfo(dtype).max
    (means,) = run(device, "y = ReduceMean<keepdims=0>(x, a)", x, a=[1])
    assert means.tolist() == [s // 3 if s > 0 else -(-s // 3) for s in map(sum, x.tolist())]
    (lengths,) = run(device, "y = ReduceL2<keepdims=0>(x, a)", x, a=[1])
    assert lengths.tolist() == [min(math.isqrt(sum(n * n for n in r)), most) for r in x.tolist()]


def test_integer_logarithms_of_sums_are_exact(device):
    x = np.array([[2**62 + 1] * 3, [-9, -9, -9], [-(2**63), 5, -(2**63)]])
    assert run(device, "y = ReduceLogSumExp<keepdims=0>(x, a)", x, a=[1])[0].tolist() == [
        2**62 + 2,
        -7,
        5,
    ]
    assert run(device, "y = ReduceLogSum(x)", np.full(3, 2**31 - 1, np.int32))[0] == [22]


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.float32([-1, -1, -2, -0.0]), [2**24 + 1, 2**24, 3, -(2**40) - 1], [-1, 1, -8, -INF]),
        (np.float64([-1, -1]), [2**53 + 1, 2**53], [-1, 1]),
        (np.float32([-1]), [2.0**24 + 1], [-1]),
        (np.int32([0, -1, -1, 2]), [2**32, 2**40 + 1, -(2**40), -(2**32)], [0, -1, 1, 0]),
        (np.int32([-1, 3]), np.float32([2**40, 19]), [1, 3**19]),
        (np.int64([3]), [39], [3**39]),
    ],
)
def test_powers_keep_the_whole_exponent(device, base, exponent, expected):
    assert run(device, "y = Pow(x, e)", base, e=exponent)[0].tolist() == expected


@pytest.mark.parametrize(("depth", "bias"), [(4, 2**31 - 1), (40_000, 0)])
def test_a_qdq_layer_does_not_wrap(device, depth, bias):
    x, weights = np.full((1, depth), 255, np.uint8), np.full((depth, 2), 255, np.uint8)
    call = """a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) c = DequantizeLinear(i, ss)
              y = Gemm(a, b, c)"""
    scales = {"s": np.float32(0.5), "ss": np.float32(0.25)}
    (y,) = run(device, call, x, "float[] y", w=weights, i=np.int32([bias, -bias]), **scales)
    np.testing.assert_allclose(y[0], (depth * 255**2 + np.array([bias, -bias])) / 4, rtol=1e-4)


@pytest.mark.parametrize(("left", "right"), [((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((4,), (4,))])
def test_an_integer_product_of_a_vector_gains_no_axis(device, left, right):
    call = "a, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(a, w, z)"
    agree(device, call, floats(*left), "int32[] y", w=(floats(*right) * 9).astype(np.int8))


STEPS = {"s": np.float32(0.03), "z": np.uint8(0), "t": np.float32(1 / 256)}


@pytest.mark.parametrize(("version", "opset"), [(11, 13), (13, 12)])
def test_a_quantized_softmax_follows_its_own_opset(device, version, opset):
    x = np.random.default_rng(0).integers(0, 256, (2, 3, 4), np.uint8)
    call = f"y = com.microsoft.QLinearSoftmax<axis=1, opset={version}>(x, s, z, t, z)"
    (expected,) = oracle(single(call, x, opset=opset, **STEPS)).run(None, {"x": x})
    np.testing.assert_allclose(
        run(device, call, x, opset=opset, **STEPS)[0], expected * 1.0, atol=1
    )


def test_a_quantized_average_counts_its_whole_window(device):
    options = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1, ceil_mode=1"
    x = np.random.default_rng(0).integers(0, 256, (1, 1, 6, 6), np.uint8)
    agree(device, f"y = com.microsoft.QLinearAveragePool<{options}>(x, s, z, s, z)", x, **STEPS)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("pool", ["y = AveragePool", "y = LpPool", "y, i = MaxPool"])
@pytest.mark.parametrize(
    "options",
    [
        "kernel_shape=[90000,90000], strides=[90000,90000], ceil_mode=1",
        "kernel_shape=[90000,90000], strides=[50000,50000], pads=[89998,89999,89999,89999]",
        'kernel_shape=[9001,9001], auto_pad="SAME_UPPER"',
        "kernel_shape=[6,2]",
    ],
)
def test_a_pool_costs_what_its_input_does(device, pool, options, is_open):
    outputs = "float[] y, int64[] i" if "Max" in pool else None
    agree(device, f"{pool}<{options}>(x)", floats(2, 8, 5, 7), outputs, is_open=is_open)
