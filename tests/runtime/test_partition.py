import itertools
import random

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.devices import registry
from ranvier.graph.builder import Builder
from ranvier.graph.origin import Origin
from ranvier.graph.types import TensorType, f32
from ranvier.model import internals
from ranvier.runtime import memory
from ranvier.runtime.partitioning.assignment import partition
from ranvier.runtime.partitioning.mincut import worth_taking
from tests.support.mock_device import MockDevice
from tests.support.sketches import COS, DOUBLE, POSITIVES, SIN, floats, sketch

X = floats(0.5, -1, 2, 3)


def host():
    return MockDevice(name="cpu", transfer=0)


def devices_of(compiled):
    return [entry.device for entry in compiled.placement]


def chain(*operators):
    return sketch([("x", (4,))], operators)


def test_the_first_device_gets_a_model_that_it_takes_whole_however_slow():
    slow = MockDevice(seconds=5, transfer=5)
    assert devices_of(chain(SIN, COS).compile([slow, "cpu"])) == ["mock", "mock"]
    assert devices_of(chain(SIN, COS).compile(["cpu", slow])) == ["cpu", "cpu"]
    assert devices_of(chain(SIN, COS).compile(["reference", "cpu"])) == ["reference"] * 2
    assert devices_of(chain(SIN, COS).compile()) == ["cpu", "cpu"]


def test_one_cheap_operator_does_not_bounce_but_a_stretch_of_them_goes():
    mock = MockDevice(["SIN"], seconds=1e-4, transfer=1e-3)
    compiled = chain(COS, SIN, COS, *[SIN] * 5, COS).compile([mock, host()])
    assert devices_of(compiled) == ["cpu"] * 3 + ["mock"] * 5 + ["cpu"]
    assert [step.device for step in internals.plan(compiled).steps] == ["cpu", "mock", "cpu"]
    assert compiled.placement[0].refusals["mock"] == (
        "an operator that it knows",
        "COS",
        "use another",
    )
    assert "moving its tensors" in compiled.placement[1].refusals["mock"].needs
    assert compiled.placement[3].refusals == {}


def test_the_cut_goes_where_the_tensor_is_small():
    widen = ("TILE", lambda t: t[-1].unsqueeze(0).concat([t[-1].unsqueeze(0)] * 99, 0))
    mock = MockDevice(["SIN", "TILE"], seconds=1e-4, transfer=lambda nbytes: nbytes * 1e-5)
    compiled = chain(SIN, SIN, widen, SIN, SIN, COS).compile([mock, host()])
    assert devices_of(compiled) == ["mock"] * 2 + ["cpu"] * 4


def test_the_reference_is_the_last_resort_whatever_it_costs():
    cpu = MockDevice(["SIN"], name="cpu", seconds=100, transfer=0)
    assert devices_of(chain(COS, SIN, COS).compile([cpu])) == ["reference", "cpu", "reference"]


def test_three_devices_choose_in_order():
    devices = [MockDevice(["SIN"], "first"), MockDevice(["SIN", "COS"], "second"), host()]
    compiled = chain(SIN, COS, DOUBLE).compile(devices)
    assert devices_of(compiled) == ["first", "second", "cpu"]
    assert [list(entry.refusals) for entry in compiled.placement] == [
        [],
        ["first"],
        ["first", "second"],
    ]
    np.testing.assert_allclose(compiled.run(X)[0], 2 * np.cos(np.sin(X)), rtol=1e-6)


def test_without_fallback_every_operator_that_no_device_takes_is_reported():
    with pytest.raises(ranvier.UnsupportedError) as caught:
        chain(COS, SIN, DOUBLE).compile([MockDevice(["SIN"])], fallback=False)
    text = str(caught.value)
    assert "operator 0 (COS)" in text and "operator 2 (ADD)" in text and "use another" in text
    assert "SIN" not in text


@pytest.mark.parametrize(
    "answer", [lambda node: 1 / 0, lambda node: float("nan"), lambda node: None]
)
def test_a_device_that_cannot_answer_takes_nothing(answer):
    mock = MockDevice()
    mock.assess = answer
    (entry,) = chain(SIN).compile([mock]).placement
    assert (entry.device, entry.refusals["mock"].needs) == ("cpu", "to judge the operator")


