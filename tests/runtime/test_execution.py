"""The ways to run, and what happens when they are misused."""

import asyncio
import concurrent.futures
import gc
import multiprocessing
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import ranvier
from ranvier import ResultCode, ops
from ranvier.devices.cpu.executable import CpuWorkspace
from ranvier.graph.lazy import cached_property
from ranvier.model import internals
from ranvier.runtime.plans.selection import Plans
from tests.support.executions import X, bound, endless
from tests.support.mock_device import MockDevice
from tests.support.sketches import COS, SIN, accumulator, doubler, floats, looper, sketch


@pytest.fixture(scope="module")
def double():
    return doubler().compile()


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_run_gives_fresh_arrays_and_keeps_nothing_of_the_callers(size):
    compiled, x = doubler((size,)).compile(), np.ones(size, np.float32)
    results = [compiled.run(x * n)[0] for n in range(3)] + compiled.run({"x": x})
    assert [result[-1] for result in results] == [0, 2, 4, 2]
    assert all(result.flags.writeable for result in results)
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_large_calls_take_any_array_after_any_other():
    compiled, x = doubler(("n",)).compile(), np.arange(1 << 16, dtype=np.float32)
    unaligned = np.frombuffer(b" " + x.tobytes(), np.float32, offset=1)
    forms = x, x + 1, x[::-1], x + 2, unaligned, x, x.astype(">f4"), x, x[:9], x, x[1:], x + 3, x
    results = [compiled.run(form)[0] for form in forms]
    for form, result in zip(forms, results, strict=True):
        np.testing.assert_array_equal(result, form * 2)


@pytest.mark.parametrize("size", [8, 1 << 17])
def test_results_sized_by_data_outlive_later_runs_and_failures(size):
    def chosen(tensors):
        (x,) = tensors
        x.compare("<", 9).apply_many(ops.Check("it is too large"))
        return x.gather(x.compare(">", 0).apply(ops.NonZero(x.builder.fresh())), 0)

    compiled = sketch([("x", (size,))], [("CHOOSE", chosen)]).compile()
    inputs = [np.resize(floats(*pattern), size) for pattern in ([1, 0], [2], [0], [0, 3], [4])]
    execution = compiled.execution()

    def compute(x):
        execution.set_input(0, x)
        execution.compute()
        return [execution.output(0)]

    for run in (compiled.run, compute):
        results = [run(x)[0] for x in inputs]
        with pytest.raises(ranvier.DataError, match="too large"):
            run(inputs[1] * 5)
        results += [run(x)[0] for x in inputs]
        for x, result in zip(inputs * 2, results, strict=True):
            np.testing.assert_array_equal(result, x[x > 0])


def test_each_compute_reads_the_bound_array_again(double):
    x = X.copy()
    execution = bound(double, x)
    for n in range(3):
        x[0] = n
        execution.compute()
        assert execution.output(0)[0] == execution.output("y0")[0] == 2 * n


def test_a_mapping_is_read_by_its_keys_every_time():
    compiled = sketch([("a", (1,)), ("b", (1,))], [("SUB", lambda t: t[0] - t[1])]).compile()
    a, b = floats(5), floats(3)
    for given in 2 * [{"a": a, "b": b}, {"b": b, "a": a}, {1: b, "a": a}]:
        assert compiled.run(given)[0] == 2
    for given in ({"a": a}, {"a": a, "c": b}, {"a": a, "b": b, "c": b}):
        with pytest.raises(ranvier.InputError):
            compiled.run(given)


def test_a_stream_of_like_inputs_may_be_broken_by_an_unlike_one(double):
    execution = double.execution()
    for x in (X, X + 1, X + 2, X[::-1], X[:2], X[:2] + 1, X + 3):
        execution.set_input(0, x)
        execution.compute()
        np.testing.assert_array_equal(execution.output(0), 2 * x)
    with pytest.raises(ranvier.InputError, match="must be float32"):
        execution.set_input(0, X.astype(np.int32))


