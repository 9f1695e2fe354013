"""The builder's life cycle and validation, and operations that no case pins down."""

import mmap
import pickle
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import ranvier
from ranvier import ResultCode, nnapi
from ranvier.graph.limits import MAX_NESTING
from ranvier.nnapi import ModelBuilder
from ranvier.nnapi import OperandType as Type
from ranvier.nnapi import OperationType as Op

FLOATS, BYTES, INTS = Type.TENSOR_FLOAT32, Type.TENSOR_QUANT8_ASYMM, Type.TENSOR_INT32
PER_CHANNEL = Type.TENSOR_QUANT8_SYMM_PER_CHANNEL
PAST_A_LIMIT = ResultCode.RESOURCE_EXHAUSTED_PERSISTENT


def refused(action, *arguments, match, code=ResultCode.BAD_DATA):
    with pytest.raises(ranvier.Error, match=match) as caught:
        action(*arguments)
    assert caught.value.code == code
    assert caught.value.where.startswith("NNAPI model")


def constant(builder, value, type=Type.INT32, **scaling):
    index = builder.add_operand(type, np.shape(value), **scaling)
    builder.set_operand_value(index, value)
    return index


def adder(shape=(2,)):
    """Operands 0 and 1 are inputs, 2 is the output, and 3 is the activation."""
    builder = ModelBuilder()
    a, b, total = (builder.add_operand(FLOATS, shape) for _ in range(3))
    builder.add_operation(Op.ADD, [a, b, constant(builder, 0)], [total])
    builder.identify_inputs_and_outputs([a, b], [total])
    return builder


def unary(code, x, *parameters, input=(FLOATS, 0, 0), output=(FLOATS, 0, 0)):
    """Run one operation, whose parameters are (value, type) and whose result has any shape."""
    builder = ModelBuilder()
    first = builder.add_operand(input[0], x.shape, *input[1:])
    result = builder.add_operand(output[0], [], *output[1:])
    builder.add_operation(code, [first, *(constant(builder, *p) for p in parameters)], [result])
    builder.identify_inputs_and_outputs([first], [result])
    return builder.finish().compile().run(x)[0]


def test_codes_are_nnapis():
    assert [int(code) for code in Op] == list(range(102))
    assert sorted(Type) == list(range(16))
    assert (Op.ARGMAX, Op.RANK, Type.TENSOR_QUANT8_ASYMM_SIGNED, Type.MODEL) == (39, 101, 14, 15)


def test_a_pickled_model_with_a_constant_still_runs_on_the_cpu():
    builder = adder()
    builder.identify_inputs_and_outputs([0], [2])
    builder.set_operand_value(1, [7, 11])
    compiled = pickle.loads(pickle.dumps(builder.finish())).compile(["cpu"], fallback=False)
    assert compiled.run([1, 2])[0].tolist() == [8, 13]


