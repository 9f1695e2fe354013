"""Whatever a file sets is either honoured or refused by name."""

import flatbuffers
import numpy as np
import pytest
from flatbuffers import flexbuffers

import ranvier
from ranvier.formats.tflite import schema as our_schema
from ranvier.formats.tflite.options import defaults_of
from ranvier.formats.tflite.registry import RULES
from ranvier.graph.types import f16, f32, i8, i32, u8
from tests.support.tflite_models import (
    DEVICES,
    Model,
    Spec,
    assert_same,
    check,
    interpreter,
    run_ranvier,
    schema,
)
from tests.tflite.cases import PLAIN_KERNELS, RELU, case, fixed, x

RANDOM = np.random.default_rng(0)
STEPS = RANDOM.integers(-8, 8, (5, 64)).astype(i8)
ROWS = RANDOM.standard_normal((3, 64)).astype(f32)
INT4, FLOAT32 = Spec(type="INT4"), Spec()
FOUR_AND_TWO_BITS = {"spec": "cint2_fp32_int4_e8m0_drq", "act_dilation": 1.5}


def assert_refused(model, match, error=ranvier.UnsupportedError):
    with pytest.raises(error, match=match):
        ranvier.load(model.to_bytes()).compile(["reference"])


def layer(weights=STEPS, spec=INT4, edge=FLOAT32, bias=None, **options):
    """Its weights are tensor 1."""
    model = Model()
    rows = model.input(Spec(ROWS.shape, edge.dtype, edge.scale, edge.zero_point))
    operands = [rows, model.constant(weights, spec), bias and model.constant(*bias)]
    return model.outputs(model.op("FULLY_CONNECTED", operands, edge, **options))


def test_we_know_every_field_of_litert_s_options():
    for rule in RULES.values():
        if not rule.traits.is_custom and (layout := rule.traits.options):
            ours = [
                v for k, v in defaults_of(layout).items() if k not in ("new_height", "new_width")
            ]
            theirs = vars(getattr(schema, f"{layout}OptionsT")()).values()
            assert [value or 0 for value in ours] == [value or 0 for value in theirs], layout


def is_known_to_litert(name, version):
    model = Model()
    model.outputs(model.op(name, [model.input(Spec((1,)))], operator_version=version))
    for resolver in (PLAIN_KERNELS, "BUILTIN_REF"):
        try:
            interpreter(model.to_bytes(), resolver)
            return True
        except (ValueError, RuntimeError) as error:
            if "Didn't find op" not in str(error):
                return True
    return False


def test_we_know_the_versions_that_litert_does():
    for name in RULES.keys() & our_schema.BUILTINS:
        newest = max(RULES[name].versions)
        assert is_known_to_litert(name, newest), name
        assert not is_known_to_litert(name, newest + 1), name


@pytest.mark.parametrize(
    ("refused", "match"),
    [
        (case("ADD", x(2), x(2), operator_version=7), "version 7 of ADD.*1 to 6"),
        (case("ADD", x(2), x(2), x(2)), "input 2"),
        (case("ADD", x(2), x(2), intermediates=[Spec()]), "intermediates"),
        (case("L2_NORMALIZATION", x(2), fusedActivationFunction=RELU), "activation = 1"),
        (case("SUB", x(2), x(2), table="Add", fusedActivationFunction=RELU), "AddOptions.activ"),
        (case("MIRROR_PAD", x(3), [[1, 1]], mode=2), "mode has the code 2"),
        (case("CONV_2D", x(1, 2, 2, 1), fixed(x(1, 1, 1, 1)), None, padding=2), "padding"),
        (
            case(
                "AudioSpectrogram",
                x(9, 1),
                custom=flexbuffers.Dumps({"window_size": 4, "stride": 2, "window": "flat"}),
            ),
            "window = 'flat'",
        ),
        (
            case(
                "MaxUnpooling2D",
                x(1, 1, 1, 1),
                x(1, 1, 1, 1),
                custom=np.int32([1, 2, 2, 2, 2, 1]).tobytes(),
            ),
            "activation = 1",
        ),
    ],
    ids=str,
)
def test_what_would_be_ignored_is_refused(refused, match):
    assert_refused(refused.build()[0], match)


def test_a_field_from_a_later_schema_is_refused(monkeypatch):
    def pack(options, builder: flatbuffers.Builder):
        builder.StartObject(4)
        builder.PrependInt32Slot(3, 1, 0)
        return builder.EndObject()

    monkeypatch.setattr(schema.AddOptionsT, "Pack", pack)
    assert_refused(case("ADD", x(2), x(2)).build()[0], "field 3 of its table")


def test_the_notes_that_tensorflow_leaves_among_custom_options_are_harmless():
    options = {"window_size": 4, "stride": 2, "_output_types": [0], "_output_quantized": True}
    spectrogram = case("AudioSpectrogram", x(9, 1), custom=flexbuffers.Dumps(options))
    spectrogram.resolver = PLAIN_KERNELS
    spectrogram.check(["reference"])


