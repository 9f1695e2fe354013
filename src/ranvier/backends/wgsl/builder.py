"""Writes one compute shader. Every value knows its WGSL type, so a mismatch fails here.

A `with` block is a loop or a branch in the shader, and a Python `for` unrolls. Symbolic sizes
become uniforms, so the text is the same for all of their values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ranvier.backends.wgsl import library
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import Error
from ranvier.schedule.statements import Buffer

BOOL, INT, WORD, FLOAT = "bool", "i32", "u32", "f32"
# A 64-bit element, as its low and high words.
WIDE = "vec2<u32>"
_LEAST_NORMAL = 2.0**-126
# No loop in the library goes round more often.
_LIBRARY_TRIPS = 65

Operand: TypeAlias = "Val | Expr | float"
# A uniform holds a size, the place of a small constant, or the number that stands for an error.
Uniform: TypeAlias = "Dim | Buffer | Error"


class Binding(NamedTuple):
    """`buffer` may also be "constants", which has all the small ones, or the "status" word."""

    buffer: Buffer | str
    element: str
    writes: bool


class Kernel(NamedTuple):
    """A shader, and what to run it with. Binding 0 has the uniforms, and `bindings` follow."""

    family: str
    source: str
    bindings: tuple[Binding, ...]
    uniforms: tuple[Uniform, ...]
    threads: int
    groups: Dim
    # At most how often one thread goes round its loops, all told.
    trips: Dim


@dataclass(frozen=True, eq=False)
class Val:
    """The operators are WGSL's own. `//` and `%` are for indices, which are never negative."""

    shader: Shader
    code: str
    type: str

    def like(self, other: Operand) -> Val:
        value = other if isinstance(other, Val) else self.shader.constant(other, self.type)
        if value.type != self.type:
            raise TypeError(f"expected {self.type}, but found {value.type}")
        return value

    def infix(self, sign: str, other: Operand, type: str | None = None) -> Val:
        return self.shader.let(f"{self.code} {sign} {self.like(other).code}", type or self.type)

    def builtin(self, name: str, *others: Operand, type: str | None = None) -> Val:
        """A function of WGSL's whose operands all have this type."""
        operands = ", ".join(x.code for x in (self, *map(self.like, others)))
        return self.shader.let(f"{name}({operands})", type or self.type)

    def to(self, type: str) -> Val:
        """The same number, or for integers the same bits."""
        return self if type == self.type else self.builtin(type, type=type)

    def bitcast(self, type: str) -> Val:
        return self if type == self.type else self.builtin(f"bitcast<{type}>", type=type)

    def where(self, condition: Val | None, otherwise: Operand) -> Val:
        """A condition of None always holds."""
        if condition is None:
            return self
        operands = self.like(otherwise).code, self.code, _flag(condition)
        return self.shader.let(f"select({', '.join(operands)})", self.type)

    def equals(self, other: Operand) -> Val:
        same = f"{self.code} == {self.like(other).code}"
        return self.shader.let(f"all({same})" if self.type == WIDE else same, BOOL)

    def lane(self, number: int) -> Val:
        return Val(self.shader, f"{self.code}.{'xyzw'[number]}", self.type[5:-1])

    def __add__(self, other: Operand) -> Val:
        if self.code == "0i":
            return self.like(other)
        return self if self.like(other).code == "0i" else self.infix("+", other)

    def __sub__(self, other: Operand) -> Val:
        return self if self.like(other).code == "0i" else self.infix("-", other)

    def __mul__(self, other: Operand) -> Val:
        factor = self.like(other)
        if factor.code == "1i" or self.code == "0i":
            return self
        return factor if factor.code == "0i" else self.infix("*", factor)

    def __truediv__(self, other: Operand) -> Val:
        return self.infix("/", other)

    def __floordiv__(self, extent: Dim) -> Val:
        return self if extent in (0, 1) else self._unsigned("/", extent)

    def __mod__(self, extent: Dim) -> Val:
        return self.like(0) if extent in (0, 1) else self._unsigned("%", extent)

    def __and__(self, other: Operand) -> Val:
        return self.infix("&", other)

    def __or__(self, other: Operand) -> Val:
        return self.infix("|", other)

    def __xor__(self, other: Operand) -> Val:
        return self.infix("!=" if self.type == BOOL else "^", other)

    def __invert__(self) -> Val:
        return self.builtin("!" if self.type == BOOL else "~")

    def __lshift__(self, count: Val | int) -> Val:
        return self._shifted("<<", count)

    def __rshift__(self, count: Val | int) -> Val:
        return self._shifted(">>", count)

    def __lt__(self, other: Operand) -> Val:
        return self.infix("<", other, BOOL)

    def __gt__(self, other: Operand) -> Val:
        return self.infix(">", other, BOOL)

    def __ge__(self, other: Operand) -> Val:
        return self.infix(">=", other, BOOL)

    def __bool__(self) -> bool:
        raise TypeError("a shader's value is not known while the shader is written")

    def _unsigned(self, sign: str, extent: Dim) -> Val:
        return self.shader.let(f"i32(u32({self.code}) {sign} u32({self.like(extent).code}))", INT)

    def _shifted(self, sign: str, count: Val | int) -> Val:
        bits = count.to(WORD) if isinstance(count, Val) else self.shader.constant(count, WORD)
        return self.shader.let(f"{self.code} {sign} {bits.code}", self.type)


class Variable(Val):
    """Something to assign to. As an operand, it is read when the operation is written."""

    def set(self, value: Operand) -> None:
        self.shader.line(f"{self.code} = {self.like(value).code};")

    def get(self) -> Val:
        return self.shader.let(self.code, self.type)


