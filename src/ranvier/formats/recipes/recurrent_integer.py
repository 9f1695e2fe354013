"""Recurrent cells in integers, with LiteRT's arithmetic.

Gates are Q3.12 going into their activation and Q0.15 coming out. An LSTM's scales multiply in
float32, and an SVDF's in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import fixed_point
from ranvier.formats.recipes.linear import add_bias
from ranvier.formats.recipes.normalization import layer_normalize_integers
from ranvier.formats.recipes.quantization import (
    WIDE,
    Encoding,
    affine,
    multiply_shift,
    rescale,
    single,
    split_multiplier,
    wants_table,
)
from ranvier.formats.recipes.recurrent import Gate, Lstm, per_unit, stacked
from ranvier.formats.recipes.recurrent_float import BasicStep, Svdf, basic_gates
from ranvier.formats.recipes.tables import by_c_library, power_of_two
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import (
    Array,
    DType,
    Quantization,
    f32,
    i8,
    i16,
    i32,
    integer_range,
    u8,
)
from ranvier.ops.tensor import Tensor

_GATE_BITS = 3
_GATE_SCALE = 2.0**-12
_UNIT_SCALE = 2.0**-15
_INT16 = Encoding(i16, WIDE.quantization)
_BASIC_CELL_BITS = 4
_BASIC_OUTPUT = Quantization.per_tensor(1 / 128, 128)


def _every_int16() -> Tensor:
    builder = Builder()
    return Tensor(builder, builder.constant(np.arange(-(1 << 15), 1 << 15), i16))


@functools.cache
def _table(function: Callable[[Tensor, int], Tensor], integer_bits: int) -> Array:
    return np.asarray(function(_every_int16(), integer_bits).constant)


def _looked_up(x: Tensor, function: Callable[[Tensor, int], Tensor], integer_bits: int) -> Tensor:
    return x.apply(ops.Table(), _table(function, integer_bits))


def _in_fixed_point(x: Tensor, function: Callable[[Tensor, int], Tensor], bits: int) -> Tensor:
    return _looked_up(x, function, bits) if wants_table(x) else function(x, bits)


def _logistic(x: Tensor) -> Tensor:
    return _in_fixed_point(x, fixed_point.logistic, _GATE_BITS)


def _tanh(x: Tensor, integer_bits: int = _GATE_BITS) -> Tensor:
    return _in_fixed_point(x, fixed_point.tanh, integer_bits)


def _ratio(a: float, b: float, result: float) -> float:
    return single(single(a * b) / result)


def _saturated(x: Tensor, dtype: DType = i16) -> Tensor:
    return x.clamp(*integer_range(dtype)).cast(dtype)


def _product(a: Tensor, b: Tensor, shift: int) -> Tensor:
    return fixed_point.shift_right(a.cast(i32) * b.cast(i32), shift).cast(i16)


def _clipped(x: Tensor, clip: float, scale: float) -> Tensor:
    steps = int(min(single(clip / scale), integer_range(x.dtype)[1]))
    return x.clamp(-steps, steps) if steps > 0 else x


def _times(x: Tensor, transposed: Tensor, zero_point: int) -> Tensor:
    return x.apply(ops.MatMul(input_zero_point=zero_point), transposed)


def _integer_bits(cell: Tensor) -> int:
    """Those of a cell's state, whose scale is a power of two."""
    cell.type.expect_dtype(i16)
    exponent = power_of_two(affine(cell)[0])
    if exponent is None or not -15 <= exponent <= -9:
        raise ModelError(
            f"the cell state's scale must be a power of two from 2**-15 to 2**-9, "
            f"but is {affine(cell)[0]:g}"
        )
    return 15 + exponent


class _Rescaling(NamedTuple):
    """The split multiplier of each column of the gates' sums."""

    multipliers: Tensor
    shifts: Tensor

    @classmethod
    def of(cls, ratios: Sequence[float], matrix: Tensor) -> _Rescaling:
        return cls(*(per_unit(part, matrix) for part in split_multiplier(np.array(ratios))))


