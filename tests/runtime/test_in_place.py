"""State that grows in place, outputs bound to their inputs, and memory that is a device's own."""

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.origin import Origin
from ranvier.graph.source import Port
from ranvier.graph.state import Growth, State
from ranvier.graph.types import TensorType, f32, i64
from ranvier.native.arrays import address
from ranvier.ops.tensor import Tensor
from tests.support.mock_device import MockCall, MockDevice
from tests.support.sketches import accumulator, floats, sketch


class Journal:
    """Appends its input to all that it has been given, and gives the sum of that."""

    name = fingerprint = "journal"
    inputs = (Port("x", f32, (2, dims.symbol("n"))),)
    outputs = (Port("total", f32, None),)
    operators = (Origin(name, 0, "APPEND"),)

    def lower(self, arguments):
        builder, shape = Builder(), arguments[0].shape
        types = [(f32, shape), (i64, ()), (f32, (2, dims.symbol("capacity")))]
        x, length, kept = (Tensor(builder, builder.input(TensorType(*type))) for type in types)
        with builder.at(self.operators[0]):
            (used,) = builder.read_sizes(length.value, 0)
            kept = kept.apply(ops.UpdateSlice((0, used)), x)
            total = kept.slice(1, 0, used + shape[1]).reduce("add", [1], keep=False)
            longer = builder.sizes([used + shape[1]], shape=())
        growth = Growth(1, "length", shape[1])
        state = (
            State("length", np.zeros((), i64)),
            State("kept", np.zeros((2, 0), f32), growth=growth),
        )
        return builder.finish([total.value, longer, kept.value], state)


class Vault:
    """A tensor that only its device can read."""

    def __init__(self, owner, shape, dtype):
        self.owner, self.device, self.shape = owner, owner.name, shape
        self.hidden = np.empty(shape, dtype)

    def read(self):
        assert not self.owner.is_lost
        self.owner.reads += 1
        return self.hidden

    def write(self, contents):
        self.hidden[...] = contents


class OpaqueDevice(MockDevice):
    reads, is_lost = 0, False

    def keep(self, shape, dtype):
        return Vault(self, shape, dtype)


@pytest.fixture
def opaque(monkeypatch):
    bind = MockCall.__init__

    def unlocked(call, workspace, inputs, outputs, sizes):
        opened = ([getattr(x, "hidden", x) for x in side] for side in (inputs, outputs))
        bind(call, workspace, *opened, sizes)
        call.results = lambda: outputs

    monkeypatch.setattr(MockCall, "__init__", unlocked)
    return OpaqueDevice()


def append(execution, x):
    execution.set_input(0, x)
    execution.compute()
    return execution.output(0).tolist()


@pytest.mark.parametrize("device", ["cpu", "reference", "opaque"])
def test_state_grows_without_end_and_is_restored_in_one_call(device, request):
    devices = [request.getfixturevalue(device) if device == "opaque" else device]
    execution, rng = (
        ranvier.Model(Journal()).compile(devices, fallback=False).execution(),
        np.random.default_rng(0),
    )
    parts = [rng.integers(9, size=(2, n)).astype(f32) for n in (3, 1, 0, 90, 1, 1, 400, 2)]
    for count, part in enumerate(parts, 1):
        assert append(execution, part) == np.hstack(parts[:count]).sum(1).tolist()
        if count == 4:
            snapshot = dict(execution.state)
    np.testing.assert_array_equal(execution.state["kept"], np.hstack(parts))
    execution.state = snapshot
    assert append(execution, parts[0]) == np.hstack([*parts[:4], parts[0]]).sum(1).tolist()
    execution.reset_state()
    assert append(execution, parts[0]) == parts[0].sum(1).tolist()


def test_the_cpu_appends_where_the_state_lies():
    execution, x = ranvier.Model(Journal()).compile().execution(), np.ones((2, 1), f32)
    append(execution, x)
    (buffer,) = execution.state.cells["kept"].buffers.values()
    buffer[:, -1] = 7
    assert [append(execution, x)[0] for _ in range(9)][-1] == 10
    assert [*execution.state.cells["kept"].buffers.values()] == [buffer]
    assert buffer[0].tolist() == [1] * 10 + [0] * (buffer.shape[1] - 11) + [7]


@pytest.mark.parametrize("fallback", [True, False])
def test_a_failed_run_appends_nothing(fallback):
    mock, x = MockDevice(), np.ones((2, 3), f32)
    execution = ranvier.Model(Journal()).compile([mock], fallback=fallback).execution()
    append(execution, x)
    mock.fault = lambda call: call.work() or 1
    if fallback:
        assert append(execution, x) == [6, 6]
    else:
        with pytest.raises(ranvier.DeviceError):
            append(execution, 5 * x)
    mock.fault = None
    assert append(execution, x) == ([9, 9] if fallback else [6, 6])


def test_a_wrong_snapshot_changes_nothing():
    execution = ranvier.Model(Journal()).compile().execution()
    append(execution, np.ones((2, 3), f32))
    with pytest.raises(ranvier.InputError):
        execution.state = {"length": 0, "kept": np.ones((3, 1), f32)}
    assert execution.state["length"] == 3


@pytest.mark.parametrize("device", ["cpu", "reference", MockDevice()])
def test_an_output_may_be_the_input_that_it_updates(device):
    update = ("UPDATE", lambda t: t[0].apply(ops.UpdateSlice((1,)), t[0].slice(0, 0, 2) + t[1]))
    execution = sketch([("x", (4,)), ("by", (1,))], [update]).compile([device]).execution()
    x = floats(1, 2, 3, 4)
    execution.set_input("x", x)
    execution.set_input("by", floats(10))
    execution.set_output(0, x)
    for expected in ([1, 11, 12, 4], [1, 11, 21, 4]):
        execution.compute()
        assert (x.tolist(), address(execution.output(0))) == (expected, address(x))


def test_state_stays_on_a_device_until_it_fails(opaque):
    execution, x = accumulator().compile([opaque]).execution(), floats(1, 1, 1)
    assert ([append(execution, x)[0] for _ in range(3)], opaque.reads) == ([2, 3, 4], 0)
    assert execution.state["total"][0] == 4
    opaque.fault = lambda call: call.work() or 1
    assert (append(execution, x)[0], execution.fallbacks[0].kind) == (5, "full")
    opaque.fault = None
    assert append(execution, x)[0] == 6


def test_state_that_is_lost_with_its_device_is_an_error(opaque):
    execution, x = accumulator().compile([opaque]).execution(), floats(1, 1, 1)
    append(execution, x)
    opaque.fault, opaque.is_lost = lambda call: 1, True
    with pytest.raises(ranvier.DeviceError, match="state was lost"):
        execution.compute()
    assert append(execution, x)[0] == 2
