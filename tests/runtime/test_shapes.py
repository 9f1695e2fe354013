"""Which plan runs which inputs, and what the caller is told when none can."""

import numpy as np
import pytest

import ranvier
from ranvier import ResultCode, ops
from ranvier.graph.source import Conventions
from ranvier.graph.types import f32, i32
from ranvier.model import internals
from tests.support import needs
from tests.support.mock_device import MockDevice
from tests.support.sketches import DOUBLE, POSITIVES, SIN, accumulator, doubler, floats, sketch

ADD = ("ADD", lambda t: t[0] + t[1])
POOL = ("MAX_POOL_2D", lambda t: t[-1].apply(ops.Pool2d("max", (3, 3))))
FEATURES = ("FULLY_CONNECTED", lambda t: t[-1].apply(ops.MatMul(), np.ones((4, 2))))
SUM = ("SUM", lambda t: t[0].reduce("add", [int(t[0].builder.static(t[1].value))], keep=False))


def counted(model, **options):
    device = MockDevice(name="cpu", transfer=0)
    return model.compile([device], **options), device.prepared


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=f32).reshape(shape)


def test_outputs_have_inferred_shapes():
    model = sketch([("image", ("batch", "height", 8, 3))], [POOL])
    assert str(model.outputs[0].shape) == "(batch, height - 2, 6, 3)"
    assert model.compile(shapes={"image": (2, 5, 8, 3)}).outputs[0].shape == (2, 3, 6, 3)
    assert str(model.compile(shapes={0: (1, "h", 4, 3)}).outputs[0].shape) == "(1, h - 2, 2, 3)"
    assert doubler(None).outputs[0].shape is None


def test_a_model_that_contradicts_itself_says_so_before_it_runs():
    model = sketch([("x", ("batch", 5))], [FEATURES])
    for ask in (model.compile, lambda: model.outputs):
        with pytest.raises(ranvier.ShapeError, match="FULLY_CONNECTED"):
            ask()


@pytest.mark.parametrize(("declared", "compiles"), [(("n", "m"), 1), ((2, 2), 3), (None, 1)])
def test_a_new_shape_does_not_compile_again(declared, compiles):
    compiled, prepared = counted(doubler(declared))
    execution = compiled.execution()
    for shape in [(3, 4), (2, 2), (5, 1), (1, 7), (3, 4), (2, 9)]:
        np.testing.assert_array_equal(compiled.run(ramp(*shape))[0], 2 * ramp(*shape))
        execution.set_input("x", ramp(*shape))
        execution.compute()
        assert execution.output_shape(0) == shape
    assert len(prepared) == compiles


def test_the_declared_shape_keeps_its_own_plan():
    compiled = doubler((2, 2)).compile()
    assert internals.plan(compiled, [ramp(3, 2)]) is not internals.plan(compiled)
    assert internals.plan(compiled, [ramp(2, 2)]) is internals.plan(compiled)


def test_an_unknown_rank_costs_a_compile_for_each_rank():
    compiled, prepared = counted(doubler(None))
    assert (prepared, compiled.placement[0].device) == ([], "cpu")
    for shape in [(), (3,), (2, 3), (4,), (), (5, 1)]:
        assert compiled.run(np.ones(shape, f32))[0].shape == shape
    assert len(prepared) == 3


@pytest.mark.parametrize("declared", [("n", 3), (2, 3), None])
def test_empty_tensors_go_in_and_come_out_with_no_plan_of_their_own(declared):
    compiled = doubler(declared).compile()
    assert compiled.run(ramp(0, 3))[0].shape == (0, 3)
    assert internals.plan(compiled, [ramp(0, 3)]) is internals.plan(compiled, [ramp(5, 3)])


def test_inputs_resized_in_step_may_later_differ():
    compiled, prepared = counted(sketch([("a", (2, 3)), ("b", (2, 3))], [ADD]))
    for a, b in [(4, 4), (5, 5), (6, 1), (1, 3), (7, 7)]:
        np.testing.assert_array_equal(
            compiled.run(ramp(a, 3), ramp(b, 3))[0], ramp(a, 3) + ramp(b, 3)
        )
    assert len(prepared) == 3


