"""The operating system and the thread's own state, as generated code reaches them."""

from __future__ import annotations

from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.graph.types import i64, u8
from ranvier.native.systems.conventions import Service

_SECOND = 1_000_000_000


def ask(shared: Ptr, service: Service, **named: Vec | Ptr | int) -> Vec:
    """`shared` is the pool or the heap, which both start with the services' addresses."""
    return _call(shared + service, service, named)


def offers(k: Kernel, service: Service) -> bool:
    return service in k.target.convention.calls(k.target.architecture)


class Clock:
    """`slot` holds the address of the clock's service, and the next word its ticks a second."""

    def __init__(self, slot: Ptr) -> None:
        self._slot, self._time = slot, slot.k.stack(i64, 2)

    def nanoseconds(self) -> Vec:
        _call(self._slot, Service.CLOCK, {"time": self._time})
        if not self._slot.k.target.convention.clock_counts_ticks:
            return self._time.load() * _SECOND + (self._time + 1).load()
        ticks, rate = self._time.load(), (self._slot + 1).load()
        seconds = ticks / rate
        return seconds * _SECOND + (ticks - seconds * rate) * _SECOND / rate


def save_float_mode(word: Ptr) -> None:
    """Store how this thread rounds, and whether it flushes subnormals."""
    if word.k.target.architecture == "aarch64":
        word.store(word.k.intrinsic("llvm.aarch64.get.fpcr", i64, 1))
    else:
        word.k.effect("llvm.x86.sse.stmxcsr", word)


def adopt_float_mode(word: Ptr) -> None:
    if word.k.target.architecture == "aarch64":
        word.k.effect("llvm.aarch64.set.fpcr", word.load())
    else:
        word.k.effect("llvm.x86.sse.ldmxcsr", word)


def _call(slot: Ptr, service: Service, named: dict[str, Vec | Ptr | int]) -> Vec:
    _, listed = slot.k.target.convention.calls(slot.k.target.architecture)[service]
    arguments = (named[a] if isinstance(a, str) else a for a in listed)
    return slot.k.call(slot.load_pointer(u8), *arguments)