def test_a_finished_model_is_an_ordinary_one():
    model = adder((0, 2)).finish()
    assert isinstance(model, ranvier.Model)
    assert [len(port.shape) for port in model.inputs + model.outputs] == [2, 2, 2]
    compiled = pickle.loads(pickle.dumps(model)).compile()
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(compiled.run(x, x[:1])[0], x + x[:1])
    assert [(place.index, place.name) for place in compiled.placement] == [(0, "ADD")]


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ((16, [1]), "16 is not an OperandType"),
        ((10000, []), "OEM"),
        (("FLOAT32", []), "must be an integer"),
        ((Type.INT32, [1]), "is a scalar"),
        ((Type.MODEL, [1]), "is a scalar"),
        ((FLOATS, [-1]), "out of range"),
        ((FLOATS, [1] * 17), "out of range"),
        ((FLOATS, [1.5]), "list of integers"),
        ((FLOATS, 3), "list of integers"),
        ((FLOATS, [1 << 15, 1 << 15]), "past the limit"),
        ((FLOATS, [1], 1.0), "a scale of 0"),
        ((FLOATS, [1], 0.0, 1), "zero point of 0"),
        ((Type.INT32, [], 1.0), "a scale of 0"),
        ((Type.TENSOR_BOOL8, [1], 0.0, 1), "zero point of 0"),
        ((BYTES, [1]), "positive scale"),
        ((BYTES, [1], -1.0), "positive scale"),
        ((BYTES, [1], float("nan")), "positive scale"),
        ((BYTES, [1], 1e-60), "positive scale"),
        ((BYTES, [1], [1.0, 2.0]), "one number"),
        ((BYTES, [1], "1"), "must be float32"),
        ((BYTES, [1], 1.0, 256), "from 0 to 255"),
        ((Type.TENSOR_QUANT8_ASYMM_SIGNED, [1], 1.0, 128), "from -128 to 127"),
        ((Type.TENSOR_QUANT16_ASYMM, [1], 1.0, -1), "from 0 to 65535"),
        ((Type.TENSOR_QUANT8_SYMM, [1], 1.0, 1), "zero point of 0"),
        ((Type.TENSOR_QUANT16_SYMM, [1], 0.0), "positive scale"),
        ((PER_CHANNEL, [1], 1.0), "a scale of 0"),
    ],
)
def test_a_bad_operand_is_refused_and_takes_no_index(arguments, match):
    builder = ModelBuilder()
    refused(builder.add_operand, *arguments, match=match)
    assert builder.add_operand(FLOATS, [1]) == 0


@pytest.mark.parametrize(
    ("operand", "value", "match"),
    [
        ((FLOATS, [2]), np.zeros(3, np.float32), "takes 2 elements, but is given 3"),
        ((FLOATS, [2]), b"1234", "takes 8 bytes, but is given 4"),
        ((FLOATS, [2, 0]), np.zeros(2, np.float32), "fully known"),
        ((FLOATS, []), 1.0, "fully known"),
        ((FLOATS, [2]), ["a", "b"], "must be float32"),
        ((FLOATS, [2]), [1, [2]], "not an array"),
        ((Type.INT32, []), 1.5, "must be int32"),
        ((Type.INT32, []), 1 << 31, "does not fit"),
        ((BYTES, [1], 1.0), [-1], "does not fit"),
        ((Type.MODEL, []), 0, "cannot hold numbers"),
    ],
)
def test_a_bad_value_is_refused(operand, value, match):
    builder = ModelBuilder()
    refused(builder.set_operand_value, builder.add_operand(*operand), value, match=match)


@pytest.mark.parametrize("convert", [list, np.array, lambda x: x.astype(">f4"), np.ndarray.tobytes])
def test_a_value_is_copied_from_numbers_or_bytes(convert):
    given, builder = np.array([1, 2], np.float32), adder()
    builder.identify_inputs_and_outputs([0], [2])
    value = convert(given)
    builder.set_operand_value(1, value)
    if not isinstance(value, bytes):
        value[0] = 9
    assert builder.finish().compile().run(given)[0].tolist() == [2, 4]


def test_models_that_differ_in_a_constant_do_not_share_compiled_code():
    for addend in (1, 2):
        builder = adder()
        builder.identify_inputs_and_outputs([0], [2])
        builder.set_operand_value(1, [addend, 0])
        assert builder.finish().compile().run(np.zeros(2, np.float32))[0][0] == addend


def test_channel_scales_are_checked():
    builder = adder()
    weights = builder.add_operand(PER_CHANNEL, [2, 0])
    set_scales = builder.set_operand_channel_quantization
    refused(set_scales, 0, 0, [1, 1], match="cannot have a scale per channel")
    refused(set_scales, weights, 2, [1, 1], match="no dimension 2")
    refused(set_scales, weights, 1, [], match="no dimension 1 of known extent")
    refused(set_scales, weights, 0, [1], match="needs 2 scales")
    refused(set_scales, weights, 0, [1, 0], match="must be positive")
    refused(set_scales, weights, 0, None, match="None", code=ResultCode.UNEXPECTED_NULL)
    refused(builder.finish, match="no scales for its channels")