def test_a_symbol_that_the_file_repeats_wrongly_is_forgiven():
    join = ("CONCAT", lambda t: t[0].concat([t[1]], 0))
    compiled = sketch([("a", ("n",)), ("b", ("n",))], [join]).compile()
    assert compiled.run(ramp(2), ramp(3))[0].shape == (5,)


def test_a_lowering_that_must_know_an_extent_gets_concrete_shapes():
    choose = ("CHOOSE", lambda t: t[0] + (1 if t[0].shape[0] >= 3 else 2))
    model = sketch([("x", ("n",))], [choose])
    assert model.outputs[0].shape is None
    compiled = model.compile()
    assert [compiled.run(np.zeros(n, f32))[0][0] for n in (2, 3, 2)] == [2, 1, 2]


def test_an_attribute_that_arrives_as_an_input_is_specialised_on():
    compiled, prepared = counted(sketch([("x", ("n", 3)), ("axis", (), i32)], [SUM]))
    execution, axis = compiled.execution(), np.zeros((), i32)
    execution.set_input("axis", axis)
    for rows, axis[...] in [(2, 0), (2, 1), (4, 0), (4, 1), (4, 0)]:
        expected = ramp(rows, 3).sum(axis)
        np.testing.assert_array_equal(compiled.run(ramp(rows, 3), axis)[0], expected)
        execution.set_input("x", ramp(rows, 3))
        execution.compute()
        np.testing.assert_array_equal(execution.output(0), expected)
    assert len(prepared) == 2
    with pytest.raises(ranvier.ShapeError, match="no axis 5"):
        compiled.run(ramp(2, 3), 5)


def test_the_number_of_specialised_plans_is_bounded():
    shift = ("SHIFT", lambda t: t[0] + int(t[0].builder.static(t[1].value)))
    compiled, prepared = counted(sketch([("x", (1,)), ("by", (), i32)], [shift]))
    for by in [*range(100), 99, 0]:
        assert compiled.run(floats(0), by)[0] == by
    assert len(prepared) == 101


def test_an_optional_input_may_be_omitted():
    maybe = ("ADD", lambda t: t[0] + (t[1] or 10))
    compiled = sketch([("x", (1,)), ("bias", (1,))], [maybe]).compile()
    found = [compiled.run(floats(1), bias)[0] for bias in (floats(2), None, None, floats(3))]
    assert found == [3, 11, 11, 4]


def test_a_wrong_shape_names_the_input_the_operator_and_the_remedy():
    compiled, prepared = counted(sketch([("audio", (1, 4))], [SIN, FEATURES]))
    with pytest.raises(ranvier.ShapeError) as caught:
        compiled.run(ramp(1, 5))
    error = caught.value
    assert error.where == "sketch, operator 1 (FULLY_CONNECTED)"
    assert "input 'audio' is [1, 5]" in error.cause
    assert error.remedy.startswith("give 'audio' the shape [1, 4]")
    assert (error.code, len(prepared)) == (ResultCode.BAD_DATA, 1)
    assert compiled.run(ramp(1, 4))[0].shape == (1, 2)


def test_a_size_that_is_too_small_says_what_would_do():
    compiled = sketch([("image", (1, "height", 8, 3))], [POOL]).compile()
    with pytest.raises(ranvier.ShapeError, match="height >= 3, but height is 2"):
        compiled.run(ramp(1, 2, 8, 3))


def reshape(*shape):
    return "RESHAPE", lambda t: t[0].reshape(*shape)


BAKED = {
    "fixed size": [reshape(1, 6)],
    "inferred size": [reshape(1, -1), ("SOFTMAX", lambda t: t[1].apply(ops.Softmax()))],
    "joined": [reshape(1, -1, 3), ("CONCAT", lambda t: t[1].concat([-t[1]], 1))],
    "sliced": [("STRIDED_SLICE", lambda t: t[0].slice(0, 0, 1).slice(1, 1, 1))],
    "merged and back": [
        reshape(-1, 3),
        ("MEAN", lambda t: t[1].reshape(1, -1, 3).reduce("add", [1], keep=False)),
    ],
    "gathered": [("GATHER", lambda t: t[0].gather(np.int32(0), 0))],
    "interleaved": [("ANY", lambda t: t[0].transpose(1, 0, 2).reshape(1, -1, 3))],
    "running total": [("ANY", lambda t: t[0].apply(ops.Accumulate("add", 0)))],
    "no batch axis": [reshape(3, 2)],
}


