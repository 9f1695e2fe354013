"""Recurrent layers: their operands, and running a cell over a sequence.

What does not depend on the state is computed for all steps at once, and the weights of an LSTM's
gates are stacked, so that a step has one matrix product and a few elementwise loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.movement import join
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import Array
from ranvier.ops.tensor import Tensor

GATES = ("input", "forget", "cell", "output")
# An LSTM's operands, in the groups and the order that TFLite and NNAPI share.
LSTM_WEIGHTS = (
    *(f"input_to_{gate}_weights" for gate in GATES),
    *(f"recurrent_to_{gate}_weights" for gate in GATES),
    *(f"cell_to_{gate}_weights" for gate in GATES if gate != "cell"),
    *(f"{gate}_gate_bias" for gate in GATES),
    "projection_weights",
    "projection_bias",
)
LSTM_NORMS = tuple(f"{gate}_layer_norm_weights" for gate in GATES)
LSTM_AUXILIARY = tuple(f"auxiliary_to_{gate}_weights" for gate in GATES)


class Gate(NamedTuple):
    """Weights are (units, features). Recurrent ones may be just a diagonal."""

    from_input: Tensor
    from_state: Tensor
    bias: Tensor
    from_auxiliary: Tensor | None = None
    peephole: Tensor | None = None
    norm: Tensor | None = None


class Lstm(NamedTuple):
    """Without an input gate, its value is one less the forget gate's. A clip of 0 is none."""

    gates: dict[str, Gate]
    projection: Tensor | None
    projection_bias: Tensor | None
    cell_clip: float
    projection_clip: float

    @property
    def units(self) -> Dim:
        return self.gates["output"].from_input.shape[0]

    @property
    def state_widths(self) -> tuple[Dim, Dim]:
        """Of the output, and of the cell."""
        return self.units if self.projection is None else self.projection.shape[0], self.units

    @property
    def is_normalized(self) -> bool:
        return self.gates["output"].norm is not None

    def share(self, sums: Tensor, gate: str) -> Tensor:
        """One gate's columns of the sums for all."""
        return sums.slice(-1, list(self.gates).index(gate) * self.units, self.units)


