"""Weights that are quantized in blocks, against ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import ranvier
from ranvier.model import internals
from tests.support.onnx_text import assert_agree, compare, compiled_on, floats, load, oracle, parse
from tests.support.stored import stored_bytes

DEVICES = pytest.mark.parametrize("device", ["cpu", "reference"])


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def product(bits=4, block=32, depth=96, columns=21, level=0, zeros=None, half=False, **extra):
    blocks, dtype = -(-depth // block), np.float16 if half else np.float32
    constants = {
        "codes": random_bytes(columns, blocks, block * bits // 8),
        "scales": (floats(columns, blocks) / 2**bits).astype(dtype),
        **extra,
    }
    if zeros == "packed":
        constants["zeros"] = random_bytes(columns, -(-blocks * bits // 8))
    elif zeros == "float":
        constants["zeros"] = (floats(columns, blocks, seed=1) + 2 ** (bits - 1)).astype(dtype)
    optional = [name if name in constants else '""' for name in ("zeros", "groups", "bias")]
    kind = "float16" if half else "float"
    text = f"""({kind}[1, n, {depth}] x) => ({kind}[] y) {{
        y = com.microsoft.MatMulNBits
            <K = {depth}, N = {columns}, bits = {bits}, block_size = {block},
             accuracy_level = {level}> (x, codes, scales, {", ".join(optional)})
    }}"""
    return parse(text, **constants)


@DEVICES
@pytest.mark.parametrize(
    ("bits", "level", "zeros"), list(itertools.product([2, 4, 8], [0, 4], [None, "packed"]))
)
def test_products(bits, level, zeros, device):
    model = product(bits, level=level, zeros=zeros, bias=floats(21))
    compare(model, floats(1, 1, 96), floats(1, 11, 96), device=device)


@DEVICES
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("block", "depth"), [(16, 40), (64, 7), (128, 300), (256, 512)])
def test_blocks_of_any_size_that_need_not_divide_the_depth(block, depth, level, device):
    model = product(block=block, depth=depth, level=level, zeros="packed")
    compare(model, floats(1, 3, depth), device=device)


@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
def test_float_zero_points_are_never_narrowed(level):
    compare(product(level=level, zeros="float"), floats(1, 3, 96))


@pytest.mark.parametrize("level", [0, 4])
def test_float16(level):
    model = product(level=level, half=True, bias=floats(21).astype(np.float16))
    compare(model, floats(1, 3, 96).astype(np.float16), tolerance=2e-3)


@pytest.mark.parametrize("zeros", [None, "float"])
@pytest.mark.parametrize("order", ["plain", "shuffled", "uneven"])
def test_group_indices(order, zeros):
    rng, plain = np.random.default_rng(0), np.arange(96) // 32
    groups = {"plain": plain, "shuffled": rng.permutation(plain), "uneven": rng.integers(0, 3, 96)}
    model = product(level=4, zeros=zeros, groups=groups[order].astype(np.int32))
    compare(model, floats(1, 3, 96))


def test_plain_group_indices_change_nothing():
    """With packed zero points they do in ONNX Runtime, against its own definition."""
    x, groups = floats(1, 3, 96), np.arange(96, dtype=np.int32) // 32
    expected = oracle(product(zeros="packed")).run(None, {"x": x})
    assert_agree(compiled_on(product(zeros="packed", groups=groups)).run(x), expected)


def variant(declared, operands="x, codes, scales", attributes="K = 32, N = 5, block_size = 16"):
    text = f"""({declared}) => (float[] y) {{
        y = com.microsoft.MatMulNBits<{attributes}, accuracy_level = 4>({operands})
    }}"""
    constants = {"codes": random_bytes(5, 2, 8), "scales": floats(5, 2), "row": floats(2, 32)}
    return parse(text, **constants, nothing=random_bytes(5, 0, 8), bias=floats(5))


def test_a_vector_no_rows_and_a_constant_input():
    compare(variant("float[32] x"), floats(32))
    compare(variant("float[n, 32] x"), floats(0, 32), floats(130, 32))
    compare(variant("float[5] x", 'row, codes, scales, "", "", x'), floats(5))


def test_weights_that_are_inputs_or_left_out():
    given = variant("float[n, 32] x, uint8[5, 2, 8] w, float[5, 2] s", "x, w, s")
    feed = floats(3, 32), random_bytes(5, 2, 8), floats(5, 2)
    expected = oracle(variant("float[n, 32] x")).run(None, {"x": feed[0]})
    assert_agree(compiled_on(given).run(*feed), expected)
    compare(variant("float[n, 32] x", 'x, nothing, scales, "", "", bias'), floats(3, 32))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("K = 48, N = 5, block_size = 16", "features"),
        ("K = 32, N = 6, block_size = 16", "size"),
        ("K = 32, N = -1, block_size = 16", "negative"),
        ("K = 32, N = 5, block_size = 0", "whole bytes"),
        ("K = 32, N = 5, block_size = 16, bits = 3", "3 bits"),
        ("K = 32, N = 5, block_size = 16, weight_prepacked = 1", "GPU"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(attributes, message):
    with pytest.raises((ranvier.ShapeError, ranvier.UnsupportedError), match=message):
        compiled_on(variant("float[2, 32] x", attributes=attributes))


def lookup(attributes, **constants):
    operands = "table, i, scales" + ", zeros" * ("zeros" in constants)
    text = f"""(int64[2, n] i) => (float[] y) {{
        y = com.microsoft.GatherBlockQuantized<block_size = 16, {attributes}>({operands})
    }}"""
    return parse(text, 21, **constants)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_lookups_in_bytes(bits, has_zeros):
    zeros = {"zeros": random_bytes(9, -(-3 * bits // 8))} if has_zeros else {}
    model = lookup(f"bits = {bits}", table=random_bytes(9, 6 * bits), scales=floats(9, 3), **zeros)
    compare(model, np.int64([[0, 8, -1], [9, 3, -10]]))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("axis", "blocked"), [(0, 2), (0, 0), (1, 0), (2, 1), (0, 1)])
def test_lookups_in_nibbles(axis, blocked, dtype):
    shape = [18, 20, 34]
    grid = [-(-extent // 16) if i == blocked else extent for i, extent in enumerate(shape)]
    table, zeros = (random_bytes(*extents).astype(dtype) for extents in (shape, grid))
    axes = f"gather_axis = {axis}, quantize_axis = {blocked}"
    model = lookup(axes, table=table, scales=floats(*grid), zeros=zeros)
    compare(model, np.int64([[0, 17, -1], [5, 16, -18]]))


def test_products_and_lookups_stay_packed():
    assert stored_bytes(load(product(depth=256, columns=96, level=4))) < 256 * 96 * 0.7
    table = random_bytes(96, 256).astype(ml_dtypes.int4)
    assert stored_bytes(load(lookup("bits = 4", table=table, scales=floats(96, 16)))) < table.size


def test_weights_stay_packed_when_folds_have_used_up_their_room(monkeypatch):
    """As happens in a model of a billion parameters."""
    monkeypatch.setattr("ranvier.graph.builder._MOST_GROWTH", 0)
    model = product(depth=1024, columns=512, level=4)
    execution = internals.profiled(compiled_on(model)).execution()
    execution.set_input(0, floats(1, 1, 1024))
    execution.compute()
    assert sum(sample.bytes_moved for _, sample in internals.samples(execution)) < 1024 * 512


# Each reads `w`, which has 250 features along this axis.
READERS = {
    "MatMul(x, w)": 0,
    "Gemm<transB = 1, alpha = 2.0>(x, w, bias)": 1,
    "MatMul(x, turned)": 1,
    "Gather(w, i)": 1,
    "Gather<axis = 1>(w, i)": 0,
}
TYPES = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "int8": 8, "uint8": 8}


def dequantized(reader, kind, layout, has_zeros):
    along = READERS[reader]
    shape = (250, 96) if along == 0 else (96, 250)
    attributes, grid = {
        "blocks": (f"<axis = {along}, block_size = 64>", (4, 96) if along == 0 else (96, 4)),
        "across": (f"<axis = {1 - along}, block_size = 32>", (250, 3) if along == 0 else (3, 250)),
        "channels": (f"<axis = {1 - along}>", (96,)),
        "tensor": ("", ()),
    }[layout]
    dtype = getattr(ml_dtypes, kind, None) or np.dtype(kind)
    constants = {"steps": random_bytes(*shape).astype(dtype), "scales": floats(*grid)}
    constants |= {"zeros": random_bytes(*grid).astype(dtype)} if has_zeros else {}
    text = f"""(float[n, 250] x, int64[2, 2] i) => (float[] y) {{
        w = DequantizeLinear{attributes}({", ".join(constants)})
        turned = Transpose(w)
        y = {reader}
    }}"""
    return parse(text, 25, **constants, bias=floats(96))


@pytest.mark.parametrize("layout", ["blocks", "across", "channels", "tensor"])
@pytest.mark.parametrize("reader", READERS)
def test_dequantized_weights(reader, layout):
    """Left to optimize, ONNX Runtime would narrow the input, which the file does not ask for."""
    feed = {"x": floats(3, 250), "i": np.int64([[0, 95], [-1, 7]])}
    first = [*READERS].index(reader)
    for number, (kind, bits) in [*enumerate(TYPES.items())][first % 2 :: 2]:
        model = dequantized(reader, kind, layout, has_zeros=(number + first) % 3 > 0)
        expected = oracle(model, optimize=False).run(None, feed)
        assert_agree(compiled_on(model).run(*feed.values()), expected)
        if layout == "blocks" or (layout != "across" and bits < 8):
            assert stored_bytes(load(model)) < 250 * 96 * (bits + 2) / 8
