"""An instruction builder that emits only what LLVM's Hexagon back end compiles, and compiles well.

Kernels use it as they would llvmlite's. Integer vectors become HVX instructions register by
register; float and 64-bit vectors, and division, become scalar loops. Nothing calls a library.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from ranvier.backends.llvm.codegen.hexagon import scalars
from ranvier.backends.llvm.codegen.hexagon.registers import (
    BIT,
    BYTE,
    BYTES,
    WORDS,
    RegisterFile,
    Registers,
    count_registers,
    is_vector,
    register_type,
    width,
)
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Vec

_BITWISE = {"and_", "or_", "xor"}
_NATIVE = _BITWISE | {"add", "sub", "mul", "shl", "ashr", "lshr"}
_ARITHMETIC = _NATIVE | {"fadd", "fsub", "fmul", "fdiv", "fneg", "sdiv", "udiv"}
_COMPARISONS = {"icmp_signed", "icmp_unsigned", "fcmp_ordered", "fcmp_unordered"}
_CASTS = {"trunc", "sext", "zext", "fpext", "fptrunc", "fptosi", "fptoui", "sitofp", "uitofp"}
_NATIVE_INTRINSICS = {"smax", "smin", "umax", "umin", "ctlz"}


class HvxBuilder:
    def __init__(self, k: Kernel, llvm: Any) -> None:
        self._k, self._llvm, self.registers = k, llvm, RegisterFile(k, llvm)

    def __getattr__(self, name: str) -> Any:
        if name in _ARITHMETIC:
            return partial(self._arithmetic, name)
        if name in _COMPARISONS:
            return partial(self._compare, name)
        return partial(self._cast, name) if name in _CASTS else getattr(self._llvm, name)

    def alloca(self, type: Any, count: int) -> Any:
        if isinstance(type, ir.VectorType):
            needed = count_registers(type.count, width(type.element))
            return self._llvm.alloca(ir.ArrayType(WORDS, needed), count)
        # LLVM may assume that a load larger than an object does not touch it.
        return self._llvm.alloca(type, count + BYTES if type == BYTE and count > 1 else count)

    def load(self, address: Any, typ: Any, align: int | None = None) -> Any:
        """Without an alignment, the address is a variable's."""
        if isinstance(typ, ir.VectorType):
            return self.registers.load(address, typ, align or BYTES)
        return self._llvm.load(address, align=align, typ=typ)

    def store(self, value: Any, address: Any, align: int | None = None) -> None:
        if is_vector(value):
            self.registers.store(self.registers.of(value), address, align or BYTES, whole=not align)
        else:
            self._llvm.store(value, address, align=align)

    def bitcast(self, value: Any, type: Any) -> Any:
        if not is_vector(value) and not isinstance(type, ir.VectorType):
            return self._llvm.bitcast(value, type)
        x = self.registers.of(value) if is_vector(value) else self.registers.repeat(value, 1)
        if isinstance(type, ir.VectorType):
            return self.registers.join(type, x.parts)
        return self.extract_element(self.registers.join(ir.VectorType(type, 1), x.parts), BYTE(0))

    def insert_element(self, empty: Any, value: Any, lane: Any) -> Registers:
        assert empty.type.count == 1
        return self.registers.repeat(value, 1)

    def extract_element(self, vector: Any, lane: Any) -> Any:
        return self.registers.lanes_of(self.registers.of(vector))(lane)

    def shuffle_vector(self, a: Any, b: Any, mask: Any) -> Registers:
        picked = [lane.constant for lane in mask.constant]
        first = self.registers.of(a)
        second = self.registers.of(b) if max(picked) >= a.type.count else first
        return self.registers.shuffle(first, second, picked)

    def select(self, condition: Any, yes: Any, no: Any) -> Any:
        if not is_vector(yes):
            return self._llvm.select(condition, yes, no)
        if width(yes.type.element) == 64:
            return self.registers.by_lane(yes.type, self._llvm.select, condition, yes, no)
        if not is_vector(condition):
            condition = self.registers.repeat(condition, yes.type.count)

        def choose(mask: Any, a: Any, b: Any) -> Any:
            return self._llvm.select(self._llvm.icmp_signed("!=", mask, mask.type(None)), a, b)

        return self._by_register(yes, choose, condition, yes, no)

    def call(self, function: Any, arguments: Sequence[Any]) -> Any:
        """Of LLVM's intrinsics, those that `Vec.generic` writes may need lowering."""
        is_named = isinstance(function, ir.Function) and function.name.count(".") == 2
        if not is_named or function.return_value.type != arguments[0].type:
            return self._llvm.call(function, arguments)
        name, x = function.name.split(".")[1], arguments[0]
        if not is_vector(x):
            return self._intrinsic(name, *arguments)
        if name not in _NATIVE_INTRINSICS or not _is_native(x.type):
            return self.registers.by_lane(x.type, partial(self._intrinsic, name), *arguments)
        return self._by_register(x, partial(self._intrinsic, name), *arguments)

    def _intrinsic(self, name: str, x: Any, *others: Any) -> Any:
        if is_vector(x):
            suffix = f"v{x.type.count}{x.type.element}"
            return self.registers.call(f"llvm.{name}.{suffix}", x.type, x, *others)
        if name == "fmuladd" and x.type == ir.DoubleType():
            return self._llvm.fadd(self._arithmetic("fmul", x, others[0]), others[1])
        if name == "sqrt":
            return self._routine(scalars.square_root, "f", x)
        return self.registers.call(f"llvm.{name}.{x.type.intrinsic_name}", x.type, x, *others)

    def _arithmetic(self, name: str, *operands: Any) -> Any:
        x, emit = operands[0], getattr(self._llvm, name)
        if is_vector(x):
            is_logic = name in _BITWISE and x.type.element == BIT
            if is_logic or (name in _NATIVE and _is_native(x.type)):
                return self._by_register(x, emit, *operands)
            return self.registers.by_lane(x.type, partial(self._arithmetic, name), *operands)
        # LLVM divides a word by a constant with a multiplication.
        by_constant = width(x.type) <= 32 and isinstance(operands[-1], ir.Constant)
        if name in ("sdiv", "udiv") and not by_constant:
            return self._routine(scalars.divide_integers, "i" if name == "sdiv" else "u", *operands)
        if name == "fdiv":
            return self._routine(scalars.divide_floats, "f", *operands)
        if name == "fmul" and x.type == ir.DoubleType():
            return self._routine(scalars.multiply_doubles, "f", *operands)
        return emit(*operands)

    def _compare(self, name: str, relation: str, a: Any, b: Any) -> Any:
        emit = partial(getattr(self._llvm, name), relation)
        if not is_vector(a):
            return emit(a, b)
        flags = ir.VectorType(BIT, a.type.count)
        if not _is_native(a.type):
            return self.registers.by_lane(flags, emit, a, b)
        masks = self._by_register(a, lambda x, y: self._llvm.sext(emit(x, y), x.type), a, b)
        return masks._replace(type=flags)

    def _cast(self, name: str, value: Any, type: Any) -> Any:
        emit = getattr(self._llvm, name)
        if value.type == type:
            return value
        if not is_vector(value):
            return emit(value, type)
        x, is_flag = self.registers.of(value), value.type.element == BIT
        if not _is_native(type) or not (is_flag or _is_native(x.type)):
            return self.registers.by_lane(type, lambda lane: emit(lane, type.element), x)
        wide = self.registers.resize(x, width(type.element), signed=is_flag or name == "sext")
        wide = wide._replace(type=type, scalar=None)
        return self._by_register(wide, self._llvm.neg, wide) if is_flag and name == "zext" else wide

    def _by_register(self, model: Any, emit: Callable[..., Any], *operands: Any) -> Registers:
        """The result is like the model, to whose width any booleans are brought."""
        registers, like = self.registers, self.registers.of(model)
        columns = [
            registers.resize(registers.of(x), like.bits).parts
            if is_vector(x)
            else [x] * len(like.parts)
            for x in operands
        ]
        parts = [emit(*row) for row in zip(*columns, strict=True)]
        assert parts[0].type == register_type(like.bits)
        return Registers(like.type, parts, like.bits)

    def _routine(self, routine: Callable[..., Vec], kind: str, *operands: Any) -> Any:
        """Call a copy that the kernel has to itself. Operands and result pass through memory."""
        k, dtype = self._k, np.dtype(f"{kind}{width(operands[0].type) // 8}")
        name, places = f"{routine.__name__}_{dtype}", range(len(operands))
        if name not in k.module.globals:
            inner = Kernel(k.target, name, module=k.module)
            passed = inner.words.of(dtype)
            passed.store(routine(*((passed + place).load() for place in places)))
            inner.finish()
        passed = k.stack(dtype, len(operands))
        for place in places:
            (passed + place).store(Vec(k, operands[place], dtype))
        k.call(k.function(name), passed)
        return passed.load().llvm


def _is_native(vector: Any) -> bool:
    return isinstance(vector.element, ir.IntType) and 8 <= vector.element.width <= 32
