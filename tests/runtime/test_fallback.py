"""Every row of NNAPI's fallback table, with faults injected at each step."""

import time

import numpy as np
import pytest

import ranvier
from ranvier import ResultCode
from ranvier.devices.protocol import stopped
from ranvier.model import internals
from tests.support.mock_device import MockDevice
from tests.support.sketches import (
    COS,
    DOUBLE,
    POSITIVES,
    SIN,
    accumulator,
    floats,
    looper,
    sketch,
)

X = floats(0.5, -1, 2, 3)
# The mock takes operators 0, 2 and 4, so operator n is in step n.
ALTERNATING = [SIN, COS, SIN, COS, SIN]
EXPECTED = np.sin(np.cos(np.sin(np.cos(np.sin(X)))))


def device_error(call):
    raise ranvier.DeviceError("the link is down", code=ResultCode.DEAD_OBJECT)


def foreign_error(call):
    raise OSError("the driver is gone")


def out_of_resources(call):
    raise ranvier.LimitError("the device is full")


def bad_status(call):
    return 7


def half_written(call):
    for output in call.outputs:
        if output is not None:
            output[: len(output) // 2] = np.nan
    return 1


def wrong_shape(call):
    call.work()
    call.answer = [np.zeros((*result.shape, 2), result.dtype) for result in call.results()]


def wrong_type(call):
    call.work()
    call.answer = [result.astype(np.float64) for result in call.results()]


def wrong_count(call):
    call.answer = []


def written_elsewhere(call):
    call.answer = [np.zeros_like(output) for output in call.outputs]


def nonsense(call):
    call.answer = [None] * len(call.outputs)


def own_deadline(call):
    raise ranvier.DeadlineError("the driver's watchdog fired")


FAULTS = [
    own_deadline,
    device_error,
    foreign_error,
    out_of_resources,
    bad_status,
    half_written,
    wrong_shape,
    wrong_type,
    wrong_count,
    written_elsewhere,
    nonsense,
]


def at(position, fault):
    return lambda call: fault(call) if position in call.positions else call.work()


def setup(operators=ALTERNATING, takes=("SIN",), model=None, x=X, **options):
    mock, cpu = MockDevice(takes), MockDevice(name="cpu", transfer=0)
    compiled = (model or sketch([("x", (4,))], operators)).compile([mock, cpu], **options)
    execution = compiled.execution()
    execution.set_input(0, x)
    return mock, cpu, compiled, execution


def kinds(execution):
    return [(fallback.kind, fallback.device, fallback.step) for fallback in execution.fallbacks]


@pytest.mark.parametrize("step", [0, 2, 4])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_step_runs_again_on_the_cpu_and_the_plan_resumes(fault, step, caplog):
    mock, _, _, execution = setup()
    mock.fault = at(step, fault)
    execution.compute()
    np.testing.assert_allclose(execution.output(0), EXPECTED, rtol=1e-6)
    assert kinds(execution) == [("partial", "mock", step)]
    assert mock.launches == 3
    assert [s.device for s in execution.timing.steps].count("mock") == 2
    assert f"step {step} runs again on the CPU" in caplog.text

    mock.fault = None
    execution.compute()
    assert execution.fallbacks == []
    assert [s.device for s in execution.timing.steps].count("mock") == 3


@pytest.mark.parametrize("step", range(5))
@pytest.mark.parametrize("fault", [device_error, foreign_error, bad_status, half_written])
def test_without_fallback_a_failure_is_an_error(fault, step):
    mock, cpu, _, execution = setup(fallback=False)
    mock.fault = cpu.fault = at(step, fault)
    is_ours = step % 2 and fault is not device_error
    kind = ranvier.InternalError if is_ours else ranvier.DeviceError
    with pytest.raises(kind, match="cpu" if step % 2 else "mock") as caught:
        execution.compute()
    dead = fault is device_error
    assert caught.value.code == (ResultCode.DEAD_OBJECT if dead else ResultCode.OP_FAILED)
    with pytest.raises(ranvier.StateError):
        execution.output_shape(0)


@pytest.mark.parametrize("fault", [wrong_shape, wrong_type, wrong_count, written_elsewhere])
def test_without_fallback_a_malformed_answer_is_an_error(fault):
    mock, _, _, execution = setup(fallback=False)
    mock.fault = fault
    with pytest.raises(ranvier.DeviceError, match=r"the device (gave|did not)"):
        execution.compute()


@pytest.mark.parametrize("step", [0, 2, 4])
def test_if_the_partial_fallback_fails_the_whole_model_runs_again(step):
    mock, cpu, _, execution = setup()
    mock.fault = at(step, half_written)
    cpu.fault = lambda call: half_written(call) if call.positions == {step} else call.work()
    execution.compute()
    np.testing.assert_allclose(execution.output(0), EXPECTED, rtol=1e-6)
    assert kinds(execution) == [("partial", "mock", step), ("full", "cpu", step)]


def test_a_fault_of_the_cpus_compiler_is_not_hidden_behind_the_reference():
    cpu = MockDevice(name="cpu")
    cpu.prepare_fault = foreign_error
    with pytest.raises(ranvier.InternalError, match="the driver is gone") as caught:
        sketch([("x", (4,))], ALTERNATING).compile([cpu])
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.parametrize("step", [1, 3])
def test_a_failed_cpu_step_runs_the_whole_model_again(step):
    _, cpu, _, execution = setup()
    cpu.fault = lambda call: half_written(call) if call.positions == {step} else call.work()
    execution.compute()
    np.testing.assert_allclose(execution.output(0), EXPECTED, rtol=1e-6)
    assert kinds(execution) == [("full", "cpu", step)]
    assert [s.device for s in execution.timing.steps] == ["cpu"]


def test_the_full_fallback_is_final():
    mock, cpu, _, execution = setup()
    mock.fault = cpu.fault = bad_status
    with pytest.raises(ranvier.InternalError, match="cpu"):
        execution.compute()
    assert [kind for kind, _, _ in kinds(execution)] == ["partial", "full"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_simple_plan_falls_back_whole(fault):
    mock, _, _, execution = setup(takes=None)
    mock.fault = fault
    execution.compute()
    np.testing.assert_allclose(execution.output(0), EXPECTED, rtol=1e-6)
    assert kinds(execution) == [("full", "mock", 0)]


def test_a_failed_simple_plan_on_the_cpu_is_an_error():
    _, cpu, _, execution = setup(takes=())
    cpu.fault = bad_status
    with pytest.raises(ranvier.InternalError, match="status 7"):
        execution.compute()
    assert cpu.launches == 1


def test_a_step_that_cannot_be_set_up_falls_back():
    mock, _, compiled, execution = setup()
    internals.plan(compiled).steps[2].executable.workspace = foreign_error
    execution.compute()
    np.testing.assert_allclose(execution.output(0), EXPECTED, rtol=1e-6)
    assert (kinds(execution), mock.launches) == ([("partial", "mock", 2)], 2)


@pytest.mark.parametrize("takes", [("SIN",), None])
def test_the_code_for_a_fallback_is_compiled_once(takes):
    mock, cpu, compiled, execution = setup(takes=takes)
    planned = len(cpu.prepared)
    for failing in (True, True, False, True):
        mock.fault = at(2, bad_status) if failing else None
        execution.compute()
    np.testing.assert_allclose(compiled.run(X)[0], EXPECTED, rtol=1e-6)
    assert len(cpu.prepared) == planned + 1


def test_the_model_is_lowered_once_more_however_many_steps_fail():
    model = sketch([("x", (4,))], ALTERNATING)
    mock, _, _, execution = setup(model=model)
    mock.fault = bad_status
    execution.compute()
    assert (len(execution.fallbacks), internals.source(model).lowerings) == (3, 2)


@pytest.mark.parametrize("takes", [("SIN",), None])
def test_a_model_that_no_longer_lowers_cannot_fall_back_and_says_so(takes):
    model = sketch([("x", (4,))], ALTERNATING)
    mock, _, _, execution = setup(takes=takes, model=model)
    mock.fault, internals.source(model).lower = bad_status, foreign_error
    with pytest.raises(ranvier.InternalError, match="the driver is gone"):
        execution.compute()


@pytest.mark.parametrize("takes", [("SIN",), None])
def test_a_device_that_keeps_failing_is_left_out(takes, caplog):
    mock, cpu, compiled, execution = setup(takes=takes)
    mock.fault = at(0, device_error)
    for _ in range(3):
        execution.compute()
    assert "left out from now on" in caplog.text
    launches = mock.launches
    execution.compute()
    np.testing.assert_allclose(execution.output(0), EXPECTED, rtol=1e-6)
    np.testing.assert_allclose(compiled.run(X)[0], EXPECTED, rtol=1e-6)
    assert (mock.launches, execution.fallbacks) == (launches, [])
    assert {entry.device for entry in compiled.placement} == {"cpu"}
    assert "the link is down" in compiled.placement[0].refusals["mock"].found
    assert sum(len(graph.nodes) == 5 for graph in cpu.prepared) == 1


def test_a_device_that_recovers_is_kept():
    mock, _, compiled, execution = setup()
    for failing in (True, True, False) * 3:
        mock.fault = at(0, device_error) if failing else None
        execution.compute()
    assert compiled.placement[0].device == "mock"


@pytest.mark.parametrize("fault", [device_error, foreign_error, out_of_resources])
def test_a_device_that_fails_to_prepare_is_planned_around(fault, caplog):
    mock, model = MockDevice(["SIN"]), sketch([("x", (4,))], ALTERNATING)
    mock.prepare_fault = fault
    compiled = model.compile([mock])
    np.testing.assert_allclose(compiled.run(X)[0], EXPECTED, rtol=1e-5)
    assert {entry.device for entry in compiled.placement} == {"cpu"}
    assert compiled.placement[0].refusals["mock"].needs == "to prepare its step"
    assert "planned around" in caplog.text
    with pytest.raises(ranvier.Error, match="mock"):
        model.compile([mock, "cpu"], fallback=False)

    mock.prepare_fault = None
    assert model.compile([mock]).placement[0].device == "mock"


@pytest.mark.parametrize("error", [ranvier.DataError, ranvier.ShapeError])
def test_what_no_device_could_mend_does_not_fall_back(error):
    def fault(call):
        raise error("no")

    mock, cpu, compiled, execution = setup()
    mock.fault = fault
    for _ in range(4):
        with pytest.raises(error):
            execution.compute()
    assert (execution.fallbacks, cpu.launches) == ([], 0)
    assert compiled.placement[0].device == "mock"


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.parametrize("step", range(5))
def test_a_missed_deadline_ends_the_run_at_any_step(step, fallback):
    def stall(call):
        while not call.control.stop:
            time.sleep(0.001)
        raise stopped()

    mock, cpu, _, execution = setup(fallback=fallback)
    mock.fault = cpu.fault = at(step, stall)
    with pytest.raises(ranvier.DeadlineError, match=r"over 0\.02 s") as caught:
        execution.compute(timeout=0.02)
    assert caught.value.code == ResultCode.MISSED_DEADLINE_TRANSIENT
    assert execution.fallbacks == []


@pytest.mark.parametrize("fallback", [True, False])
def test_a_loop_that_times_out_on_a_device_is_not_tried_again(fallback):
    execution = looper().compile([MockDevice()], fallback=fallback).execution(loop_timeout=0.01)
    execution.set_input(0, 1)
    with pytest.raises(ranvier.DeadlineError, match="loop"):
        execution.compute()
    assert execution.fallbacks == []


@pytest.mark.parametrize("fallback", [True, False])
def test_a_short_output_is_reported_with_its_shape(fallback):
    _, _, _, execution = setup([SIN, POSITIVES, SIN], fallback=fallback)
    execution.set_output(0, np.empty(1, np.float32))
    with pytest.raises(ranvier.OutputSizeError) as caught:
        execution.compute()
    assert (caught.value.outputs, execution.fallbacks) == ([((3,), False)], [])


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.parametrize("takes", [("WHERE",), ("SIN",)])
def test_temporaries_of_any_size_cross_steps_with_no_retry(takes, fallback):
    mock, _, _, execution = setup([POSITIVES, SIN, DOUBLE], takes, fallback=fallback)
    for runs, x in enumerate([X, -abs(X), abs(X), X], 1):
        execution.set_input(0, x)
        execution.compute()
        np.testing.assert_allclose(execution.output(0), 2 * np.sin(x[x > 0]), rtol=1e-6)
        assert (mock.launches, execution.fallbacks) == (runs, [])


def lie_about_size(size):
    def fault(call):
        call.work()
        for name in call.sizes:
            call.sizes[name] = size

    return fault


def forget_sizes(call):
    call.work()
    call.sizes.clear()


@pytest.mark.parametrize("takes", ["WHERE", "SIN"])
@pytest.mark.parametrize(
    "fault", [*map(lie_about_size, [1, -1, 2**40, 2.5]), forget_sizes, wrong_shape, bad_status]
)
def test_sizes_from_a_device_must_agree_with_what_is_known(fault, takes):
    mock, _, _, execution = setup([POSITIVES, SIN, DOUBLE], [takes])
    mock.fault = fault
    execution.compute()
    np.testing.assert_allclose(execution.output(0), 2 * np.sin(X[X > 0]), rtol=1e-6)
    assert [kind for kind, _, _ in kinds(execution)] == ["partial"]


def test_a_run_with_dependencies_falls_back_too():
    mock, _, compiled, first = setup()
    mock.fault = at(2, device_error)
    link, second = np.zeros(4, np.float32), compiled.execution()
    first.set_output(0, link)
    second.set_input(0, link)
    second.start(after=[first.start()]).result()
    mock.fault = None
    np.testing.assert_allclose(second.output(0), compiled.run(EXPECTED)[0], rtol=1e-6)
    assert kinds(first) == kinds(second) == [("partial", "mock", 2)]


@pytest.mark.parametrize("takes", [("ADD",), ("SIN",), None])
def test_a_fallback_starts_from_the_state_before_the_run(takes):
    def fail_after_working(call):
        call.work()
        return 1

    model = accumulator(SIN, COS, size=4)
    mock, cpu, _, execution = setup(takes=takes, model=model)
    execution.compute()
    mock.fault = fail_after_working
    cpu.fault = lambda call: call.work() if len(call.positions) == 3 else fail_after_working(call)
    execution.compute()
    assert kinds(execution)[-1][0] == "full"
    np.testing.assert_array_equal(execution.state["total"], 1 + 2 * X)
    np.testing.assert_allclose(execution.output(0), np.cos(np.sin(1 + 2 * X)), rtol=1e-6)
