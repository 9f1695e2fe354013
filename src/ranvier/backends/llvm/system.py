"""The operating system and the thread's own state, as generated code reaches them."""

from __future__ import annotations

from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.graph.types import i64, u8
from ranvier.native.system import Service, arguments_of


def ask(shared: Ptr, service: Service, **named: Vec | Ptr | int) -> Vec:
    """`shared` is the pool or the heap, which both start with the services' addresses."""
    return _call(shared + service, service, named)


class Clock:
    """`slot` holds the address of the clock's service."""

    def __init__(self, slot: Ptr) -> None:
        self._slot, self._time = slot, slot.k.stack(i64, 2)

    def nanoseconds(self) -> Vec:
        _call(self._slot, Service.CLOCK, {"time": self._time})
        return self._time.load() * 1_000_000_000 + (self._time + 1).load()


def save_float_mode(word: Ptr) -> None:
    """Store how this thread rounds, and whether it flushes subnormals."""
    if _architecture(word.k) == "aarch64":
        word.store(word.k.intrinsic("llvm.aarch64.get.fpcr", i64, 1))
    else:
        word.k.effect("llvm.x86.sse.stmxcsr", word)


def adopt_float_mode(word: Ptr) -> None:
    if _architecture(word.k) == "aarch64":
        word.k.effect("llvm.aarch64.set.fpcr", word.load())
    else:
        word.k.effect("llvm.x86.sse.ldmxcsr", word)


def _call(slot: Ptr, service: Service, named: dict[str, Vec | Ptr | int]) -> Vec:
    listed = arguments_of(service, _architecture(slot.k))
    arguments = (named[a] if isinstance(a, str) else a for a in listed)
    return slot.k.call(slot.load_pointer(u8), *arguments)


def _architecture(k: Kernel) -> str:
    return k.target.triple.partition("-")[0]
