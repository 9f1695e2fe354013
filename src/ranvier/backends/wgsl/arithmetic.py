"""The elementwise operators on one element.

An integer under 32 bits is held in an `i32`, and a float16 in an `f32`. Each step wraps or rounds
its result to the element's own type.
"""

from __future__ import annotations

from dataclasses import dataclass

from ranvier import ops
from ranvier.backends.wgsl.builder import BOOL, FLOAT, INT, WIDE, WORD, Shader, Val
from ranvier.graph.op import Op
from ranvier.graph.types import DType, boolean, f16, f32, i32, i64, integer_range, is_float, u32
from ranvier.ops.elementwise import BinaryFunction, Relation, UnaryFunction

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|"}
_FLOAT_BUILTINS = {"abs": "abs", "neg": "-", "ceil": "ceil", "floor": "floor"}


@dataclass(frozen=True)
class Exact(ops.Elementwise):
    """A float step that decides an integer, and so must round as IEEE 754 says."""

    step: ops.Unary | ops.Binary


def register(dtype: DType) -> str:
    """The WGSL type that holds such an element."""
    if dtype.itemsize == 8:
        return WIDE
    return FLOAT if is_float(dtype) else {boolean: BOOL, u32: WORD}.get(dtype, INT)


def number(shader: Shader, value: float, dtype: DType) -> Val:
    return shader.constant(value, register(dtype))


def apply(op: Op, operands: list[Val], dtype: DType) -> Val:
    """`dtype` is that of the first operand."""
    x = operands[0]
    match op:
        case ops.Unary(function):
            return wrapped(_unary(function, x, dtype), dtype)
        case ops.Binary(function):
            return binary(function, x, operands[1], dtype)
        case Exact(step):
            name = "add" if step.function == "sub" else step.function
            others = [operands[1].builtin("-")] if step.function == "sub" else operands[1:]
            return wrapped(x.shader.call(f"exact_{name}", x, *others), dtype)
        case ops.Compare(relation):
            return compare(relation, x, operands[1], dtype)
        case ops.Select():
            return operands[1].where(x, operands[2])
        case ops.Clamp():
            return _clamp(x, *op.bounds(dtype), dtype)
        case ops.Cast(wanted):
            return cast(x, dtype, wanted)
        case ops.Requantize():
            return _requantize(op, *operands)
    raise AssertionError(op)


def wrapped(x: Val, dtype: DType) -> Val:
    if dtype == f16:
        return x.shader.call("half_to_float", x.shader.call("float_to_half", x))
    if x.type != INT or dtype.itemsize == 4:
        return x
    spare = 32 - 8 * dtype.itemsize
    return (x.to(WORD) << spare).to(INT) >> spare if dtype.kind == "i" else x & 0xFFFFFFFF >> spare


def binary(function: BinaryFunction, a: Val, b: Val, dtype: DType) -> Val:
    call = a.shader.call
    if a.type == BOOL:
        return a ^ b if function == "xor" else a | b if function in ("or", "max") else a & b
    if a.type == FLOAT:
        if function in _SIGNS:
            return wrapped(a.infix(_SIGNS[function], b), dtype)
        return wrapped(call("exact_div" if function == "div" else f"float_{function}", a, b), dtype)
    match function:
        case "add" | "sub" | "mul" if a.type == WIDE:
            return call(f"wide_{function}", a, b)
        case "max" | "min":
            return a.where(compare(">" if function == "max" else "<", a, b, dtype), b)
        case "xor":
            return a ^ b
        case "shift_left" | "shift_right":
            return wrapped(_shift(function, a, b, dtype), dtype)
        case "div" | "rem" | "floor_div" | "floor_mod":
            return wrapped(_divide(function, a, b, dtype), dtype)
    return wrapped(a.infix(_SIGNS[function], b), dtype)


def compare(relation: Relation, a: Val, b: Val, dtype: DType) -> Val:
    call = a.shader.call
    if relation == "!=":
        return ~compare("==", a, b, dtype)
    if a.type == FLOAT:
        is_ordered = ~(call("is_nan", a) | call("is_nan", b))
        return is_ordered & compare(relation, call("rank_of", a), call("rank_of", b), i32)
    if relation == "==":
        return a.equals(b)
    if a.type == BOOL:
        a, b = a.to(INT), b.to(INT)
    if a.type != WIDE:
        return a.infix(relation, b, BOOL)
    first, second = (a, b) if relation in ("<", ">=") else (b, a)
    is_less = call("wide_less" if dtype == i64 else "wide_below", first, second)
    return is_less if relation in ("<", ">") else ~is_less


def beats(relation: Relation, a: Val, b: Val, dtype: DType) -> Val:
    """Whether `a` is the more extreme. A NaN beats any number."""
    wins = compare(relation, a, b, dtype)
    if a.type != FLOAT:
        return wins
    return wins | (a.shader.call("is_nan", a) & ~a.shader.call("is_nan", b))


def cast(x: Val, dtype: DType, wanted: DType) -> Val:
    shader = x.shader
    if wanted == boolean:
        return compare("!=", x, x.like(0), dtype)
    if x.type == BOOL:
        return number(shader, 1, wanted).where(x, 0)
    if x.type == FLOAT:
        return wrapped(x, wanted) if is_float(wanted) else _truncate(x, wanted)
    if is_float(wanted):
        if dtype.itemsize < 4:
            return wrapped(x.to(FLOAT), wanted)
        size = _magnitude(x, dtype)
        wide = size if x.type == WIDE else _widened(size.to(WORD))
        return wrapped(shader.call("wide_to_float", _is_negative(x, dtype), wide), wanted)
    if wanted.itemsize == 8:
        return _widened(x)
    return wrapped(low_word(x).to(register(wanted)), wanted)


