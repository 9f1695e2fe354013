"""The values of generated code: typed vectors in registers, and pointers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from llvmlite import ir

from ranvier.backends.llvm.codegen.instructions import POINTER, Splat, vector_type
from ranvier.graph.dims import Dim, divisor
from ranvier.graph.types import DType, boolean, i32, u8

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.kernel import Kernel

Operand: TypeAlias = "Vec | float"


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == boolean else 8 * dtype.itemsize)
    return element if lanes == 1 else vector_type(element, lanes)


@cache
def _mask(indices: tuple[int, ...]) -> Any:
    kind = ir.Constant if len(set(indices)) > 1 else Splat
    return kind(llvm_type(i32, len(indices)), list(indices))


@cache
def _undefined(dtype: DType, lanes: int) -> Any:
    return ir.Constant(vector_type(llvm_type(dtype), lanes), ir.Undefined)


class Vec:
    """One or more lanes of an element type. A number or a single lane beside it is repeated.

    Integer arithmetic wraps. Comparisons give booleans, for `select` or `Kernel.when`.
    """

    __slots__ = ("dtype", "k", "lanes", "llvm")

    def __init__(self, k: Kernel, llvm: Any, dtype: DType, lanes: int = 1) -> None:
        self.k, self.llvm, self.dtype, self.lanes = k, llvm, dtype, lanes

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def like(self, other: Operand) -> Vec:
        """The operand with this vector's type and lanes."""
        if isinstance(other, Vec):
            assert other.dtype == self.dtype, (other.dtype, self.dtype)
            return other.splat(self.lanes)
        return self.k.constant(other, self.dtype, self.lanes)

    def __add__(self, other: Operand) -> Vec:
        return self._binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Vec:
        return self._binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Vec:
        return self._binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Vec:
        """Integers truncate, and the divisor must be neither zero nor an overflowing -1."""
        for_integers = "sdiv" if self.is_signed else "udiv"
        return self._binary("fdiv" if self.is_float else for_integers, other)

    def __and__(self, other: Operand) -> Vec:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Vec:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Vec:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Vec:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Vec:
        return self._binary("ashr" if self.is_signed else "lshr", other)

    def __radd__(self, other: float) -> Vec:
        return self + other

    def __rmul__(self, other: float) -> Vec:
        return self * other

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    def __neg__(self) -> Vec:
        return self._same(self.k.llvm.fneg(self.llvm)) if self.is_float else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        if self.is_float:
            return self.generic("fabs")
        return self.maximum(-self) if self.is_signed else self

    def __lt__(self, other: Operand) -> Vec:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Vec:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Vec:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Vec:
        return self.compare(">=", other)

    def compare(self, relation: str, other: Operand) -> Vec:
        """A NaN is unequal to everything, and fails every other comparison."""
        a, b = self._paired(other)
        llvm = self.k.llvm
        if self.is_float:
            emit = llvm.fcmp_unordered if relation == "!=" else llvm.fcmp_ordered
        else:
            emit = llvm.icmp_signed if self.is_signed else llvm.icmp_unsigned
        return Vec(self.k, emit(relation, a.llvm, b.llvm), boolean, a.lanes)

    def is_nan(self) -> Vec:
        return self.compare("!=", self)

    def count(self) -> Vec:
        """How many lanes of a boolean vector are true, as an int32. They are 8, 16 or 32."""
        word = np.dtype(f"u{self.lanes // 8}")
        bits = Vec(self.k, self.k.llvm.bitcast(self.llvm, llvm_type(word)), word)
        return bits.cast(i32).generic("ctpop")

    def select(self, yes: Operand, no: Operand) -> Vec:
        """For a boolean vector: `yes` where it is true, else `no`. One of them is a vector."""
        vectors = [x for x in (yes, no) if isinstance(x, Vec)]
        model = vectors[0].splat(max(x.lanes for x in (self, *vectors)))
        a, b = (model if x is vectors[0] else model.like(x) for x in (yes, no))
        return model._same(self.k.llvm.select(self.llvm, a.llvm, b.llvm))

    def maximum(self, other: Operand) -> Vec:
        """A NaN in this vector passes through; one in the other is ignored."""
        a, b = self._paired(other)
        if self.is_float:
            return (b > a).select(b, a)
        return a.generic("smax" if self.is_signed else "umax", b)

    def minimum(self, other: Operand) -> Vec:
        a, b = self._paired(other)
        if self.is_float:
            return (b < a).select(b, a)
        return a.generic("smin" if self.is_signed else "umin", b)

    def clamp(self, low: Operand, high: Operand) -> Vec:
        return self.maximum(low).minimum(high)

    def multiply_add(self, factor: Operand, addend: Operand) -> Vec:
        """`self * factor + addend`, with one rounding where the processor can."""
        if self.is_float:
            return self.generic("fmuladd", self.like(factor), self.like(addend))
        return self * factor + addend

    def cast(self, dtype: DType) -> Vec:
        """Integers wrap. A float truncates, and must fit an integer type that it becomes."""
        if dtype == self.dtype:
            return self
        if dtype == boolean:
            return self.compare("!=", 0)
        grows = dtype.itemsize > self.dtype.itemsize or self.dtype == boolean
        if self.is_float and dtype.kind == "f":
            how = "fpext" if grows else "fptrunc"
        elif self.is_float:
            how = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            how = "sitofp" if self.is_signed else "uitofp"
        else:
            how = "trunc" if not grows else "sext" if self.is_signed else "zext"
        converted = getattr(self.k.llvm, how)(self.llvm, llvm_type(dtype, self.lanes))
        return Vec(self.k, converted, dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Vec:
        """The same bits, in however many lanes of the other type they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Vec(self.k, self.k.llvm.bitcast(self.llvm, llvm_type(dtype, lanes)), dtype, lanes)

    def splat(self, lanes: int) -> Vec:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, (self.lanes, lanes)
        return self.shuffle([0] * lanes)

    def shuffle(self, indices: Iterable[int], other: Vec | None = None) -> Vec:
        """Lanes picked from this vector, followed by the other if there is one."""
        picked, llvm = tuple(indices), self.k.llvm
        if picked == tuple(range(self.lanes)):
            return self
        first = self._as_vector()
        if len(picked) == 1:
            source = first if other is None or picked[0] < self.lanes else other._as_vector()
            lane = llvm.extract_element(source, self.k.constant(picked[0] % self.lanes, i32).llvm)
            return Vec(self.k, lane, self.dtype)
        second = _undefined(self.dtype, self.lanes) if other is None else other._as_vector()
        shuffled = llvm.shuffle_vector(first, second, _mask(picked))
        return Vec(self.k, shuffled, self.dtype, len(picked))

    def part(self, start: int, count: int = 1) -> Vec:
        return self.shuffle(range(start, start + count))

    def split(self, lanes: int) -> list[Vec]:
        return [self.part(start, lanes) for start in range(0, self.lanes, lanes)]

    def padded(self, lanes: int) -> Vec:
        """This vector, then zeros."""
        return self.shuffle((min(i, self.lanes) for i in range(lanes)), self.like(0))

    def generic(self, name: str, *others: Vec) -> Vec:
        """One of LLVM's overloaded intrinsics, whose result has this vector's type."""
        element = f"{'f' if self.is_float else 'i'}{1 if self.dtype == boolean else self.bits}"
        suffix = element if self.lanes == 1 else f"v{self.lanes}{element}"
        return self.k.intrinsic(f"llvm.{name}.{suffix}", self.dtype, self.lanes, self, *others)

    def _as_vector(self) -> Any:
        if self.lanes > 1:
            return self.llvm
        empty = _undefined(self.dtype, 1)
        return self.k.llvm.insert_element(empty, self.llvm, self.k.constant(0, i32).llvm)

    def _same(self, llvm: Any) -> Vec:
        return Vec(self.k, llvm, self.dtype, self.lanes)

    def _paired(self, other: Operand) -> tuple[Vec, Vec]:
        a = self.splat(max(self.lanes, other.lanes)) if isinstance(other, Vec) else self
        return a, a.like(other)

    def _binary(self, instruction: str, other: Operand) -> Vec:
        a, b = self._paired(other)
        return a._same(getattr(self.k.llvm, instruction)(a.llvm, b.llvm))


def concatenate(parts: Sequence[Vec]) -> Vec:
    if len(parts) == 1:
        return parts[0]
    middle = (len(parts) + 1) // 2
    first, second = concatenate(parts[:middle]), concatenate(parts[middle:])
    width = max(first.lanes, second.lanes)
    picked = [*range(first.lanes), *range(width, width + second.lanes)]
    return first.padded(width).shuffle(picked, second.padded(width))


class Ptr:
    """An address of elements. Adding an index emits nothing until the address is used."""

    __slots__ = ("base", "base_alignment", "dtype", "k", "offset")

    def __init__(
        self, k: Kernel, base: Any, dtype: DType, offset: Dim = 0, base_alignment: int = 1
    ) -> None:
        self.k, self.base, self.dtype, self.offset = k, base, dtype, offset
        self.base_alignment = max(base_alignment, dtype.itemsize)

    def __add__(self, offset: Dim) -> Ptr:
        return Ptr(self.k, self.base, self.dtype, self.offset + offset, self.base_alignment)

    def aligned_to(self, nbytes: int) -> Ptr:
        """With the promise that the base is a multiple of this."""
        return Ptr(self.k, self.base, self.dtype, self.offset, nbytes)

    @property
    def llvm(self) -> Any:
        return self.k.address(self.base, self._stored, self.offset)

    def as_word(self) -> Vec:
        return Vec(self.k, self.k.llvm.ptrtoint(self.llvm, llvm_type(self.k.word)), self.k.word)

    def worked_out(self) -> Ptr:
        """The same address, with no index left to add."""
        return Ptr(self.k, self.llvm, self.dtype, base_alignment=self._alignment())

    def of(self, dtype: DType) -> Ptr:
        """The same address, as elements of another type."""
        if dtype.itemsize == self.dtype.itemsize:
            return Ptr(self.k, self.base, dtype, self.offset, self.base_alignment)
        return Ptr(self.k, self.llvm, dtype, base_alignment=self._alignment())

    def load_unaligned(self, dtype: DType) -> Vec:
        """Neighbouring elements as one scalar of a wider type, to which they may not be aligned."""
        loaded = self.k.llvm.load(self.llvm, align=self._alignment(), typ=llvm_type(dtype))
        return Vec(self.k, loaded, dtype)

    def load(self, lanes: int = 1) -> Vec:
        type = llvm_type(self._stored, lanes)
        loaded = self.k.llvm.load(self.llvm, align=self._alignment(), typ=type)
        return Vec(self.k, loaded, self._stored, lanes).cast(self.dtype)

    def store(self, value: Operand) -> None:
        vector = value if isinstance(value, Vec) else self.k.constant(value, self.dtype)
        assert vector.dtype == self.dtype, (vector.dtype, self.dtype)
        self.k.llvm.store(vector.cast(self._stored).llvm, self.llvm, align=self._alignment())

    def load_atomic(self) -> Vec:
        """One element, together with all that its writer stored before it."""
        size, type = self.dtype.itemsize, llvm_type(self.dtype)
        loaded = self.k.llvm.load_atomic(self.llvm, "acquire", size, typ=type)
        return Vec(self.k, loaded, self.dtype)

    def exchange(self, number: int) -> Vec:
        """Store atomically, and give what was here."""
        new = self.k.constant(number, self.dtype).llvm
        return Vec(self.k, self.k.llvm.atomic_rmw("xchg", self.llvm, new, "seq_cst"), self.dtype)

    def replace(self, old: int, new: int) -> Vec:
        """Whether this held `old`, and so now holds `new`, in one atomic step."""
        operands = (self.k.constant(number, self.dtype).llvm for number in (old, new))
        outcome = self.k.llvm.cmpxchg(self.llvm, *operands, "acq_rel", "acquire")
        return Vec(self.k, self.k.llvm.extract_value(outcome, 0), self.dtype).compare("==", old)

    def load_pointer(self, dtype: DType) -> Ptr:
        """The address that is stored here."""
        return Ptr(self.k, self.k.llvm.load(self.llvm, typ=POINTER), dtype)

    def store_pointer(self, pointer: Ptr) -> None:
        self.k.llvm.store(pointer.llvm, self.llvm)

    @property
    def _stored(self) -> DType:
        return u8 if self.dtype == boolean else self.dtype

    def _alignment(self) -> int:
        if self.k.target.unaligned_scalars:
            return 1
        return math.gcd(self.base_alignment, divisor(self.offset) * self.dtype.itemsize)
