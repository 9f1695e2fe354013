"""Loops whose passes constants decide: their sizes, their export and their estimates."""

import numpy as np
import pytest

from ranvier import UnsupportedError, load, ops
from ranvier.formats.recipes import control, slicing
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.model import internals
from ranvier.tools.export import export, fixed_graph
from ranvier.tools.export.machines import Machine
from tests.cli.test_export import BASELINE, HERE, run_exported
from tests.support import needs
from tests.support.sketches import sketch


def counted(step, passes, shape, *, backwards=False):
    """A model of `for i in range(passes): x = step(x, i)`, where `i` is a size."""

    def loop(tensors):
        def body(builder, operands):
            count, i, x = operands
            (size,) = builder.read_sizes(i.value)
            return [count + 1, i - 1 if backwards else i + 1, step(x, size)]

        x = tensors[0]
        counters = (x.like(n).cast(np.dtype(np.int32)) for n in (0, backwards * (passes - 1)))
        return control.loop(lambda _, t: [t[0].compare("<", passes)], body, [*counters, x])[2]

    return sketch([("x", shape)], [("WHILE", loop)])


def joined(*parts):
    return parts[0].apply(ops.Concat(0), *parts[1:])


def double_item(x, i):
    before, item, after = (
        slicing.slice_range(x, 0, *s) for s in ((0, i), (i, i + 1), (i + 1, 999))
    )
    return joined(before, item + item, after)


def append_sine(x, i):
    return joined(x, slicing.slice_range(x, 0, 0, i + 1).unary("sin"))


@pytest.mark.parametrize("backwards", [False, True])
def test_writing_at_a_counter_keeps_the_loop_and_has_fixed_sizes(backwards):
    model = counted(double_item, 300, (400, 2), backwards=backwards)
    nodes = list(fixed_graph(model).walk())
    assert any(isinstance(node.op, ops.While) for node in nodes)
    assert all(value.type.is_static for node in nodes for value in node.outputs)
    x = np.arange(800, dtype=np.float32).reshape(400, 2)
    (y,) = model.compile(devices=["cpu"], fallback=False).run(x)
    np.testing.assert_array_equal(y, np.concatenate([2 * x[:300], x[300:]]))


def test_a_loop_that_grows_a_tensor_is_unrolled(tmp_path):
    model = counted(append_sine, 4, (1,))
    x = expected = np.float32([1])
    for i in range(4):
        expected = np.concatenate([expected, np.sin(expected[: i + 1])])
    np.testing.assert_allclose(evaluate(fixed_graph(model), [x], Context())[0], expected, 1e-6)
    machine = Machine.named("x86-64", None)
    assert export(model, {}, machine, tmp_path, "net").object_bytes
    with pytest.raises(UnsupportedError, match="no heap"):
        export(counted(append_sine, 1000, (1,)), {}, machine, tmp_path, "net")


def test_an_exported_lstm_returns_the_sequence_that_litert_does(tmp_path):
    litert = needs.module("ai_edge_litert.interpreter", "ai-edge-litert")
    path = needs.shared("cases", "commands", "keras3_lstm_sequences.tflite")
    x = np.random.default_rng(0).normal(size=(1, 10, 3)).astype(np.float32)
    runner = litert.Interpreter(str(path)).get_signature_runner()
    (expected,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    written = run_exported(tmp_path, path, HERE, BASELINE, x.tobytes())
    np.testing.assert_allclose(np.frombuffer(written, np.float32), expected.ravel(), atol=1e-6)
    np.testing.assert_allclose(load(path).compile().run(x)[0], expected, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_loop_is_estimated_by_its_passes(device):
    def estimate(passes):
        model = counted(lambda x, i: x.unary("sin"), passes, (64,))
        (step,) = internals.plan(model.compile(devices=[device], fallback=False)).steps
        return step.seconds

    assert estimate(200) == pytest.approx(100 * estimate(2), rel=0.1)
