"""What this machine's processor can execute."""

from __future__ import annotations

import ctypes
import os
from functools import cache

_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# The features that each target needs, best target first.
_NEEDS = {
    "avx512-vnni": _AVX512 | {"avx512_vnni"},
    "avx-vnni": _AVX2 | {"avx_vnni"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon-i8mm": {"asimd", "asimddp", "i8mm"},
    "neon-dot": {"asimd", "asimddp"},
    "neon": {"asimd"},
    "portable": set(),
}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURE_BITS = {"asimd": (_AT_HWCAP, 1), "asimddp": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


def architecture() -> str:
    return os.uname().machine


def targets_of_this_architecture() -> list[str]:
    is_arm = architecture() == "aarch64"
    return [name for name, needs in _NEEDS.items() if not needs or ("asimd" in needs) == is_arm]


@cache
def host_targets() -> tuple[str, ...]:
    """The names of the targets that can run here, best first."""
    found = features()
    return tuple(name for name, needs in _NEEDS.items() if needs <= found)


def features() -> set[str]:
    if architecture() == "aarch64":
        # Unlike /proc/cpuinfo, which LLVM reads, this is also right under an emulator.
        read, places = ctypes.CDLL(None).getauxval, _ARM_FEATURE_BITS.items()
        return {name for name, (word, bit) in places if read(ctypes.c_ulong(word)) >> bit & 1}
    # The kernel lists only the features whose registers it also saves.
    try:
        with open("/proc/cpuinfo") as lines:
            return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    except OSError:
        return set()
