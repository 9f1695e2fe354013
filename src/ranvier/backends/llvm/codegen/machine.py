"""What LLVM is told of a target, as data that a process can hold without LLVM or NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.target import Target


class Machine(NamedTuple):
    triple: str
    processor: str
    features: str
    options: tuple[str, ...]
    # Suits long code that only calls other functions.
    is_quick: bool

    @classmethod
    def of(cls, target: Target, *, quick: bool = False) -> Machine:
        reserved = target.convention.arm_features if target.architecture == "aarch64" else ""
        features = ",".join(filter(None, (target.features, reserved)))
        return cls(target.triple, target.processor, features, target.llvm_options, quick)