class _Stack(NamedTuple):
    """The gates' weights for one input, with what brings their sums to each gate's scale."""

    transposed: Tensor
    zero_point: int
    rescaling: _Rescaling

    @classmethod
    def of(cls, x: Tensor, matrices: Sequence[Tensor], scales: Sequence[float]) -> _Stack:
        whole, (scale, zero_point) = stacked(matrices), affine(x)
        for operand in (x, whole):
            operand.type.expect_dtype(i8)
        whole.type.expect_rank(2)
        pairs = zip(matrices, scales, strict=True)
        ratios = [_ratio(affine(matrix)[0], scale, result) for matrix, result in pairs]
        return cls(whole.transpose(1, 0), zero_point, _Rescaling.of(ratios, matrices[0]))

    def __call__(self, x: Tensor, bias: Tensor | None = None, output: Encoding = WIDE) -> Tensor:
        sums = add_bias(_times(x, self.transposed, self.zero_point), bias)
        return multiply_shift(sums, *self.rescaling, output)


def _next_cell(
    lstm: Lstm, cell: Tensor, forget: Tensor, admit: Tensor | None, news: Tensor
) -> Tensor:
    admit = integer_range(i16)[1] - forget if admit is None else admit
    kept, added = _product(forget, cell, 15), _product(admit, news, 15 + _integer_bits(cell))
    total = _saturated(kept.cast(i32) + added.cast(i32))
    return _clipped(total, lstm.cell_clip, affine(cell)[0]).quantized_as(cell.quantization)


def _projected(
    lstm: Lstm, weights: Tensor, hidden: Tensor, scale: float, like: Tensor, wide: bool = False
) -> Tensor:
    products = hidden.apply(ops.MatMul(wide=wide), weights.transpose(1, 0))
    sums = add_bias(products, lstm.projection_bias)
    result = rescale(sums, _ratio(affine(weights)[0], scale, affine(like)[0]), Encoding.of(like))
    return _clipped(result, lstm.projection_clip, affine(like)[0])