def test_an_input_that_keeps_being_replaced_is_not_bound_each_time():
    mock = MockDevice()
    execution = doubler().compile([mock]).execution()
    for n in range(10):
        execution.set_input(0, X * n)
        execution.compute()
        np.testing.assert_array_equal(execution.output(0), 2 * n * X)
    assert mock.binds == 2


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_an_output_may_be_fed_back_as_the_input(size):
    reverse = sketch([("x", (size,))], [("REVERSE", lambda t: t[0].flip(0) + 1)])
    x = np.arange(size, dtype=np.float32)
    execution = bound(reverse.compile(), x)
    for _ in range(4):
        execution.compute()
        execution.set_input(0, execution.output(0))
    np.testing.assert_array_equal(execution.output(0), x + 4)


@pytest.mark.parametrize("model", [doubler((3,)), accumulator()], ids=["plain", "stateful"])
def test_a_reused_execution_allocates_nothing_per_run(model):
    execution = bound(model.compile(), floats(1, 2, 3))
    for _ in range(3):
        execution.compute()
    output = execution.output(0)
    tracemalloc.start()
    try:
        for _ in range(1000):
            execution.compute()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1000
    assert execution.output(0) is output


def test_a_burst_streams_through_one_execution():
    execution = accumulator().compile().execution()
    items = [floats(1, 1, 1), (floats(2, 2, 2),), {"x": floats(3, 3, 3)}]
    assert [total[0] for (total,) in list(execution.burst(items))] == [2, 4, 7]


def test_threads_share_one_compiled_model():
    compiled = doubler((2,)).compile()

    def work(n):
        x = np.full(n % 7 + 1, n, np.float32)
        execution = bound(compiled, x)
        execution.compute()
        return (compiled.run(x)[0] == 2 * n).all() and (execution.output(0) == 2 * n).all()

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(600)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_compiled_model_works_after_a_fork():
    compiled, x = doubler((1 << 16,)).compile(threads=2), np.ones(1 << 16, np.float32)
    execution = bound(compiled, x)
    execution.start().result()

    def child():
        x[:] = 3
        assert execution.start().result().output(0)[-1] == compiled.run(x)[0][-1] == 6

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_compile_though_another_thread_was_compiling_at_the_fork():
    entered, forked = threading.Event(), threading.Event()

    class Pause:
        @cached_property
        def once(self):
            if threading.current_thread().name == "compiling":
                entered.set()
                forked.wait()
            return 2

    compiled = sketch([("x", (4,))], [("MUL", lambda t: t[0] * Pause().once)]).compile()
    thread = threading.Thread(target=compiled.run, args=[floats(1, 2)], name="compiling")
    thread.start()
    assert entered.wait(30)
    process = multiprocessing.get_context("fork").Process(target=compiled.run, args=[floats(1)])
    process.start()
    forked.set()
    thread.join()
    process.join(30)
    status = process.exitcode
    process.kill()
    assert status == 0


def test_generated_code_runs_without_the_gil(double):
    spinning = endless()
    future = spinning.start()
    for _ in range(100):
        assert double.run(X)[0][0] == 2
    assert not future.done()
    spinning.cancel()
    assert isinstance(future.exception(), ranvier.DeadlineError)


def test_a_future_gives_the_completed_execution_to_callbacks_and_to_asyncio(double):
    execution, seen = bound(double), Future()
    execution.start().add_done_callback(lambda done: seen.set_result(done.result().output(0)[1]))
    assert seen.result() == 4

    async def main():
        return await execution.start(), await asyncio.wrap_future(execution.start())

    assert asyncio.run(main()) == (execution, execution)