class Cells(NamedTuple):
    """An array in a buffer or in a workgroup's memory."""

    shader: Shader
    name: str
    element: str

    def at(self, position: Val) -> Variable:
        return Variable(self.shader, f"{self.name}[{position.code}]", self.element)


class Shader:
    """`groups` workgroups of `threads` threads. `group` and `thread` say which one this is."""

    def __init__(self, family: str, threads: int, groups: Dim) -> None:
        self._family, self._threads, self._groups = family, threads, groups
        self._lines: list[str] = []
        self._shared: list[str] = []
        self._called: set[str] = set()
        self._bindings: dict[Binding, int] = {}
        self._uniforms: dict[Uniform, int] = {}
        self._depth = 1
        self._repeats: Dim = 1
        self._trips: Dim = 0
        self.thread = self.let("i32(thread)", INT)
        # An axis of the grid holds only 65,535 workgroups.
        self.group = self.let("i32(place.x + place.y * grid.x)", INT)
        with self.when(self.group >= self.uniform(groups)):
            self.line("return;")

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, code: str, type: str) -> Val:
        name = f"v{len(self._lines)}"
        self.line(f"let {name}: {type} = {code};")
        return Val(self, name, type)

    def variable(self, start: Val) -> Variable:
        name = f"v{len(self._lines)}"
        self.line(f"var {name}: {start.type} = {start.code};")
        return Variable(self, name, start.type)

    def constant(self, number: Expr | float, type: str = INT) -> Val:
        if isinstance(number, Expr):
            return self.uniform(number).to(type)
        if type == FLOAT:
            return self._float(number)
        low, high = int(number) & 0xFFFFFFFF, int(number) >> 32 & 0xFFFFFFFF
        signed = low - (low >> 31 << 32)
        spellings = {
            BOOL: "true" if number else "false",
            INT: f"{signed}i" if signed >= 0 else f"i32({signed})",
            WORD: f"{low}u",
            WIDE: f"vec2({low}u, {high}u)",
        }
        return Val(self, spellings[type], type)

    def uniform(self, contents: Uniform) -> Val:
        number = self._uniforms.setdefault(contents, len(self._uniforms))
        return Val(self, f"uniforms[{number // 4}].{'xyzw'[number % 4]}", INT)

    def vector(self, lanes: Sequence[Val]) -> Val:
        type = f"vec{len(lanes)}<{lanes[0].type}>"
        return lanes[0].builtin(type, *lanes[1:], type=type)

    def call(self, name: str, *operands: Val) -> Val:
        """A function of the library."""
        function = library.functions()[name]
        if (found := tuple(x.type for x in operands)) != function.parameters:
            raise TypeError(f"{name} takes {function.parameters}, not {found}")
        self._called.add(name)
        if library.has_loop(name):
            self._trips += self._repeats * _LIBRARY_TRIPS
        return self.let(f"{name}({', '.join(x.code for x in operands)})", function.result)

    def bind(self, binding: Binding) -> Cells:
        number = self._bindings.setdefault(binding, len(self._bindings) + 1)
        return Cells(self, f"buffer{number}", binding.element)

    def shared(self, element: str, length: int) -> Cells:
        name = f"shared{len(self._shared)}"
        self._shared.append(f"var<workgroup> {name}: array<{element}, {length}>;")
        return Cells(self, name, element)

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    def fail_unless(self, condition: Val, error: Error) -> None:
        status = self.bind(Binding("status", "atomic<u32>", writes=True))
        with self.when(~condition):
            self.line(f"atomicMax(&{status.name}[0], u32({self.uniform(error).code}));")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        with self._block(f"if {_flag(condition)}"):
            yield

    @contextmanager
    def loop(
        self, limit: Dim, *, start: Val | None = None, end: Val | None = None, step: int = 1
    ) -> Iterator[Val]:
        """Counts up to `limit`, or to an `end` that is no larger."""
        name, outer = f"v{len(self._lines)}", self._repeats
        first = self.constant(0) if start is None else start
        last = self.constant(limit) if end is None else end
        self._trips += outer * (dims.ceil_divide(limit, step) + 1)
        self._repeats = outer * dims.ceil_divide(limit, step)
        head = f"for (var {name}: i32 = {first.code}; {name} < {last.code}; {name} += {step})"
        with self._block(head):
            yield Val(self, name, INT)
        self._repeats = outer

    def finish(self) -> Kernel:
        vectors = -(-len(self._uniforms) // 4)
        lines = [f"@group(0) @binding(0) var<uniform> uniforms: array<vec4<i32>, {vectors}>;"]
        for (_, element, writes), number in self._bindings.items():
            space = f"var<storage, {'read_write' if writes else 'read'}>"
            lines.append(f"@group(0) @binding({number}) {space} buffer{number}: array<{element}>;")
        lines += [
            *self._shared,
            *library.definitions(self._called),
            f"@compute @workgroup_size({self._threads})",
            "fn main(",
            "    @builtin(local_invocation_index) thread: u32,",
            "    @builtin(workgroup_id) place: vec3<u32>,",
            "    @builtin(num_workgroups) grid: vec3<u32>,",
            ") {",
            *self._lines,
            "}",
        ]
        operands = tuple(self._bindings), tuple(self._uniforms)
        source = "\n".join(lines)
        return Kernel(self._family, source, *operands, self._threads, self._groups, self._trips)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def _float(self, number: float) -> Val:
        with np.errstate(over="ignore"):
            single = np.float32(number)
        bits = int(single.view(np.uint32))
        if bits == 0 or _LEAST_NORMAL <= abs(single) < np.inf:
            return Val(self, f"({float(single)!r}f)", FLOAT)
        return self.call("float_of", self.constant(bits, WORD))


def _flag(condition: Val) -> str:
    if condition.type != BOOL:
        raise TypeError(f"a condition cannot be {condition.type}")
    return condition.code
