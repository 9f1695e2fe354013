"""Small ONNX models from the package's text syntax, compared with ONNX Runtime."""

import numpy as np

import ranvier
from ranvier.model import internals
from tests.support import needs

onnx = needs.module("onnx", "onnx")
onnxruntime = needs.module("onnxruntime", "onnxruntime")
onnxruntime.disable_telemetry_events()


def parse(text, opset=18, **constants):
    """`text` is a graph without its name, then any functions. `constants` become initializers."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> main {text}")
    for name, data in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
    return model


def oracle(model, optimize=True):
    """ONNX Runtime's session for a model, its bytes or its path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def load(model):
    return ranvier.load(model.SerializeToString())


def compiled_on(model, device="cpu"):
    """Without fallback, a failure of the device's cannot hide behind the reference."""
    return load(model).compile([device], threads=1, fallback=False)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_agree(found, expected, tolerance=1e-5):
    """Floats agree to within the tolerance times their largest magnitude; all else exactly."""
    for have, want in zip(found, expected, strict=True):
        assert (have.dtype, have.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(have, want)


def compare(model, *feeds, device="cpu", tolerance=1e-5):
    """Run each feed (an array, or a tuple of them) on both. Returns how many plans that took."""
    compiled, session = compiled_on(model, device), oracle(model)
    names, plans = [port.name for port in compiled.inputs], set()
    for feed in feeds:
        arrays = list(map(np.asarray, feed)) if isinstance(feed, tuple) else [feed]
        expected = session.run(None, dict(zip(names, arrays, strict=True)))
        assert_agree(compiled.run(*arrays), expected, tolerance)
        plans.add(id(internals.plan(compiled, arrays)))
    return len(plans)
