"""Recurrent cells whose activations are floats. Their weights are floats too, or bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import hybrid
from ranvier.formats.recipes.linear import add_bias
from ranvier.formats.recipes.movement import join
from ranvier.formats.recipes.quantization import FUSED_ACTIVATIONS, activate, affine
from ranvier.formats.recipes.recurrent import Lstm, expect_shape, per_unit, stacked
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import f32, i32, is_float
from ranvier.ops.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
# By the codes that TFLite and NNAPI share.
_ACTIVATIONS: tuple[Activation, ...] = (
    *(partial(activate, activation=bounds) for bounds in FUSED_ACTIVATIONS),
    lambda x: x.unary("tanh"),
    lambda x: x.apply(ops.Bitcast(i32)).compare("<", 0).cast(x.dtype),
    lambda x: x.unary("sigmoid"),
)
_NORM_EPSILON = 1e-8


def activation(code: int) -> Activation:
    if not 0 <= code < len(_ACTIVATIONS):
        raise ShapeError(f"{code} is not the code of an activation", remedy="use one from 0 to 6")
    return _ACTIVATIONS[code]


class _Weights(NamedTuple):
    """A matrix (features, outputs) or a diagonal. Bytes come with a scale for each output."""

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(cls, matrices: Sequence[Tensor]) -> _Weights:
        if matrices[0].rank == 1:
            return cls(_real(matrices[0]))
        whole = stacked(matrices)
        whole.type.expect_rank(2)
        if is_float(whole.dtype):
            return cls(whole.transpose(1, 0))
        scales = np.array([affine(matrix)[0] for matrix in matrices], f32)
        return cls(_signed(whole).transpose(1, 0), per_unit(scales, matrices[0]))


class Dense(NamedTuple):
    """Multiplies rows by some matrices (outputs, features), and joins the results.

    Against bytes, each row is first quantized over its own range, about zero unless `asymmetric`.
    """

    parts: tuple[_Weights, ...]
    asymmetric: bool

    @classmethod
    def of(cls, matrices: Sequence[Tensor], asymmetric: bool) -> Dense:
        if any(matrix.rank == 1 for matrix in matrices):
            return cls(tuple(_Weights.of([matrix]) for matrix in matrices), asymmetric)
        return cls((_Weights.of(matrices),), asymmetric)

    def __call__(self, x: Tensor) -> Tensor:
        return join([self._times(x, *part) for part in self.parts], 1)

    def _times(self, x: Tensor, weights: Tensor, scales: Tensor | None) -> Tensor:
        if weights.rank == 1:
            return x * weights
        if scales is None:
            return x.apply(ops.MatMul(may_flush=True), weights)
        rows = hybrid.quantize_rows(x, self.asymmetric)
        return rows.steps.apply(ops.MatMul(), weights).cast(f32) * (rows.scale * scales)


def _signed(weights: Tensor) -> Tensor:
    if weights.dtype.itemsize != 1:
        raise ShapeError(f"weights beside float activations cannot be {weights.dtype}")
    return hybrid.signed(weights)


def _real(weights: Tensor) -> Tensor:
    return weights if is_float(weights.dtype) else _signed(weights).cast(f32) * affine(weights)[0]


def _clipped(x: Tensor, clip: float) -> Tensor:
    return x.clamp(-clip, clip) if clip > 0 else x


class Inputs(NamedTuple):
    """What the inputs add to a cell's sums."""

    from_input: Dense
    from_auxiliary: Dense | None
    bias: Tensor | None

    def __call__(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        sums = add_bias(self.from_input(x), self.bias)
        if (auxiliary is None) != (self.from_auxiliary is None):
            raise ShapeError("both directions must have auxiliary weights, or neither")
        if auxiliary is None or self.from_auxiliary is None:
            return sums
        further = self.from_auxiliary(auxiliary)
        expect_shape(further, sums.shape, "the auxiliary weights")
        return sums + further


class RnnCell(NamedTuple):
    inputs: Inputs
    from_state: Dense
    activation: Activation
    state_widths: tuple[Dim]

    def feed(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        return self.inputs(x, auxiliary)

    def step(self, fed: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [self.activation(fed + self.from_state(state[0]))]


def rnn_cell(
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    code: int,
    auxiliary: Tensor | None = None,
    asymmetric: bool = False,
) -> RnnCell:
    units, _ = weights.type.expect_rank(2)
    expect_shape(recurrent, (units, units), "the recurrent weights")
    from_auxiliary = None if auxiliary is None else Dense.of([auxiliary], asymmetric)
    inputs = Inputs(Dense.of([weights], asymmetric), from_auxiliary, bias)
    return RnnCell(inputs, Dense.of([recurrent], asymmetric), activation(code), (units,))


class LstmCell(NamedTuple):
    inputs: Inputs
    from_state: Dense
    projection: Dense | None
    activation: Activation
    lstm: Lstm

    @property
    def state_widths(self) -> tuple[Dim, Dim]:
        return self.lstm.state_widths

    def feed(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        return self.inputs(x, auxiliary)

    def step(self, fed: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (output, cell), lstm = state, self.lstm
        sums = fed + self.from_state(output)
        forget = self._gate("forget", sums, cell).unary("sigmoid")
        if "input" in lstm.gates:
            admit = self._gate("input", sums, cell).unary("sigmoid")
        else:
            admit = 1 - forget
        news = self.activation(self._gate("cell", sums, cell))
        cell = _clipped(forget * cell + news * admit, lstm.cell_clip)
        output = self._gate("output", sums, cell).unary("sigmoid") * self.activation(cell)
        if self.projection is not None:
            projected = add_bias(self.projection(output), lstm.projection_bias)
            output = _clipped(projected, lstm.projection_clip)
        return [output, cell]

    def _gate(self, name: str, sums: Tensor, cell: Tensor) -> Tensor:
        gate, total = self.lstm.gates[name], self.lstm.share(sums, name)
        if gate.peephole is not None:
            total = total + cell * _real(gate.peephole)
        if gate.norm is not None:
            total = total.apply(ops.Normalize(_NORM_EPSILON)) * gate.norm + gate.bias
        return total


def lstm_cell(lstm: Lstm, code: int, asymmetric: bool = False) -> LstmCell:
    def dense(matrices: Sequence[Tensor | None]) -> Dense | None:
        given = [matrix for matrix in matrices if matrix is not None]
        return Dense.of(given, asymmetric) if given else None

    gates = lstm.gates.values()
    inputs = Inputs(
        Dense.of([gate.from_input for gate in gates], asymmetric),
        dense([gate.from_auxiliary for gate in gates]),
        None if lstm.is_normalized else stacked([gate.bias for gate in gates]),
    )
    from_state = Dense.of([gate.from_state for gate in gates], asymmetric)
    return LstmCell(inputs, from_state, dense([lstm.projection]), activation(code), lstm)


class BasicStep(NamedTuple):
    """A step of the older LSTM, which has one matrix for the input and the output together."""

    output: Tensor
    cell: Tensor
    joined: Tensor
    sums: Tensor


def basic_gates(sums: Tensor, cell: Tensor) -> list[Tensor]:
    """The older LSTM's input, cell, forget and output gates."""
    batch, units = cell.type.expect_rank(2)
    expect_shape(sums, (batch, 4 * units), "the weights")
    return [sums.slice(1, gate * units, units) for gate in range(4)]


def basic_lstm(x: Tensor, output: Tensor, cell: Tensor, weights: Tensor, bias: Tensor) -> BasicStep:
    joined = x.concat([output], 1)
    sums = add_bias(Dense.of([weights], asymmetric=False)(joined), bias)
    admit, news, forget, emit = basic_gates(sums, cell)
    cell = admit.unary("sigmoid") * news.unary("tanh") + forget.unary("sigmoid") * cell
    return BasicStep(emit.unary("sigmoid") * cell.unary("tanh"), cell, joined, sums)


class Svdf(NamedTuple):
    """Filters over the features (filters, features), then over time (filters, memory).

    Each `rank` filters in a row add up to one unit.
    """

    features: Tensor
    times: Tensor
    bias: Tensor | None
    rank: int

    def memory(self, x: Tensor, state: Tensor) -> Tensor:
        """The state as (batch, filters, memory)."""
        (batch, _), (filters, _) = x.type.expect_rank(2), self.features.type.expect_rank(2)
        _, length = self.times.type.expect_rank(2)
        expect_shape(self.times, (filters, length), "the weights over time")
        expect_shape(state, (batch, filters * length), "the state")
        facts, because = x.builder.facts, f"the rank {self.rank} must divide the {filters} filters"
        facts.require(self.rank >= 1, because=because)
        facts.equal(filters % self.rank, 0, because=because)
        facts.require(length >= 1, because="the memory cannot be empty")
        return state.reshape(batch, filters, length)

    def units(self, weighted: Tensor) -> Tensor:
        """The biased sum for each unit, from the products of the memory and its weights."""
        batch, filters, length = weighted.shape
        grouped = weighted.reshape(batch, filters // self.rank, self.rank * length)
        return add_bias(grouped.reduce("add", [2], keep=False), self.bias)


def svdf(
    layer: Svdf, x: Tensor, past: Tensor, code: int, asymmetric: bool = False
) -> tuple[Tensor, Tensor]:
    """The output, and the memory: `past`, which is one step short, and then this step."""
    newest = Dense.of([layer.features], asymmetric)(x)
    memory = past.concat([newest.unsqueeze(2)], 2)
    return activation(code)(layer.units(memory * _real(layer.times))), memory