class WideGateCell(NamedTuple):
    """An LSTM on int8 whose gates are summed in int16."""

    lstm: Lstm
    from_input: _Stack
    from_state: _Stack
    scales: dict[str, float]
    hidden: Quantization
    # Whether the items of a batch run one by one, which only `_spread` can tell.
    is_serial: bool = False

    @classmethod
    def of(
        cls, lstm: Lstm, x: Tensor, output: Tensor, scales: dict[str, float], hidden: Quantization
    ) -> WideGateCell:
        """`scales` are those of each gate before normalization, and unused without that."""
        used = {name: scales[name] if lstm.is_normalized else _GATE_SCALE for name in lstm.gates}
        if not all(0 < scale < math.inf for scale in (*used.values(), hidden.scale)):
            raise ModelError("the scales of an LSTM's intermediate results must be positive")
        gates, results = lstm.gates.values(), list(used.values())
        from_input = _Stack.of(x, [gate.from_input for gate in gates], results)
        from_state = _Stack.of(output, [gate.from_state for gate in gates], results)
        return cls(lstm, from_input, from_state, used, hidden)

    @property
    def state_widths(self) -> tuple[Dim, Dim]:
        return self.lstm.state_widths

    def feed(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        biases = [gate.bias for gate in self.lstm.gates.values()]
        return self.from_input(x, None if self.lstm.is_normalized else stacked(biases), _INT16)

    def step(self, fed: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (output, cell), lstm = state, self.lstm
        sums = _saturated(fed.cast(i32) + self.from_state(output))
        forget = _logistic(self._gate("forget", sums, cell))
        admit = _logistic(self._gate("input", sums, cell)) if "input" in lstm.gates else None
        cell = _next_cell(lstm, cell, forget, admit, _tanh(self._gate("cell", sums, cell)))
        emit = _logistic(self._gate("output", sums, cell))
        hidden = emit.cast(i32) * _tanh(cell, _integer_bits(cell)).cast(i32)
        multiplier, zero_point = single(_UNIT_SCALE**2 / self.hidden.scale), self.hidden.zero_point
        if lstm.projection is None:
            stored = rescale(hidden, multiplier, Encoding(i8, self.hidden))
            return [stored.quantized_as(output.quantization), cell]
        # On the way to a projection, the zero point is subtracted to fit int8, then added back.
        steps = rescale(hidden, multiplier, _INT16).clamp(zero_point - 128, zero_point + 127)
        return [_projected(lstm, lstm.projection, steps, self.hidden.scale, output), cell]

    def _gate(self, name: str, sums: Tensor, cell: Tensor) -> Tensor:
        gate, total = self.lstm.gates[name], self.lstm.share(sums, name)
        if gate.peephole is not None:
            cell_scale = 2.0 ** (_integer_bits(cell) - 15)
            multiplier = single(cell_scale * affine(gate.peephole)[0] / self.scales[name])
            seen = cell.cast(i32) * self._spread(gate.peephole.cast(i32), cell.shape[0])
            total = _saturated(total.cast(i32) + rescale(seen, multiplier))
        return total if gate.norm is None else layer_normalize_integers(total, gate.norm, gate.bias)

    def _spread(self, peephole: Tensor, batch: Dim) -> Tensor:
        """LiteRT and NNAPI lay the peepholes out in rows as wide as the output, not the cell."""
        width, units = self.state_widths
        if dims.at_least(units, width + 1) is not True:
            return peephole
        batch = 1 if self.is_serial else batch
        rows = peephole.slice(0, 0, width).broadcast_to(batch, width).reshape(batch * width)
        return rows.pad([(0, batch * (units - width))]).reshape(batch, units)


class GateSteps(NamedTuple):
    """How a gate's sum, and the input's and the state's part of it, are stored."""

    total: Quantization
    from_input: Quantization
    from_state: Quantization


class _NarrowStack(NamedTuple):
    """A stack whose sums pass through int8 on the way to each gate's scale."""

    stack: _Stack
    zero_points: Tensor
    rescaling: _Rescaling

    @classmethod
    def of(
        cls,
        x: Tensor,
        matrices: Sequence[Tensor],
        parts: Sequence[Quantization],
        ratios: Sequence[float],
    ) -> _NarrowStack:
        scales, zero_points = zip(*(affine(Encoding(i8, part)) for part in parts), strict=True)
        offsets = per_unit(np.array(zero_points, i32), matrices[0])
        return cls(_Stack.of(x, matrices, scales), offsets, _Rescaling.of(ratios, matrices[0]))

    def __call__(self, x: Tensor) -> Tensor:
        stored = (self.stack(x) + self.zero_points).clamp(*integer_range(i8))
        return multiply_shift(stored - self.zero_points, *self.rescaling)


class NarrowGateCell(NamedTuple):
    """An LSTM on int8 whose products are stored as int8, and whose functions work in floats."""

    lstm: Lstm
    projection: Tensor
    from_input: _NarrowStack
    from_state: _NarrowStack

    @classmethod
    def of(
        cls, lstm: Lstm, x: Tensor, output: Tensor, steps: dict[str, GateSteps]
    ) -> NarrowGateCell:
        projection = lstm.projection
        if projection is None or not lstm.is_normalized:
            raise UnsupportedError(
                "an LSTM with 8-bit gates needs layer normalization and a projection",
                remedy="quantize it with 16-bit gates",
            )
        # This kernel always couples the input gate to the forget gate, and has no peepholes.
        gates = {name: gate for name, gate in lstm.gates.items() if name != "input"}
        lstm = lstm._replace(gates=gates, cell_clip=lstm.cell_clip if lstm.cell_clip < 1 else 0)
        totals, inputs, states = zip(*(steps[name] for name in gates), strict=True)

        def ratios(parts: Sequence[Quantization]) -> list[float]:
            pairs = zip(parts, totals, strict=True)
            return [single(part.scale / affine(Encoding(i16, total))[0]) for part, total in pairs]

        weights = [gate.from_input for gate in gates.values()]
        recurrent = [gate.from_state for gate in gates.values()]
        from_input = _NarrowStack.of(x, weights, inputs, ratios(inputs))
        # LiteRT loses the multiplier for the state's part of the output gate.
        from_state = _NarrowStack.of(output, recurrent, states, [*ratios(states)[:-1], 0])
        return cls(lstm, projection, from_input, from_state)

    @property
    def state_widths(self) -> tuple[Dim, Dim]:
        return self.lstm.state_widths

    def feed(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        return self.from_input(x)

    def step(self, fed: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (output, cell), lstm = state, self.lstm
        if _integer_bits(cell):
            raise ModelError("beside 8-bit gates, the cell state's scale must be 2**-15")
        sums = _saturated(fed + self.from_state(output))
        forget, news, emit = (
            _looked_up(_normalized(lstm.share(sums, name), lstm.gates[name]), function, _GATE_BITS)
            for name, function in _NARROW_FUNCTIONS.items()
        )
        cell = _next_cell(lstm, cell, forget, None, news)
        hidden = _product(emit, _looked_up(cell, _float_tanh, integer_bits=0), 15)
        return [_projected(lstm, self.projection, hidden, _UNIT_SCALE, output, wide=True), cell]


def _normalized(sums: Tensor, gate: Gate) -> Tensor:
    """Layer normalization in float32, whose sums are taken in order."""
    assert gate.norm is not None
    x, scale, count = sums.cast(f32), affine(gate.norm)[0], sums.shape[1]
    mean, mean_square = (
        terms.apply(ops.Accumulate("add", 1)).slice(1, count - 1, 1) / count for terms in (x, x * x)
    )
    variance = mean_square - mean * mean
    normal = (x - mean) * (1 / variance.where(variance.compare("!=", 0), 1e-8).unary("sqrt"))
    weighted = normal * gate.norm.cast(f32) * scale + gate.bias.cast(f32) * (scale * 2.0**-10)
    return (weighted / _GATE_SCALE).unary("round_away").cast(i16)


def _float_logistic(x: Tensor, integer_bits: int) -> Tensor:
    real = 1 / (1 + (x.cast(f32) * -(2.0 ** (integer_bits - 15))).unary("exp"))
    return (real / _UNIT_SCALE).cast(i16)


def _float_tanh(x: Tensor, integer_bits: int) -> Tensor:
    real = by_c_library("tanhf", x.cast(f32) * 2.0 ** (integer_bits - 15))
    return (real / _UNIT_SCALE).cast(i16)


_NARROW_FUNCTIONS = {"forget": _float_logistic, "cell": _float_tanh, "output": _float_logistic}


def basic_lstm(
    x: Tensor,
    output: Tensor,
    cell: Tensor,
    weights: Tensor,
    bias: Tensor,
    bias_scale: float,
    halves_up: bool = False,
) -> BasicStep:
    """The older LSTM, on uint8 in [-1, 1) with a cell state of Q4.11.

    Sums are rescaled in two roundings. The second takes halves away from zero, or else up.
    """
    if _integer_bits(cell) != _BASIC_CELL_BITS:
        raise ModelError(f"the cell state's scale must be 2**-11, but is {affine(cell)[0]:g}")
    joined = x.concat([output], 1)
    joined.type.expect_dtype(u8)
    weights.type.expect_rank(2)
    product = ops.MatMul(
        input_zero_point=_BASIC_OUTPUT.zero_point, weight_zero_point=affine(weights)[1]
    )
    wide = add_bias(joined.apply(product, weights.transpose(1, 0)), bias)
    multiplier, shift = split_multiplier(bias_scale / _GATE_SCALE)
    if halves_up and shift > 31:
        high = fixed_point.multiply(wide, multiplier)
        sums = high.apply(ops.Requantize(ops.Rounding.SINGLE, i16), 1, shift - 31)
    else:
        sums = multiply_shift(wide, wide.like(multiplier), wide.like(shift), _INT16)
    admit, news, forget, emit = basic_gates(sums, cell)
    added = fixed_point.multiply(_logistic(admit), _tanh(news))
    kept = fixed_point.multiply(_logistic(forget), cell)
    total = _saturated(fixed_point.shift_right(added, _BASIC_CELL_BITS).cast(i32) + kept.cast(i32))
    squashed = _tanh(fixed_point.shift_left(total, _BASIC_CELL_BITS - _GATE_BITS))
    steps = fixed_point.shift_right(fixed_point.multiply(_logistic(emit), squashed), 8)
    stored = _saturated(steps + _BASIC_OUTPUT.zero_point, u8).quantized_as(_BASIC_OUTPUT)
    return BasicStep(stored, total.quantized_as(cell.quantization), joined, sums)


def svdf(layer: Svdf, x: Tensor, past: Tensor, output: Encoding) -> tuple[Tensor, Tensor]:
    """The output, and the int16 memory. Only the output's range acts as an activation."""
    past.type.expect_dtype(i16)
    scale = affine(past)[0]
    (input_scale, zero_point), features = affine(x), layer.features
    filtered = _times(x, features.transpose(1, 0), zero_point)
    newest = rescale(filtered, input_scale * affine(features)[0] / scale, _INT16)
    memory = past.concat([newest.unsqueeze(2)], 2)
    sums = layer.units(memory.cast(i32) * layer.times.cast(i32))
    return rescale(sums, scale * affine(layer.times)[0] / affine(output)[0], output), memory
