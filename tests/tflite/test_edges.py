"""Extreme integers, empty results, and extents that the file leaves open."""

import numpy as np
import pytest

import ranvier
from ranvier.graph.types import f32, i8, i32, i64
from tests.support.tflite_models import DEVICES, Model, Spec, check, run_ranvier
from tests.tflite.cases import VALID, case, each, fixed, given, x

every_device = pytest.mark.parametrize("device", DEVICES)


def result(one, device):
    model, inputs = one.build()
    return run_ranvier(ranvier.load(model.to_bytes()), [inputs], device)[0][0]


@every_device
@pytest.mark.parametrize("dtype", [i32, i64], ids=str)
def test_a_range_may_span_more_than_its_type_holds(device, dtype):
    most = np.iinfo(dtype).max
    for bounds in [(-most, most, most // 2), (most, -most - 1, -most), (-7, 9, 4), (9, -7, -5)]:
        found = result(case("RANGE", *(given(n, dtype) for n in bounds)), device)
        assert found.tolist() == list(range(*bounds))


@every_device
def test_integer_powers_are_exact_and_never_negative(device):
    found = result(case("POW", given([3, -3, 46340]), given([19, 19, 2])), device)
    assert found.tolist() == [3**19, -(3**19), 46340**2]
    with pytest.raises(ranvier.DataError, match="negative power"):
        result(case("POW", given([3]), given([-1])), device)


def too_wide():
    steps = {"padding": VALID, "strideH": 2, "strideW": 1, "loose": None}
    yield case("CONV_2D", x(1, 2, 4, 1), fixed(x(2, 5, 3, 1)), fixed(x(2)), **steps)
    yield case("DEPTHWISE_CONV_2D", x(1, 4, 2, 1), fixed(x(1, 3, 3, 1)), fixed(x(1)), **steps)
    yield case("MAX_POOL_2D", x(1, 2, 4, 3), filterHeight=3, filterWidth=2, **steps)
    yield case("AVERAGE_POOL_2D", x(1, 2, 4, 3, dtype=i8), filterHeight=4, filterWidth=5, **steps)


@each(too_wide())
def test_a_window_that_is_a_little_too_wide_gives_nothing(case, devices):
    case.check(devices)


@pytest.mark.parametrize(("corners", "centres"), [(False, False), (True, False), (False, True)])
def test_ties_in_nearest_resizing_fall_as_in_litert(corners, centres):
    model, options = Model(), {"alignCorners": corners, "halfPixelCenters": centres}
    operands = [model.input(Spec((1, -1, 1, 1))), model.input(Spec((2,), i32))]
    model.outputs(model.op("RESIZE_NEAREST_NEIGHBOR", operands, **options))
    columns = [np.arange(n, dtype=f32).reshape(1, n, 1, 1) for n in range(1, 30)]
    runs = [[column, np.int32([n, 1])] for column in columns for n in range(1, 45)]
    check(model.to_bytes(), *runs, devices=["cpu"])
