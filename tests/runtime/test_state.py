import numpy as np
import pytest

import ranvier
from ranvier.graph.types import f32
from tests.support.mock_device import KeepingDevice, MockDevice
from tests.support.sketches import POSITIVES, accumulator, floats, sketch

X = floats(1, 2, 3)


def streaming(compiled):
    execution = compiled.execution()
    execution.set_input(0, X)
    return execution


def step(execution):
    execution.compute()
    return execution.output(0)[0]


def test_run_always_starts_from_the_initial_state():
    compiled = accumulator().compile()
    assert [compiled.run(X)[0][0] for _ in range(3)] == [2, 2, 2]


def test_each_execution_carries_its_own_state_on():
    compiled = accumulator().compile()
    one, other = streaming(compiled), streaming(compiled)
    assert [step(one), step(one), step(other), step(one)] == [2, 3, 2, 4]
    one.set_input(0, 10 * X)
    assert step(one) == 14
    one.reset_state()
    assert step(one) == 11


def test_streaming_binds_twice_however_long_it_goes_on():
    mock = MockDevice()
    execution = streaming(accumulator().compile([mock]))
    assert [step(execution) for _ in range(9)][-1] == 10
    assert mock.binds == 2


def test_state_is_read_and_written_by_name():
    execution = streaming(accumulator().compile())
    saved = dict(execution.state)
    assert list(saved) == ["total"]
    execution.state["total"] = [5, 5, 5]
    assert step(execution) == 6
    np.testing.assert_array_equal(saved["total"], [1, 1, 1])
    np.testing.assert_array_equal(execution.state["total"], [6, 7, 8])
    for name, value in [("other", X), ("total", X[:2]), ("total", X.astype(int)), ("total", None)]:
        with pytest.raises(ranvier.InputError):
            execution.state[name] = value


def test_executions_of_different_models_share_state_by_name():
    state = [("count", np.zeros(3, f32)), ("total", np.zeros(3, f32))]
    operators = [("ADD", lambda t: t[1] + 1), ("MUL", lambda t: t[2] * 10)]
    other = sketch([("x", (3,))], operators, state=state, carried=[3, 4])
    add, scale = streaming(accumulator().compile()), streaming(other.compile())
    assert step(scale) == 0
    scale.share_state(add)
    assert [step(e) for e in (add, scale, scale, add, scale, add)] == [2, 20, 200, 201, 2010, 2011]
    assert add.state["count"][0] == 3
    with pytest.raises(ranvier.InputError, match="'total'"):
        accumulator(size=5).compile().execution().share_state(add)


def test_executions_that_share_state_may_take_turns_in_any_order():
    compiled = accumulator().compile()
    executions = [compiled.execution(), compiled.execution()]
    executions[1].share_state(executions[0])
    total = 1
    for n, turn in enumerate(np.random.default_rng(0).integers(2, size=60)):
        execution, total = executions[turn], total + n
        execution.set_input(0, floats(n, n, n))
        execution.compute()
        assert execution.output(0)[0] == total


def test_a_failed_run_leaves_the_state_alone():
    mock = MockDevice()
    execution = streaming(accumulator(POSITIVES).compile([mock], fallback=False))
    assert step(execution) == 2
    mock.fault = lambda call: call.work() or 1
    with pytest.raises(ranvier.DeviceError):
        execution.compute()
    mock.fault = None
    execution.set_output(0, np.empty(1, f32))
    with pytest.raises(ranvier.OutputSizeError):
        execution.compute()
    execution.set_output(0, None)
    assert step(execution) == 3


def test_a_device_with_memory_keeps_the_state():
    device, kept = KeepingDevice(), []
    device.fault = lambda call: kept.append(device.holds(call.inputs[1])) or call.work()
    execution = streaming(accumulator().compile([device]))
    assert ([step(execution), step(execution)], kept) == ([2, 3], [True, True])
