"""Float kernels at the edges: huge angles, long sums, subnormals, NaN and infinity."""

import numpy as np
import pytest

from ranvier.graph.types import f32, f64
from ranvier.native.host import host_targets
from tests.support.kernel_cases import Maker
from tests.support.native import Native

every_target = pytest.mark.parametrize("target", host_targets())


@every_target
@pytest.mark.parametrize("dtype", [f32, f64])
def test_sines_and_cosines_of_any_size(dtype, target):
    make, info = Maker(0), np.finfo(dtype)
    sizes = np.exp2(make.random.uniform(15, info.maxexp - 0.01, 3000))
    hard = [float(info.max), 2.0**29, 1, 0]
    x = np.concatenate([sizes, -sizes, hard, [np.inf, -np.inf, np.nan]]).astype(dtype)
    make.random.shuffle(x)
    angles = make.input(dtype, len(x))
    graph = make.case(angles.unary("sin"), angles.unary("cos")).graph
    with np.errstate(invalid="ignore"):
        expected = np.sin(x.astype(f64)), np.cos(x.astype(f64))
    np.testing.assert_allclose(Native(graph, target)(x), expected, rtol=4 * info.eps)


def test_the_float64_that_lies_nearest_to_a_zero_of_the_cosine():
    make = Maker(0)
    graph = make.case(make.input(f64, 1).unary("cos")).graph
    (found,) = Native(graph)(np.array([6381956970095103 * 2.0**797]))
    np.testing.assert_allclose(found, -4.6871659242546276e-19, rtol=5e-16)