def test_a_bad_operation_is_refused_and_leaves_the_model_usable():
    builder = adder()
    ints, deep = constant(builder, [1, 2], INTS), constant(builder, [[[[[1.0]]]]], FLOATS)
    flags = constant(builder, [True], Type.TENSOR_BOOL8)
    add = builder.add_operation
    refused(add, 102, [0], [2], match="102 is not an OperationType")
    refused(add, Op.ADD, [0, 1], [2], match="number of inputs must be 3, but is 2")
    refused(add, Op.CONV_2D, [0], [2], match="must be 7 or 8 or 10 or 11 or 13")
    refused(add, Op.CONCATENATION, [3], [2], match="must be 2 or more")
    refused(add, Op.ADD, [0, 1, 3], [], match="number of outputs")
    refused(add, Op.ADD, [0, 99, 3], [2], match="no operand 99")
    refused(add, Op.ADD, [0, -1, 3], [2], match="no operand -1")
    refused(add, Op.ADD, [0, ints, 3], [2], match=r"input 1 \(b\) must be TENSOR_FLOAT32")
    refused(add, Op.ADD, [flags, flags, 3], [flags], match="TENSOR_FLOAT32 or TENSOR_FLOAT16")
    refused(add, Op.ADD, [0, 1, 0], [2], match=r"input 2 \(activation\) must be INT32")
    refused(add, Op.ADD, [0, 1, 3], [ints], match="output 0")
    refused(add, Op.ADD, [deep, 1, 3], [2], match="must have 1 to 4 dimensions")
    refused(add, Op.ADD, None, [2], match="None", code=ResultCode.UNEXPECTED_NULL)
    assert builder.finish().compile().run([1, 2], [3, 4])[0].tolist() == [4, 6]


def test_inputs_and_outputs_are_checked():
    builder = adder()
    identify = builder.identify_inputs_and_outputs
    refused(identify, [0, 0], [2], match="operand 0 is listed more than once")
    refused(identify, [0, 1], [1], match="operand 1 is listed more than once")
    refused(identify, [0, 3], [2], match="operand 3 is a constant already")
    refused(identify, [0, 1], [4], match="no operand 4")
    assert len(builder.finish().inputs) == 2


def add_cycle(builder):
    a, b = builder.add_operand(FLOATS, [2]), builder.add_operand(FLOATS, [2])
    builder.add_operation(Op.NEG, [a], [b])
    builder.add_operation(Op.NEG, [b], [a])


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (add_cycle, "cycle"),
        (lambda b: b.add_operand(FLOATS, [2]), "nothing writes it"),
        (lambda b: b.add_operation(Op.NEG, [0], [2]), "written more than once"),
        (lambda b: b.add_operation(Op.NEG, [0], [1]), "an input, but operation 1 writes it"),
        (
            lambda b: b.add_operation(Op.NEG, [0], [constant(b, [1.0, 2.0], FLOATS)]),
            "a constant, but operation 1 writes it",
        ),
        (lambda b: b.set_operand_value(0, [1, 2]), "both an input and a constant"),
        (lambda b: b.add_operand(Type.MODEL), "refers to no model"),
        (lambda b: constant(b, [1], INTS, scale=-1.0), "a scale of 0 or more"),
        (lambda b: constant(b, [1], INTS, zero_point=1), "zero point of 0"),
        (lambda b: b.identify_inputs_and_outputs([0, 1], []), "no outputs"),
    ],
)
def test_finish_refuses_an_unsound_model_for_good(spoil, match):
    builder = adder()
    spoil(builder)
    refused(builder.finish, match=match)
    refused(builder.finish, match="finish has been called", code=ResultCode.BAD_STATE)


def test_an_empty_model_is_refused():
    refused(ModelBuilder().finish, match="no operations")


def test_nothing_changes_after_finish():
    builder = adder()
    model = builder.finish()
    for action, *arguments in [
        (builder.add_operand, FLOATS, [1]),
        (builder.set_operand_value, 3, 1),
        (builder.set_operand_value_from_model, 3, model),
        (builder.set_operand_channel_quantization, 0, 0, [1]),
        (builder.relax_float32_to_float16, True),
        (builder.add_operation, Op.NEG, [0], [2]),
        (builder.identify_inputs_and_outputs, [0], [2]),
    ]:
        refused(action, *arguments, match="finish has been called", code=ResultCode.BAD_STATE)


