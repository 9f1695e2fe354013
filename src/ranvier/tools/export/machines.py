"""The processors that a model can be exported for."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ranvier.graph.errors import InputError
from ranvier.native.systems.conventions import Convention

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.target import Target

# The name of each processor's instruction set. The first of an architecture is its default.
PROCESSORS = {
    "x86-64": {
        "x86-64-v3": "avx2",
        "x86-64": "portable",
        "x86-64-v4": "avx512",
        "alderlake": "avx-vnni",
        "cascadelake": "avx512-vnni",
    },
    "aarch64": {
        "cortex-a53": "neon",
        "cortex-a72": "neon",
        "cortex-a55": "neon-dot",
        "cortex-a76": "neon-dot",
        "neoverse-n1": "neon-dot",
        "neoverse-v1": "neon-i8mm",
    },
    "hexagon": {"hexagonv66": "hvx"},
}


# The module flags from which LLVM writes the note that a hardened link looks for in each object.
_PROTECTIONS = {
    "x86-64": ("cf-protection-branch", "cf-protection-return"),
    "aarch64": ("branch-target-enforcement", "sign-return-address", "guarded-control-stack"),
}


class _Exported(Convention):
    """It calls no system. What protects branches is a no-op on a processor without the feature."""

    attributes = "uwtable", '"branch-target-enforcement"', '"sign-return-address"="non-leaf"'


_EXPORTED = _Exported()


class Machine(NamedTuple):
    architecture: str
    processor: str

    @classmethod
    def named(cls, architecture: str, processor: str | None) -> Machine:
        known = PROCESSORS[architecture]
        if processor is not None and processor not in known:
            raise InputError(
                f"{architecture} has no processor {processor!r}",
                where="--processor",
                remedy=f"choose from {', '.join(known)}",
            )
        return cls(architecture, processor or next(iter(known)))

    @property
    def is_dsp(self) -> bool:
        return self.architecture == "hexagon"

    @property
    def target(self) -> Target:
        from ranvier.backends.llvm.codegen.hexagon import Hvx
        from ranvier.backends.llvm.codegen.targets import target_named

        name = PROCESSORS[self.architecture][self.processor]
        if self.is_dsp:
            return Hvx(_EXPORTED)
        return target_named(name, self.architecture.replace("-", "_"), _EXPORTED)

    @property
    def protections(self) -> tuple[str, ...]:
        return _PROTECTIONS.get(self.architecture, ())
