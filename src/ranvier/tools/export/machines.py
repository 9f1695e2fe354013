"""The processors that a model can be exported for."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ranvier.graph.errors import InputError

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
        return Hvx() if self.is_dsp else target_named(name, self.architecture.replace("-", "_"))
