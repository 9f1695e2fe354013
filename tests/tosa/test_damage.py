"""A damaged file either works or raises a `ranvier.Error`."""

import contextlib
import random
import re

import numpy as np
import pytest

import ranvier
from ranvier.formats.tosa import emit_mlir, open_source, schema
from ranvier.graph.source import Argument, NeedsValues
from tests.support import tosa_oracle
from tests.tosa import test_control_flow, test_foreign, test_legacy, test_text

MODERN = [
    test_control_flow.ACCUMULATOR,
    *(test_legacy.written(case, is_old=False) for case in test_legacy.CASES),
]
TEXTS = [
    *MODERN,
    *(test_legacy.written(case, is_old=True) for case in test_legacy.CASES),
    *map(test_control_flow.branching, test_control_flow.BRANCHES),
    test_control_flow.GROWING,
    test_control_flow.COUNTING_CONDITION,
    test_text.ANNOTATED,
    test_text.constant("dense_resource<a>", "tensor<1xi8>", test_text.BLOB),
    test_text.constant("dense<[-1, 3]>", "tensor<2x!quant.uniform<u8:f32, 0.5>>"),
]
TOKEN = re.compile(r"-?[\w.]+|\s+|.")
NUMBERS = ["0", "1", "2", "3", "-1", "-2", "64", "2147483647", "9" * 18, "9" * 19, "1.5", "1e999"]
ODD_TOKENS = [*NUMBERS, "0x", "true", "\0", "é", "[]", '""', "{}", "()", "dense<1>"]
SHAPES = ["", "*x", "?x", "1x", "0x", "?x?x", "?x?x?x", "?x?x?x?x", "1x1x1x1x", "65536x65536x"]
SWAPS = {
    r"(?<=tensor<)(?:[\d?*]+x)*": SHAPES,
    r"(?<=[<x ])(?:[if]\d+|index)\b": [*schema.ELEMENTS, "ui8", "ui32", "f64", "index"],
    r"(?<=[ \[(<])-?\d+(?=[ ,\])>}])": NUMBERS,
    r"(?<=tosa\.)\w+": list(schema.OPERATORS),
    r"(?<== )(?:array<[^>]*>|\[[^]]*\]|\w+(?=[,}]))": ODD_TOKENS,
}


def damaged_text(text, rng):
    """Changing one token tries the parser. Changing every use of a word gets past it."""
    if rng.random() < 0.3:
        tokens = TOKEN.findall(text)
        tokens[rng.randrange(len(tokens))] = rng.choice([*tokens, *ODD_TOKENS, *[""] * 50])
        return "".join(tokens).encode()
    for pattern, choices in rng.choices(list(SWAPS.items()), k=rng.randint(1, 2)):
        old, new = rng.choice(re.findall(pattern, text) or [""]), rng.choice(choices)
        text = re.sub(pattern, lambda m, old=old, new=new: new if m[0] == old else m[0], text)
    return text.encode()


def damaged_bytes(data, rng):
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        i = rng.randrange(8, len(changed))
        changed[i] = rng.choice([0, 1, 255, rng.randrange(256), (changed[i] + 1) % 256])
    return bytes(changed[: rng.choice([len(data)] * 9 + [rng.randrange(8, len(data))])])


def survives(data):
    """Whether the file still opens."""
    try:
        source = open_source(data, "damaged", None)
    except ranvier.Error:
        return False
    with contextlib.suppress(ranvier.Error):
        emit_mlir(source)
    with contextlib.suppress(ranvier.Error, NeedsValues):
        source.lower([Argument(port.shape or ()) for port in source.inputs])
    return True


def test_damaged_text():
    rng = random.Random(0)
    outcomes = [survives(damaged_text(text, rng)) for text in TEXTS for _ in range(25)]
    assert 0 < np.mean(outcomes) < 1


def test_damaged_text_of_other_dialects():
    rng, parts = random.Random(0), test_foreign.FOREIGN.values()
    texts = [test_foreign.CALLS, *(test_foreign.AROUND.replace("BETWEEN", part) for part in parts)]
    outcomes = [survives(damaged_text(text, rng)) for text in texts for _ in range(40)]
    assert 0 < np.mean(outcomes) < 1


@pytest.mark.parametrize("text", MODERN[::3])
def test_damaged_flatbuffer(text):
    rng, data = random.Random(0), tosa_oracle.serialized(text)
    outcomes = [survives(damaged_bytes(data, rng)) for _ in range(150)]
    assert 0 < np.mean(outcomes) < 1
