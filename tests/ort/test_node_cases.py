"""The `onnx` package's node tests whose inputs or outputs are sequences or optionals."""

from pathlib import Path

import numpy as np
import pytest

from ranvier import ort
from tests.support import onnx_nodes
from tests.support.onnx_text import onnx

READERS = {
    "tensor_type": (onnx.TensorProto, onnx.numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, onnx.numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, onnx.numpy_helper.to_optional),
}
WORDS = ("sequence", "optional", "_seq", "_opt")
NAMES = [name for name in onnx_nodes.cases() if any(word in name for word in WORDS)]


def data_of(case, model):
    if case.model_dir is None:
        return case.data_sets[0]

    def read(kind, declared):
        for number, value in enumerate(declared):
            message, convert = READERS[value.type.WhichOneof("value")]
            path = Path(case.model_dir, "test_data_set_0", f"{kind}_{number}.pb")
            yield convert(message.FromString(path.read_bytes()))

    return list(read("input", model.graph.input)), list(read("output", model.graph.output))


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    case = onnx_nodes.cases()[name]
    model = onnx_nodes.model_of(case)
    inputs, expected = data_of(case, model)
    feed = {value.name: data for value, data in zip(model.graph.input, inputs, strict=True)}
    session = ort.InferenceSession(model.SerializeToString(), devices=["reference"])
    for have, want in zip(session.run(None, feed), expected, strict=True):
        pairs = zip(have, want, strict=True) if isinstance(want, list) else [(have, want)]
        for a, b in pairs:
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            np.testing.assert_allclose(a, b, case.rtol, case.atol)
