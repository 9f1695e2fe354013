"""`ranvier batch` against the loop that a LiteRT user would write. Both are whole processes."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.cases import MODELS, SEED, litert_oracle
from benchmarks.processes import median_runs
from ranvier.runtime.threads import default_threads
from ranvier.tools.measuring.peers import Job
from ranvier.tools.measuring.startup import empty_cache

MODEL = MODELS / "tflite" / "mobilenet_v2_224_int8.tflite"
PICTURES, SIZE = 600, (500, 375)

PLAIN_LOOP = """
import sys, pathlib, numpy as np
from PIL import Image
from ai_edge_litert.interpreter import Interpreter
model, folder, threads = sys.argv[1:]
interpreter = Interpreter(model, num_threads=int(threads))
interpreter.allocate_tensors()
entry = interpreter.get_input_details()[0]["index"]
result = interpreter.get_output_details()[0]["index"]
for path in sorted(pathlib.Path(folder).iterdir()):
    picture = Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR)
    interpreter.set_tensor(entry, np.asarray(picture)[None])
    interpreter.invoke()
    print(path.name, *np.argsort(interpreter.get_tensor(result)[0])[:-6:-1], sep=",")
"""


def measure(settings):
    cores = default_threads()
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "pictures")
        _write_pictures(folder)

        def programs(number):
            output = Path(scratch, str(number))
            return {
                "ranvier": ["-m", "ranvier", "batch", MODEL, folder, "--output", output],
                "litert": ["-c", PLAIN_LOOP, MODEL, folder, cores],
            }

        seconds, _ = median_runs(programs, rounds=3)
        correct = _is_right(folder, Path(scratch, "1"))
    yield {
        "measure": f"{MODEL.stem}, {PICTURES} JPEGs of {SIZE[0]}×{SIZE[1]}, {cores} cores",
        "unit": "a second",
        "correct": correct,
        **{name: PICTURES / taken for name, taken in seconds.items()},
    }


def _write_pictures(folder):
    """Random crops of the two photographs, at the size of a typical ImageNet picture."""
    folder.mkdir()
    rng = np.random.default_rng(SEED)
    paths = sorted((MODELS / "tflite" / "inputs").glob("*_300.png"))
    photographs = [Image.open(path).convert("RGB") for path in paths]
    for number in range(PICTURES):
        box = (*rng.uniform(0, 60, 2), *rng.uniform(240, 300, 2))
        crop = photographs[number % len(photographs)].resize(SIZE, box=box)
        crop.save(folder / f"{number:04}.jpg", quality=90)


def _is_right(folder, output):
    records = [json.loads(line) for line in (output / "results.jsonl").read_text().splitlines()]
    name = records[-1]["input"]
    picture = Image.open(folder / name).resize((224, 224), Image.BILINEAR)
    (expected,) = litert_oracle(Job(MODEL, [np.asarray(picture)[None]]))
    found = np.load(output / "arrays" / f"{name}.npy")
    return len(records) == PICTURES and np.array_equal(found, expected)
