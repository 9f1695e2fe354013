"""Ending a run early: deadlines, loop timeouts, cancelling and signals."""

import asyncio
import signal
import threading

import numpy as np
import pytest

import ranvier
from ranvier import ResultCode
from ranvier.graph.source import Conventions
from ranvier.model import internals
from tests.support.executions import X, bound, endless
from tests.support.mock_device import MockDevice
from tests.support.sketches import SIN, doubler, looper, sketch

both_hosts = pytest.mark.parametrize("device", ["cpu", "reference"])


@pytest.fixture(scope="module")
def double():
    return doubler().compile()


@pytest.fixture
def handle():
    """Sets a signal's handler until the test ends."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in before.items():
        signal.signal(number, handler)


@both_hosts
def test_a_deadline_stops_a_loop_and_the_next_run_is_unharmed(device):
    execution = endless(device)
    with pytest.raises(ranvier.DeadlineError, match="took over") as caught:
        execution.compute(timeout=0.02)
    assert caught.value.code == ResultCode.MISSED_DEADLINE_TRANSIENT
    with pytest.raises(ranvier.DeadlineError, match="took over"):
        execution.start(timeout=0.01).result()
    execution.set_input(0, 6)
    execution.compute(timeout=60)
    execution.cancel()
    execution.compute()
    assert execution.output(0) == 6


def test_a_deadline_that_has_passed_is_persistent(double):
    with pytest.raises(ranvier.DeadlineError) as caught:
        bound(double).compute(timeout=0)
    assert caught.value.code == ResultCode.MISSED_DEADLINE_PERSISTENT


@both_hosts
def test_a_loop_times_out(device):
    compiled = looper().compile([device])
    with pytest.raises(ranvier.DeadlineError, match="loop ran for more"):
        bound(compiled, 1, loop_timeout=0.02).compute()
    with pytest.raises(ranvier.DeadlineError, match="loop ran for more"):
        bound(compiled, 1, loop_timeout=1e-12).compute()
    with pytest.raises(ranvier.InputError, match="loop_timeout"):
        compiled.execution(loop_timeout=-1)


@both_hosts
def test_a_loop_has_no_timeout_unless_its_format_promises_one(device):
    model = looper()
    with pytest.raises(ranvier.DeadlineError, match="took over"):
        bound(model.compile([device]), 1).compute(timeout=0.05)
    assert model.compile([device]).execution()._control.loop_timeout_ns == 0
    internals.source(model).conventions = Conventions(loop_timeout=0.02)
    compiled = model.compile([device])
    assert compiled.run(np.array(4, np.int32))[0] == 4
    with pytest.raises(ranvier.DeadlineError, match="loop ran for more"):
        compiled.run(np.array(1, np.int32))


@both_hosts
@pytest.mark.parametrize("way", ["cancel", "interrupt"])
def test_a_reused_run_can_be_stopped(device, way, handle):
    limit = np.array(2, np.int32)
    execution = bound(looper().compile([device]), limit, loop_timeout=30)
    execution.compute()
    limit[...] = 1
    if way == "cancel":
        threading.Timer(0.1, execution.cancel).start()
        expected = pytest.raises(ranvier.DeadlineError, match="cancelled")
    else:
        # A process started in the background ignores SIGINT.
        handle(signal.SIGINT, signal.default_int_handler)
        main = threading.main_thread().ident
        threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGINT]).start()
        expected = pytest.raises(KeyboardInterrupt)
    with expected:
        execution.compute()
    with pytest.raises(ranvier.StateError):
        execution.output(0)
    limit[...] = 4
    execution.compute()
    assert execution.output(0) == 4


def test_asyncio_can_stop_a_run():
    execution = endless()
    future = execution.start()

    async def main():
        await asyncio.wait_for(future, 0.02)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert isinstance(future.exception(), ranvier.DeadlineError)


def test_leaving_a_block_by_an_exception_stops_its_run():
    with pytest.raises(KeyError), endless() as execution:
        future = execution.start()
        raise KeyError
    assert isinstance(future.exception(), ranvier.DeadlineError)


def test_ctrl_c_never_leaves_part_of_the_state_a_step_ahead(handle):
    count = 12
    operators = [("ADD", lambda t, i=i: t[0] + t[1 + i]) for i in range(count)]
    state = [(f"s{i}", np.zeros(4, np.float32)) for i in range(count)]
    model = sketch([("x", (4,))], operators, state=state, carried=range(-count, 0))
    execution = bound(model.compile(threads=1), np.ones(4, np.float32))
    execution.compute()
    handle(signal.SIGALRM, signal.default_int_handler)
    for delay in np.random.default_rng(0).uniform(1e-4, 5e-4, 300):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                execution.compute()
        assert len({value[0] for value in execution.state.values()}) == 1


@pytest.mark.parametrize("kind", [TimeoutError, KeyError])
@pytest.mark.parametrize("moment", ["lowering", "assess", "prepare", "launch", "generated code"])
def test_an_exception_from_a_signals_handler_reaches_the_caller(handle, moment, kind):
    mine = kind("the caller's own")

    def handler(*_):
        raise mine

    def strike(*_):
        signal.raise_signal(signal.SIGALRM)

    handle(signal.SIGALRM, handler)
    mock = MockDevice()
    mock.assess = strike if moment == "assess" else mock.assess
    mock.prepare_fault = strike if moment == "prepare" else None
    mock.fault = strike if moment == "launch" else None
    with pytest.raises(kind) as caught:
        if moment == "generated code":
            execution = endless()
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            execution.compute()
        operator = ("STRIKE", strike) if moment == "lowering" else SIN
        sketch([("x", (4,))], [operator]).compile([mock]).run(X)
    assert caught.value is mine


@pytest.mark.parametrize("devices", [["cpu"], [MockDevice()]], ids=["cpu", "plug-in"])
def test_timeouts_do_not_each_start_a_thread(devices, monkeypatch):
    execution, started, start = bound(doubler().compile(devices)), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(1) or start(self))
    for _ in range(20):
        execution.compute(timeout=5)
    assert len(started) <= (devices != ["cpu"])


def test_the_next_request_is_taken_after_asyncio_gives_up():
    execution = endless()

    async def main():
        for _ in range(5):
            execution.set_input(0, 1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(execution.start(), 0.01)
            execution.set_input(0, 4)
            assert (await execution.start()).output(0) == 4

    asyncio.run(main())
