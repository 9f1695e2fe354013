"""The thread pool's code: one function that shares a kernel out, and one that workers run.

Each worker has a mailbox. The caller opens them all, does the first share, and then takes back
any share that its worker has not started. So a slow or missing worker never holds a run up, and
while workers keep pace each gets the same part of every layer and finds it in its own cache.

Cores differ in speed, by design or because a neighbour is busy. So each share is timed, and later
ones are sized by how fast their workers have lately been.

A thread that waits spins only for microseconds. Then it offers its processor to any other thread
between looks, which costs nothing where there is none, and a worker soon goes to sleep. Workers are
native threads that start when a run first has a share for them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.system import Clock, adopt_float_mode, ask, save_float_mode
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i32, u8
from ranvier.native.frame import MAILBOX_WORDS, Mail, MailboxWord, PoolWord
from ranvier.native.systems.conventions import Service

# A few microseconds.
_SPINS_PER_YIELD = 128
# Enough to bridge layers, and calls from a Python loop.
_AWAKE_NANOSECONDS = 200_000
# A thread is worth waking for a share that takes this long.
_LEAST_SHARE_PICOSECONDS = 4_000_000
_PAR = 1024
_MOST_SPEED_RATIO = 4
# A shorter share says more about caches than about its core.
_LEAST_TIMED_NANOSECONDS = 15_000
# Each timing moves the estimate by one part in this many.
_INERTIA = 8
# Without a timing it fades, so that a worker once found slow gets another chance.
_FORGETTING = 64


@dataclass(frozen=True)
class ShareOut(Family):
    """`share_out(pool, kernel, arguments, work, granule, threads, picoseconds)`."""

    integers = 6

    def emit(self, body: Body) -> None:
        _share_out(body.k)


@dataclass(frozen=True)
class Worker(Family):
    """`worker(mailbox)`, which returns only if it is dismissed."""

    def emit(self, body: Body) -> None:
        _work(body.k)


SHARE_OUT, WORKER = ShareOut(), Worker()


def may_be_shared(work: Dim, granule: int, picoseconds: Dim) -> bool:
    is_long = dims.range_of(picoseconds)[1] >= 2 * _LEAST_SHARE_PICOSECONDS
    return is_long and dims.range_of(work)[1] > granule


def _share_out(k: Kernel) -> None:
    pool, (kernel, arguments, work, granule, threads, picoseconds) = k.words, k.integers
    granules = (work + granule - 1) / granule
    shares = (picoseconds / _LEAST_SHARE_PICOSECONDS).minimum(threads).minimum(granules)

    def run_alone_if(condition: Vec) -> None:
        with k.when(condition):
            k.call(k.pointer(kernel), arguments, 0, work, 0)
            k.leave(0)

    run_alone_if(shares <= 1)
    # Another execution has the workers, and with them the processors.
    run_alone_if(~(pool + PoolWord.BUSY).of(i32).replace(0, 1))
    (pool + PoolWord.KERNEL).store(kernel)
    (pool + PoolWord.ARGUMENTS).store(arguments)
    save_float_mode(pool + PoolWord.FLOAT_MODE)
    _start_workers(k, shares - 1)
    workers = partial(k.loop, 1, k.symbol(shares))
    total = k.variable(k.index(_PAR))
    with workers() as share:
        total.value = total.value + _speed(k, share)

    def boundary(speed: Vec) -> Vec:
        return ((granules * speed + (total.value >> 1)) / total.value * granule).minimum(work)

    dealt = k.variable(k.index(_PAR))
    own = boundary(dealt.value)
    with workers() as share:
        _field(k, share, MailboxWord.BEGIN).store(boundary(dealt.value))
        dealt.value = dealt.value + _speed(k, share)
        _field(k, share, MailboxWord.END).store(boundary(dealt.value))
        _field(k, share, MailboxWord.NANOSECONDS).store(0)
        with k.when(_mail(k, share).exchange(Mail.OPEN).compare("==", Mail.ASLEEP)):
            ask(pool, Service.WAKE, place=_mail(k, share))
    nanoseconds = _run(k, k.index(0), own, 0)
    with workers() as share:
        mail = _mail(k, share)
        is_open = mail.load_atomic().compare("==", Mail.OPEN)
        with k.when(is_open), k.when(mail.replace(Mail.OPEN, Mail.IDLE)):
            _run(k, *_range(k, share), share)
    with workers() as share:
        _wait_for(k, share)
        _learn_speed(k, share, granule, own, nanoseconds)
    (pool + PoolWord.BUSY).of(i32).exchange(0)


def _start_workers(k: Kernel, wanted: Vec) -> None:
    """One that fails to start is like one that is always late."""
    pool, started = k.words, k.words + PoolWord.STARTED_WORKERS
    with k.loop(k.symbol(started.load() + 1), k.symbol(wanted + 1)) as share:
        _field(k, share, MailboxWord.SHARE).store(k.index(share))
        started.store(k.index(share))
        function, handle = (pool + PoolWord.WORKER).load(), _field(k, share, MailboxWord.THREAD)
        ask(pool, Service.START_THREAD, handle=handle, function=function, argument=_mail(k, share))


def _wait_for(k: Kernel, share: Dim) -> None:
    spins = k.variable(k.index(0))
    with k.forever() as leave_if:
        leave_if(_mail(k, share).load_atomic().compare("!=", Mail.RUNNING))
        k.target.pause(k)
        spins.value = spins.value + 1
        with k.when(spins.value > _SPINS_PER_YIELD):
            ask(k.words, Service.YIELD)
            spins.value = 0


def _learn_speed(k: Kernel, share: Dim, granule: Vec, own: Vec, own_nanoseconds: Vec) -> None:
    (begin, end), nanoseconds = _range(k, share), _field(k, share, MailboxWord.NANOSECONDS).load()

    def rate(work: Vec, time: Vec) -> Vec:
        return ((work + granule - 1) / granule).cast(f32) / time.cast(f32)

    lead = _field(k, share, MailboxWord.LEAD)
    is_timed = (nanoseconds.minimum(own_nanoseconds) > _LEAST_TIMED_NANOSECONDS) & (own > 0)
    with k.when(is_timed):
        ratio = rate(end - begin, nanoseconds) / rate(own, own_nanoseconds)
        seen = (ratio.clamp(1 / _MOST_SPEED_RATIO, _MOST_SPEED_RATIO) * _PAR).cast(k.word)
        lead.store(lead.load() + (seen - _speed(k, share)) / _INERTIA)
    with k.when(~is_timed):
        lead.store(lead.load() - lead.load() / _FORGETTING)


def _work(k: Kernel) -> None:
    share = k.symbol((k.words + MailboxWord.SHARE).load())
    pool = k.words = (k.words + -share * MAILBOX_WORDS).of(u8).of(k.word)
    mailbox, clock = _mail(k, share), Clock(pool + Service.CLOCK)
    asleep = k.stack(i32, 1)
    asleep.store(Mail.ASLEEP)
    # The time is zero until the worker has begun to yield.
    spins, idle_since = k.variable(k.index(0)), k.variable(k.index(0))
    with k.forever():
        with k.when(mailbox.load_atomic().compare("==", Mail.OPEN)):
            spins.value = idle_since.value = 0
            with k.when(mailbox.replace(Mail.OPEN, Mail.RUNNING)):
                adopt_float_mode(pool + PoolWord.FLOAT_MODE)
                _field(k, share, MailboxWord.NANOSECONDS).store(_run(k, *_range(k, share), share))
                mailbox.exchange(Mail.IDLE)
        k.target.pause(k)
        spins.value = spins.value + 1
        with k.when(spins.value > _SPINS_PER_YIELD):
            with k.when(mailbox.load_atomic().compare("==", Mail.DISMISSED)):
                k.leave(0)
            now = clock.nanoseconds()
            spins.value, idle_since.value = 0, (idle_since.value > 0).select(idle_since.value, now)
            is_tired = now - idle_since.value > _AWAKE_NANOSECONDS
            with k.when(~is_tired):
                ask(pool, Service.YIELD)
            with k.when(is_tired):
                mailbox.replace(Mail.IDLE, Mail.ASLEEP)
                ask(pool, Service.WAIT, place=mailbox, value=Mail.ASLEEP, expected=asleep)
                idle_since.value = 0


def _run(k: Kernel, begin: Vec, end: Vec, share: Dim) -> Vec:
    """Gives the nanoseconds that it took."""
    clock = Clock(k.words + Service.CLOCK)
    started = clock.nanoseconds()
    with k.when(begin < end):
        kernel = (k.words + PoolWord.KERNEL).load_pointer(u8)
        k.call(kernel, (k.words + PoolWord.ARGUMENTS).load(), begin, end, share)
    return clock.nanoseconds() - started


def _mail(k: Kernel, share: Dim) -> Ptr:
    return (k.words + share * MAILBOX_WORDS).of(i32)


def _field(k: Kernel, share: Dim, field: MailboxWord) -> Ptr:
    return k.words + (share * MAILBOX_WORDS + field)


def _range(k: Kernel, share: Dim) -> tuple[Vec, Vec]:
    return _field(k, share, MailboxWord.BEGIN).load(), _field(k, share, MailboxWord.END).load()


def _speed(k: Kernel, share: Dim) -> Vec:
    return _field(k, share, MailboxWord.LEAD).load() + _PAR
