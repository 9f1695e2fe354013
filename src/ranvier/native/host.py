"""What this machine's processor can execute."""

from __future__ import annotations

from functools import cache

from ranvier.native.cpuid import x86_features
from ranvier.native.systems import system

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


def architecture() -> str:
    return system.architecture


def targets_of_this_architecture() -> list[str]:
    is_arm = architecture() == "aarch64"
    return [name for name, needs in _NEEDS.items() if not needs or ("asimd" in needs) == is_arm]


@cache
def host_targets() -> tuple[str, ...]:
    """The names of the targets that can run here, best first."""
    return tuple(name for name, needs in _NEEDS.items() if needs <= features())


def targets_within(target: str) -> list[str]:
    """Those that can run here and need nothing beyond what this one does, best first."""
    return [name for name in host_targets() if _NEEDS[name] <= _NEEDS[target]]


@cache
def features() -> set[str]:
    return x86_features() if architecture() == "x86_64" else system.arm_features()
