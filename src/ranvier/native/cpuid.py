"""Asks an x86-64 processor what it can execute.

The system's own list describes the real processor, which is wrong under valgrind or an emulator.
"""

from __future__ import annotations

import ctypes

from ranvier.native.memory import Code

# Both conventions have an argument in rdx, so the caller gives the same address as each of them.
_CPUID = bytes.fromhex(
    "53 4989d0"  # push rbx; mov r8, rdx
    "418b00 418b4808 0fa2"  # mov eax, [r8]; mov ecx, [r8 + 8]; cpuid
    "418900 41895804 41894808 4189500c"  # Store eax, ebx, ecx and edx from [r8] on.
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x80000000
# For each leaf and subleaf: Linux's name for a feature, its register and its bit.
_FEATURES = {
    (1, 0): {"fma": (_ECX, 12), "movbe": (_ECX, 22), "osxsave": (_ECX, 27), "f16c": (_ECX, 29)},
    (7, 0): {
        "bmi1": (_EBX, 3),
        "avx2": (_EBX, 5),
        "bmi2": (_EBX, 8),
        "avx512f": (_EBX, 16),
        "avx512dq": (_EBX, 17),
        "clflushopt": (_EBX, 23),
        "avx512cd": (_EBX, 28),
        "avx512bw": (_EBX, 30),
        "avx512vl": (_EBX, 31),
        "vaes": (_ECX, 9),
        "avx512_vnni": (_ECX, 11),
    },
    (7, 1): {"avx_vnni": (_EAX, 4)},
    (_EXTENDED + 1, 0): {"abm": (_ECX, 5), "sse4a": (_ECX, 6)},
}
# The registers that the system must save for a feature to be of use, as bits of XCR0.
_SAVED_STATE = {"avx2": 0b110, "avx512f": 0b1110_0110}


def x86_features() -> set[str]:
    code = Code(_CPUID + _XGETBV)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.address)

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf)
        function(registers, registers, registers)
        return list(registers)

    found: set[str] = set()
    last_leaves = {first: cpuid(first)[_EAX] for first in (0, _EXTENDED)}
    for (leaf, subleaf), places in _FEATURES.items():
        if leaf <= last_leaves[leaf & _EXTENDED]:
            answer = cpuid(leaf, subleaf)
            found.update(name for name, (word, bit) in places.items() if answer[word] >> bit & 1)
    xgetbv = ctypes.CFUNCTYPE(ctypes.c_uint32)(code.address + len(_CPUID))
    saved = xgetbv() if "osxsave" in found else 0
    return found - {name for name, bits in _SAVED_STATE.items() if saved & bits != bits}