def test_a_run_waits_for_its_dependencies(double):
    gate, link = Future(), np.zeros(4, np.float32)
    first, second = bound(double), bound(double, link)
    first.set_output(0, link)
    future = second.start(after=[first.start(after=[gate])])
    assert not future.done() and not link.any()
    gate.set_result(None)
    np.testing.assert_array_equal(future.result().output(0), 4 * X)


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_a_run_fails_with_a_dependency_however_long_the_chain(double, how):
    gate, never = Future(), Future()
    executions = [bound(double) for _ in range(400)]
    futures = [gate]
    for execution in executions:
        futures.append(execution.start(after=[never, futures[-1]]))
    gate.set_exception(KeyError()) if how == "fails" else gate.cancel()
    with pytest.raises(ranvier.Error, match="waited for failed"):
        futures[-1].result()
    assert isinstance(futures[1].exception().__cause__, KeyError) == (how == "fails")
    with pytest.raises(ranvier.StateError):
        executions[0].output(0)
    assert executions[0].start().result().output(0)[0] == 2


def test_a_waiting_run_can_be_cancelled(double):
    execution, gate = bound(double), Future()
    future = execution.start(after=[gate])
    execution.cancel()
    gate.set_result(None)
    assert future.cancelled() and concurrent.futures.wait([future]).done == {future}
    execution.compute()
    assert execution.output(0)[0] == 2


def test_misuse_while_running_is_a_clear_error(double):
    execution, gate = bound(double), Future()
    execution.compute()
    future = execution.start(after=[gate])
    for misuse in [
        lambda: execution.set_input(0, X),
        lambda: execution.set_output(0, X.copy()),
        lambda: execution.output(0),
        lambda: execution.output_shape(0),
        lambda: execution.timing,
        execution.compute,
        execution.start,
        execution.reset_state,
    ]:
        with pytest.raises(ranvier.StateError, match="while the execution is running") as caught:
            misuse()
        assert caught.value.code == ResultCode.BAD_STATE
    gate.set_result(None)
    assert future.result().output(0)[0] == 2


def test_misuse_before_and_after_is_a_clear_error(double):
    with double.execution() as execution:
        for begin in (execution.compute, execution.start):
            with pytest.raises(ranvier.InputError, match="nothing was given for 'x'"):
                begin()
        execution.set_input(0, X)
        with pytest.raises(ranvier.StateError, match="no run has completed"):
            execution.output(0)
        with pytest.raises(ranvier.InputError, match="cannot wait for"):
            execution.start(after=[execution])
        with pytest.raises(ranvier.InputError, match="timeout"):
            execution.compute(timeout="soon")
        execution.compute()
    for misuse in (execution.compute, execution.start, lambda: execution.output(0)):
        with pytest.raises(ranvier.StateError, match="closed"):
            misuse()


def test_timing_has_each_step():
    mock = MockDevice(["SIN"], transfer=0)
    execution = bound(sketch([("x", (4,))], [SIN, COS]).compile([mock]))
    execution.compute()
    hardware, driver, (first, second) = execution.timing
    assert (first.device, first.hardware, second.device) == ("mock", 1e-9, "cpu")
    assert 0 < hardware < driver == first.driver + second.driver


def test_timing_follows_the_latest_run():
    limit = np.array(2, np.int32)
    execution = bound(looper().compile(), limit)
    execution.compute()
    before = execution.timing
    execution.compute()
    assert execution.timing != before and execution.timing.hardware == execution.timing.driver


def test_dropping_a_compiled_model_frees_its_plan_at_once():
    compiled = accumulator().compile()
    execution = bound(compiled, floats(1, 2, 3))
    execution.compute()
    compiled.run(floats(1, 2, 3))
    plan = weakref.ref(internals.plan(compiled))
    gc.disable()
    try:
        del compiled, execution
        assert plan() is None
    finally:
        gc.enable()


def test_profiles_speak_of_the_models_operators():
    compiled = sketch([("x", (4,))], [SIN, COS]).compile(["reference"])
    execution = bound(internals.profiled(compiled))
    execution.compute()
    execution.compute()
    found = [
        (device, s.origins[0].operator, s.executions, s.bytes_moved)
        for device, s in internals.samples(execution)
    ]
    assert found == [("reference", "SIN", 2, 32), ("reference", "COS", 2, 32)]


