"""The thread pool's code: one function that shares a kernel out, and one that workers run.

Each worker has a mailbox. The caller opens them all, does the first share, and then takes back
any share that its worker has not started. So a slow or missing worker never holds a run up, and
while workers keep pace each gets the same part of every layer and finds it in its own cache.
"""

from __future__ import annotations

from enum import IntEnum

from ranvier.codegen.kernel import Kernel
from ranvier.codegen.target import Target
from ranvier.codegen.values import Ptr
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32, u8
from ranvier.native.frame import MAILBOX_WORDS, Word

SHARE_OUT, WORKER = "ranvier_share_out", "ranvier_worker"
# About a fifth of a millisecond: enough to bridge layers, and calls from a Python loop.
_SPINS = 8000
_FUTEX = {"x86_64": 202, "aarch64": 98}
_WAIT, _WAKE = 128, 129


class _Mail(IntEnum):
    IDLE = 0
    OPEN = 1
    RUNNING = 2
    ASLEEP = 3


def generate_pool(target: Target) -> list[str]:
    return [_share_out(target), _worker(target)]


def _share_out(target: Target) -> str:
    """`share_out(pool, kernel, arguments, work, granule, shares)`."""
    k = Kernel(target, SHARE_OUT, integers=5)
    pool, (kernel, arguments, work, _, shares) = k.words, k.integers
    # Another execution has the workers, and with them the processors.
    with k.when(~(pool + Word.BUSY).of(i32).replace(0, 1)):
        k.call(k.pointer(kernel), arguments, 0, work, 0)
        k.leave(0)
    for word, value in enumerate(k.integers, Word.KERNEL):
        (pool + word).store(value)
    with k.loop(1, k.symbol(shares)) as share:
        mailbox = _mailbox(k, share)
        with k.when(mailbox.exchange(_Mail.OPEN).compare("==", _Mail.ASLEEP)):
            _futex(k, mailbox, _WAKE, 1)
    _run(k, 0)
    with k.loop(1, k.symbol(shares)) as share:
        mailbox = _mailbox(k, share)
        with (
            k.when(mailbox.load_atomic().compare("==", _Mail.OPEN)),
            k.when(mailbox.replace(_Mail.OPEN, _Mail.IDLE)),
        ):
            _run(k, share)
    with k.loop(1, k.symbol(shares)) as share:
        spins = k.variable(k.index(0))
        with k.forever() as leave_if:
            leave_if(_mailbox(k, share).load_atomic().compare("!=", _Mail.RUNNING))
            target.pause(k)
            spins.value = spins.value + 1
            with k.when(spins.value > _SPINS):
                k.call((pool + Word.YIELD).load_pointer(u8))
    (pool + Word.BUSY).of(i32).exchange(0)
    return str(k.finish())


def _worker(target: Target) -> str:
    """`worker(pool, share)`, which never returns."""
    k = Kernel(target, WORKER, integers=1)
    share = k.symbol(k.integers[0])
    mailbox, spins = _mailbox(k, share), k.variable(k.index(0))
    with k.forever():
        with k.when(mailbox.load_atomic().compare("==", _Mail.OPEN)):
            spins.value = 0
            with k.when(mailbox.replace(_Mail.OPEN, _Mail.RUNNING)):
                _run(k, share)
                mailbox.exchange(_Mail.IDLE)
        target.pause(k)
        spins.value = spins.value + 1
        with k.when(spins.value > _SPINS):
            mailbox.replace(_Mail.IDLE, _Mail.ASLEEP)
            _futex(k, mailbox, _WAIT, _Mail.ASLEEP)
            spins.value = 0
    return str(k.finish())


def _run(k: Kernel, share: Dim) -> None:
    work, granule, shares = (
        k.symbol((k.words + w).load(), 1) for w in (Word.WORK, Word.GRANULE, Word.SHARES)
    )
    granules = dims.ceil_divide(work, granule)
    begin, end = (dims.minimum(granules * n // shares * granule, work) for n in (share, share + 1))
    with k.when(begin < end):
        kernel = (k.words + Word.KERNEL).load_pointer(u8)
        k.call(kernel, (k.words + Word.ARGUMENTS).load(), begin, end, share)


def _mailbox(k: Kernel, share: Dim) -> Ptr:
    return (k.words + share * MAILBOX_WORDS).of(i32)


def _futex(k: Kernel, place: Ptr, operation: int, value: int) -> None:
    number = _FUTEX[k.target.triple.partition("-")[0]]
    k.call((k.words + Word.SYSCALL).load_pointer(u8), number, place, operation, value, 0)