@pytest.mark.parametrize("shapes", [None, {"x": (3, 2, 3)}, {"x": ("batch", 2, 3)}])
@pytest.mark.parametrize("operators", BAKED.values(), ids=BAKED)
def test_a_baked_batch_gives_the_results_of_each_item_alone(operators, shapes):
    model = sketch([("x", (1, 2, 3))], operators)
    alone = model.compile(["reference"])
    compiled = model.compile(shapes=shapes)
    for batch in (3, 1, 5, 2):
        x = np.cos(ramp(batch, 2, 3))
        expected = np.concatenate([alone.run(item[None])[0] for item in x])
        np.testing.assert_allclose(compiled.run(x)[0], expected, atol=1e-6)
    assert internals.plan(compiled, [ramp(7, 2, 3)]) is internals.plan(compiled, [ramp(9, 2, 3)])
    assert {entry.device for entry in compiled.placement} == {"cpu"}


def test_a_declared_batch_that_the_graph_refuses_is_mapped_too():
    scale = ("MUL", lambda t: t[-1] * t[1])
    model = sketch([("x", ("batch", 2, 3)), ("scale", (1,))], [*BAKED["fixed size"], scale])
    found = model.compile().run(ramp(4, 2, 3), floats(2))[0]
    np.testing.assert_array_equal(found, 2 * ramp(4, 6))


@pytest.mark.parametrize(
    "name", ["precise_gru_while_f32", "mobilenet_v1_025_128_uint8", "dtln_stage1_hybrid"]
)
def test_real_models_with_a_baked_batch_take_a_batch(name):
    model = ranvier.load(needs.shared("models", "tflite", f"{name}.tflite"))
    compiled, rng = model.compile(), np.random.default_rng(0)
    batch = [
        (rng.random((3, *p.shape[1:])) * (255 if p.quantization else 1)).astype(p.dtype)
        for p in model.inputs
    ]
    alone = [compiled.run(*(x[i : i + 1] for x in batch)) for i in range(3)]
    for found, items in zip(compiled.run(*batch), zip(*alone, strict=True), strict=True):
        np.testing.assert_allclose(found, np.concatenate(items), atol=1e-6)


def test_a_model_that_means_to_combine_its_first_axis_still_does():
    total = sketch([("x", (1, 3))], [("SUM", lambda t: t[0].reduce("add", [0]))])
    np.testing.assert_array_equal(total.compile().run(ramp(2, 3))[0], ramp(2, 3))
    internals.source(total).conventions = Conventions(reduces_batches=True)
    for shapes in (None, {"x": (2, 3)}):
        assert total.compile(shapes=shapes).run(ramp(2, 3))[0].tolist() == [[3, 5, 7]]


def test_items_that_provably_never_meet_run_as_one_batch():
    compiled = sketch([("x", (1, 3, 4))], [reshape(-1, 4), FEATURES]).compile()
    assert compiled.run(ramp(5, 3, 4))[0].shape == (15, 2)
    assert not internals.plan(compiled, [ramp(5, 3, 4)]).admission.variant.per_item


def test_an_input_of_one_item_is_shared_by_a_batch_that_runs_item_by_item():
    flat = ("FLATTEN", lambda t: (t[0] + t[1]).reshape(1, -1).apply(ops.Softmax()))
    compiled = sketch([("x", (1, 4)), ("mask", (1, 4))], [flat]).compile()
    x, mask = np.cos(ramp(3, 4)), ramp(1, 4)
    expected = np.concatenate([compiled.run(item[None], mask)[0] for item in x])
    np.testing.assert_array_equal(compiled.run(x, mask)[0], expected)


def test_the_plan_for_an_input_does_not_depend_on_earlier_ones():
    rng = np.random.default_rng(0)
    shapes = [(1, 4, 4, 3), (2, 4, 4, 3), (2, 9, 9, 3), (1, 9, 4, 3), (3, 3, 3, 3), (0, 4, 4, 3)]
    model = sketch([("x", shapes[0])], [POOL])

    def variant(compiled, shape):
        return internals.plan(compiled, [ramp(*shape)]).admission.variant.key

    alone = {shape: variant(model.compile(["reference"]), shape) for shape in shapes}
    for threads in (1, 2, 3):
        compiled = model.compile(["reference"], threads)
        for number in rng.permutation(len(shapes)):
            assert variant(compiled, shapes[number]) == alone[shapes[number]]