def low_word(x: Val) -> Val:
    return x.lane(0) if x.type == WIDE else x.to(WORD)


def _widened(x: Val) -> Val:
    if x.type == WORD:
        return x.shader.vector([x, x.like(0)])
    return x if x.type == WIDE else x.shader.call("widen", x)


def _is_negative(x: Val, dtype: DType) -> Val:
    return compare("<", x, x.like(0), dtype)


def _negated(x: Val) -> Val:
    return x.shader.call("wide_sub", x.like(0), x) if x.type == WIDE else x.like(0).infix("-", x)


def _magnitude(x: Val, dtype: DType) -> Val:
    return _negated(x).where(_is_negative(x, dtype), x)


def _unary(function: UnaryFunction, x: Val, dtype: DType) -> Val:
    if x.type == FLOAT:
        if function == "round_even":
            return x.builtin("round")
        name = _FLOAT_BUILTINS.get(function)
        return x.builtin(name) if name else x.shader.call(f"float_{function}", x)
    match function:
        case "not":
            return ~x
        case "neg":
            return _negated(x)
        case "abs":
            return _magnitude(x, dtype)
        case "sign":
            return x.where(x.equals(0), x.like(-1).where(_is_negative(x, dtype), 1))
        case "clz" if x.type == WIDE:
            return _widened(x.shader.call("wide_leading_zeros", x))
    spare = 32 - 8 * dtype.itemsize
    own_bits = x.to(WORD) & 0xFFFFFFFF >> spare
    return (own_bits.builtin("countLeadingZeros") - spare).to(x.type)


def _shift(function: BinaryFunction, x: Val, count: Val, dtype: DType) -> Val:
    bits = low_word(count) & 8 * dtype.itemsize - 1
    if x.type == WIDE:
        is_signed = function == "shift_right" and dtype == i64
        return x.shader.call("wide_shift_signed" if is_signed else f"wide_{function}", x, bits)
    return (x.to(WORD) << bits).to(x.type) if function == "shift_left" else x >> bits


def _divide(function: BinaryFunction, a: Val, b: Val, dtype: DType) -> Val:
    """On magnitudes, because drivers disagree about the remainders of negative numbers."""
    sizes = _magnitude(a, dtype), _magnitude(b, dtype)
    if a.type == WIDE:
        size = a.shader.call("wide_quotient", *sizes)
    else:
        size = a.shader.call("quotient", *(x.to(WORD) for x in sizes)).to(a.type)
    signs_differ = _is_negative(a, dtype) ^ _is_negative(b, dtype)
    whole = _negated(size).where(signs_differ, size)
    rest = b.where(b.equals(0), binary("sub", a, binary("mul", whole, b, dtype), dtype))
    steps_down = signs_differ & ~rest.equals(0)
    if function == "floor_div":
        return binary("sub", whole, a.like(1), dtype).where(steps_down, whole)
    if function == "floor_mod":
        return binary("add", rest, b, dtype).where(steps_down, rest)
    return whole if function == "div" else rest


def _clamp(x: Val, low: float, high: float, dtype: DType) -> Val:
    if low != -float("inf"):
        x = binary("max", x, x.like(low), dtype)
    return x if high == float("inf") else binary("min", x, x.like(high), dtype)


def _truncate(x: Val, wanted: DType) -> Val:
    shader, (low, high) = x.shader, integer_range(wanted)
    if wanted.itemsize < 4:
        return _clamp(x, low, high, f32).to(INT).where(~shader.call("is_nan", x), 0)
    size, is_negative = shader.call("float_to_wide", x), shader.call("rank_of", x) < 0
    most = size.like(-low).where(is_negative, high)
    size = size.where(shader.call("wide_below", size, most), most)
    return cast(_negated(size).where(is_negative, size), i64, wanted)


def _requantize(op: ops.Requantize, x: Val, multiplier: Val, shift: Val) -> Val:
    call, (low, high) = x.shader.call, op.range
    shift = shift.builtin("clamp", 0, 62)
    if op.rounding in (ops.Rounding.DOUBLE, ops.Rounding.REAL):
        is_real = op.rounding is ops.Rounding.REAL
        steps = (
            call("round_real", x, multiplier)
            if is_real
            else call("round_twice", x, multiplier, shift)
        )
        least, most = integer_range(i32)
        bounds = (min(max(bound - op.zero_point, least), most) for bound in (low, high))
        return steps.builtin("max", next(bounds)).builtin("min", next(bounds)) + op.zero_point
    if op.rounding is ops.Rounding.TOSA_DOUBLE:
        wide = call("round_as_tosa", x, multiplier, shift)
    elif x.type == WIDE:
        wide = call("round_once", call("wide_mul", x, _widened(multiplier)), shift)
    else:
        wide = call("round_once", call("signed_product", x, multiplier), shift)
    stored = call("saturate_to_word", call("wide_add", wide, wide.like(op.zero_point)))
    return stored.builtin("max", low).builtin("min", high)
