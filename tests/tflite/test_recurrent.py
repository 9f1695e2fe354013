"""Recurrent cells against LiteRT, over streams of calls."""

from dataclasses import replace

import numpy as np
import pytest

import ranvier
from tests.support.tflite_models import Model, Spec, check

BATCH, STEPS, FEATURES, UNITS, PROJECTED = 2, 3, 5, 8, 6
CALLS = 4
TANH = 4
LSTM_VARIANTS = [
    "",
    "coupled",
    "peephole",
    "projection",
    "norm",
    "coupled peephole projection norm",
    "peephole projection norm",
]


class Layer(Model):
    """A model whose weights are random: floats, or bytes beside floats, or all integers."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.random, self.specs = kind, np.random.default_rng(0), []

    def stream(self, shape, **scaling):
        self.specs.append(Spec(shape, **scaling))
        return self.input(self.specs[-1])

    def state(self, *shape, **scaling):
        return self.tensor(Spec(shape, is_variable=True, **scaling))

    def floats(self, *shape):
        return self.constant(self.random.normal(0, 0.5, shape).astype(np.float32))

    def integers(self, shape, dtype, reach, scale):
        values = self.random.integers(-reach, reach, shape).astype(dtype)
        return self.constant(values, Spec(scale=scale * self.random.uniform(0.5, 1)))

    def weights(self, *shape):
        if self.kind == "float":
            return self.floats(*shape)
        return self.integers(shape, np.uint8 if self.kind == "old hybrid" else np.int8, 127, 0.008)

    def bias(self, size):
        is_integer = self.kind == "integer"
        return self.integers(size, np.int32, 4000, 1e-4) if is_integer else self.floats(size)

    def peephole(self):
        is_integer = self.kind == "integer"
        return self.integers(UNITS, np.int16, 30000, 3e-5) if is_integer else self.weights(UNITS)

    def norm(self):
        is_integer = self.kind == "integer"
        return self.integers(UNITS, np.int16, 30000, 5e-5) if is_integer else self.floats(UNITS)

    def gates(self, variant, make, count=4):
        return [None if "coupled" in variant else make(), *(make() for _ in range(count - 1))]

    def lstm_weights(self, variant, features=FEATURES):
        def recurrent():
            if "diagonal" in variant:
                return self.floats(UNITS)
            return self.weights(UNITS, width(variant))

        projection = [self.weights(PROJECTED, UNITS), self.bias(PROJECTED)]
        return [
            *self.gates(variant, lambda: self.weights(UNITS, features)),
            *self.gates(variant, recurrent),
            *(self.gates(variant, self.peephole, 3) if "peephole" in variant else [None] * 3),
            *self.gates(variant, lambda: self.bias(UNITS)),
            *(projection if "projection" in variant else [None] * 2),
        ]

    def norms(self, variant):
        return self.gates(variant, self.norm) if "norm" in variant else [None] * 4

    def rnn_operands(self, features=FEATURES):
        weights = self.weights(UNITS, features), self.weights(UNITS, UNITS)
        return [*weights, self.bias(UNITS), self.state(BATCH, UNITS)]

    def check(self, *outputs):
        def draw(spec):
            if spec.dtype == np.float32:
                return self.random.normal(0, 1, spec.shape).astype(np.float32)
            limits = np.iinfo(spec.dtype)
            return self.random.integers(limits.min, limits.max, spec.shape, spec.dtype)

        runs = [[draw(spec) for spec in self.specs] for _ in range(CALLS)]
        expected = check(self.outputs(*outputs).to_bytes(), *runs)
        assert len(np.unique(expected[-1][0])) > 1


def width(variant):
    return PROJECTED if "projection" in variant else UNITS


def sequence_shape(time_major, features=FEATURES):
    return (STEPS, BATCH, features) if time_major else (BATCH, STEPS, features)


def lstm_form(form, batch=BATCH):
    """The operator, the shape of its input, and the options that say so."""
    if form == "step":
        return "LSTM", (batch, FEATURES), {}
    time_major = form == "time major"
    return "UNIDIRECTIONAL_SEQUENCE_LSTM", sequence_shape(time_major), {"timeMajor": time_major}


def check_float_lstm(kind, variant, form, **options):
    model, (name, shape, layout) = Layer(kind), lstm_form(form)
    x, state = model.stream(shape), [model.state(BATCH, n) for n in (width(variant), UNITS)]
    operands = [x, *model.lstm_weights(variant), *state, *model.norms(variant)]
    options = {"fusedActivationFunction": TANH, "cellClip": 0.9, "projClip": 0.7} | options
    model.check(model.op(name, operands, **layout, **options))


@pytest.mark.parametrize("kind", ["float", "hybrid"])
@pytest.mark.parametrize("variant", LSTM_VARIANTS)
@pytest.mark.parametrize("form", ["step", "batch major"])
def test_lstm(kind, variant, form):
    check_float_lstm(kind, variant, form)


@pytest.mark.parametrize(
    ("kind", "variant", "form", "options"),
    [
        ("float", "", "time major", {"cellClip": 0}),
        ("float", "projection", "time major", {"projClip": 0, "fusedActivationFunction": 3}),
        ("float", "diagonal", "time major", {"diagonalRecurrentTensors": True}),
        ("hybrid", "diagonal", "time major", {"diagonalRecurrentTensors": True}),
        ("hybrid", "projection", "time major", {"asymmetricQuantizeInputs": True}),
        ("old hybrid", "peephole projection", "step", {}),
    ],
)
def test_lstm_options(kind, variant, form, options):
    check_float_lstm(kind, variant, form, **options)


def check_integer_lstm(variant, form, cell_scale, steps, batch=BATCH, **options):
    model, (name, shape, layout) = Layer("integer"), lstm_form(form, batch)
    output = {"dtype": np.int8, "scale": 0.011, "zero_point": -7}
    x = model.stream(shape, dtype=np.int8, scale=0.01, zero_point=5)
    state = [
        model.state(batch, width(variant), **output),
        model.state(batch, UNITS, dtype=np.int16, scale=cell_scale),
    ]
    operands = [x, *model.lstm_weights(variant), *state, *model.norms(variant)]
    result = model.op(name, operands, Spec(**output), intermediates=steps, **layout, **options)
    model.check(result, state[1])


def wide_steps():
    gates = [Spec(dtype=np.int16, scale=scale) for scale in (2e-4, 3e-4, 1e-4, 4e-4)]
    return [*gates, Spec(dtype=np.int8, scale=0.005, zero_point=11)]


@pytest.mark.parametrize("variant", LSTM_VARIANTS)
@pytest.mark.parametrize("form", ["step", "batch major"])
def test_integer_lstm(variant, form):
    check_integer_lstm(variant, form, 2.0**-11, wide_steps(), cellClip=1.1, projClip=0.9)


@pytest.mark.parametrize("exponent", [-15, -13, -9])
def test_integer_lstm_cell_scales(exponent):
    check_integer_lstm("peephole projection", "time major", 2.0**exponent, wide_steps())


@pytest.mark.parametrize("clip", [0, 0.6, 3])
def test_lstm_with_eight_bit_gates(clip):
    steps = [
        Spec(dtype=np.int8, scale=(0.02 if i % 3 else 0.001) * (1 + i / 10), zero_point=i - 4)
        for i in range(12)
    ]
    variant = "coupled projection norm"
    # A large batch meets the few values at which a tanh or a rounding could differ.
    check_integer_lstm(variant, "step", 2.0**-15, steps, batch=500, cellClip=clip, projClip=clip)


@pytest.mark.parametrize("kind", ["float", "integer"])
@pytest.mark.parametrize("keeps_state", [True, False])
def test_basic_lstm(kind, keeps_state):
    model, shape = Layer(kind), (4 * UNITS, FEATURES + UNITS)
    output, cell, sums = {}, {}, {}
    if kind == "float":
        weights = model.floats(*shape)
    else:
        output = {"dtype": np.uint8, "scale": 1 / 128, "zero_point": 128}
        cell, sums = ({"dtype": np.int16, "scale": 2.0**power} for power in (-11, -12))
        values = model.random.integers(0, 256, shape, np.uint8)
        weights = model.constant(values, Spec(scale=0.008, zero_point=100))
    x = model.stream((BATCH, FEATURES), **output)
    state = [
        model.state(BATCH, UNITS, **form) if keeps_state else model.stream((BATCH, UNITS), **form)
        for form in (output, cell)
    ]
    operands = [x, state[0], weights, model.bias(4 * UNITS), state[1]]
    results = [Spec(**form) for form in (output, cell, output, sums)]
    model.check(*model.op("LSTM", operands, results, kernelType=1, fusedActivationFunction=TANH))


def check_both_ways(model, name, operands, time_major, merge):
    options = {"timeMajor": time_major, "mergeOutputs": merge, "fusedActivationFunction": TANH}
    model.check(*model.op(name, operands, [Spec()] * (1 if merge else 2), **options))


# LiteRT is no oracle for merged batch-major outputs: it then reads past the end of the state.
@pytest.mark.parametrize(
    ("kind", "linking", "time_major", "merge"),
    [
        ("float", "none", True, False),
        ("float", "cross", True, True),
        ("float", "cross", False, False),
        ("float", "parallel", False, False),
        ("hybrid", "cross", True, False),
        ("hybrid", "parallel", True, True),
    ],
)
def test_bidirectional_lstm(kind, linking, time_major, merge):
    model, variants = Layer(kind), ("coupled peephole projection", "projection")
    x = model.stream(sequence_shape(time_major))
    auxiliary = None if linking == "none" else model.stream(sequence_shape(time_major))
    weights = [index for variant in variants for index in model.lstm_weights(variant)]
    state = [model.state(BATCH, n) for variant in variants for n in (width(variant), UNITS)]
    links = [i for v in variants for i in model.gates(v, lambda: model.weights(UNITS, FEATURES))]
    operands = [x, *weights, *state, auxiliary, *(links if linking == "cross" else [None] * 8)]
    check_both_ways(model, "BIDIRECTIONAL_SEQUENCE_LSTM", operands, time_major, merge)


# Nor for hybrid time-major cells, which it runs once for each step, nor for batch-major parallel
# linking, which it ignores.
@pytest.mark.parametrize(
    ("kind", "linking", "time_major", "merge"),
    [
        ("float", "none", False, True),
        ("float", "cross", True, True),
        ("float", "cross", False, False),
        ("float", "parallel", True, False),
        ("hybrid", "none", False, True),
        ("hybrid", "cross", False, False),
    ],
)
def test_bidirectional_rnn(kind, linking, time_major, merge):
    model = Layer(kind)
    x = model.stream(sequence_shape(time_major))
    auxiliary = None if linking == "none" else model.stream(sequence_shape(time_major))
    links = [model.weights(UNITS, FEATURES) if linking == "cross" else None for _ in range(2)]
    operands = [x, *model.rnn_operands(), *model.rnn_operands(), auxiliary, *links]
    check_both_ways(model, "BIDIRECTIONAL_SEQUENCE_RNN", operands, time_major, merge)


@pytest.mark.parametrize("activation", range(6))
def test_rnn_activations(activation):
    model = Layer("float")
    operands = [model.stream((BATCH, FEATURES)), *model.rnn_operands()]
    model.check(model.op("RNN", operands, fusedActivationFunction=activation))


@pytest.mark.parametrize(
    ("kind", "time_major", "asymmetric"),
    [
        ("float", True, False),
        ("float", False, False),
        ("hybrid", True, True),
        ("hybrid", False, False),
    ],
)
def test_sequence_rnn(kind, time_major, asymmetric):
    model = Layer(kind)
    operands = [model.stream(sequence_shape(time_major)), *model.rnn_operands()]
    options = {"timeMajor": time_major, "asymmetricQuantizeInputs": asymmetric}
    model.check(
        model.op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, fusedActivationFunction=1, **options)
    )


@pytest.mark.parametrize("kind", ["float", "hybrid", "integer"])
@pytest.mark.parametrize(("rank", "memory", "biased"), [(1, 3, True), (2, 1, False), (4, 2, True)])
def test_svdf(kind, rank, memory, biased):
    model, bytes, words = Layer(kind), {}, {}
    times = model.weights(UNITS, memory)
    if kind == "integer":
        bytes = {"dtype": np.int8, "scale": 0.02, "zero_point": -9}
        words = {"dtype": np.int16, "scale": 1e-4}
        times = model.integers((UNITS, memory), np.int16, 9000, 1e-4)
    x = model.stream((BATCH, FEATURES), **bytes)
    bias = model.bias(UNITS // rank) if biased else None
    state = model.state(BATCH, UNITS * memory, **words)
    operands = [x, model.weights(UNITS, FEATURES), times, bias, state]
    options = {"rank": rank, "fusedActivationFunction": 1, "asymmetricQuantizeInputs": rank == 4}
    model.check(model.op("SVDF", operands, Spec(**bytes), **options))


def test_svdf_multiplies_its_scales_in_float64():
    """One last bit of a multiplier shows in only a few elements of a large state."""
    model, batch = Layer("integer"), 4000
    bytes = {"dtype": np.int8, "scale": 0.0173, "zero_point": -9}
    state = model.state(batch, UNITS, dtype=np.int16, scale=1.37e-4)
    weights = model.weights(UNITS, FEATURES), model.integers((UNITS, 1), np.int16, 9000, 1e-4)
    operands = [model.stream((batch, FEATURES), **bytes), *weights, None, state]
    model.check(model.op("SVDF", operands, Spec(**bytes), rank=1, fusedActivationFunction=1), state)


def test_vast_weights_that_are_inputs_cost_nothing_to_lower():
    model, units = Layer("hybrid"), 1 << 29
    x, weights = model.input(Spec((1, 1))), model.input(Spec((units, 1), np.int8, 0.1))
    times, state = model.input(Spec((units, 1))), model.state(1, units)
    model.outputs(model.op("SVDF", [x, weights, times, None, state], rank=1))
    assert ranvier.load(model.to_bytes()).outputs[0].shape == (1, units)


def test_a_sequence_may_have_any_length():
    model = Layer("float")
    operands = [model.input(Spec((BATCH, -1, FEATURES))), *model.rnn_operands()]
    model.outputs(model.op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, fusedActivationFunction=TANH))
    for steps in (1, 7):
        check(model.to_bytes(), [model.random.random((BATCH, steps, FEATURES), np.float32)])


@pytest.mark.parametrize(
    ("position", "wrong", "match"),
    [
        (2, None, "input_to_forget_weights are missing"),
        (1, None, "input_to_input_weights are missing"),
        (6, Spec((UNITS, 3)), "the forget gate's recurrent weights"),
        (10, Spec((UNITS,)), "cell_to_input_weights are missing"),
        (13, Spec((1,)), "the forget gate's bias"),
        (17, Spec((UNITS,)), "no projection weights"),
        (19, Spec((1, UNITS), is_variable=True), "for each item of the batch"),
    ],
)
def test_an_lstm_that_does_not_fit_together_is_refused(position, wrong, match):
    model = Layer("float")
    state = [model.state(BATCH, UNITS) for _ in range(2)]
    operands = [model.stream((BATCH, FEATURES)), *model.lstm_weights(""), *state]
    operands[position] = wrong and model.tensor(replace(wrong, is_variable=True))
    model.outputs(model.op("LSTM", operands))
    with pytest.raises(ranvier.Error, match=match):
        ranvier.load(model.to_bytes()).compile(["reference"])
