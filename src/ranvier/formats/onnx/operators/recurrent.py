"""RNN, GRU and LSTM: one wide product for all steps' inputs, then a scan over the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ranvier.formats.onnx.operator import OnnxOperator, lowers
from ranvier.formats.onnx.operators.contrib import dynamic_product
from ranvier.formats.onnx.operators.linear import multiply
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.indexing import check
from ranvier.formats.recipes.movement import stack
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ShapeError, UnsupportedError
from ranvier.ops.tensor import Tensor

Activation = Callable[[Tensor], Tensor]

_QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    _QUANTIZED_LSTM: ["Sigmoid", "Tanh", "Tanh"],
}
# Each activation, and how many of alpha and beta it takes.
_PARAMETER_COUNTS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1,
    "ThresholdedRelu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2,
}  # fmt: skip


@dataclass(frozen=True)
class _Cell:
    """One direction's step. Weights are (inputs, gates), then any scale and zero point."""

    op: OnnxOperator
    activations: list[Activation]
    weights: list[Tensor]
    bias: Tensor
    peepholes: Tensor | None

    def clipped(self, which: int, x: Tensor) -> Tensor:
        if "clip" in self.op.attributes:
            x = x.clamp(-self.op.real("clip"), self.op.real("clip"))
        return self.activations[which](x)

    def step(self, inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
        if self.op.name == "RNN":
            return [self.clipped(0, inputs + _product(state[0], self.weights))]
        return self._gru(inputs, *state) if self.op.name == "GRU" else self._lstm(inputs, *state)

    def _gru(self, inputs: Tensor, hidden: Tensor) -> list[Tensor]:
        (weights,), size = self.weights, hidden.shape[-1]
        linear_first = self.op.flag("linear_before_reset")
        recurrent = multiply(hidden, weights if linear_first else weights.slice(1, 0, 2 * size))
        gates = self.clipped(0, inputs.slice(1, 0, 2 * size) + recurrent.slice(1, 0, 2 * size))
        update, reset = _parts(gates, 2)
        if linear_first:
            memory = reset * (_parts(recurrent, 3)[2] + _parts(self.bias, 3)[2])
        else:
            memory = multiply(reset * hidden, _parts(weights, 3)[2]) + _parts(self.bias, 3)[2]
        return [(1 - update) * self.clipped(1, _parts(inputs, 3)[2] + memory) + update * hidden]

    def _lstm(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        admit, emit, keep, candidate = _parts(inputs + _product(hidden, self.weights), 4)
        peepholes = _parts(self.peepholes, 3) if self.peepholes else None
        if peepholes:
            admit, keep = admit + peepholes[0] * cell, keep + peepholes[2] * cell
        admit = self.clipped(0, admit)
        keep = 1 - admit if self.op.flag("input_forget") else self.clipped(0, keep)
        cell = keep * cell + admit * self.clipped(1, candidate)
        emit = self.clipped(0, emit + peepholes[1] * cell if peepholes else emit)
        return [emit * self.activations[2](cell), cell]


def _parts(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x.slice(-1, i * size, size) for i in range(count)]


def _product(x: Tensor, weights: list[Tensor]) -> Tensor:
    return multiply(x, weights[0]) if len(weights) == 1 else dynamic_product(x, *weights)


@lowers(*_DEFAULT_ACTIVATIONS, ranks=[3, 3, 3, 2, 1, 3, 3, 2])
def recurrent(op: OnnxOperator) -> list[Tensor]:
    direction = op.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    op.builder.facts.equal(op[1].shape[0], len(backwards), because="each direction has weights")
    activations = _activations(op, len(backwards))
    runs = [_run(op, i, back, activations) for i, back in enumerate(backwards)]
    results = []
    for parts in zip(*runs, strict=True):
        joined = stack(parts, -3).cast(op[0].dtype)
        results.append(joined.move_axis(-2, 0) if op.flag("layout") else joined)
    return results


def _activations(op: OnnxOperator, directions: int) -> Iterator[Activation]:
    alphas = iter(op.several("activation_alpha", float, []))
    betas = iter(op.several("activation_beta", float, []))
    defaults = _DEFAULT_ACTIVATIONS[op.name] * directions
    names = op.several("activations", str, defaults)
    if len(names) < len(defaults):
        raise ShapeError(f"there must be {len(defaults)} activations, not {len(names)}")
    spellings = {name.lower(): name for name in _PARAMETER_COUNTS}
    for given in names:
        if given.lower() not in spellings:
            raise UnsupportedError(f"the activation {given!r} is not supported")
        name = spellings[given.lower()]
        sources = [("alpha", alphas), ("beta", betas)][: _PARAMETER_COUNTS[name]]
        drawn = {key: next(values, None) for key, values in sources}
        yield _activation(op, name, {key: v for key, v in drawn.items() if v is not None})


def _activation(op: OnnxOperator, name: str, parameters: dict[str, float]) -> Activation:
    alpha, beta = parameters.get("alpha", 1.0), parameters.get("beta", 0.0)
    if name == "Affine":
        return lambda x: x * alpha + beta
    if name == "ScaledTanh":
        return lambda x: (x * beta).unary("tanh") * alpha
    return lambda x: op.lower_as(name, x, **parameters)


def _run(
    op: OnnxOperator, index: int, backwards: bool, functions: Iterator[Activation]
) -> list[Tensor]:
    """One direction's outputs (steps, batch, hidden), then its last state."""

    def own(position: int, axis: int = 0) -> Tensor:
        return widened(op[position]).slice(axis, index, 1).squeeze(axis)

    def weights(position: int, scale_position: int) -> list[Tensor]:
        if op.name == _QUANTIZED_LSTM:
            return [own(position), own(scale_position), own(scale_position + 1)]
        return [own(position).transpose(1, 0)]

    layout = int(op.flag("layout"))
    x = widened(op[0]).move_axis(layout, 0)
    steps, batch, _ = x.type.expect_rank(3)
    feedback = weights(2, 10)
    size, width = feedback[0].shape
    if "hidden_size" in op.attributes:
        op.builder.facts.equal(
            size, op.integer("hidden_size"), because="the weights fit hidden_size"
        )
    inputs, bias = _product(x, weights(1, 8)), x.like(0).broadcast_to(width)
    if op.optional(3):
        input_bias, bias = _parts(own(3), 2)
        # A GRU's last recurrent bias is added inside the step, as the reset gate may scale it.
        early = bias.slice(0, 0, 2 * size).pad([(0, size)]) if op.name == "GRU" else bias
        inputs = inputs + (input_bias + early)
    state = [
        own(position, layout) if op.optional(position) else x.like(0).broadcast_to(batch, size)
        for position in ((5, 6) if "LSTM" in op.name else (5,))
    ]
    sliced, lengths = [inputs], op.optional(4)
    if lengths is not None:
        fits = lengths.compare(">=", 0) & lengths.compare("<=", steps)
        check(fits, "a sequence's length is out of range")
        sliced.append(x.iota(steps).reshape(steps, 1, 1).compare("<", lengths.unsqueeze(1)))
    activations = [next(functions) for _ in _DEFAULT_ACTIVATIONS[op.name]]
    cell = _Cell(op, activations, feedback, bias, own(7) if op.optional(7) else None)

    def step(builder: Builder, operands: list[Tensor]) -> list[Tensor]:
        remaining = iter(operands)
        old, now, inner = ([next(remaining) for _ in part] for part in (state, sliced, feedback))
        local = replace(cell, weights=inner, bias=next(remaining), peepholes=next(remaining, None))
        new = local.step(now[0], old)
        if lengths is None:
            return [*new, new[0]]
        kept = [after.where(now[1], before) for after, before in zip(new, old, strict=True)]
        return [*kept, new[0].where(now[1], 0)]

    fixed = [*feedback, bias, *([cell.peepholes] if cell.peepholes else [])]
    *last, outputs = scan(step, steps, state, sliced, fixed, backwards=backwards)
    if lengths is not None:
        last = [each.where(lengths.unsqueeze(1).compare(">", 0), 0) for each in last]
    return [outputs, *last]
