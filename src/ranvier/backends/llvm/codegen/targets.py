"""Every target, by name."""

from __future__ import annotations

from functools import cache

from ranvier.backends.llvm.codegen.arm import Neon, NeonDot, NeonMatrix
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.x86 import Avx2, Avx512, Avx512Vnni, AvxVnni
from ranvier.native.systems.conventions import LINUX, Convention

_KINDS = Target, Avx2, AvxVnni, Avx512, Avx512Vnni, Neon, NeonDot, NeonMatrix
TARGETS = {kind.name: kind for kind in _KINDS}


@cache
def target_named(name: str, architecture: str, convention: Convention = LINUX) -> Target:
    """Objects are ELF on every host, because our own loader reads them."""
    return TARGETS[name](f"{architecture}-unknown-linux-gnu", convention=convention)