def chooser(then, otherwise, shape=(2,), flag_shape=(1,)):
    builder = ModelBuilder()
    flag = builder.add_operand(Type.TENSOR_BOOL8, flag_shape)
    a, b, result = (builder.add_operand(FLOATS, shape) for _ in range(3))
    branches = [builder.add_operand(Type.MODEL) for _ in range(2)]
    builder.add_operation(Op.IF, [flag, *branches, a, b], [result])
    builder.identify_inputs_and_outputs([flag, a, b], [result])
    builder.set_operand_value_from_model(branches[0], then)
    builder.set_operand_value_from_model(branches[1], otherwise)
    return builder


def test_referenced_models_are_checked():
    model = adder().finish()
    builder = chooser(model, model)
    refer = builder.set_operand_value_from_model
    refused(refer, 4, adder(), match="not a model", code=ResultCode.BAD_STATE)
    refused(refer, 4, None, match="None", code=ResultCode.UNEXPECTED_NULL)
    refused(refer, 4, "model.tflite", match="only a model from a ModelBuilder")
    refused(refer, 1, model, match="only a MODEL")
    outer = builder.finish()
    refused(chooser(model, adder((3,)).finish()).finish, match="the else model's input 0 is")
    refused(chooser(outer, model).finish, match="the then model's inputs number 3")
    refused(chooser(model, model, flag_shape=(0,)).finish, match="a condition is one")


def nested(model, otherwise):
    """A model with the adder's inputs and output, which takes the first of these branches."""
    builder = ModelBuilder()
    flag, branches = constant(builder, [True], Type.TENSOR_BOOL8), []
    for branch in (model, otherwise):
        branches.append(builder.add_operand(Type.MODEL))
        builder.set_operand_value_from_model(branches[-1], branch)
    a, b, result = (builder.add_operand(FLOATS, [2]) for _ in range(3))
    builder.add_operation(Op.IF, [flag, *branches, a, b], [result])
    builder.identify_inputs_and_outputs([a, b], [result])
    return builder


def test_references_that_multiply_are_refused_at_once():
    model = adder().finish()
    for _ in range(16):
        model = nested(model, model).finish()
    refused(nested(model, model).finish, match="over 200,000 operations", code=PAST_A_LIMIT)


def test_models_may_nest_to_the_limit_and_no_further():
    model = innermost = adder().finish()
    for _ in range(MAX_NESTING):
        model = nested(model, innermost).finish()
    assert pickle.loads(pickle.dumps(model)).compile().run([1, 2], [3, 4])[0].tolist() == [4, 6]
    refused(nested(model, innermost).finish, match="more than 32 deep", code=PAST_A_LIMIT)


def test_the_operation_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(nnapi.builder, "MAX_OPERATORS", 1)
    builder = adder()
    refused(builder.add_operation, Op.NEG, [0], [2], match="at most 1 op", code=PAST_A_LIMIT)
    assert builder.finish().compile().run([1, 2], [3, 4])[0].tolist() == [4, 6]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_computed_shape_may_leave_an_extent_open(device):
    builder = ModelBuilder()
    x, result = builder.add_operand(FLOATS, [6]), builder.add_operand(FLOATS, [0, 0])
    negated, shape = (builder.add_operand(INTS, [2]) for _ in range(2))
    builder.add_operation(Op.NEG, [negated], [shape])
    builder.add_operation(Op.RESHAPE, [x, shape], [result])
    builder.identify_inputs_and_outputs([x, negated], [result])
    compiled, numbers = builder.finish().compile([device], fallback=False), np.arange(6, dtype="f4")
    for shape in np.int32([[-1, 2], [2, -1], [6, 1]]):
        np.testing.assert_array_equal(compiled.run(numbers, -shape)[0], numbers.reshape(shape))