def test_weights_that_no_kernel_could_honour_are_refused():
    assert_refused(layer(spec=Spec(scale=0.1, zero_point=3)), "zero point is not 0")
    square = np.resize(STEPS, (64, 64))
    assert_refused(layer(square, Spec(scale=np.arange(1, 65), axis=1)), "along axis 1")
    model = layer(spec=Spec(scale=0.1))
    quantization = model.table.tensors[1].quantization
    quantization.detailsType = schema.QuantizationDetails.MultiAxisQuantization
    quantization.details = schema.MultiAxisQuantizationT()
    assert_refused(model, "quantization of input 1 = 'multi-axis'")


def test_blocks_are_refused_by_an_operator_that_would_drop_them():
    model = Model()
    weights = model.constant(STEPS)
    model.quantize_in_blocks(weights, np.ones((5, 2), f16), 32)
    model.outputs(model.op("TRANSPOSE", [weights, model.constant([1, 0])], Spec(dtype=i8)))
    assert_refused(model, "quantization of input 0 = blocks of 32")


def table(*shape, dtype=f32):
    return np.random.default_rng(shape).uniform(0.02, 0.1, shape).astype(dtype)


BLOCKS = [
    {"shape": [1, 32], "scales": table(5, 2, dtype=f16)},
    {"shape": [2, 24], "scales": table(3, 3), "zero_points": np.arange(9, dtype=i8).reshape(3, 3)},
    {"shape": [1, 2**31 - 1], "scales": table(5, 1), "zero_points": np.full((1, 1), -0.5, f32)},
]


@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_hybrid_layer_in_blocks(blocks, asymmetric):
    bias, options = [table(5)], {"asymmetricQuantizeInputs": asymmetric}
    model = layer(bias=bias, fusedActivationFunction=RELU, operator_version=17, **options)
    model.quantize_in_blocks(1, **blocks)
    check(model.to_bytes(), [ROWS])


def test_a_float16_layer_in_blocks():
    model = layer(edge=Spec(dtype=f16), bias=[table(5, dtype=f16)], operator_version=17)
    model.quantize_in_blocks(1, **BLOCKS[1])
    check(model.to_bytes(), [ROWS.astype(f16)])


@pytest.mark.parametrize("blocks", BLOCKS)
def test_an_integer_layer_in_blocks(blocks):
    bias = np.arange(-200, 300, 100, dtype=i32), Spec(scale=table(5))
    edge = Spec(dtype=i8, scale=0.3, zero_point=-7)
    model = layer((STEPS + 8).astype(u8), Spec(type="UINT4"), edge, bias, operator_version=16)
    model.quantize_in_blocks(1, **blocks)
    check(model.to_bytes(), [(ROWS * 5 - 7).astype(i8)])


def embedding(spec):
    model = Model()
    operands = [model.input(Spec((3,), i32)), model.constant(STEPS, spec)]
    return model.outputs(model.op("EMBEDDING_LOOKUP", operands))


@pytest.mark.parametrize("blocks", BLOCKS)
def test_an_embedding_in_blocks(blocks):
    model = embedding(INT4)
    model.quantize_in_blocks(1, **blocks)
    check(model.to_bytes(), [np.int32([4, 0, 3])])


@pytest.mark.parametrize("device", DEVICES)
def test_zero_points_of_an_embedding_follow_the_schema_where_litert_drops_them(device):
    scales, zero_points = table(5, 1, dtype=f16), np.arange(5, dtype=i8)[:, None]
    by_row = embedding(Spec(scale=scales[:, 0], zero_point=zero_points[:, 0]))
    by_block = embedding(INT4)
    by_block.quantize_in_blocks(1, scales, size=64, zero_points=zero_points)
    rows = np.int32([4, 0, 3])
    for model in (by_row, by_block):
        ((found,),) = run_ranvier(ranvier.load(model.to_bytes()), [[rows]], device)
        assert_same(found, ((STEPS - zero_points) * scales.astype(f32))[rows])


def four_and_two_bits(**changes):
    spec = list(flexbuffers.Dumps(FOUR_AND_TWO_BITS | changes))
    weights = Spec(type="INT2", scale=table(5))
    return layer(STEPS // 4, weights, bias=[table(5)], quantSpec=spec, operator_version=14)


@pytest.mark.parametrize("dilation", [0.0, 1.5])
def test_four_bit_activations_and_two_bit_weights(dilation):
    halves = np.resize(np.arange(-14, 15, dtype=f32) / 2, ROWS.shape)
    halves[1, :32], halves[2, 0] = 0, -8.5
    check(four_and_two_bits(act_dilation=dilation).to_bytes(), [ROWS], [ROWS * 1e-9], [halves])


def test_another_quant_spec_is_refused():
    assert_refused(four_and_two_bits(spec="cint1"), "cint1")
    assert_refused(four_and_two_bits(act_bits=3), "act_bits")
    assert_refused(four_and_two_bits(act_dilation=-1.0), "act_dilation", ranvier.ModelError)
