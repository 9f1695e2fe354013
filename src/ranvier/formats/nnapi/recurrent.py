"""LSTM, RNN and SVDF. Their state goes in and comes out as operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    FLAG,
    FLOATS,
    INT,
    INTS,
    REAL,
    SAME,
    Form,
    Kind,
    one_of,
    trailing,
)
from ranvier.formats.recipes import recurrent, recurrent_float, recurrent_integer
from ranvier.formats.recipes.recurrent import (
    GATES,
    LSTM_AUXILIARY,
    LSTM_NORMS,
    LSTM_WEIGHTS,
    Cell,
    Lstm,
    stacked,
)
from ranvier.graph.types import Quantization
from ranvier.ops.tensor import Tensor

_DIRECTIONS = ("forward_", "backward_")
_LSTM_STATE = ("output_state", "cell_state")
_INPUT_GATE_EXTRAS = ("cell_to_input_weights", "input_gate_bias", "input_layer_norm_weights")
_RNN_WEIGHTS = ("weights", "recurrent_weights", "bias")
_RNN_STATE = ("hidden_state",)
_OPTIONAL = SAME.optional()
_STEP, _SEQUENCE = {"input": SAME.of_rank(2)}, {"input": SAME.of_rank(3)}
_ACTIVATION = {"activation": INT.optional()}
_CLIPS = {"cell_clip": REAL.optional(), "projection_clip": REAL.optional()}
_INT8 = one_of(OperandType.TENSOR_QUANT8_SYMM)
_INT16 = one_of(OperandType.TENSOR_QUANT16_SYMM)


def _form(names: Sequence[str], kind: Kind = SAME, prefixes: Iterable[str] = ("",)) -> Form:
    return {prefix + name: kind for prefix in prefixes for name in names}


def _outputs(*counts: int) -> list[Form]:
    return [{f"output_{place}": SAME for place in range(count)} for count in counts]


def _state(op: NnapiOperator, names: Sequence[str], prefix: str = "") -> list[Tensor]:
    return [op.tensor(prefix + name) for name in names]


def _run_sequence(op: NnapiOperator, cell: Cell, state: Sequence[str]) -> list[Tensor]:
    x, time_major = op.tensor("input"), op.integer("time_major")
    op.require(time_major in (0, 1), because=f"time_major must be 0 or 1, not {time_major}")
    run = recurrent.run_sequence(cell, x, _state(op, state), time_major=bool(time_major))
    return [run.output, *run.state]


def _run_both_ways(op: NnapiOperator, cells: Sequence[Cell], state: Sequence[str]) -> list[Tensor]:
    links = (name for name in op.declared if "_auxiliary_" in name)
    outputs, after = recurrent.run_both_ways(
        cells,
        op.tensor("input"),
        [_state(op, state, direction) for direction in _DIRECTIONS],
        time_major=op.flag("time_major"),
        merge=op.flag("merge_outputs"),
        auxiliary=op.optional("auxiliary_input"),
        is_cross_linked=any(map(op.has, links)),
    )
    counts = len(outputs), len(outputs) + len(after)
    because = f"merge_outputs makes {counts[0]} or {counts[1]} outputs, not {len(op.outputs)}"
    op.require(len(op.outputs) in counts, because=because)
    return outputs + after


def _read_lstm(op: NnapiOperator, prefix: str = "") -> Lstm:
    clips = [op.real(name, default=0) for name in _CLIPS]
    lstm = recurrent.read_lstm(lambda name: op.optional(prefix + name), *clips)
    if "input" not in lstm.gates:
        # NNAPI's own cases leave parts of an input gate behind when they take its weights away.
        op.no_effect(*(prefix + name for name in _INPUT_GATE_EXTRAS))
    return lstm


def _lstm_cell(op: NnapiOperator, prefix: str = "") -> recurrent_float.LstmCell:
    return recurrent_float.lstm_cell(_read_lstm(op, prefix), op.integer("activation", 0))


_LSTM = _form(LSTM_WEIGHTS, _OPTIONAL) | _form(_LSTM_STATE) | _ACTIVATION | _CLIPS


@operation(Op.LSTM, FLOATS, trailing(_STEP | _LSTM, _form(LSTM_NORMS)), _outputs(4))
def lstm(op: NnapiOperator) -> list[Tensor]:
    x, cell = op.tensor("input"), _lstm_cell(op)
    run = recurrent.run_step(cell, x, _state(op, _LSTM_STATE))
    scratch = x.like(0).broadcast_to(x.shape[0], len(cell.lstm.gates) * cell.lstm.units)
    return [scratch, *run.state, run.output]


@operation(
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM,
    FLOATS,
    _SEQUENCE | _LSTM | {"time_major": FLAG} | _form(LSTM_NORMS, _OPTIONAL),
    _outputs(1, 3),
)
def sequence_lstm(op: NnapiOperator) -> list[Tensor]:
    return _run_sequence(op, _lstm_cell(op), _LSTM_STATE)


@operation(
    Op.BIDIRECTIONAL_SEQUENCE_LSTM,
    FLOATS,
    _SEQUENCE
    | _form(LSTM_WEIGHTS, _OPTIONAL, _DIRECTIONS)
    | _form(_LSTM_STATE, SAME, _DIRECTIONS)
    | {"auxiliary_input": _OPTIONAL}
    | _form(LSTM_AUXILIARY, _OPTIONAL, _DIRECTIONS)
    | _ACTIVATION
    | _CLIPS
    | {"merge_outputs": FLAG, "time_major": FLAG}
    | _form(LSTM_NORMS, _OPTIONAL, _DIRECTIONS),
    _outputs(1, 2, 5, 6),
)
def bidirectional_lstm(op: NnapiOperator) -> list[Tensor]:
    return _run_both_ways(op, [_lstm_cell(op, way) for way in _DIRECTIONS], _LSTM_STATE)


def _quantized_kind(name: str) -> Kind:
    kind = INTS if name.endswith("bias") else _INT16 if name.startswith("cell_to") else _INT8
    return kind.optional()


@operation(
    Op.QUANTIZED_LSTM,
    (OperandType.TENSOR_QUANT8_ASYMM_SIGNED,),
    _STEP
    | {name: _quantized_kind(name) for name in LSTM_WEIGHTS}
    | {"output_state": SAME, "cell_state": _INT16}
    | _form(LSTM_NORMS, _INT16.optional())
    | _CLIPS
    | {f"{gate}_gate_scale": REAL for gate in GATES}
    | {"hidden_zero_point": INT, "hidden_scale": REAL},
    {"output_state": SAME, "cell_state": _INT16, "output": SAME},
)
def quantized_lstm(op: NnapiOperator) -> list[Tensor]:
    x, state = op.tensor("input"), _state(op, _LSTM_STATE)
    scales = {gate: op.real(f"{gate}_gate_scale") for gate in GATES}
    hidden = Quantization.per_tensor(op.real("hidden_scale"), op.integer("hidden_zero_point"))
    cell = recurrent_integer.WideGateCell.of(_read_lstm(op), x, state[0], scales, hidden)
    run = recurrent.run_step(cell, x, state)
    return [*run.state, run.output]


@operation(
    Op.QUANTIZED_16BIT_LSTM,
    (OperandType.TENSOR_QUANT8_ASYMM,),
    _STEP
    | {f"{source}_to_{gate}_weights": SAME for source in ("input", "recurrent") for gate in GATES}
    | {f"{gate}_gate_bias": INTS for gate in GATES}
    | {"cell_state": _INT16, "output_state": SAME},
    {"cell_state": _INT16, "output": SAME},
)
def quantized_16bit_lstm(op: NnapiOperator) -> list[Tensor]:
    order = ("input", "cell", "forget", "output")
    from_input, from_state, bias = (
        stacked([op.tensor(name.format(gate)) for gate in order])
        for name in ("input_to_{}_weights", "recurrent_to_{}_weights", "{}_gate_bias")
    )
    encodings = {each.quantization for name, each in op.declared.items() if "weights" in name}
    op.require(len(encodings) == 1, because="all the weights must have one scale and zero point")
    x, (output, cell) = op.tensor("input"), _state(op, _LSTM_STATE)
    # NNAPI puts the recurrent weights first, though it puts the input before the output.
    weights, scale = from_state.concat([from_input], 1), op.declared["input_gate_bias"].scale
    step = recurrent_integer.basic_lstm(x, output, cell, weights, bias, scale)
    return [step.cell, step.output]


def _rnn_cell(op: NnapiOperator, prefix: str = "") -> Cell:
    weights, from_state, bias = (op.tensor(prefix + name) for name in _RNN_WEIGHTS)
    code, link = op.integer("activation", 0), op.optional(prefix + "auxiliary_weights")
    return recurrent_float.rnn_cell(weights, from_state, bias, code, link)


_RNN = _form(_RNN_WEIGHTS + _RNN_STATE) | _ACTIVATION


@operation(Op.RNN, FLOATS, _STEP | _RNN, _outputs(2))
def rnn(op: NnapiOperator) -> list[Tensor]:
    run = recurrent.run_step(_rnn_cell(op), op.tensor("input"), _state(op, _RNN_STATE))
    return [*run.state, run.output]


@operation(
    Op.UNIDIRECTIONAL_SEQUENCE_RNN, FLOATS, _SEQUENCE | _RNN | {"time_major": INT}, _outputs(1, 2)
)
def sequence_rnn(op: NnapiOperator) -> list[Tensor]:
    return _run_sequence(op, _rnn_cell(op), _RNN_STATE)


@operation(
    Op.BIDIRECTIONAL_SEQUENCE_RNN,
    FLOATS,
    _SEQUENCE
    | _form(_RNN_WEIGHTS + _RNN_STATE, SAME, _DIRECTIONS)
    | {"auxiliary_input": _OPTIONAL}
    | _form(["auxiliary_weights"], _OPTIONAL, _DIRECTIONS)
    | _ACTIVATION
    | {"time_major": FLAG, "merge_outputs": FLAG},
    _outputs(1, 2, 3, 4),
)
def bidirectional_rnn(op: NnapiOperator) -> list[Tensor]:
    return _run_both_ways(op, [_rnn_cell(op, way) for way in _DIRECTIONS], _RNN_STATE)


@operation(
    Op.SVDF,
    FLOATS,
    _STEP
    | {"feature_weights": SAME, "time_weights": SAME, "bias": _OPTIONAL, "state": SAME}
    | {"rank": INT}
    | _ACTIVATION,
    _outputs(2),
)
def svdf(op: NnapiOperator) -> list[Tensor]:
    """The state has a place for the newest step, which is empty going in and coming out."""
    x, features, times = map(op.tensor, ("input", "feature_weights", "time_weights"))
    layer = recurrent_float.Svdf(features, times, op.optional("bias"), op.integer("rank"))
    memory = layer.memory(x, op.tensor("state"))
    batch, filters, length = memory.shape
    past, code = memory.slice(2, 0, length - 1), op.integer("activation", 0)
    output, memory = recurrent_float.svdf(layer, x, past, code)
    state = memory.slice(2, 1, length - 1).pad([(0, 0), (0, 0), (0, 1)])
    return [state.reshape(batch, filters * length), output]