def test_an_input_that_is_omitted_may_be_declared_with_any_shape():
    builder = ModelBuilder()
    x, order = builder.add_operand(FLOATS, [1, 2]), builder.add_operand(INTS, [5])
    result = builder.add_operand(FLOATS, [2, 1])
    builder.add_operation(Op.TRANSPOSE, [x, order], [result])
    builder.identify_inputs_and_outputs([x, order], [result])
    compiled = builder.finish().compile()
    refused(compiled.run, [[1, 2]], [1, 0, 0, 0, 0], match="must have 2 elements")
    assert compiled.run([[1, 2]], None)[0].tolist() == [[1], [2]]


def test_values_and_shapes_are_checked_when_the_model_runs():
    def run(builder, *inputs):
        return builder.finish().compile().run(*inputs)

    builder = adder()
    builder.set_operand_value(3, 7)
    refused(run, builder, [1, 2], [3, 4], match="7 is not a fused activation")
    builder = adder()
    builder.set_operand_value(3, None)
    refused(run, builder, [1, 2], [3, 4], match="activation is omitted")
    refused(run, adder(), [1, 2], None, match="b is omitted")
    refused(run, adder((0,)), [1, 2], [3, 4, 5], match="must broadcast")
    with pytest.raises(ranvier.Error, match=r"\[2\]"):
        run(adder(), [1, 2, 3], [4, 5, 6])


def test_a_result_must_be_what_was_declared():
    builder = ModelBuilder()
    x, y = builder.add_operand(FLOATS, [2]), builder.add_operand(FLOATS, [3])
    builder.add_operation(Op.NEG, [x], [y])
    builder.identify_inputs_and_outputs([x], [y])
    refused(
        builder.finish().compile, match=r"declared TENSOR_FLOAT32\[3\]", code=ResultCode.OP_FAILED
    )
    with pytest.raises(ranvier.Error, match=r"keeps the scale 0\.5"):
        unary(Op.RELU, np.zeros(2, np.uint8), input=(BYTES, 0.5, 0), output=(BYTES, 1.0, 0))


@pytest.mark.parametrize(
    ("type", "dtype", "scale"),
    [
        (Type.TENSOR_BOOL8, np.bool_, 0),
        (Type.TENSOR_QUANT8_ASYMM_SIGNED, np.int8, 2),
        (Type.TENSOR_QUANT16_SYMM, np.int16, 2),
    ],
)
def test_any_type_has_a_rank_and_casts_to_itself(type, dtype, scale):
    x, encoding = np.array([[1, 0, -3]]).astype(dtype), (type, scale, 0)
    np.testing.assert_array_equal(unary(Op.CAST, x, input=encoding, output=encoding), x)
    rank = unary(Op.RANK, x, input=encoding, output=(Type.INT32, 0, 0))
    assert (rank.shape, rank) == ((), 2)


def test_integers_negate_and_saturate_to_bytes():
    x, ints = np.array([-300, 5, 300], np.int32), (INTS, 0, 0)
    assert unary(Op.NEG, x, input=ints, output=ints).tolist() == [300, -5, -300]
    assert unary(Op.CAST, x, input=ints, output=(BYTES, 1, 0)).tolist() == [0, 5, 255]


def test_a_transposed_convolution_may_stride_past_its_filter():
    x, weights = np.arange(2, dtype=np.float32).reshape(2, 1, 1, 1), np.full((3, 1, 1, 1), 2.0)
    result = unary(
        Op.TRANSPOSE_CONV_2D,
        x,
        (weights, FLOATS),
        (np.ones(3), FLOATS),
        ([2, 16, 32, 3], INTS),
        *[(number, Type.INT32) for number in (1, 32, 16, 0)],
        (False, Type.BOOL),
    )
    expected = np.ones((2, 16, 32, 3))
    expected[1, 0, 0] = 3
    np.testing.assert_array_equal(result, expected)


