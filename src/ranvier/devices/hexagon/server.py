"""Generates the program that the emulated DSP runs: it answers requests until its input ends."""

from __future__ import annotations

import struct
from functools import cache

from ranvier.backends.llvm.codegen.compiler import compile_object
from ranvier.backends.llvm.codegen.hexagon import Hvx
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.devices.hexagon.messages import ANSWER, FAILED, REQUEST, SEAL, Command
from ranvier.devices.hexagon.transport import VERSION
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32, i64, u8, u32
from ranvier.native.frame import Slot
from ranvier.native.hexagon import PAGE_BYTES, executable
from ranvier.native.linker import link

_CODE, _DATA = 0x10000, 0x100000
# LLVM has no way to write these two functions, so they are instruction words that start the code.
# `r6 = memw(sp); trap0(#1); jumpr lr` takes six arguments and then the call's number.
_SYSTEM_CALL = struct.pack("<3I", 0x919DC006, 0x5400C004, 0x529FC000)
# `r0 = c20; jumpr lr` reads the emulator's count of packets.
_COUNT_PACKETS = struct.pack("<2I", 0x6A14C000, 0x529FC000)
_STUB_BYTES = 128

# Linux's numbers.
_READ, _WRITE, _EXIT, _PRCTL, _MUNMAP, _MMAP = 63, 64, 93, 167, 215, 222
_READ_WRITE, _READ_EXECUTE, _SHARED, _OFFSET_UNIT = 3, 5, 1, 4096
_SIGNAL_WHEN_ORPHANED, _SIGKILL, _MOST_ERRORS = 1, 9, 4096
_INPUT, _OUTPUT = 0, 1


@cache
def server_program() -> bytes:
    """The executable's bytes."""
    target = Hvx()
    image = link(compile_object(target, [str(k.finish())]) for k in (_main(target), _clock(target)))
    code = (_SYSTEM_CALL + _COUNT_PACKETS).ljust(_STUB_BYTES, b"\0") + image.code
    return executable(code, _STUB_BYTES + image.offsets["main"], _CODE, _DATA)


def _main(target: Hvx) -> Kernel:
    k = Kernel(target, "main")
    request, answer = k.stack(i32, REQUEST.size // 4), k.stack(i32, ANSWER.size // 4)
    # Even in the middle of a long run, the DSP must not outlive its host.
    _system_call(k, _PRCTL, _SIGNAL_WHEN_ORPHANED, _SIGKILL)
    with k.forever() as leave_if:
        received = _system_call(k, _READ, _INPUT, request, REQUEST.size)
        leave_if(received.compare("!=", REQUEST.size))
        serial, *words = ((request + i).load() for i in range(REQUEST.size // 4))
        result = _obey(k, *words)
        for i, word in enumerate((serial, result, serial ^ result ^ SEAL)):
            (answer + i).store(word)
        _system_call(k, _WRITE, _OUTPUT, answer, ANSWER.size)
    _system_call(k, _EXIT, 0)
    return k


def _obey(k: Kernel, command: Vec, first: Vec, second: Vec, third: Vec) -> Vec:
    result = k.variable(k.constant(FAILED, i32))

    def unless_error(value: Vec) -> Vec:
        return (value.cast(u32) > -_MOST_ERRORS).select(FAILED, value)

    with k.when(command.compare("==", Command.VERSION)):
        result.value = VERSION
    for mapping, access in ((Command.MAP_DATA, _READ_WRITE), (Command.MAP_CODE, _READ_EXECUTE)):
        with k.when(command.compare("==", mapping)):
            size, offset = second * PAGE_BYTES, first * (PAGE_BYTES // _OFFSET_UNIT)
            address = _system_call(k, _MMAP, 0, size, access, _SHARED, third, offset)
            result.value = unless_error(address)
    with k.when(command.compare("==", Command.UNMAP)):
        result.value = unless_error(_system_call(k, _MUNMAP, first, second * PAGE_BYTES))
    with k.when(command.compare("==", Command.EXECUTE)):
        frame = k.pointer(second).of(i32)
        (frame + Slot.CLOCK).store_pointer(k.function("clock"))
        result.value = k.call(k.pointer(first), frame)
    return result.value


def _clock(target: Hvx) -> Kernel:
    """In the form of `clock_gettime`, with a packet for a nanosecond, and 64 bits wide."""
    k = Kernel(target, "clock", integers=1)
    total, time = _fixed(k, _DATA).of(i64), k.pointer(k.integers[0]).of(i64)
    # The counter has 32 bits. The total's low half is what it read the last time.
    passed = k.call(_fixed(k, _CODE + len(_SYSTEM_CALL))).cast(u32) - total.load().cast(u32)
    total.store(total.load() + passed.cast(i64))
    time.store(0)
    (time + 1).store(total.load())
    return k


def _system_call(k: Kernel, number: int, *arguments: Vec | Ptr | Dim) -> Vec:
    return k.call(_fixed(k, _CODE), *arguments, *[0] * (6 - len(arguments)), number)


def _fixed(k: Kernel, address: int) -> Ptr:
    return k.pointer(k.constant(address, i32)).of(u8)
