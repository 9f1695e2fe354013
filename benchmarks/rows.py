"""Time a matrix product compiled once for any number of rows against one compiled for each.

    python -m benchmarks.rows [--threads N] [--megabytes N]

The shapes are those of SmolLM2-135M. Each is repeated until its weights fill `--megabytes`,
so that they come from memory, as a language model's do.
"""

import argparse
import time

import numpy as np
import onnx

import ranvier

SHAPES = (576, 192), (576, 576), (576, 1536), (1536, 576)
ROWS = 1, 2, 3, 4, 5, 6, 7, 16, 128, 1024
ROUNDS = 5


def execution(rows, weights, threads):
    depth, columns = weights[0].shape
    outputs = ", ".join(f"float[{rows}, {columns}] y{i}" for i in range(len(weights)))
    products = " ".join(f"y{i} = MatMul(x, w{i})" for i in range(len(weights)))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]>'
        f" main (float[{rows}, {depth}] x) => ({outputs}) {{ {products} }}"
    )
    for number, matrix in enumerate(weights):
        model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, f"w{number}"))
    compiled = ranvier.load(model.SerializeToString()).compile(["cpu"], threads, fallback=False)
    return compiled.execution()


def seconds(run, x):
    run.set_input(0, x)
    started = time.perf_counter()
    run.compute()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.rows", description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    settings, random = parser.parse_args(), np.random.default_rng(0)
    for depth, columns in SHAPES:
        layers = max((settings.megabytes << 20) // (4 * depth * columns), 1)
        weights = random.random((layers, depth, columns), np.float32)
        any_rows = execution("rows", weights, settings.threads)
        for rows in settings.rows:
            runs = any_rows, execution(rows, weights, settings.threads)
            x = random.random((rows, depth), np.float32)
            times = np.min([[seconds(run, x) for run in runs] for _ in range(ROUNDS)], axis=0)
            speed = f"{weights.nbytes / times[0] / 1e9:5.1f} GB/s of weights"
            ratio = f"{times[0] / times[1]:.2f} of the fixed size's time"
            print(f"{depth:5} by {columns:<5}{rows:5} rows  {speed}  {ratio}")


if __name__ == "__main__":
    main()
