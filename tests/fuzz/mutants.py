"""Valid small models in each format, and ways to damage them."""

import math
import random
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

import ranvier
from ranvier.formats import tosa
from ranvier.formats.flatbuffer import Buffer
from tests.fuzz import tosa_edits
from tests.support import needs, onnx_mutants, tosa_oracle
from tests.tflite import fuzzing
from tests.tflite.cases import Operand
from tests.tosa import test_damage

FORMATS = ("TFLite", "TOSA", "MLIR", "ONNX")
# Between them they have loops, state and fused recurrent cells, which no one-operator case has.
SHARED_MODELS = ("mnist_lstm_int8", "precise_gru_while_f32", "keyword_svdf_int8")
_LONGEST_MUTATED_VECTOR = 64
_LARGEST_GENERATED_MODEL = 8192
_EXTENTS = (0, 0, 1, 1, 2, 3, 17, 65, 257)
_MOST_ELEMENTS = 1 << 16
_EXTENT = re.compile(r"(?:(?<=tensor<)|(?<=[\d?]x))\d+(?=x)")
_NUMBER = re.compile(r"(?<![\w%.])-?\d+(?=[x ,\])>}])|(?<=\dx)\d+(?=x)")


class Mutants:
    """Each number stands for one damaged file. `folder` keeps cases from Arm's TOSA generator."""

    def __init__(self, folder=None):
        generated = list(_generated(folder)) if folder else []
        sources = (tosa.open_source(data, "model", None) for data in generated)
        self._cases = fuzzing.seed_cases()
        self._texts = [*test_damage.TEXTS, *map(tosa.emit_mlir, sources)]
        self._serialized = generated or list(map(tosa_oracle.serialized, test_damage.MODERN[::3]))
        self._networks = [
            needs.shared("models", "tflite", f"{name}.tflite").read_bytes()
            for name in SHARED_MODELS
        ]
        self._built = cache(lambda index: self._cases[index].build()[0].to_bytes())
        onnx_mutants.seeds()  # Loaded now, so that forked workers inherit them.

    def __getitem__(self, number):
        """The format's name and the file."""
        rng = random.Random(number)
        makers = self._one_operator, self._network, self._flatbuffer, self._text, self._onnx
        return rng.choices(makers, weights=(350, 2, 250, 250, 150))[0](rng)

    def _one_operator(self, rng):
        numpy_rng = np.random.default_rng(rng.getrandbits(32))
        if rng.random() < 0.3:
            case, other = rng.choices(self._cases, k=2)
            model = (_resized(case, rng) if rng.random() < 0.6 else case).build()[0]
            if rng.random() < 0.3:
                return "TFLite", model.to_bytes()
            return "TFLite", fuzzing.damage_fields(numpy_rng, model, other.build()[0])
        data = self._built(rng.randrange(len(self._cases)))
        by_bytes = rng.random() < 0.3
        return "TFLite", fuzzing.damage_bytes(numpy_rng, data) if by_bytes else _altered(data, rng)

    def _network(self, rng):
        return "TFLite", _altered(rng.choice(self._networks), rng)

    def _flatbuffer(self, rng):
        damages = test_damage.damaged_bytes, _altered, tosa_edits.edited
        (damage,) = rng.choices(damages, weights=(1, 2, 5))
        return "TOSA", damage(rng.choice(self._serialized), rng)

    def _onnx(self, rng):
        return "ONNX", onnx_mutants.mutant(rng)

    def _text(self, rng):
        text = rng.choice(self._texts)
        if rng.random() < 0.4:
            text = rng.choice([_loosened, _reshaped])(text, rng)
            if rng.random() < 0.5:
                return "MLIR", text.encode()
        return "MLIR", test_damage.damaged_text(text, rng)


def _generated(folder):
    if not folder.exists():
        for operator in tosa_oracle.OPERATORS:
            list(tosa_oracle.cases(folder, operator, each=1, most=3))
    files = (path.read_bytes() for path in sorted(Path(folder).rglob("*.tosa")))
    return (data for data in files if len(data) <= _LARGEST_GENERATED_MODEL)


def _resized(case, rng):
    """One extent changes in every operand at once, so that they still agree."""
    drawn = [o for o in case.operands if isinstance(o, Operand) and o.values is None]
    old, new = rng.choice([n for o in drawn for n in o.spec.shape] or [0]), rng.choice(_EXTENTS)

    def resize(operand):
        if not any(operand is other for other in drawn):
            return operand
        shape = tuple(new if n == old else n for n in operand.spec.shape)
        is_small = math.prod(shape) <= _MOST_ELEMENTS
        return replace(operand, spec=replace(operand.spec, shape=shape)) if is_small else operand

    return replace(case, operands=list(map(resize, case.operands)))


def _reshaped(text, rng):
    """One extent changes in every type at once."""
    old, new = rng.choice(_EXTENT.findall(text) or [""]), str(rng.choice([*_EXTENTS, "?", "?"]))
    return _EXTENT.sub(lambda found: new if found[0] == old else found[0], text)


def _loosened(text, rng):
    """Without declared shapes to contradict, a changed attribute gets as far as the compiler."""
    start, end = rng.choice([match.span() for match in _NUMBER.finditer(text)] or [(0, 0)])
    text = f"{text[:start]}{rng.choice(fuzzing.AWKWARD)}{text[end:]}"
    return re.sub(r"(?<=-> tensor<)(\d+x)+", lambda found: "?x" * found[0].count("x"), text)


def _altered(data, rng):
    """Change one to three of the numbers that the reader looks at."""
    changed = bytearray(data)
    for position, size in rng.choices(_fields(data), k=rng.randint(1, 3)):
        old = int.from_bytes(data[position : position + size], "little")
        new = rng.choice([*fuzzing.AWKWARD, old + 1, old - 1, old + 4, 2 * old, rng.randrange(256)])
        changed[position : position + size] = (new % 256**size).to_bytes(size, "little")
    return bytes(changed)


@cache
def _fields(data):
    """The place and size of each scalar that lowering reads, and of the words of short vectors."""
    found, unpack, vector = set(), Buffer.unpack, Buffer.vector

    def note_scalar(buffer, scalar, position):
        found.add((position, scalar.size))
        return unpack(buffer, scalar, position)

    def note_vector(buffer, position, itemsize):
        contents = vector(buffer, position, itemsize)
        if len(contents) <= _LONGEST_MUTATED_VECTOR:
            found.update((position + offset, 4) for offset in range(4, len(contents) + 1, 4))
        return contents

    with mock.patch.multiple(Buffer, unpack=note_scalar, vector=note_vector):
        _ = ranvier.load(data).outputs
    return sorted(found)
