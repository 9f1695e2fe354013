"""The ways that a file stores things, and what happens when it is wrong."""

import io
import pickle
import struct
import zipfile

import numpy as np
import pytest

import ranvier
from ranvier.formats.flatbuffer import Buffer
from ranvier.formats.tflite import open_source, reader
from ranvier.formats.tflite import schema as our_schema
from ranvier.formats.tflite.metadata import read_metadata
from ranvier.formats.tflite.registry import OPERATORS, RULES
from ranvier.graph import dims
from ranvier.graph.source import Argument
from ranvier.graph.types import f16, f32, i8, i16, i32, u8
from tests.support.tflite_models import (
    DEVICES,
    Model,
    Spec,
    assert_same,
    check,
    run_ranvier,
    schema,
)
from tests.tflite.cases import PLAIN_KERNELS, Operand, case, fixed, given, stored, x
from tests.tflite.test_layers import image, parameters

ROWS = np.linspace(-1, 1, 16, dtype=f32).reshape(2, 8)


def dense_layer():
    return case("FULLY_CONNECTED", x(2, 8), fixed(x(4, 8)), fixed(x(4))).build()[0]


def lowered(model, *shapes):
    source = open_source(model if isinstance(model, bytes) else model.to_bytes(), "net.tflite")
    return source.lower([Argument(s) for s in shapes or [port.shape for port in source.inputs]])


def test_our_schema_agrees_with_litert():
    for name, (tag, _) in our_schema.OPTIONS.items():
        union = schema.BuiltinOptions2 if tag > our_schema.SECOND_UNION else schema.BuiltinOptions
        assert getattr(union, f"{name}Options") == tag % our_schema.SECOND_UNION
    for code, name in enumerate(our_schema.BUILTINS):
        assert getattr(schema.BuiltinOperator, name) == code
    assert all(name in our_schema.BUILTINS or RULES[name].traits.is_custom for name in OPERATORS)


def test_weights_are_views_of_the_file():
    data = dense_layer().to_bytes()
    weights = lowered(data).nodes[0].inputs[1].constant
    assert np.shares_memory(weights, np.frombuffer(data, u8))


def test_a_source_pickles_and_its_variants_have_their_own_fingerprints():
    source = open_source(memoryview(dense_layer().to_bytes()), "model")
    copy = pickle.loads(pickle.dumps(source))
    assert (copy.fingerprint, copy.inputs) == (source.fingerprint, source.inputs)
    assert source.with_extra_outputs([1]).fingerprint != source.fingerprint
    with pytest.raises(ranvier.InputError, match="no tensor 9"):
        source.with_extra_outputs([9])


def test_weights_may_follow_the_flatbuffer():
    model, start = dense_layer(), 4096
    weights = model.root.buffers[1]
    contents, weights.data = weights.data.tobytes(), None
    weights.offset, weights.size = start, len(contents)
    data = model.to_bytes().ljust(start, b"\0") + contents
    check(data, [ROWS])
    with pytest.raises(ranvier.ModelError, match="truncated"):
        open_source(data[:-1], "model")


def level(size=0, segments=None, indices=None):
    entry = schema.DimensionMetadataT()
    entry.format, entry.denseSize = int(segments is not None), size
    if segments is not None:
        entry.arraySegmentsType, entry.arraySegments = 1, schema.Int32VectorT(segments)
        entry.arrayIndicesType, entry.arrayIndices = 3, schema.Uint8VectorT(indices)
    return entry


def sparse_model(count, order, block_map, levels):
    model = Model()
    weights = model.constant(np.arange(1, count + 1, dtype=f32))
    tensor = model.table.tensors[weights]
    tensor.shape, tensor.sparsity = [4, 8], schema.SparsityParametersT(order, block_map, levels)
    dense = model.op("DENSIFY", [weights], Spec((4, 8)))
    return model.outputs(model.op("FULLY_CONNECTED", [model.input(Spec((2, 8))), dense, None]))


@pytest.mark.parametrize(
    "layout",
    [
        (5, [0, 1], [], [level(4), level(0, [0, 2, 2, 3, 5], [1, 7, 0, 3, 4])]),
        (12, [0, 1, 2], [1], [level(4), level(0, [0, 1, 3, 3, 3], [1, 0, 1]), level(4)]),
        (12, [0, 1, 2, 3], [0, 1], [level(2), level(0, [0, 2, 3], [0, 3, 1]), level(2), level(2)]),
        (3, [0, 1], [], [level(0, [0, 2], [1, 3]), level(0, [0, 1, 3], [5, 0, 2])]),
    ],
)
def test_sparse_weights(layout):
    check(sparse_model(*layout).to_bytes(), [ROWS])


def test_a_sparse_index_past_its_axis_is_an_error():
    model = sparse_model(2, [0, 1], [], [level(4), level(0, [0, 1, 1, 1, 2], [8, 0])])
    with pytest.raises(ranvier.ModelError, match="sparse layout"):
        lowered(model)


