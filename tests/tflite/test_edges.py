"""Extreme integers, empty results, and extents that the file leaves open."""

import numpy as np
import pytest

import ranvier
from ranvier.graph.types import f32, i8, i16, i32, i64
from tests.support.tflite_models import DEVICES, Model, Spec, check, run_ranvier
from tests.tflite.cases import VALID, Operand, case, each, fixed, given, x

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


GRID = np.arange(12, dtype=f32).reshape(3, 4)


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("GATHER_ND", [np.int32([[2, 1], [0, 3]])]),
        ("PAD", [np.int32([[1, 0], [0, 2]])]),
        ("SLICE", [np.int32([1, 1]), np.int32([2, -1])]),
        ("RESHAPE", [np.int32([2, 3, 2])]),
        ("TILE", [np.int32([2, 1])]),
        ("TRANSPOSE", [np.int32([1, 0])]),
        ("SUM", [np.int32([1])]),
    ],
)
def test_a_list_of_open_length_is_planned_when_it_is_known(name, operands):
    model = Model()
    lists = [model.input(Spec((-1,) * operand.ndim, i32)) for operand in operands]
    model.outputs(model.op(name, [model.input(Spec(GRID.shape)), *lists]))
    check(model.to_bytes(), [*operands, GRID])


@every_device
@pytest.mark.parametrize(("name", "scale"), [("MEAN", 1), ("SUM", 90_000)])
def test_a_long_quantized_sum_does_not_wrap(device, name, scale):
    values = np.repeat([[31_000], [-32_000], [5]], 90_000, 1)
    rows = Operand(Spec(values.shape, i16, 1.0), values=values)
    model, inputs = case(name, rows, [1], out=Spec((), i16, scale)).build()
    for length in (90_000, -1):
        model.table.tensors[0].shapeSignature = [3, length]
        ((found,),) = run_ranvier(ranvier.load(model.to_bytes()), [inputs], device)
        assert found.tolist() == [31_000, -32_000, 5]


def squeezed_places():
    """A model, and in it the places of the true elements: a scalar, if there is only one."""
    model = Model()
    places = model.op("WHERE", [model.input(Spec((4,), bool))], Spec((-1, 1), i64))
    return model, model.op("SQUEEZE", [places], Spec((-1,), i64))


MASKS = [
    [np.array(mask, bool)] for mask in ([1, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0], [1, 1, 0, 0])
]


def test_a_rank_may_depend_on_how_many_are_found():
    model, places = squeezed_places()
    rows = model.op("GATHER", [model.constant(GRID.T.copy()), places])
    total = model.op(
        "SUM", [model.op("RESHAPE", [rows, model.constant([-1])]), model.constant([0])]
    )
    shape = model.op("SHAPE", [rows], Spec(dtype=i32), outType=2)
    check(model.outputs(places, rows, shape, total).to_bytes(), *MASKS)


@every_device
def test_state_moves_on_whatever_the_rank(device):
    model, places = squeezed_places()
    shape = model.op("SHAPE", [places], Spec(dtype=i32), outType=2)
    numbers = model.op("RANDOM_UNIFORM", [shape], seed=1, seed2=2)
    model.outputs(model.op("RESHAPE", [numbers, model.constant([-1])]))
    found = run_ranvier(ranvier.load(model.to_bytes()), [MASKS[0], MASKS[1], MASKS[0]], device)
    plain = Model()
    plain.outputs(plain.op("RANDOM_UNIFORM", [plain.input(Spec((1,), i32))], seed=1, seed2=2))
    sizes = [[np.int32([count])] for count in (3, 1, 3)]
    expected = run_ranvier(ranvier.load(plain.to_bytes()), sizes, "reference")
    assert [x.tolist() for (x,) in found] == [x.tolist() for (x,) in expected]


def misfit(model, *specs):
    """A subgraph whose last result cannot be worked out for three elements."""
    graph = model.subgraph()
    *others, values = map(graph.input, specs)
    return graph.outputs(*others, graph.op("RESHAPE", [values, graph.constant([2])]))


@every_device
def test_a_branch_fails_only_if_it_is_taken(device):
    model, vector = Model(), Spec((3,))
    good = model.subgraph()
    good.outputs(good.op("NEG", [good.input(vector)]))
    branches = {"thenSubgraphIndex": good.index, "elseSubgraphIndex": misfit(model, vector).index}
    operands = [model.input(Spec((1,), bool)), model.input(vector)]
    loaded = ranvier.load(model.outputs(model.op("IF", operands, **branches)).to_bytes())
    values = np.float32([1, 2, 3])
    assert run_ranvier(loaded, [[np.array([True]), values]], device)[0][0].tolist() == [-1, -2, -3]
    with pytest.raises((ranvier.ShapeError, ranvier.DataError), match="must keep the size"):
        run_ranvier(loaded, [[np.array([False]), values]], device)


@every_device
def test_a_loop_of_no_trips_gives_its_operands_whatever_its_body(device):
    model, specs = Model(), [Spec((1,), bool), Spec((3,))]
    test = model.subgraph()
    flag, _ = map(test.input, specs)
    test.outputs(flag)
    graphs = {"condSubgraphIndex": test.index, "bodySubgraphIndex": misfit(model, *specs).index}
    model.outputs(model.op("WHILE", [*map(model.input, specs)], specs, **graphs)[1])
    runs = [[np.array([False]), np.float32([1, 2, 3])]]
    assert run_ranvier(ranvier.load(model.to_bytes()), runs, device)[0][0].tolist() == [1, 2, 3]
