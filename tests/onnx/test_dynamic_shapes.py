"""Symbolic sizes, and sizes that come from data, give ONNX Runtime's answers from one plan."""

import itertools

import numpy as np
import pytest

import ranvier
from tests.support.onnx_text import compare, compiled_on, floats, load, parse

REFERENCE = {"device": "reference"}
BOUNDS = [-(2**63), -9, -3, -1, 0, 1, 2, 9, 10**9, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_symbolic_extent(step):
    vectors = [np.arange(n, dtype=np.float32) for n in (12, 5, 2, 1, 0)]
    # ONNX Runtime alone reads a backward slice to the largest integer as going to the start.
    ends = BOUNDS if step > 0 else BOUNDS[:-1]
    for start, end in itertools.product(BOUNDS, ends):
        text = "(float[n] x) => (float[?] y) { y = Slice(x, a, b, axes, step) }"
        model = parse(text, a=[start], b=[end], axes=[0], step=[step])
        assert compare(model, *vectors, **REFERENCE) == 1


def test_a_backward_slice_to_the_largest_integer_is_empty_as_the_standard_says():
    text = "(float[n] x) => (float[?] y) { y = Slice(x, last, end, axes, last) }"
    (y,) = compiled_on(parse(text, last=[-1], end=[2**63 - 1], axes=[0])).run(floats(5))
    assert y.shape == (0,)


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("bounds", ["m, far", "zero, m", "less, m", "minus, less", "less, minus"])
def test_slices_between_bounds_from_shapes_are_clamped_in_one_plan(bounds, step):
    text = f"""(float[n] x, float[m] z) => (float[?] y) {{
        m = Shape(z)  less = Sub(m, two)  minus = Neg(m)  y = Slice(x, {bounds}, zero, step)
    }}"""
    feeds = [(floats(n), floats(m)) for n in (4, 1, 0) for m in (0, 1, 2, 3, 7)]
    assert compare(parse(text, zero=[0], two=[2], far=[99], step=[step]), *feeds) == 1


def test_a_slice_that_must_match_another_extent_keeps_a_simple_shape():
    text = """(float[n, 2] x, float[k] z) => (float[?, ?] y, float[?] rest) {
        end = Shape<end = 1>(x)  rows = Slice(table, zero, end)  y = Add(rows, x)
        rest = Slice(z, zero, end)
    }"""
    model = parse(text, table=floats(8, 2), zero=[0])
    assert str(load(model).outputs[0].shape) == "(n, 2)"
    assert compare(model, *((floats(n, 2), floats(3)) for n in (2, 8, 0))) == 1


def test_an_empty_cache_and_a_filled_one_share_a_plan():
    text = """(float[b, past, 4] cache, float[b, n, 4] x) => (float[?, ?, ?, ?] y) {
        all = Concat<axis = 1>(cache, x)  front = Shape<end = 2>(all)
        shape = Concat<axis = 0>(front, halves)  y = Reshape(all, shape)
    }"""
    feeds = [(floats(b, past, 4), floats(b, 2, 4)) for b, past in [(1, 0), (1, 3), (0, 3)]]
    assert compare(parse(text, halves=[2, 2]), *feeds) == 1


@pytest.mark.parametrize("allowzero", [0, 1])
def test_an_extent_of_zero_in_a_new_shape_copies_unless_it_is_allowed(allowzero):
    text = f"""(float[a, b] x) => (float[?, ?] y) {{
        last = Shape<start = 1>(x)  shape = Concat<axis = 0>(last, last)
        y = Reshape<allowzero = {allowzero}>(x, shape)
    }}"""
    compare(parse(text), floats(2, 2), floats(3, 0), floats(0, 0))


def test_a_new_shape_may_hold_a_literal_zero():
    text = """(float[n, a] x) => (float[?, ?] y) {
        t = Reshape(x, halves)  y = Reshape<allowzero = 1>(t, empty)
    }"""
    compare(parse(text, halves=[2, -1], empty=[0, 5]), floats(0, 4))


@pytest.mark.parametrize(
    ("inputs", "operator", "feed"),
    [
        ("int64[k] p", 'Pad<mode = "reflect">(x, p)', [[1, 0, 0, 1, 2, 0]]),
        ("int64[k] a, int64[k] b", "Slice(x, a, b)", [[0, 1], [2, 9]]),
        ("int64[k] shape", "Reshape(x, shape)", [[6, -1]]),
        ("int64[k] shape", "Expand(x, shape)", [[2, 1, 1, 1]]),
        ("int64[k] times", "Tile(x, times)", [[2, 1, 2]]),
        ("int64[n, k] at", "GatherND(x, at)", [[[1, 2], [0, 0]]]),
        ("int64[n, k] at, float[n] z", "ScatterND(x, at, z)", [[[1, 2, 0]], floats(1)]),
        ("int64 length", "DFT(x, length)", [8]),
        ("int64 step", "STFT(x, step, , two)", [1]),
    ],
)
def test_a_small_extent_that_the_file_leaves_open_waits_for_the_inputs(inputs, operator, feed):
    text = f"(float[3, 4, c] x, {inputs}) => (float[] y) {{ y = {operator} }}"
    device = "reference" if "DFT" in operator else "cpu"
    compare(parse(text, two=2), (floats(3, 4, 2), *feed), device=device)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("type", ["int16", "int32", "int64"])
def test_a_range_of_integers_neither_wraps_nor_rounds(type, device):
    text = f"({type} a, {type} b, {type} c) => ({type}[?] y) {{ y = Range(a, b, c) }}"
    compiled, low, high = compiled_on(parse(text), device), np.iinfo(type).min, np.iinfo(type).max
    for bounds in [
        (high - 5, high, 2), (low, high, high), (high, low, low), (low + 3, low, -1), (3, 3, 1),
        (low, high, -1), (high, low, 1), (low, high, high // 3),
    ]:  # fmt: skip
        (y,) = compiled.run(*(np.array(bound, type) for bound in bounds))
        assert y.tolist() == list(range(*bounds))
    with pytest.raises(ranvier.DataError, match="step"):
        compiled.run(*np.array([0, 1, 0], type))


@pytest.mark.parametrize("step", [1, -2])
def test_slices_between_bounds_from_data(step):
    text = "(float[n] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice(x, a, b, axes, step) }"
    pairs = itertools.product(BOUNDS, BOUNDS[:-1])
    feeds = [(floats(n), [a], [b]) for a, b in pairs for n in (1, 7)]
    assert compare(parse(text, axes=[0], step=[step]), *feeds) == 1


def test_a_slice_past_the_end_by_another_inputs_extent_is_clamped():
    text = "(float[n] x, float[m] z) => (float[?] y) { end = Shape(z) y = Slice(x, start, end) }"
    compare(parse(text, start=[0]), (floats(5), floats(3)), (floats(2), floats(6)))


def test_a_new_shape_from_data_may_hold_zero_and_minus_one():
    model = parse(
        "(float[a, b, c] x, int64[3] shape) => (float[?, ?, ?] y) {y = Reshape(x, shape)}"
    )
    shapes = [[4, 3, 2], [0, -1, 2], [-1, 0, 1], [1, 1, -1], [0, 0, 0]]
    assert compare(model, *((floats(2, 3, 4), shape) for shape in shapes)) == 1
    with pytest.raises(ranvier.Error):
        load(model).compile().run(floats(2, 3, 4), np.array([5, -1, 1]))


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_padding_from_data_may_crop(mode):
    text = f'(float[n] x, int64[2] pads) => (float[?] y) {{ y = Pad<mode = "{mode}">(x, pads) }}'
    amounts = itertools.product([-2, 0, 3], repeat=2)
    assert compare(parse(text), *((floats(6), pads) for pads in amounts)) == 1


def test_padding_from_data_on_many_axes():
    model = parse("(float[2, 1, 2, 1, n, 2] x, int64[12] pads) => (float[] y) { y = Pad(x, pads) }")
    assert compare(model, (floats(2, 1, 2, 1, 3, 2), np.arange(12) % 3)) == 1


def test_pytorchs_expand_after_a_convolution_reads_no_sizes():
    text = """(float[1, 1, n] x) => (float[?, ?, ?] y) {
        c = Conv(x, w)  shape = Shape(c)  unknown = Equal(shape, minus)
        wanted = Where(unknown, ones, shape)  y = Expand(one, wanted)
    }"""
    model = parse(text, w=floats(2, 1, 5), minus=[-1] * 3, ones=[1] * 3, one=np.float32(1))
    assert str(load(model).outputs[0].shape) == "(1, 2, n - 4)"


def test_a_range_of_floats_up_to_an_extent_reads_no_sizes():
    text = """(float[n] x) => (float[?] y) {
        size = Size(x)  end = Cast<to = 1>(size)  y = Range(start, end, step)
    }"""
    model = parse(text, start=np.float32(0), step=np.float32(2))
    assert str(load(model).outputs[0].shape) == "((n + 1) // 2,)"
    assert compare(model, floats(5), floats(8)) == 1


def test_columns_fold_into_an_image_whose_size_comes_from_data():
    text = """(float[n, 12, count] x, int64[2] image) => (float[] y) {
        y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, image, block)
    }"""
    spiked = floats(1, 12, 9)
    spiked[0, 4, 4] = np.inf
    feeds = [(spiked, [4, 6]), (floats(2, 12, 8), [6, 5])]
    assert compare(parse(text, block=[2, 3]), *feeds) == 1


def test_columns_that_do_not_overlap_may_leave_a_margin():
    text = """(float[n, 12, count] x, int64[2] image) => (float[] y) {
        y = Col2Im<strides = [2, 3], pads = [1, 0, 0, 1]>(x, image, block)
    }"""
    feeds = [(floats(1, 12, 6), [5, 5]), (floats(2, 12, 30), [6, 31])]
    assert compare(parse(text, block=[2, 3]), *feeds) == 1


WINDOWS = [
    'Conv<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, w)',
    'Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>(x, w)',
    "Conv<pads = [2, 0, 1, 3], dilations = [2, 1], group = 2>(x, grouped)",
    "ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, w)",
    'ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER", group = 2>(x, grouped)',
    'ConvTranspose<strides = [2, 2], auto_pad = "SAME_LOWER">(x, w)',
    "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
    'AveragePool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(x)',
    "AveragePool<kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 0], ceil_mode = 1>(x)",
    "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1,"
    " count_include_pad = 1>(x)",
    "AveragePool<kernel_shape = [3, 2], dilations = [2, 3], pads = [2, 1, 1, 1]>(x)",
    "LRN<size = 3>(x)",
    "InstanceNormalization(x, channel, channel)",
    "Resize(x, , twice)",
    'Resize<coordinate_transformation_mode = "asymmetric">(x, , twice)',
    'Resize<nearest_mode = "floor">(x, , uneven)',
    'Resize<mode = "linear">(x, , uneven)',
    'Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , twice)',
    'Resize<mode = "cubic", axes = [2, 3]>(x, , , fixed)',
    'Resize<mode = "linear", antialias = 1, axes = [2, 3]>(x, , , fixed)',
]


@pytest.mark.parametrize("operator", WINDOWS)
def test_windows_over_symbolic_images(operator):
    constants = {
        "w": floats(4, 4, 3, 3),
        "grouped": floats(4, 2, 3, 3),
        "channel": floats(4),
        "twice": np.float32([1, 1, 2, 3]),
        "uneven": np.float32([1, 1, 0.7, 1.3]),
        "fixed": [4, 3],
    }
    text = f"(float[n, 4, h, w_] x) => (float[?, ?, ?, ?] y) {{ y = {operator} }}"
    images = [floats(1, 4, 10, 7), floats(2, 4, 5, 6), floats(1, 4, 6, 11)]
    assert compare(parse(text, 19, **constants), *images) == 1


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,"])
def test_a_pool_may_be_a_little_larger_than_its_image(pool):
    operator = f"{pool} kernel_shape = [3, 2], strides = [3, 2]>(x)"
    model = parse(f"(float[1, 2, h, w] x) => (float[] y) {{ y = {operator} }}", 19)
    compare(model, floats(1, 2, 3, 8), floats(1, 2, 2, 8))


def test_integers_that_are_resized_against_aliasing_are_rounded():
    text = """(int32[1, 1, h, w] x) => (int32[] y) {
        y = Resize<mode = "linear", antialias = 1>(x, , scales)
    }"""
    image = np.int32(floats(1, 1, 2, 12) * 100)
    compare(parse(text, scales=np.float32([1, 1, 1, 0.3])), image)


@pytest.mark.parametrize("aligned", [0, 1])
def test_an_affine_grid_for_any_batch_and_size(aligned):
    text = f"""(float[n, 2, 3] theta, int64[4] size) => (float[] y) {{
        y = AffineGrid<align_corners = {aligned}>(theta, size)
    }}"""
    feeds = [(floats(1, 2, 3), [1, 3, 4, 5]), (floats(2, 2, 3), [2, 3, 1, 2])]
    assert compare(parse(text, 20), *feeds) == 1


def test_sizes_that_pass_through_floats_leave_the_channels_known():
    text = """(float[1, 3, h, w] x) => (float[?, ?, ?, ?] y) {
        kept = Shape<end = 2>(x)  plane = Shape<start = 2>(x)  real = Cast<to = 1>(plane)
        scaled = Mul(real, factor)  whole = Cast<to = 7>(scaled)
        shape = Concat<axis = 0>(kept, whole)  y = Resize<mode = "linear">(x, , , shape)
    }"""
    model = parse(text, factor=np.float32(1.5))
    assert load(model).outputs[0].shape[:2] == (1, 3)
    assert compare(model, floats(1, 3, 4, 5), floats(1, 3, 7, 2)) == 1


def test_selection_by_a_mask():
    text = """(float[n, 3] x) => (float[?] picked, float[n, 3] y, int64[?] count) {
        mask = Greater(x, zero)  found = NonZero(mask)  places = Transpose(found)
        picked = GatherND(x, places)  doubled = Add(picked, picked)
        y = ScatterND(x, places, doubled)  size = Size(picked)  count = Range(start, size, step)
    }"""
    model = parse(text, zero=np.float32(0), start=0, step=2)
    assert compare(model, floats(5, 3), floats(1, 3), -abs(floats(2, 3))) == 1


def test_a_name_that_the_file_reuses_need_not_mean_equal_extents():
    model = parse("(float[n] a, float[n] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }")
    compare(model, (floats(2), floats(2)), (floats(2), floats(5)))


def test_squeeze_without_axes_follows_the_shape():
    model = parse("(float[a, 1, b] x) => (float[] y) { y = Squeeze(x) }")
    compare(model, floats(2, 1, 3), floats(1, 1, 3), floats(1, 1, 1))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ab,bc,c->...a", [(2, 3, 4), (4, 5), (5,)]),
        ("ba,ac", [(2, 3), (3, 4)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
    ],
)
def test_einstein_sums(equation, shapes):
    names = "abc"[: len(shapes)]
    inputs = ", ".join(f"float[] {name}" for name in names)
    text = f'({inputs}) => (float[] y) {{ y = Einsum<equation = "{equation}">({",".join(names)}) }}'
    compare(parse(text), tuple(floats(*shape) for shape in shapes))