def test_a_sparse_layout_cannot_claim_more_elements_than_the_file_has():
    model = sparse_model(2, [0, 1], [], [level(1 << 15), level(1 << 15)])
    model.table.tensors[0].shape = [1 << 15, 1 << 15]
    with pytest.raises(ranvier.ModelError, match="sparse layout"):
        lowered(model)


def test_operators_are_counted_before_any_is_read(monkeypatch):
    model = dense_layer()
    damage_operator_code(model)
    model.subgraph().op("RELU", [])
    monkeypatch.setattr(reader, "MAX_OPERATORS", 1)
    with pytest.raises(ranvier.LimitError, match="over 1 operators"):
        lowered(model)


def test_int4_weights_with_a_scale_per_block():
    weights = fixed(Operand(Spec((4, 64), i8, type="INT4"), (-7, 7)))
    model, inputs = case("FULLY_CONNECTED", x(2, 64), weights, fixed(x(4))).build()
    model.quantize_in_blocks(1, np.linspace(0.1, 0.8, 8, dtype=f16).reshape(4, 2), size=32)
    check(model.to_bytes(), inputs, resolver=PLAIN_KERNELS)


def test_shuffled_weights():
    weights, bias = parameters("uint8", (8, 32))
    weights = fixed(Operand(Spec((8, 32), u8, 0.001, 128), (1, 127)))
    outputs = [stored(i16, 8.0), Spec((1, 32), u8)]
    operands = x(1, 32, dtype=u8), weights, bias
    model, inputs = case("FULLY_CONNECTED", *operands, out=outputs, weightsFormat=1).build()
    check(model.outputs(model.table.outputs[0]).to_bytes(), inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_int4_results_keep_to_their_range(device):
    model = Model()
    narrow = model.op("QUANTIZE", [model.input(Spec((2, 8)))], Spec(scale=0.1, type="INT4"))
    data = model.outputs(model.op("DEQUANTIZE", [narrow])).to_bytes()
    check(data, [ROWS], devices=[device])


@pytest.mark.parametrize("device", DEVICES)
def test_a_tiny_quantized_quotient_is_zero(device):
    """LiteRT's own result is undefined here."""
    steps = Operand(stored(i8, shape=(4,)), values=[0, -1, 2, 1])
    divisors = Operand(stored(i8, shape=(4,)), values=[-70, -123, 99, 127])
    model, inputs = case("DIV", steps, divisors, out=stored(i8, 30.0, offset=4)).build()
    ((found,),) = run_ranvier(ranvier.load(model.to_bytes()), [inputs], device)
    assert_same(found, np.full(4, 4, i8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [1000, 5000])
def test_a_flat_quantized_softmax_is_zero_where_litert_aborts(device, length):
    flat = Operand(stored(u8, shape=(1, length)), values=np.full((1, length), 7))
    model, inputs = case("SOFTMAX", flat, out=Spec((), u8, 1 / 256), beta=1.0).build()
    ((found,),) = run_ranvier(ranvier.load(model.to_bytes()), [inputs], device)
    assert not found.any()


def test_inputs_do_not_share_a_symbol_until_an_operator_needs_it():
    model = Model()
    a, b, c = (model.input(Spec((-1, 2))) for _ in range(3))
    model.outputs(model.op("CONCATENATION", [a, b], axis=1), c)
    first, second, third = (value.shape[0] for value in lowered(model).inputs)
    assert first == second != third


def test_a_baked_reshape_refuses_a_batch_and_fixes_a_symbol():
    model = case("RESHAPE", x(1, 2, 3), [1, 6]).build()[0]
    with pytest.raises(ranvier.ShapeError, match=r"operator 0 \(RESHAPE"):
        lowered(model, (4, 2, 3))
    assert lowered(model, (dims.symbol("n"), 2, 3)).inputs[0].shape == (1, 2, 3)


def test_all_unsupported_operators_are_reported_at_once_with_remedies():
    model = Model()
    tensor = model.input(Spec((2,)))
    for name in ("FlexErf", "edgetpu-custom-op", "Mine\x1b[2J", "FlexErf", "ADD"):
        tensor = model.op(name, [tensor], custom=b"", table="")
    model.outputs(model.op("SKIP_GRAM", [tensor]))
    with pytest.raises(ranvier.UnsupportedError) as caught:
        ranvier.load(model.to_bytes()).compile()
    message = str(caught.value)
    for part in ("FlexErf (operators 0, 3)", "edgetpu-custom-op", "ADD (operator 4)", "SKIP_GRAM"):
        assert part in caught.value.cause
    assert "TFLITE_BUILTINS" in caught.value.remedy
    assert "edgetpu_compiler" in caught.value.remedy
    assert "\x1b" not in message


def damage_operator_code(model):
    model.table.operators[0].opcodeIndex = 5


def damage_tensor_index(model):
    model.table.operators[0].inputs[1] = 99


def omit_weights(model):
    model.table.operators[0].inputs[1] = -1


def shorten_weights(model):
    model.root.buffers[1].data = model.root.buffers[1].data[:-4]


def read_a_result_early(model):
    model.table.operators[0].inputs[0] = model.table.outputs[0]


def mistype_the_result(model):
    model.table.tensors[-1].type = schema.TensorType.STRING


def widen_the_input(model):
    model.table.tensors[0].shape = [1, 9]


def enlarge_the_weights(model):
    model.table.tensors[1].shape = [1 << 30, 1 << 30]


@pytest.mark.parametrize(
    ("damage", "kind", "message"),
    [
        (damage_operator_code, ranvier.ModelError, "operator code 5, but has 1"),
        (damage_tensor_index, ranvier.ModelError, "tensor 99, but has 4"),
        (omit_weights, ranvier.ModelError, "input 1 is missing"),
        (shorten_weights, ranvier.ModelError, "needs 128 bytes, but has 124"),
        (read_a_result_early, ranvier.ModelError, "read before it has a value"),
        (mistype_the_result, ranvier.UnsupportedError, "has the type string"),
        (widen_the_input, ranvier.ShapeError, "rows of 8 features"),
        (enlarge_the_weights, ranvier.LimitError, "is over 4,294,967,296 bytes"),
    ],
)
def test_a_contradiction_is_an_error_with_place_cause_and_remedy(damage, kind, message):
    model = dense_layer()
    damage(model)
    with pytest.raises(kind, match=message) as caught:
        lowered(model)
    assert caught.value.where.startswith("net.tflite")
    assert caught.value.remedy


@pytest.mark.parametrize("scale", [0.0, -1.0, np.nan, np.inf])
def test_an_impossible_scale_is_an_error(scale):
    operands = image("int8", 2, 8), *parameters("int8", (4, 8))
    with pytest.raises(ranvier.ModelError, match="scale"):
        lowered(case("FULLY_CONNECTED", *operands, out=Spec((), i8, scale)).build()[0])


def test_a_subgraph_that_calls_itself_is_an_error():
    model = Model()
    operands = [model.input(Spec((), bool))] * 2
    model.outputs(model.op("IF", operands, Spec((), bool)))
    with pytest.raises(ranvier.LimitError, match="deep"):
        lowered(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "bad",
    [
        case("GATHER", x(3), given([3])),
        case("DIV", x(2, dtype=i32), given([1, 0])),
        case("RANGE", given(0), given(5), given(-1)),
    ],
    ids=str,
)
def test_bad_values_are_an_error_at_run_time(bad, device):
    model, inputs = bad.build()
    with pytest.raises(ranvier.DataError, match=bad.name):
        run_ranvier(ranvier.load(model.to_bytes()), [inputs], device)


def test_every_truncation_is_an_error():
    data = dense_layer().to_bytes()
    # The last bytes may be padding.
    for length in range(len(data) - 4):
        with pytest.raises(ranvier.ModelError):
            lowered(data[:length])


def test_tables_that_share_their_bytes_cannot_make_reading_slow():
    count = 2000
    text = struct.pack("<I", 8 * count) + b"x" * (8 * count)
    offsets = struct.pack(f"<{count + 1}I", count, *range(4 * count, 0, -4))
    data = struct.pack("<I4H2I", 12, 6, 8, 4, 0, 8, 4) + offsets + text
    with pytest.raises(ranvier.ModelError, match="again and again"):
        Buffer(data, "model").root().texts(0)


def test_an_unsupported_operator_spoils_only_the_entry_points_that_reach_it():
    model = dense_layer()
    flex, caller = model.subgraph(), model.subgraph()
    flex.outputs(flex.op("FlexConst", [], custom=b""))
    caller.outputs(caller.op("STABLEHLO_COMPOSITE", [], decompositionSubgraphIndex=flex.index))
    model.signature("flex", caller, {}, {})
    assert lowered(model).outputs[0].shape == (2, 4)
    with pytest.raises(ranvier.UnsupportedError, match="operator 0 of subgraph 1"):
        open_source(model.to_bytes(), "model", signature="flex").lower([])


def test_an_input_of_unknown_rank_takes_any():
    model = case("MUL", x(), [2.0]).build()[0]
    assert ranvier.load(model.to_bytes()).inputs[0].shape == ()
    model.table.tensors[1].hasRank = True
    assert ranvier.load(model.to_bytes()).inputs[0].shape is None
    check(model.to_bytes(), [ROWS])


def test_bfloat16_rounds_as_in_litert():
    model = Model()
    narrow = model.op("CAST", [model.input(Spec((2, 8)))], Spec(type="BFLOAT16"))
    ((rounded,),) = check(model.outputs(model.op("CAST", [narrow])).to_bytes(), [ROWS])
    assert np.abs(rounded - ROWS).max() > 1e-3


@pytest.mark.parametrize("text", [b"cat\ndog", b"\xef\xbb\xbfcat\r\ndog\r\n\r\n"])
def test_labels_come_from_an_appended_archive(text):
    stream = io.BytesIO(dense_layer().to_bytes())
    with zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", text)
        start = archive.infolist()[0].header_offset
    data = bytearray(stream.getvalue())
    assert read_metadata(open_source(data, "model").file).labels == {0: ["cat", "dog"]}
    data[start] ^= 1
    with pytest.raises(ranvier.ModelError, match="archive"):
        read_metadata(open_source(data, "model").file)
