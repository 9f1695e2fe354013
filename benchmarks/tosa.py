"""TOSA networks against their TFLite namesakes on Ranvier, and against Arm's reference model."""

import time
from functools import partial

import numpy as np

import ranvier
from benchmarks.cases import MODELS, matching, tflite_case
from ranvier.tools.measuring.startup import empty_cache
from ranvier.tools.measuring.timing import interleave

TEXT_BYTES, CHAIN = 50_000_000, 10_000


def measure(settings):
    from tosa_tools import tosa_reference_model

    for path in matching("tosa", ".tosa", settings.filter):
        namesake = tflite_case(MODELS / "tflite" / f"{path.stem}.tflite")
        example = dict(np.load(path.with_suffix(".npz")))
        try:
            ours, twin = (
                ranvier.load(file).compile(threads=settings.threads[0])
                for file in (path, namesake.path)
            )
            (output,) = ours.run(example["input"])
        except ranvier.Error as error:
            yield {"model": path.stem, "error": str(error)}
            continue
        contestants = {
            "tosa": partial(ours.run, example["input"]),
            "tflite": partial(twin.run, *namesake.inputs),
            "reference": partial(tosa_reference_model.run, path.read_bytes(), [example["input"]]),
        }
        latencies = interleave(contestants, settings.seconds)
        yield {
            "model": path.stem,
            "correct": np.array_equal(output, example["output"]),
            "seconds": latencies["tosa"].median,
            "over_namesake": latencies["tosa"].median / latencies["tflite"].median,
            "reference_seconds": latencies["reference"].median,
        }


def measure_loading(settings):
    """From the bytes of MLIR text to the inferred shapes of its outputs."""
    with empty_cache():
        for title, write in LOADS.items():
            data = write().encode()
            started = time.perf_counter()
            assert ranvier.load(data).outputs[0].shape is not None
            yield {"measure": title, "unit": "seconds", "ranvier": time.perf_counter() - started}


def _weights(element, bytes_each, spell):
    """Ten constants, where an element takes about `bytes_each` characters."""
    from tests.support.tosa_text import Function, tensor

    f, count = Function(), int(TEXT_BYTES / 10 / bytes_each)
    literal, type = spell(np.random.default_rng(0), count), tensor([count], element)
    made = [f.add("const", type=type, values=f"dense<{literal}> : {type}") for _ in range(10)]
    return f.returning(*made)


def _chain(shape, steps):
    from tests.support.tosa_text import Function, array

    f = Function()
    x, zero = f.input("x", shape), f.constant([0.0])
    layer = f.ones(4, 3, 3, 4), f.ones(4), zero, zero
    window = {"stride": array(1, 1), "dilation": array(1, 1), "acc_type": "f32"}
    kinds = {
        "abs": lambda x: f.add("abs", x),
        "add": lambda x: f.add("add", x, x),
        "same": lambda x: f.add("conv2d", x, *layer, pad=array(1, 1, 1, 1), **window),
        "valid": lambda x: f.add("conv2d", x, *layer, pad=array(0, 0, 0, 0), **window),
    }
    for i in range(CHAIN):
        x = kinds[steps[i % len(steps)]](x)
    return f.returning(x)


_UNKNOWN = (None, None, None, 4)
LOADS = {
    "Load 50 MB of weights in hexadecimal": partial(
        _weights, "i8", 2, lambda rng, n: f'"0x{rng.bytes(n).hex()}"'
    ),
    "Load 50 MB of decimal integers": partial(
        _weights, "i8", 4.6, lambda rng, n: rng.integers(-128, 128, n).tolist()
    ),
    "Load 50 MB of decimal floats": partial(
        _weights, "f32", 14.5, lambda rng, n: f"[{', '.join(f'{x:e}' for x in rng.normal(size=n))}]"
    ),
    "Infer 10,000 elementwise operators": partial(_chain, _UNKNOWN, ["abs", "add"]),
    "Infer 10,000 convolutions": partial(_chain, (1, 8, 8, 4), ["same"]),
    "Infer 10,000 convolutions, sizes unknown": partial(_chain, _UNKNOWN, ["same"]),
    "Infer 10,000 convolutions, each shrinking an unknown size": partial(
        _chain, _UNKNOWN, ["valid"]
    ),
}