@pytest.mark.parametrize("size", [4, 1 << 16])
@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[::-1][::-1], np.from_dlpack])
def test_a_retry_reads_the_fed_back_output_as_it_was(size, view):
    mock = MockDevice()
    model = sketch([("x", (size,))], [("ADD", lambda t: t[0] + 1)])
    execution = bound(model.compile([mock], fallback=False), np.zeros(size, np.float32))
    for done in range(1, 5):
        execution.compute()
        assert execution.output(0)[-1] == done
        execution.set_input(0, view(execution.output(0)))
        mock.fault = lambda call: call.work() or 1
        with pytest.raises(ranvier.DeviceError):
            execution.compute()
        mock.fault = None


def test_an_input_reshaped_in_place_has_its_new_shape():
    total = sketch([("x", ("n", "m"))], [("SUM", lambda t: t[0].reduce("add", [1], keep=False))])
    x = np.arange(6, dtype=np.float32).reshape(2, 3).copy()
    execution = bound(total.compile(), x)
    execution.compute()
    x.resize((3, 2), refcheck=False)
    execution.set_input(0, x)
    execution.compute()
    assert execution.output(0).tolist() == [1, 5, 9]


def test_large_inputs_are_neither_copied_nor_bound_again(monkeypatch):
    compiled, binds = doubler((1 << 16,)).compile(), []
    execution, bind = compiled.execution(), CpuWorkspace.bind
    monkeypatch.setattr(CpuWorkspace, "bind", lambda *args: binds.append(1) or bind(*args))
    for n in range(4):
        x = np.full(1 << 16, n, np.float32)
        execution.set_input(0, x)
        execution.compute()
        assert compiled.run(x)[0][-1] == execution.output(0)[-1] == 2 * n
    assert len(binds) == 2


def test_compiling_changes_no_setting_of_the_process():
    def settings():
        return gc.get_threshold(), gc.isenabled(), sys.getswitchinterval()

    seen = []
    sketch([("x", (4,))], [("SIN", lambda t: seen.append(settings()) or t[0] + 1)]).compile()
    assert seen == [settings()]


@pytest.mark.parametrize("first", [1, 1 << 15])
def test_a_run_at_shapes_that_have_been_seen_chooses_no_plan(first, monkeypatch):
    compiled = doubler(("n",)).compile()
    inputs = [np.arange(first + n, dtype=np.float32) for n in range(100)]
    results = [compiled.run(x)[0] for x in inputs]
    monkeypatch.setattr(Plans, "choose", lambda *args: pytest.fail("it chose a plan"))
    results += [compiled.run(x)[0] for x in inputs]
    results += [compiled.run({"x": x.tolist()})[0] for x in inputs[:2]]
    for x, result in zip(inputs * 2 + inputs[:2], results, strict=True):
        np.testing.assert_array_equal(result, 2 * x)


@pytest.mark.parametrize("first", [1, 1 << 15])
def test_a_run_at_earlier_shapes_may_fail(first):
    def checked(tensors):
        tensors[0].compare("<", 9).apply_many(ops.Check("it is too large"))
        return tensors[0] + 1

    compiled = sketch([("x", ("n",))], [("CHECK", checked)]).compile()
    inputs = [np.ones(first + n, np.float32) for n in range(3)]
    for x in inputs * 2:
        assert (compiled.run(x)[0] == 2).all()
    for x in inputs:
        with pytest.raises(ranvier.DataError, match="too large"):
            compiled.run(9 * x)
    for x in inputs:
        assert (compiled.run(3 * x)[0] == 4).all()


def test_a_run_keeps_none_of_many_arrays():
    compiled = sketch([(f"x{n}", (1000,)) for n in range(40)], [("ADD", sum)]).compile()
    for _ in range(2):
        inputs = [np.ones(1000, np.float32) for _ in range(40)]
        assert compiled.run(*inputs)[0][0] == 40
        alive = weakref.ref(inputs[0])
        del inputs
        assert alive() is None
