"""Convolutions and pools of one to three spatial axes, against their definitions as loops."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.formats.recipes.pooling import pool
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide, convolve
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.types import TensorType
from ranvier.ops.tensor import Tensor


def run(function, x, *others, symbolic):
    """The function's result, with the batch and the spatial extents of `x` as symbols or not."""
    builder = Builder()
    sizes = {f"d{axis}": extent for axis, extent in enumerate(x.shape[:-1])}
    shape = (*map(dims.symbol, sizes), x.shape[-1]) if symbolic else x.shape
    types = [TensorType(x.dtype, shape), *(TensorType(a.dtype, a.shape) for a in others)]
    result = function(*(Tensor(builder, builder.input(type)) for type in types))
    (array,) = evaluate(builder.finish([result.value]), [x, *others], Context(sizes))
    assert dims.evaluate(result.shape, sizes) == array.shape
    return array


def draw(seed, least_padding):
    random = np.random.default_rng(seed)
    axes, groups = random.integers(1, 4, 2).tolist()
    slides = [
        Slide(*random.integers(1, 4, 2).tolist(), *random.integers(least_padding, 4, 2).tolist())
        for _ in range(axes)
    ]
    x = random.integers(-128, 128, (2, *random.integers(7, 9, axes), 2 * groups), np.int8)
    weights = random.integers(-128, 128, (3 * groups, *random.integers(1, 4, axes), 2), np.int8)
    return x, weights, slides, ops.Conv2d(groups=groups, input_zero_point=5, weight_zero_point=-3)


def tap_products(x, weights, tap, product):
    parts = np.split(x.astype(int) - product.input_zero_point, product.groups, -1)
    taps = np.split(weights[:, *tap].astype(int) - product.weight_zero_point, product.groups)
    return np.concatenate([part @ w.T for part, w in zip(parts, taps, strict=True)], -1)


def windows(x, size, slides, fill):
    widths = [(0, 0), *((s.before, s.after) for s in slides), (0, 0)]
    padded = np.pad(x, widths, constant_values=fill)
    for tap in np.ndindex(*size):
        spans = [
            slice(k * s.dilation, n - (whole - 1 - k) * s.dilation, s.stride)
            for k, s, n, whole in zip(tap, slides, padded.shape[1:-1], size, strict=True)
        ]
        yield tap, padded[:, *spans]


@pytest.mark.parametrize("seed", range(16))
def test_convolution(seed):
    x, weights, slides, product = draw(seed, least_padding=0)
    seen = windows(x, weights.shape[1:-1], slides, product.input_zero_point)
    expected = sum(tap_products(pixels, weights, tap, product) for tap, pixels in seen)
    found = run(lambda a, b: convolve(a, b, slides, product), x, weights, symbolic=seed % 2)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(16))
def test_pool(seed):
    x, weights, slides, _ = draw(seed, least_padding=0)
    size = weights.shape[1:-1]
    expected = np.max([pixels for _, pixels in windows(x, size, slides, -128)], 0)
    found = run(lambda a: pool(a, "max", size, slides), x, symbolic=seed % 2)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("in_floats", [False, True])
def test_transposed_convolution(in_floats, seed):
    x, weights, slides, product = draw(seed, least_padding=-3)
    if in_floats:
        product = ops.Conv2d(groups=product.groups if seed % 4 == 0 else 1)
        x, weights = x[..., : 2 * product.groups].astype(np.float32), weights.astype(np.float32)
    axes = list(zip(x.shape[1:-1], weights.shape[1:-1], slides, strict=True))
    margin = 3
    whole = [(n - 1) * s.stride + (k - 1) * s.dilation + 1 + 2 * margin for n, k, s in axes]
    expected = np.zeros((len(x), *whole, len(weights)), int)
    for tap in np.ndindex(weights.shape[1:-1]):
        places = [
            margin + k * s.dilation + s.stride * np.arange(n)
            for k, (n, _, s) in zip(tap, axes, strict=True)
        ]
        expected[:, *np.ix_(*places)] += tap_products(x, weights, tap, product)
    crops = [
        slice(margin + s.before, n - margin - s.after) for n, s in zip(whole, slides, strict=True)
    ]
    found = run(
        lambda a, b: convolve_transposed(a, b, slides, product), x, weights, symbolic=seed % 2
    )
    np.testing.assert_array_equal(found, expected[:, *crops])