def test_an_operator_is_never_split():
    mock = MockDevice()
    refuse = MockDevice(()).assess
    mock.assess = lambda node: refuse(node) if node.op == ops.Unary("cos") else 1e-3
    both = ("BOTH", lambda t: t[-1].unary("sin").unary("cos"))
    compiled = chain(SIN, both).compile([mock, host()])
    assert [len(step.nodes) for step in internals.plan(compiled).steps] == [1, 2]


def test_operators_that_need_each_other_stay_together():
    builder = Builder()
    value = builder.input(TensorType(f32, (4,)))
    for position, name in [(0, "A"), (1, "B"), (0, "A"), (2, "A")]:
        with builder.at(Origin("model", position, name)):
            value = builder.add(ops.Unary("sin"), value)
    parts, *_ = partition(builder.finish([value]), [MockDevice(["A"]), host()], {})
    assert [(part.device.name, part.nodes) for part in parts] == [
        ("cpu", (0, 1, 2)),
        ("mock", (3,)),
    ]


def test_interleaved_branches_make_few_steps():
    operators = [("SIN", lambda t: t[0].unary("sin")), ("COS", lambda t: t[0].unary("cos"))]
    operators += [(n, lambda t, n=n: t[-2].unary(n.lower())) for n in ("SIN", "COS") * 5]
    join = ("SIN", lambda t: t[-1] + t[-2])
    compiled = chain(*operators, join).compile([MockDevice(["SIN"]), host()])
    assert [step.device for step in internals.plan(compiled).steps] == ["cpu", "mock"]


def test_a_size_from_data_orders_steps_as_a_tensor_does():
    size = ("SIZE", lambda t: t[0] + t[0].like(t[1].shape[0]))
    compiled = chain(POSITIVES, size).compile([MockDevice(["SIZE"]), host()])
    assert [step.device for step in internals.plan(compiled).steps] == ["cpu", "mock"]
    np.testing.assert_array_equal(compiled.run(X)[0], X + 3)


def test_a_requirement_on_sizes_from_two_steps_is_checked():
    others = ("OTHERS", lambda t: POSITIVES[1]([-t[0]]))
    model = chain(
        POSITIVES, others, ("STACK", lambda t: t[1].unsqueeze(0).concat([t[2].unsqueeze(0)], 0))
    )
    compiled = model.compile([MockDevice(["OTHERS"]), host()])
    np.testing.assert_array_equal(compiled.run(floats(1, -2, 3, -4))[0], [[1, 3], [2, 4]])
    with pytest.raises(ranvier.ShapeError, match="STACK"):
        compiled.run(X)


def test_a_step_is_told_of_only_so_many_requirements_but_all_are_checked():
    def limited(name, most):
        def function(t):
            t[0].builder.facts.require(t[0].shape[0] <= most, because="it is too long")
            return t[-1].unary(name.lower())

        return name, function

    operators = [limited(("SIN", "COS")[n % 2], 200 - n) for n in range(100)]
    mock = MockDevice(["SIN"], transfer=0)
    compiled = sketch([("x", ("n",))], operators).compile([mock, host()])
    assert {len(graph.requirements) for graph in mock.prepared} == {64}
    with pytest.raises(ranvier.ShapeError, match="operator 99"):
        compiled.run(np.zeros(102, f32))


def test_a_folded_operator_goes_with_a_neighbour_but_not_to_the_reference():
    same = ("IDENTITY", lambda t: t[-1])
    devices = [MockDevice(["SIN"]), MockDevice(["ADD"], "cpu", transfer=0)]
    compiled = chain(same, SIN, same, DOUBLE, COS, same).compile(devices)
    assert devices_of(compiled) == ["mock", "mock", "mock", "cpu", "reference", "cpu"]
    assert devices_of(chain(same).compile()) == ["cpu"]
    assert devices_of(chain(same, SIN).compile(["reference"])) == ["reference"] * 2