def test_sampling_repeats_unless_both_seeds_are_zero():
    logits = np.log(np.array([[0.1, 0.6, 0.3]], np.float32))

    def draw(*seeds):
        parameters = (4000, Type.INT32), (seeds, INTS)
        return unary(Op.RANDOM_MULTINOMIAL, logits, *parameters, output=(INTS, 0, 0))[0]

    seeded = draw(1, 0)
    np.testing.assert_allclose(np.bincount(seeded) / len(seeded), np.exp(logits[0]), atol=0.03)
    assert (seeded == draw(1, 0)).all()
    assert (seeded != draw(1, 2)).any()
    assert (draw(0, 0) != draw(0, 0)).any()


@pytest.mark.parametrize("box", [[0, 0, 5, 2], [2, 0, 1, 2], [-1, 0, 1, 2], [0, 0, np.nan, 2]])
def test_a_region_must_lie_inside_its_image(box):
    sizes = [(2, Type.INT32), (2, Type.INT32), (1.0, Type.FLOAT32), (1.0, Type.FLOAT32)]
    parameters = ([np.array(box, float)], FLOATS), ([0], INTS), *sizes, (False, Type.BOOL)
    with pytest.raises(ranvier.DataError, match="outside the image"):
        unary(Op.ROI_POOLING, np.zeros((1, 4, 4, 1), np.float32), *parameters)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_rank_may_depend_on_a_computed_shape(device):
    builder = ModelBuilder()
    x, shaped = builder.add_operand(FLOATS, [6]), builder.add_operand(FLOATS, [0, 0])
    negated, shape, axes = (builder.add_operand(INTS, [2]) for _ in range(3))
    squeezed, result = (builder.add_operand(FLOATS, []) for _ in range(2))
    builder.set_operand_value(axes, None)
    builder.add_operation(Op.NEG, [negated], [shape])
    builder.add_operation(Op.RESHAPE, [x, shape], [shaped])
    builder.add_operation(Op.SQUEEZE, [shaped, axes], [squeezed])
    builder.add_operation(Op.NEG, [squeezed], [result])
    rank = builder.add_operand(Type.INT32, [])
    builder.add_operation(Op.RANK, [result], [rank])
    builder.identify_inputs_and_outputs([x, negated], [result, rank])
    compiled, numbers = builder.finish().compile([device], fallback=False), np.arange(6, dtype="f4")
    for sizes in np.int32([[3, 2], [1, 6], [6, 1]]):
        found, count = compiled.run(numbers, -sizes)
        assert found.tolist() == (-numbers).reshape(sizes).squeeze().tolist()
        assert count == found.ndim


def test_a_constant_from_any_memory_is_its_bytes():
    raw = np.float32([1.5, -2]).tobytes()
    mapped, shared = mmap.mmap(-1, 8), SharedMemory(create=True, size=8)
    shared.unlink()
    mapped[:] = shared.buf[:] = raw
    for pool in (mapped, shared, raw, memoryview(np.repeat(np.frombuffer(raw, np.uint8), 2))[::2]):
        builder = ModelBuilder()
        x, bias, y = (builder.add_operand(FLOATS, [2]) for _ in range(3))
        builder.set_operand_value(bias, pool)
        builder.add_operation(Op.ADD, [x, bias, constant(builder, nnapi.FuseCode.RELU)], [y])
        builder.identify_inputs_and_outputs([x], [y])
        assert builder.finish().compile(["reference"]).run([1, 1])[0].tolist() == [2.5, 0]
        builder = ModelBuilder()
        refused(builder.set_operand_value, builder.add_operand(FLOATS, [8]), pool, match="32 bytes")
    # Nothing still looks into them.
    mapped.close()
    shared.close()


def test_the_devices_that_are_listed_can_be_named():
    names = [device.name for device in nnapi.devices()]
    assert {"cpu", "reference"} <= set(names)
    builder = ModelBuilder()
    x, y = (builder.add_operand(FLOATS, [2]) for _ in range(2))
    builder.add_operation(Op.FLOOR, [x], [y])
    builder.identify_inputs_and_outputs([x], [y])
    assert builder.finish().compile(names).devices == tuple(names)
