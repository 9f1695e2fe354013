"""Seeded random operators repeat, and unseeded ones do not, even from a warm cache."""

import json
import os
import subprocess
import sys

from tests.support.onnx_text import compiled_on, parse

MODEL = """() => (float[4] seeded, float[4] unseeded) {
    seeded = RandomNormal<shape = [4], seed = 1.0>()
    unseeded = RandomNormal<shape = [4]>()
}"""
CHILD = """
import sys
from ranvier import ort
print([y.tolist() for y in ort.InferenceSession(sys.argv[1]).run(None, {})])
"""


def test_only_seeded_draws_are_the_same_in_every_process(tmp_path):
    path = tmp_path / "draw.onnx"
    path.write_bytes(parse(MODEL).SerializeToString())
    settings = {**os.environ, "RANVIER_CACHE": str(tmp_path / "cache"), "RANVIER_CACHE_MB": "9"}
    command = [sys.executable, "-c", CHILD, path]
    draws = [json.loads(subprocess.check_output(command, env=settings)) for _ in range(3)]
    assert [len({tuple(each) for each in kind}) for kind in zip(*draws, strict=True)] == [1, 3]


def test_only_seeded_draws_are_the_same_in_every_plain_run():
    compiled = compiled_on(parse(MODEL))
    draws = [compiled.run() for _ in range(3)]
    assert [len({tuple(each) for each in kind}) for kind in zip(*draws, strict=True)] == [1, 3]
