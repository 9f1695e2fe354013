"""Published models against LiteRT's reference kernels."""

import numpy as np
import pytest

import ranvier
from ranvier.formats.tflite import open_source
from ranvier.formats.tflite.metadata import read_metadata
from tests.support import needs
from tests.support.tflite_models import (
    Model,
    assert_same,
    check,
    interpreter,
    run_litert,
    run_ranvier,
    schema,
)

FOLDER = needs.shared("models", "tflite")
NAMES = sorted(path.stem for path in FOLDER.glob("*.tflite"))
STREAM_LENGTH = 4


def read(name):
    return (FOLDER / f"{name}.tflite").read_bytes()


def draw(random, details):
    dtype = np.dtype(details["dtype"])
    # An unknown length of 1 is too short for any window.
    lengths = enumerate(details["shape_signature"])
    shape = [n if n > 0 else 1760 if axis else 1 for axis, n in lengths]
    if dtype.kind == "f":
        return random.uniform(-1, 1, shape).astype(dtype)
    # Wide integers are indices.
    low, high = (0, 15) if dtype.itemsize > 2 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return random.integers(low, high, shape, dtype, endpoint=True)


def photograph(details):
    """The cat, if this input takes a picture."""
    if len(details["shape"]) != 4 or details["shape"][3] != 3:
        return None
    pixels = np.load(FOLDER / "inputs" / "cat_300.npy").reshape(300, 300, 3)
    rows, columns = (np.arange(n) * 300 // n for n in details["shape"][1:3])
    pixels, dtype = pixels[None, rows][:, :, columns].astype(np.int32), np.dtype(details["dtype"])
    if dtype.kind == "f":
        return (pixels / 127.5 - 1).astype(dtype)
    steps = pixels * (np.iinfo(dtype).max // 255 or 1)
    return (steps - 128 if dtype == np.int8 else steps).astype(dtype)


def runs_for(data, count):
    random, inputs = np.random.default_rng(0), interpreter(data).get_input_details()
    runs = [[draw(random, details) for details in inputs] for _ in range(count)]
    picture = photograph(inputs[0])
    return runs if picture is None else [[picture], *runs]


@pytest.mark.parametrize("name", NAMES)
def test_outputs_match_litert_with_nothing_left_on_the_reference(name):
    data = read(name)
    source = open_source(data, name)
    operators = {operator.name for operator in source.subgraph.operators}
    has_state = "CALL_ONCE" in operators or any(t.is_variable for t in source.subgraph.tensors)
    # Only the default delegate has MediaPipe's operators.
    resolver = "AUTO" if "Convolution2DTransposeBias" in operators else "BUILTIN_REF"
    runs = runs_for(data, STREAM_LENGTH if has_state else 1)
    check(data, *runs, resolver=resolver, devices=["cpu"])


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_ad_int8",
        "mlperf_kws_hybrid",
        "mlperf_resnet8_int16x8",
        "mlperf_vww_int8",
        "mobilenet_v1_025_128_uint8",
        "yamnet_int8",
    ],
)
def test_every_layer_matches_litert(name):
    """A softmax hides most errors."""
    data = read(name)
    inputs, (tapped, makers) = runs_for(data, 1)[0], open_source(data, name).tapped()
    peer = interpreter(data, experimental_preserve_all_tensors=True)
    peer.allocate_tensors()
    peer.set_tensor(tapped.input_indices[0], inputs[0])
    peer.invoke()
    (found,) = run_ranvier(ranvier.Model(tapped), [inputs], "reference")
    for array, index, maker in zip(found, tapped.output_indices, makers, strict=True):
        assert_same(array, peer.get_tensor(index), str(tapped.operators[maker]))


def test_hybrid_layers_give_literts_bits_from_literts_inputs():
    """Whole models drift further, when a float layer's last bit tips a later rounding."""
    data, model = read("mlperf_kws_hybrid"), Model()
    batch = np.random.default_rng(1).standard_normal((3, 49, 10, 1)).astype(np.float32)
    peer = interpreter(data, experimental_preserve_all_tensors=True)
    peer.resize_tensor_input(0, batch.shape)
    peer.allocate_tensors()
    peer.set_tensor(0, batch)
    peer.invoke()

    model.root = schema.ModelT.InitFromPackedBuf(data)
    (graph,), layers = model.root.subgraphs, open_source(data, "model").subgraph.operators
    pairs = zip(graph.operators, layers, strict=True)
    graph.operators = [operator for operator, layer in pairs if layer.name == "CONV_2D"]
    graph.inputs = [int(operator.inputs[0]) for operator in graph.operators]
    graph.outputs = [int(operator.outputs[0]) for operator in graph.operators]
    inputs = [peer.get_tensor(index) for index in graph.inputs]
    (found,) = run_ranvier(ranvier.load(model.to_bytes()), [inputs], "cpu")
    assert len(found) == 5
    for array, index in zip(found, graph.outputs, strict=True):
        np.testing.assert_array_equal(array, peer.get_tensor(index))


@pytest.mark.parametrize(
    ("name", "signature"),
    [("lyra_quantizer_f32", "encode"), ("toy_transformer_kv_f32", "signature_2")],
)
def test_a_second_signature_matches_litert(name, signature):
    runner = interpreter(read(name)).get_signature_runner(signature)
    random = np.random.default_rng(0)
    inputs = {key: draw(random, details) for key, details in runner.get_input_details().items()}
    model = ranvier.load(read(name), signature=signature)
    (found,) = run_ranvier(model, [[inputs[port.name] for port in model.inputs]], "cpu")
    expected = runner(**inputs)
    assert {port.name for port in model.outputs} == expected.keys()
    for port, array in zip(model.outputs, found, strict=True):
        assert_same(array, expected[port.name], port.name)


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "mlperf_kws_hybrid", "precise_gru_while_f32"])
def test_a_batch_gives_what_each_item_does_alone(name):
    runs = runs_for(read(name), 3)
    expected = np.concatenate([outputs[0] for outputs in run_litert(read(name), runs)])
    batch = np.concatenate([inputs[0] for inputs in runs])
    ((found,),) = run_ranvier(ranvier.load(read(name)), [[batch]], "cpu")
    assert_same(found, expected)


def test_unknown_extents_become_symbols_that_reach_the_outputs():
    model = ranvier.load(read("melspectrogram_f32"))
    assert [str(dim) for dim in model.inputs[0].shape] == ["batch", "length"]
    assert [str(dim) for dim in model.outputs[0].shape] == [
        "batch",
        "1",
        "(length - 352) // 160",
        "32",
    ]


def test_metadata_gives_labels_and_normalization():
    metadata = read_metadata(open_source(read("mobilenet_v2_224_int8"), "model").file)
    assert metadata.normalization == {0: ((127.5,), (127.5,))}
    assert (len(metadata.labels[0]), metadata.labels[0][282]) == (1001, "tabby, tabby cat")
    assert read_metadata(open_source(read("mlperf_ad_int8"), "model").file) == ({}, {}, {})
