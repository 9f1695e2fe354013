"""llvmlite's builder, with a short path for the instructions that kernels are mostly made of.

llvmlite names, checks and later formats each instruction through a dozen calls, which takes as
long as LLVM does to compile it. These are spelled at once, and LLVM's parser checks their types.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

POINTER, _VOID = ir.PointerType(), ir.VoidType()
_vector_types: dict[tuple[str, int], Any] = {}


class Splat(ir.Constant):  # type: ignore[misc]
    """A constant vector of equal lanes, which is spelled with only one."""

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


class Instruction:
    """A result. Its block keeps only the text, which the garbage collector need not look at."""

    __slots__ = ("_reference", "calling_convention", "type")

    def __init__(self, type: Any, reference: str) -> None:
        self.type, self._reference = type, reference

    def get_reference(self) -> str:
        return self._reference


class QuickBuilder(ir.IRBuilder):  # type: ignore[misc]
    def load(self, address: Any, typ: Any, align: int | None = None) -> Instruction:
        return self._emit(typ, f"load {typ!s}, ptr {address.get_reference()}{_aligned(align)}")

    def store(self, value: Any, address: Any, align: int | None = None) -> None:
        self._emit(_VOID, f"store {_typed(value)}, ptr {address.get_reference()}{_aligned(align)}")

    def gep(self, base: Any, indices: list[Any], source_etype: Any) -> Instruction:
        steps = ", ".join(map(_typed, indices))
        text = f"getelementptr {source_etype!s}, ptr {base.get_reference()}, {steps}"
        return self._emit(POINTER, text)

    def freeze(self, value: Any) -> Instruction:
        return self._emit(value.type, f"freeze {_typed(value)}")

    def select(self, flag: Any, yes: Any, no: Any) -> Instruction:
        return self._emit(yes.type, f"select {_typed(flag)}, {_typed(yes)}, {_typed(no)}")

    def insert_element(self, vector: Any, value: Any, lane: Any) -> Instruction:
        text = f"insertelement {_typed(vector)}, {_typed(value)}, {_typed(lane)}"
        return self._emit(vector.type, text)

    def shuffle_vector(self, a: Any, b: Any, mask: Any) -> Instruction:
        type = vector_type(a.type.element, mask.type.count)
        return self._emit(type, f"shufflevector {_typed(a)}, {_typed(b)}, {_typed(mask)}")

    def call(self, function: Any, arguments: list[Any]) -> Instruction:
        result, listed = function.type.pointee.return_type, ", ".join(map(_typed, arguments))
        type = _VOID if isinstance(result, ir.VoidType) else result
        callee = f"{function.calling_convention} {type!s} {function.get_reference()}"
        return self._emit(type, f"call {callee}({listed})")

    def pin(self, value: Any, register: str) -> Instruction:
        """The value, through assembly that is empty but that no access to memory may pass."""
        constraints = f"={register},0,~{{memory}}"
        text = f'call {value.type!s} asm sideeffect "", "{constraints}"({_typed(value)})'
        return self._emit(value.type, text)

    def _emit(self, type: Any, text: str) -> Instruction:
        block, reference = self._block, ""
        if type is not _VOID:
            # A block's name is unique in its function, and it only ever grows.
            reference = f"%v{block._name}.{len(block.instructions)}"
            text = f"{reference} = {text}"
        block.instructions.insert(self._anchor, text)
        self._anchor += 1
        return Instruction(type, reference)


def _binary(opcode: str) -> Callable[..., Instruction]:
    def emit(self: QuickBuilder, a: Any, b: Any, name: str = "") -> Instruction:
        return self._emit(a.type, f"{opcode} {_typed(a)}, {b.get_reference()}")

    return emit


def _cast(opcode: str) -> Callable[..., Any]:
    def emit(self: QuickBuilder, value: Any, type: Any) -> Any:
        if str(value.type) == str(type):
            return value
        return self._emit(type, f"{opcode} {_typed(value)} to {type!s}")

    return emit


for _name in [
    "add",
    "sub",
    "mul",
    "and_",
    "or_",
    "xor",
    "shl",
    "ashr",
    "lshr",
    "fadd",
    "fsub",
    "fmul",
]:
    setattr(QuickBuilder, _name, _binary(_name.rstrip("_")))
for _name in ["bitcast", "trunc", "sext", "zext", "sitofp", "ptrtoint"]:
    setattr(QuickBuilder, _name, _cast(_name))


def vector_type(element: Any, lanes: int) -> Any:
    """One object for each type, since llvmlite keeps a type's text with it."""
    if (key := (str(element), lanes)) not in _vector_types:
        _vector_types[key] = ir.VectorType(element, lanes)
    return _vector_types[key]


def _typed(value: Any) -> str:
    return f"{value.type!s} {value.get_reference()}"


def _aligned(align: int | None) -> str:
    return f", align {align}" if align else ""
