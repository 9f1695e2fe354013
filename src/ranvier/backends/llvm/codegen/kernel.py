"""The builder of one function. A `with` block is machine control flow; a `for` unrolls.

Indices are symbolic dimensions, and a loop's counter is a symbol. So addresses simplify by the
same algebra as shapes, and what is constant in them ends up in the instruction.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from llvmlite import ir

from ranvier.backends.llvm.codegen.instructions import POINTER, QuickBuilder, Splat
from ranvier.backends.llvm.codegen.values import Operand, Ptr, Vec, llvm_type
from ranvier.graph import dims
from ranvier.graph.dims import Atom, Condition, Dim, Expr
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.types import Array, DType, boolean, i32, u8, u32

if TYPE_CHECKING:
    from ranvier.backends.llvm.codegen.target import Target

_LONGEST_ORDERED_SUM = 16
_MOST_SEEN_USES = 4


class Variable:
    """A value that changes across loops and branches. LLVM keeps it in a register."""

    def __init__(self, k: Kernel, initial: Vec) -> None:
        self._model = initial
        self._slot = k.allocate(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Vec:
        k, dtype, lanes = self._model.k, self._model.dtype, self._model.lanes
        return Vec(k, k.llvm.load(self._slot, typ=self._model.llvm.type), dtype, lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self._model.k.llvm.store(self._model.like(new).llvm, self._slot)


class _Binding(NamedTuple):
    number: int
    depth: int
    value: Vec | Ptr


class Kernel:
    """A function that takes a pointer to words and `integers` words, and returns a status word."""

    def __init__(self, target: Target, name: str, integers: int = 0, module: Any = None) -> None:
        """Given another kernel's module, this is a private subroutine of that kernel."""
        self.target, self.word = target, target.word
        self.module = module or ir.Module()
        self.module.triple = target.triple
        word = llvm_type(self.word)
        signature = ir.FunctionType(word, [POINTER, *[word] * integers])
        function = ir.Function(self.module, signature, name)
        function.attributes.update(("nounwind", *target.convention.attributes))
        function.calling_convention = target.convention.calling
        function.linkage = "internal" if module else ""
        self._entry = target.builder(self, QuickBuilder(function.append_basic_block()))
        self.llvm = target.builder(self, QuickBuilder(function.append_basic_block()))
        self._entry.position_before(self._entry.branch(self.llvm.block))
        self.words = Ptr(self, function.args[0], self.word)
        self.integers = [Vec(self, argument, self.word) for argument in function.args[1:]]
        self._bound: dict[str, _Binding] = {}
        self._numbers = itertools.count()
        self._uses: dict[Any, int] = {}
        # What has been computed in the blocks that dominate the current one, innermost first.
        self._known: tuple[dict[Hashable, Any], ...] = ({},)
        # For each open block, a place just before it.
        self._outside: list[Any] = []

    def finish(self) -> Any:
        """The llvmlite module, with the function returning zero at its end."""
        self.llvm.ret(self.constant(0, self.word).llvm)
        return self.module

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit at the top of the function, where every later block can use the results."""
        outer = self.llvm, self._known
        self.llvm, self._known = self._entry, ({},)
        yield
        self.llvm, self._known = outer

    def leave(self, status: Vec | int) -> None:
        """Return from the function."""
        self.llvm.ret(self.constant(0, self.word).like(status).llvm)
        self.llvm.position_at_end(self.llvm.append_basic_block())

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Vec:
        return Vec(self, _constant(number, math.copysign(1, number), dtype, lanes), dtype, lanes)

    def vector(self, numbers: Array) -> Vec:
        """A constant whose lanes differ."""
        lanes = [self.constant(number, numbers.dtype).llvm for number in numbers.tolist()]
        if len(lanes) == 1:
            return Vec(self, lanes[0], numbers.dtype)
        llvm = ir.Constant(llvm_type(numbers.dtype, len(lanes)), lanes)
        return Vec(self, llvm, numbers.dtype, len(lanes))

    def variable(self, initial: Vec) -> Variable:
        return Variable(self, initial)

    def allocate(self, llvm: Any, count: int = 1) -> Any:
        slot = self._entry.alloca(llvm, count)
        slot.type = POINTER
        return slot

    def stack(self, dtype: DType, count: int) -> Ptr:
        """Room for a few elements, until the function returns."""
        slot = self.allocate(llvm_type(u8), max(count, 1) * dtype.itemsize)
        # This also aligns what LLVM spills. Across two cache lines, a spill stalls its reload.
        slot.align = self.target.stack_alignment
        return Ptr(self, slot, dtype)

    def bind(self, name: str, value: Vec | Ptr) -> None:
        """Give a symbol a value, or an address to read it from wherever it is first needed."""
        self._bound[name] = _Binding(len(self._bound), len(self._outside), value)

    def forget(self) -> None:
        """Drop the remembered indices, because what a symbol reads has changed."""
        for scope in self._known:
            scope.clear()

    def symbol(self, value: Vec, low: int = 0, high: int = MAX_TENSOR_BYTES) -> Expr:
        """A scalar as an index. The bounds are a promise that simplification relies on."""
        name, word = f"@{next(self._numbers)}", value.cast(self.word)
        self.bind(name, word)
        return dims.symbol(name, low, high)

    def let(self, dim: Dim, low: int = 0, high: int = MAX_TENSOR_BYTES) -> Dim:
        """The index as one symbol, computed here."""
        return self.symbol(self.index(dim), low, high) if isinstance(dim, Expr) else dim

    def index(self, dim: Dim) -> Vec:
        """The index as a scalar word."""
        if not isinstance(dim, Expr):
            return self.constant(dim, self.word)
        known: Vec | None = self._recall(dim.key)
        if known is None:
            with self._hoisted(dim.symbols):
                known = self._known[0][dim.key] = self._sum(dim)
        return known

    def holds(self, condition: bool | Condition) -> Vec:
        if not isinstance(condition, Condition):
            return self.constant(condition, boolean)
        left, right = self.index(condition.left), self.index(condition.right)
        if condition.relation == "is 1 or":
            return left.compare("==", 1) | left.compare("==", right)
        return left.compare(condition.relation, right)

    def address(self, base: Any, dtype: DType, offset: Dim) -> Any:
        fixed = offset.offset if isinstance(offset, Expr) else offset
        element = ir.IntType(8 * dtype.itemsize)
        if isinstance(offset, Expr):
            varying = offset - fixed
            key = base, dtype.itemsize, varying
            if (moved := self._recall(key)) is None:
                moved = self.llvm.gep(base, [self.index(varying).llvm], source_etype=element)
                self._known[0][key] = moved
            base = self._hidden_if_busy(moved)
        if not fixed:
            return base
        return self.llvm.gep(base, [self.index(fixed).llvm], source_etype=element)

    @contextmanager
    def loop(self, start: Dim, stop: Dim, step: Dim = 1, *, runs: bool = False) -> Iterator[Dim]:
        """Count from `start`, which is not negative. `runs` promises that `start < stop`."""
        runs = runs or (start < stop) is True
        if runs and (start + step >= stop) is True:
            yield start
            return
        first, last, stride = self.index(start), self.index(stop), self.index(step)
        counter = self.variable(first)
        body, after = self.llvm.append_basic_block(), self.llvm.append_basic_block()
        if runs:
            self.llvm.branch(body)
        else:
            self.llvm.cbranch((first < last).llvm, body, after)
        with self._scope(body):
            now = counter.value
            yield self.symbol(now, 0, max(min(dims.range_of(stop)[1] - 1, MAX_TENSOR_BYTES), 1))
            counter.value = following = now + stride
            self.llvm.cbranch((following < last).llvm, body, after)
        self.llvm.position_at_end(after)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Vec], None]]:
        """A loop whose block gets a function that leaves it if a condition holds."""
        body, after = self.llvm.append_basic_block(), self.llvm.append_basic_block()

        def leave_if(condition: Vec) -> None:
            onward = self.llvm.append_basic_block()
            self.llvm.cbranch(condition.llvm, after, onward)
            self.llvm.position_at_end(onward)

        self.llvm.branch(body)
        with self._scope(body):
            yield leave_if
        self.llvm.branch(body)
        self.llvm.position_at_end(after)

    @contextmanager
    def when(self, condition: Vec | Condition | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        flag = condition if isinstance(condition, Vec) else self.holds(condition)
        body, after = self.llvm.append_basic_block(), self.llvm.append_basic_block()
        self.llvm.cbranch(flag.llvm, body, after)
        with self._scope(body):
            yield
        self.llvm.branch(after)
        self.llvm.position_at_end(after)

    def pointer(self, address: Vec) -> Ptr:
        return Ptr(self, self.llvm.inttoptr(address.llvm, POINTER), u8)

    def function(self, name: str) -> Ptr:
        """The address of another kernel, which the linker fills in."""
        if name not in self.module.globals:
            word = llvm_type(self.word)
            declared = ir.Function(self.module, ir.FunctionType(word, [POINTER]), name)
            declared.linkage = "external hidden"
            declared.calling_convention = self.target.convention.calling
        return Ptr(self, self.module.globals[name], u8)

    def call(self, function: Ptr, *arguments: Vec | Ptr | Dim) -> Vec:
        """Call an address. Whatever it returns is taken as a word."""
        values = [(a if isinstance(a, Vec | Ptr) else self.index(a)).llvm for a in arguments]
        signature = ir.FunctionType(llvm_type(self.word), [value.type for value in values])
        # llvmlite reads the signature off the callee, which an opaque pointer does not carry.
        callee = self.llvm.gep(function.llvm, [self.index(0).llvm], source_etype=llvm_type(u8))
        callee.type = ir.PointerType(signature)
        callee.calling_convention = self.target.convention.calling
        return Vec(self, self.llvm.call(callee, values), self.word)

    def intrinsic(self, name: str, dtype: DType, lanes: int, *arguments: Vec | Ptr) -> Vec:
        return Vec(self, self._call_named(name, llvm_type(dtype, lanes), arguments), dtype, lanes)

    def effect(self, name: str, *arguments: Vec | Ptr) -> None:
        """An intrinsic without a result."""
        self._call_named(name, ir.VoidType(), arguments)

    def prefetch(self, address: Ptr, *, soon: bool = False) -> None:
        """Into the second cache, or into the first if it is wanted `soon` and that pays here."""
        is_near = soon and self.target.tuning.prefetches_near
        read, keep, data = (self.constant(flag, i32) for flag in (0, 3 if is_near else 2, 1))
        self.effect("llvm.prefetch.p0", address, read, keep, data)

    def _hidden_if_busy(self, address: Any) -> Any:
        """LLVM weighs every way to step each address in a loop, in time that grows fast with their
        number. Past the first few at one base there is nothing to find, so it sees no more."""
        self._uses[address] = uses = self._uses.get(address, 0) + 1
        if uses <= _MOST_SEEN_USES or not self.target.has_long_offsets:
            return address
        if (hidden := self._recall(address)) is None:
            hidden = self._known[0][address] = self.llvm.freeze(address)
        return hidden

    def _call_named(self, name: str, result: Any, arguments: tuple[Vec | Ptr, ...]) -> Any:
        values = [argument.llvm for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [v.type for v in values]), name)
        return self.llvm.call(self.module.globals[name], values)

    @contextmanager
    def _scope(self, body: Any) -> Iterator[None]:
        """Go on in a block that the current one has just branched to."""
        before = QuickBuilder()
        before.position_before(self.llvm.block.terminator)
        self.llvm.position_at_end(body)
        self._outside.append(before)
        self._known = ({}, *self._known)
        yield
        self._known = self._known[1:]
        self._outside.pop()

    @contextmanager
    def _hoisted(self, symbols: frozenset[str]) -> Iterator[None]:
        """Emit outside every block that these symbols do not depend on.

        LLVM would leave much of this in the innermost loop, where registers are scarce.
        """
        inner, nesting = (self.llvm, self._known, self._outside), len(self._outside)
        bindings = [self._bound[name] for name in symbols]
        depth = max(nesting if isinstance(b.value, Ptr) else b.depth for b in bindings)
        if depth < nesting:
            self.llvm, self._outside = self._outside[depth], self._outside[:depth]
            self._known = self._known[nesting - depth :] or ({},)
        yield
        self.llvm, self._known, self._outside = inner

    def _sum(self, dim: Expr) -> Vec:
        """The oldest terms are summed first, so that they can be hoisted."""

        def age(atom: Atom) -> int:
            return max(self._bound[name].number for name in atom.symbols)

        # Taking atoms first, and long sums by halves, keeps the recursion shallow.
        for atom in itertools.chain(*dim.terms):
            self._atom(atom)
        if len(dim.terms) > _LONGEST_ORDERED_SUM:
            half = Expr(dict(itertools.islice(dim.terms.items(), len(dim.terms) // 2)))
            return self.index(half) + self.index(dim - half)
        terms = dict(dim.terms)
        newest = max(terms, key=lambda monomial: max(map(age, monomial), default=-1))
        coefficient = terms.pop(newest)
        rest = Expr(terms) if any(terms) else terms.get((), 0)
        if rest != 0:
            return self.index(rest) + self.index(Expr({newest: coefficient}))
        term = self._atom(newest[0])
        for atom in newest[1:]:
            term = term * self._atom(atom)
        return term if coefficient == 1 else term * coefficient

    def _atom(self, atom: Atom) -> Vec:
        known: Vec | None = self._recall(atom.key)
        if known is None:
            with self._hoisted(atom.symbols):
                known = self._known[0][atom.key] = self._compute(atom)
        return known

    def _recall(self, key: Hashable) -> Any:
        for scope in self._known:
            if key in scope:
                return scope[key]
        return None

    def _compute(self, atom: Atom) -> Vec:
        if atom.function == "symbol":
            value = self._bound[atom.name].value
            return value.load() if isinstance(value, Ptr) else value
        left, right = atom.arguments
        a, b = self.index(left), self.index(right)
        if atom.function != "floordiv":
            if atom.function == "broadcast":
                return a.compare("==", 1).select(b, a)
            return a.minimum(b) if atom.function == "min" else a.maximum(b)
        if isinstance(right, int) and right & right - 1 == 0:
            return a >> right.bit_length() - 1
        (low, high), (least, most) = dims.range_of(left), dims.range_of(right)
        if low >= 0 and least >= 1:
            unsigned = u32 if max(high, most) < 1 << 32 else np.dtype(f"u{self.word.itemsize}")
            return (a.cast(unsigned) / b.cast(unsigned)).cast(self.word)
        if least >= 1:
            quotient = a / b
            return quotient - (quotient * b > a).cast(self.word)
        return floor_divide(a, b)


@lru_cache(maxsize=4096)
def _constant(number: float, sign: float, dtype: DType, lanes: int) -> Any:
    """Kept, with its text. The sign tells the two zeros apart."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            number = float(dtype.type(number))
    else:
        bits = 1 if dtype == boolean else 8 * dtype.itemsize
        number = int(number) & (1 << bits) - 1
    scalar = ir.Constant(llvm_type(dtype), number)
    return scalar if lanes == 1 else Splat(llvm_type(dtype, lanes), [scalar] * lanes)


def truncating_divide(a: Vec, b: Vec) -> Vec:
    """Integer division that never traps: by zero it gives zero, and overflow wraps."""
    by_zero = b.compare("==", 0)
    if not a.is_signed:
        return by_zero.select(0, a / by_zero.select(1, b))
    negates = b.compare("==", -1)
    return by_zero.select(0, negates.select(-a, a / (by_zero | negates).select(1, b)))


def floor_divide(a: Vec, b: Vec) -> Vec:
    quotient = truncating_divide(a, b)
    if not a.is_signed:
        return quotient
    inexact = (quotient * b).compare("!=", a) & b.compare("!=", 0)
    return (inexact & ((a ^ b) < 0)).select(quotient - 1, quotient)