@pytest.mark.parametrize("takes", [(), ("SIN",), ("COS",), None])
def test_outputs_may_be_inputs_constants_repeats_or_read_again(takes):
    constant = ("CONSTANT", lambda t: t[0].like([7, 8]))
    model = sketch([("x", (4,))], [SIN, COS, constant], outputs=[0, 1, 2, 1, 3])
    found = model.compile([MockDevice(takes)]).run(X)
    expected = [X, np.sin(X), np.cos(np.sin(X)), np.sin(X), [7, 8]]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)
    assert not list(memory.overlaps(found, [X]))


def test_an_inlined_function_on_the_reference_is_listed():
    def call(t):
        with t[0].builder.at(Origin("sketch", 4, "COS", subgraph="helper")):
            return t[-1].unary("cos")

    compiled = chain(SIN, ("CALL", call)).compile([MockDevice(["SIN"], "cpu", transfer=0)])
    assert [entry[:3] for entry in compiled.placement][1:] == [
        (1, "CALL", "cpu"),
        (4, "COS of helper", "reference"),
    ]


def test_tensors_between_steps_reuse_one_arena():
    mock, places = MockDevice(["SIN"]), set()

    def note(call):
        places.update(array.ctypes.data for array in (*call.inputs, *call.outputs))
        call.work()

    mock.fault = note
    chain(COS, *[SIN, COS] * 20).compile([mock, host()]).run(X)
    assert len(places) == 2


@pytest.mark.parametrize("seed", range(40))
def test_any_split_of_a_random_graph_gives_the_same_results(seed):
    rng = random.Random(seed)

    def operator(count):
        a, b, grow = rng.randrange(count), rng.randrange(count), rng.random() < 0.3

        def function(t):
            joined = t[a].concat([t[b]], 0) if grow else t[a] - t[b].reduce("add", [0])
            return POSITIVES[1]([joined]) if (a + b) % 7 == 0 else joined.unary("sin")

        return rng.choice("ABCD"), function

    operators = [operator(count) for count in range(1, 16)]
    model = sketch([("x", ("n",))], operators, outputs=rng.sample(range(16), 4))
    devices = [
        MockDevice("A", "a", transfer=rng.choice([0, 1e-3])),
        MockDevice("AB", "b"),
        MockDevice("C", "cpu", transfer=0),
    ]
    devices[1].fault = rng.choice([None, lambda call: 1])
    split, whole = model.compile(devices), model.compile(["reference"])
    for size in (5, 0, 40, 5):
        x = np.random.default_rng(seed).normal(size=size).astype(f32)
        for found, expected in zip(split.run(x), whole.run(x), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(60))
def test_the_cut_is_the_best_of_all_subsets(seed):
    rng = random.Random(seed)
    gains = {item: rng.randint(1, 9) for item in range(8)}
    groups = [
        (set(rng.sample(range(11), rng.randint(2, 4))), rng.randint(0, 14)) for _ in range(10)
    ]

    def profit(taken):
        costs = (cost for members, cost in groups if members & taken and members - taken)
        return sum(gains[item] for item in taken) - sum(costs)

    subsets = (set(c) for size in range(9) for c in itertools.combinations(gains, size))
    assert profit(worth_taking(gains, groups)) == max(map(profit, subsets))


def test_ten_thousand_operators_are_each_judged_once():
    builder, rng = Builder(), random.Random(0)
    values = [builder.input(TensorType(f32, (4,)))]
    for position in range(10_000):
        with builder.at(Origin("long", position, "B" if rng.random() < 0.01 else "A")):
            values.append(builder.add(ops.Binary("add"), values[-1], rng.choice(values[-4:])))
    graph, mock, asked = builder.finish(values[-1:]), MockDevice("A", transfer=0.02), []
    assess = mock.assess
    mock.assess = lambda node: asked.append(node) or assess(node)
    parts, *_ = partition(graph, [mock, host(), registry.find("reference")], {})
    assert len(asked) == 10_000
    assert [position for part in parts for position in part.nodes] == list(range(10_000))
    assert min(len(part.nodes) for part in parts if part.device is mock) >= 40
    assert 20 < len(parts) < 200


def test_a_device_that_cannot_price_a_transfer_gets_the_blame():
    broken = MockDevice(takes={"SIN"}, transfer=lambda nbytes: 1 / 0)
    with pytest.raises(ranvier.DeviceError, match=r"(?s)'mock'.*ZeroDivisionError"):
        chain(SIN, COS).compile([broken, "cpu"])
