"""LSTM, RNN and SVDF. Their state is in variable tensors, which each call updates."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.recipes import recurrent, recurrent_float, recurrent_integer
from ranvier.formats.recipes.recurrent import (
    GATES,
    LSTM_AUXILIARY,
    LSTM_NORMS,
    LSTM_WEIGHTS,
    Cell,
    Lstm,
)
from ranvier.formats.recipes.recurrent_integer import GateSteps, NarrowGateCell, WideGateCell
from ranvier.formats.tflite.operator import TfliteOperator, builtin
from ranvier.graph.errors import ModelError
from ranvier.graph.types import Quantization, is_float
from ranvier.ops.tensor import Tensor

_BASIC_KERNEL = 1
_LSTM_STATE = (18, 19)
_RNN_STATE = (4,)
_SVDF_STATE = 4
_FLOAT_OR_HYBRID = "float32, hybrid"
_ALSO_INTEGER = "float32, int8, hybrid"
_RELU, _TANH = 1, 4
# Converters write these on every LSTM. The weights' types and shapes say which kernel needs them.
_LSTM_EXTRAS = ("intermediates", "asymmetric_quantize_inputs", "diagonal_recurrent_tensors")


def _expect_activation(op: TfliteOperator, code: int) -> None:
    """For a kernel that has no choice. A file may name its activation, or none, but no other."""
    if op.attributes.given.get("activation") == code:
        op.no_effect("activation")


def _state(op: TfliteOperator, positions: Sequence[int]) -> list[Tensor]:
    return [op.input(position) for position in positions]


def _keep(op: TfliteOperator, positions: Sequence[int], state: Sequence[Tensor]) -> None:
    for position, tensor in zip(positions, state, strict=True):
        op.update(position, tensor)


def _is_time_major(op: TfliteOperator) -> bool:
    return getattr(op.options, "time_major", True)


def _run(op: TfliteOperator, cell: Cell, positions: Sequence[int]) -> Tensor:
    """One step of a matrix, or every step of a sequence."""
    x, state = op.input(0), _state(op, positions)
    if x.rank == 2:
        op.no_effect("time_major")
        run = recurrent.run_step(cell, x, state)
    else:
        run = recurrent.run_sequence(cell, x, state, time_major=_is_time_major(op))
    _keep(op, positions, run.state)
    return run.output


def _run_both_ways(
    op: TfliteOperator,
    cells: Sequence[Cell],
    positions: Sequence[Sequence[int]],
    auxiliary: Tensor | None,
    is_cross_linked: bool,
) -> list[Tensor]:
    outputs, state = recurrent.run_both_ways(
        cells,
        op.input(0),
        [_state(op, direction) for direction in positions],
        time_major=op.options.time_major,
        merge=op.options.merge_outputs,
        auxiliary=auxiliary,
        is_cross_linked=is_cross_linked,
    )
    _keep(op, [position for direction in positions for position in direction], state)
    return outputs


def _read_lstm(op: TfliteOperator, groups: dict[int, tuple[str, ...]]) -> Lstm:
    """`groups` has the names of the operands that start at each position."""
    operands = {
        name: _present(op, position)
        for first, names in groups.items()
        for position, name in enumerate(names, first)
    }
    return recurrent.read_lstm(operands.get, op.options.cell_clip, op.options.proj_clip)


def _present(op: TfliteOperator, position: int) -> Tensor | None:
    """Some converters write an empty tensor in place of leaving one out."""
    tensor = op.optional(position)
    return None if tensor is None or tensor.type.size == 0 else tensor


def _float_lstm(op: TfliteOperator, lstm: Lstm) -> Cell:
    options = op.options
    return recurrent_float.lstm_cell(lstm, options.activation, options.asymmetric_quantize_inputs)


def _integer_lstm(op: TfliteOperator, lstm: Lstm) -> Cell:
    """The number of intermediate tensors says which kernel the model was quantized for."""
    _expect_activation(op, _TANH)
    steps = [tensor.quantization or Quantization.per_tensor(0) for tensor in op.intermediates]
    x, output = op.input(0), op.input(_LSTM_STATE[0])
    if len(steps) == len(GATES) + 1:
        scales = {gate: step.scale for gate, step in zip(GATES, steps, strict=False)}
        cell = WideGateCell.of(lstm, x, output, scales, hidden=steps[-1])
        return cell._replace(is_serial=not _is_time_major(op))
    if len(steps) == 3 * len(GATES):
        each = {gate: GateSteps(*steps[3 * i : 3 * i + 3]) for i, gate in enumerate(GATES)}
        return NarrowGateCell.of(lstm, x, output, each)
    raise ModelError(f"an integer LSTM has 5 or 12 intermediate tensors, not {len(steps)}")


@builtin("LSTM", options="LSTM", types="float32, int8, uint8, hybrid", no_effect=_LSTM_EXTRAS)
@builtin(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    options="UnidirectionalSequenceLSTM",
    types=_ALSO_INTEGER,
    no_effect=_LSTM_EXTRAS,
)
def lstm(op: TfliteOperator) -> Tensor | Sequence[Tensor]:
    if op.name == "LSTM" and op.code("kernel_type", 2) == _BASIC_KERNEL:
        return _basic_lstm(op)
    weights = _read_lstm(op, {1: LSTM_WEIGHTS, 20: LSTM_NORMS})
    make_cell = _float_lstm if is_float(op.input(0).dtype) else _integer_lstm
    return _run(op, make_cell(op, weights), _LSTM_STATE)


def _basic_lstm(op: TfliteOperator) -> Sequence[Tensor]:
    _expect_activation(op, _TANH)
    x, output, weights, bias, cell = map(op.input, range(5))
    if is_float(x.dtype):
        step = recurrent_float.basic_lstm(x, output, cell, weights, bias)
    else:
        scale = (op.declared(3).quantization or Quantization.per_tensor(0)).scale
        cell = cell.quantized_as(op.result(1).quantization)
        step = recurrent_integer.basic_lstm(x, output, cell, weights, bias, scale, halves_up=True)
    # This kernel's state may also pass through the model's inputs and outputs.
    for position, tensor in ((1, step.output), (4, step.cell)):
        if op.declared(position).is_variable:
            op.update(position, tensor)
    return step


@builtin(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    options="BidirectionalSequenceLSTM",
    types=_FLOAT_OR_HYBRID,
    no_effect=_LSTM_EXTRAS,
)
def bidirectional_lstm(op: TfliteOperator) -> list[Tensor]:
    forward = _read_lstm(op, {1: LSTM_WEIGHTS, 40: LSTM_AUXILIARY})
    backward = _read_lstm(op, {18: LSTM_WEIGHTS, 44: LSTM_AUXILIARY})
    cells = _float_lstm(op, forward), _float_lstm(op, backward)
    is_cross_linked = forward.gates["output"].from_auxiliary is not None
    return _run_both_ways(op, cells, [(35, 36), (37, 38)], _present(op, 39), is_cross_linked)


def _rnn_cell(op: TfliteOperator, first: int, auxiliary: Tensor | None = None) -> Cell:
    weights, from_state, bias = map(op.input, range(first, first + 3))
    code, asymmetric = op.options.activation, op.options.asymmetric_quantize_inputs
    return recurrent_float.rnn_cell(weights, from_state, bias, code, auxiliary, asymmetric)


@builtin("RNN", options="RNN", types=_FLOAT_OR_HYBRID)
@builtin("UNIDIRECTIONAL_SEQUENCE_RNN", options="SequenceRNN", types=_FLOAT_OR_HYBRID)
def rnn(op: TfliteOperator) -> Tensor:
    return _run(op, _rnn_cell(op, first=1), _RNN_STATE)


@builtin("BIDIRECTIONAL_SEQUENCE_RNN", options="BidirectionalSequenceRNN", types=_FLOAT_OR_HYBRID)
def bidirectional_rnn(op: TfliteOperator) -> list[Tensor]:
    auxiliary, forward_link, backward_link = (_present(op, position) for position in (9, 10, 11))
    cells = _rnn_cell(op, 1, forward_link), _rnn_cell(op, 5, backward_link)
    return _run_both_ways(op, cells, [(4,), (8,)], auxiliary, forward_link is not None)


@builtin("SVDF", options="SVDF", types=_ALSO_INTEGER)
def svdf(op: TfliteOperator) -> Tensor:
    x, options = op.input(0), op.options
    layer = recurrent_float.Svdf(op.input(1), op.input(2), op.optional(3), options.rank)
    memory = layer.memory(x, op.input(_SVDF_STATE))
    past = memory.slice(2, 1, memory.shape[2] - 1)
    if is_float(x.dtype):
        asymmetric = options.asymmetric_quantize_inputs
        output, memory = recurrent_float.svdf(layer, x, past, options.activation, asymmetric)
    else:
        # LiteRT insists on RELU here, and leaves it to the range of the output.
        _expect_activation(op, _RELU)
        op.no_effect("asymmetric_quantize_inputs")
        output, memory = recurrent_integer.svdf(layer, x, past, op.output)
    op.update(_SVDF_STATE, memory)
    return output
