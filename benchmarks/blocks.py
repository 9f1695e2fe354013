"""Time MatMulNBits against ONNX Runtime's, for one row and for many.

    python -m benchmarks.blocks [--threads N] [--bits N] [--level N] [--target NAME]

The shapes are those of SmolLM2-135M and of a model of a billion parameters. Products to the wider
size and back are chained until their weights fill `--megabytes`, so that those come from memory.
"""

import argparse
from functools import partial

import numpy as np
import onnx
import onnxruntime

import ranvier
from ranvier.devices.cpu import CpuDevice
from ranvier.tools.measuring.timing import interleave

SHAPES = (576, 576), (576, 1536), (2048, 8192)
ROWS = 1, 4, 16, 128


def chain(narrow, wide, pairs, settings):
    """The model's bytes. Its scales keep the signal's size steady."""
    random, bits, block = np.random.default_rng(0), settings.bits, settings.block
    lines, constants = [], {}
    for i, (depth, columns) in enumerate([(narrow, wide), (wide, narrow)] * pairs):
        grid = columns, depth // block
        constants[f"w{i}"] = random.integers(0, 256, (*grid, block * bits // 8), np.uint8)
        scales = random.normal(size=grid) * (12 / depth) ** 0.5 / 2**bits
        constants[f"s{i}"] = scales.astype(settings.scales).astype(np.float32)
        lines.append(
            f"x{i + 1} = com.microsoft.MatMulNBits<K = {depth}, N = {columns}, bits = {bits},"
            f" block_size = {block}, accuracy_level = {settings.level}>(x{i}, w{i}, s{i})"
        )
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>'
        f" main (float[rows, {narrow}] x0) => (float[rows, {narrow}] x{2 * pairs})"
        f" {{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return model.SerializeToString()


def peer(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def parse_settings():
    parser = argparse.ArgumentParser("python -m benchmarks.blocks", description=__doc__)
    add = parser.add_argument
    add("--threads", type=int, default=1)
    add("--megabytes", type=int, default=72)
    add("--rows", type=int, nargs="+", default=ROWS)
    add("--bits", type=int, default=4)
    add("--block", type=int, default=32)
    add("--level", type=int, default=4, help="the accuracy level: 4 for int8, 0 for float")
    add("--scales", default="float16", help="the type whose precision the scales have")
    add("--target", help="a lower instruction set, for Ranvier alone")
    add("--seconds", type=float, default=0.3)
    return parser.parse_args()


def main():
    onnxruntime.disable_telemetry_events()
    settings = parse_settings()
    for narrow, wide in SHAPES:
        pairs = max((settings.megabytes << 22) // (narrow * wide * settings.bits), 1)
        model, weights = chain(narrow, wide, pairs, settings), 2 * pairs * narrow * wide
        ours = ranvier.load(model).compile(
            [CpuDevice(settings.target)], settings.threads, fallback=False
        )
        theirs = peer(model, settings.threads)
        for rows in settings.rows:
            x = np.random.default_rng(rows).standard_normal((rows, narrow), np.float32)
            calls = {"ours": partial(ours.run, x), "theirs": partial(theirs.run, None, {"x0": x})}
            time, their_time = (t.median for t in interleave(calls, settings.seconds).values())
            print(
                f"{narrow:5} by {wide:<5}{rows:5} rows"
                f"{weights * settings.bits / 8 / time / 1e9:7.1f} GB/s of codes"
                f"{weights * rows / time / 1e9:7.1f} GMAC/s"
                f"{their_time / time:6.2f}× ONNX Runtime"
            )


if __name__ == "__main__":
    main()