class Cell(Protocol):
    """A named tuple, so that its tensors can be found and handed to the body of a loop."""

    @property
    def state_widths(self) -> tuple[Dim, ...]: ...

    def feed(self, x: Tensor, auxiliary: Tensor | None) -> Tensor:
        """The part of a step that needs no state, from rows of the input and any auxiliary one."""

    def step(self, fed: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """The next state, whose first tensor is also the output."""


class Run(NamedTuple):
    output: Tensor
    state: list[Tensor]


def read_lstm(
    find: Callable[[str], Tensor | None], cell_clip: float, projection_clip: float
) -> Lstm:
    """Gather and check an LSTM's weights, where `find` gives the operand of each name."""

    def required(name: str) -> Tensor:
        tensor = find(name)
        if tensor is None:
            raise ShapeError(f"the LSTM's {name} are missing", remedy="give them a value")
        return tensor

    def given(names: Sequence[str]) -> dict[str, Tensor]:
        """A group of operands that go together."""
        present = any(find(name) is not None for name in names)
        return {name: required(name) for name in names if present}

    has_input_gate = given(["input_to_input_weights", "recurrent_to_input_weights"])
    names = GATES if has_input_gate else GATES[1:]
    auxiliary = given([f"auxiliary_to_{gate}_weights" for gate in names])
    peepholes = given([f"cell_to_{gate}_weights" for gate in names if gate != "cell"])
    norms = given([f"{gate}_layer_norm_weights" for gate in names])
    gates = {
        gate: Gate(
            required(f"input_to_{gate}_weights"),
            required(f"recurrent_to_{gate}_weights"),
            required(f"{gate}_gate_bias"),
            auxiliary.get(f"auxiliary_to_{gate}_weights"),
            peepholes.get(f"cell_to_{gate}_weights"),
            norms.get(f"{gate}_layer_norm_weights"),
        )
        for gate in names
    }
    projection = find("projection_weights"), find("projection_bias")
    lstm = Lstm(gates, *projection, cell_clip, projection_clip)
    _check_shapes(lstm)
    return lstm


def _check_shapes(lstm: Lstm) -> None:
    if not (lstm.cell_clip >= 0 and lstm.projection_clip >= 0):
        raise ShapeError("an LSTM's clipping thresholds cannot be negative")
    units, features = lstm.gates["output"].from_input.type.expect_rank(2)
    if lstm.projection is not None:
        outputs, _ = lstm.projection.type.expect_rank(2)
        expect_shape(lstm.projection, (outputs, units), "the projection's weights")
        expect_shape(lstm.projection_bias, (outputs,), "the projection's bias")
    elif lstm.projection_bias is not None:
        raise ShapeError("the LSTM has a projection bias, but no projection weights")
    for name, gate in lstm.gates.items():
        what = f"the {name} gate's"
        expect_shape(gate.from_input, (units, features), f"{what} input weights")
        recurrent = (units,) if gate.from_state.rank == 1 else (units, lstm.state_widths[0])
        expect_shape(gate.from_state, recurrent, f"{what} recurrent weights")
        expect_shape(gate.bias, (units,), f"{what} bias")
        expect_shape(gate.peephole, (units,), f"{what} peephole weights")
        expect_shape(gate.norm, (units,), f"{what} normalization weights")


def expect_shape(tensor: Tensor | None, shape: Shape, what: str) -> None:
    if tensor is not None:
        tensor.builder.facts.same_shape(tensor.shape, shape, because=f"{what} must fit the layer")


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """The gates' weights or biases, one after another."""
    return join(parts, 0)


def per_unit(values: Array, matrix: Tensor) -> Tensor:
    """One value for each gate, repeated for each of the rows that a gate's matrix has."""
    gates, units = len(values), matrix.shape[0]
    column = matrix.like(values, values.dtype).unsqueeze(1)
    return column.broadcast_to(gates, units).reshape(gates * units)


def run_step(cell: Cell, x: Tensor, state: Sequence[Tensor]) -> Run:
    """One step, for an input of (batch, features)."""
    batch, _ = x.type.expect_rank(2)
    after = cell.step(cell.feed(x, None), _batched(cell, state, batch))
    return Run(after[0], after)


def run_sequence(
    cell: Cell,
    x: Tensor,
    state: Sequence[Tensor],
    *,
    time_major: bool,
    auxiliary: Tensor | None = None,
    backwards: bool = False,
) -> Run:
    """Every step of an input that is (time, batch, features), or else (batch, time, features)."""
    *leading, _ = x.type.expect_rank(3)
    order = (0, 1, 2) if time_major else (1, 0, 2)

    def as_rows(sequence: Tensor) -> Tensor:
        features = sequence.type.expect_rank(3)[2]
        expect_shape(sequence, (*leading, features), "the auxiliary input")
        return sequence.reshape(leading[0] * leading[1], features)

    rows = cell.feed(as_rows(x), None if auxiliary is None else as_rows(auxiliary))
    fed = rows.reshape(*leading, rows.shape[1]).transpose(*order)
    steps, batch, width = fed.shape
    before = _batched(cell, state, batch)
    if steps == 1:
        after = cell.step(fed.reshape(batch, width), before)
        return Run(after[0].unsqueeze(0).transpose(*order), after)

    def body(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
        item, *fixed = tensors[len(before) :]
        after: list[Tensor] = _moved(cell, builder, iter(fixed)).step(item, tensors[: len(before)])
        return [*after, after[0]]

    *after, outputs = scan(body, steps, before, [fed], [*_variables(cell)], backwards=backwards)
    return Run(outputs.transpose(*order), after)


def run_both_ways(
    cells: Sequence[Cell],
    x: Tensor,
    states: Sequence[Sequence[Tensor]],
    *,
    time_major: bool,
    merge: bool,
    auxiliary: Tensor | None,
    is_cross_linked: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the last states of a forward and a backward cell.

    Cross-linked cells both have weights for the auxiliary input. Otherwise that input, if there
    is one, takes the place of `x` for the backward cell.
    """
    if is_cross_linked and auxiliary is None:
        raise ShapeError("the layer has auxiliary weights, but no auxiliary input")
    shared = auxiliary if is_cross_linked else None
    behind = x if is_cross_linked or auxiliary is None else auxiliary
    forward = run_sequence(cells[0], x, states[0], time_major=time_major, auxiliary=shared)
    backward = run_sequence(
        cells[1], behind, states[1], time_major=time_major, auxiliary=shared, backwards=True
    )
    outputs = [forward.output, backward.output]
    if merge:
        outputs = [forward.output.concat([backward.output], 2)]
    return outputs, forward.state + backward.state


def _batched(cell: Cell, state: Sequence[Tensor], batch: Dim) -> list[Tensor]:
    pairs = list(zip(state, cell.state_widths, strict=True))
    for tensor, width in pairs:
        because = f"a state of {tensor.type} must have {width} elements for each item of the batch"
        tensor.builder.facts.equal(tensor.type.size, batch * width, because=because)
    return [tensor.reshape(batch, width) for tensor, width in pairs]


def _variables(part: Any) -> Iterator[Tensor]:
    """The tensors inside tuples and dictionaries that are not constants."""
    if isinstance(part, Tensor) and not part.is_constant:
        yield part
    elif isinstance(part, tuple | dict):
        for member in part.values() if isinstance(part, dict) else part:
            yield from _variables(member)


def _moved(part: Any, builder: Builder, variables: Iterator[Tensor]) -> Any:
    """A copy that belongs to another builder, with these in place of what `_variables` finds."""
    if isinstance(part, Tensor):
        is_variable = not part.is_constant
        return next(variables) if is_variable else Tensor(builder, part.value, part.quantization)
    if isinstance(part, dict):
        return {key: _moved(member, builder, variables) for key, member in part.items()}
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(_moved(member, builder, variables) for member in part)
    return part