def test_a_plan_for_some_outputs_computes_no_others():
    model = sketch([("x", (4,))], [DOUBLE, SIN], outputs=[1, 2])
    compiled, prepared = counted(internals.with_outputs(model, [0]))
    assert [y.tolist() for y in compiled.run(ramp(4))] == [[0, 2, 4, 6]]
    assert [node.origin.operator for node in prepared[0].nodes] == ["ADD"]


def test_inputs_that_are_no_batch_are_not_mapped():
    plus = sketch([("x", ("n", 2))], [("ADD", lambda t: t[0] + np.ones((4, 2)))]).compile()
    with pytest.raises(ranvier.ShapeError):
        plus.run(ramp(3, 2))
    stack = ("CONCAT", lambda t: t[0].concat([t[1]], 1))
    with pytest.raises(ranvier.ShapeError, match="'a' is"):
        sketch([("a", (1, 2)), ("b", (1, 2))], [stack]).compile().run(ramp(3, 2), ramp(1, 2))
    with pytest.raises(ranvier.ShapeError):
        accumulator().compile().run(ramp(6))


@pytest.mark.parametrize("devices", [["cpu"], ["reference"]])
def test_one_retry_is_enough_after_short_buffers(devices):
    model = sketch([("x", ("n",))], [DOUBLE, POSITIVES, SIN], outputs=[1, 2, 3])
    execution, x = model.compile(devices).execution(), floats(1, -2, 3, 4)
    execution.set_input(0, x)
    for position, size in enumerate([2, 100, 0]):
        execution.set_output(position, np.empty(size, f32))
    with pytest.raises(ranvier.OutputSizeError, match=r"'y0' .* needs 16 bytes") as caught:
        execution.compute()
    assert caught.value.code == ResultCode.OUTPUT_INSUFFICIENT_SIZE
    assert caught.value.outputs == [((4,), False), ((3,), True), ((3,), False)]
    assert execution.output_shape(2) == (3,)
    with pytest.raises(ranvier.StateError):
        execution.output(1)

    buffers = [np.empty(shape, f32) for shape, _ in caught.value.outputs]
    for position, buffer in enumerate(buffers):
        execution.set_output(position, buffer)
    execution.compute()
    np.testing.assert_allclose(buffers[2], np.sin([2, 6, 8]), atol=1e-6)
    x[:] = -1
    execution.compute()
    assert [execution.output_shape(i) for i in range(3)] == [(4,), (0,), (0,)]


@pytest.mark.parametrize("takes", [(), ("WHERE", "ADD"), ("ADD",), ("SIN",)])
def test_a_size_from_data_that_broadcasts_with_a_known_one_is_still_the_device_s(takes):
    model = sketch([("x", ("n",))], [POSITIVES, ADD, SIN], outputs=[2, 3])
    mock = MockDevice(takes, transfer=0, real="cpu")
    compiled = model.compile([mock, "cpu"], fallback=False)
    for x in (floats(1, 2, 3), floats(-1, 2, -3), floats(4)):
        total = x + x[x > 0]
        np.testing.assert_allclose(compiled.run(x), [total, np.sin(total)], atol=1e-6)


def test_a_short_buffer_is_found_before_running_when_shapes_are_known():
    mock = MockDevice()
    execution = doubler(("n",)).compile([mock]).execution()
    execution.set_input(0, ramp(5))
    execution.set_output(0, np.empty(4, f32))
    with pytest.raises(ranvier.OutputSizeError) as caught:
        execution.compute()
    assert (caught.value.outputs, mock.launches) == ([((5,), False)], 0)


def test_an_output_past_the_limit_is_refused():
    compiled = sketch([("a", ("n", 1)), ("b", (1, "m"))], [ADD]).compile()
    with pytest.raises(ranvier.LimitError):
        compiled.run(np.zeros((1 << 17, 1), f32), np.zeros((1, 1 << 17), f32))
