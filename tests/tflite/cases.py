"""One-operator models, described by their operands."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from ranvier.formats.tflite import open_source
from ranvier.graph import dims
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.source import Argument
from ranvier.graph.types import f32, i8, i16, u8
from tests.support.tflite_models import DEVICES, Model, Spec, as_array, assert_same, check

c64 = np.dtype(np.complex64)
QUANTIZED = (i8, u8, i16)
SAME, VALID = 0, 1
RELU, RELU1, RELU6 = 1, 2, 3
# For the few operators that the reference resolver lacks.
PLAIN_KERNELS = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


@dataclass(frozen=True)
class Operand:
    """Random within `span`, unless `values` are given. Any other operand is a constant."""

    spec: Spec
    span: tuple | None = None
    values: object = None
    is_constant: bool = False

    def draw(self, random):
        shape, dtype = self.spec.shape, np.dtype(self.spec.dtype)
        if self.values is not None:
            return np.asarray(self.values, dtype)
        if dtype.kind == "b":
            return np.asarray(random.random(shape) < 0.5)
        if dtype.kind in "fc":
            real, imaginary = random.uniform(*(self.span or (-4, 4)), (2, *shape))
            return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real, dtype)
        limits = np.iinfo(dtype)
        whole = (limits.min, limits.max) if dtype.itemsize <= 2 else (max(limits.min, -99), 99)
        return np.asarray(random.integers(*(self.span or whole), shape, endpoint=True), dtype)


def stored(dtype, reach=4.0, offset=0, shape=()):
    """A tensor whose values span about `-reach` to `reach`: quantized, if its type is narrow."""
    if np.dtype(dtype) not in QUANTIZED:
        return Spec(shape, dtype)
    zero_point = {i8: offset, u8: 128 + offset, i16: 0}[dtype]
    return Spec(shape, dtype, reach / (32767.3 if dtype == i16 else 127.3), zero_point)


def x(*shape, dtype=f32, reach=4.0, offset=0, span=None):
    """An input of the model."""
    return Operand(stored(dtype, reach, offset, shape), span)


def plain(*shape, dtype, span=None):
    return Operand(Spec(shape, dtype), span)


def given(values, dtype=None):
    """An input of the model with these values, which are not known until it runs."""
    array = as_array(values) if dtype is None else np.asarray(values, dtype)
    return Operand(Spec(array.shape, array.dtype), values=array)


def fixed(operand):
    return replace(operand, is_constant=True)


def every_value(dtype, reach=4.0, offset=0, least=None):
    limits = np.iinfo(dtype)
    values = np.arange(limits.min if least is None else least, limits.max + 1)
    return Operand(stored(dtype, reach, offset, values.shape), values=values)


@dataclass
class Case:
    """`outputs` default to one like the first operand. `loose` lists the axes of each input that
    may be symbolic: by default all of them; None, if the operator needs fixed shapes."""

    name: str
    operands: list
    outputs: object = None
    options: dict = field(default_factory=dict)
    resolver: str = "BUILTIN_REF"
    loose: tuple | None = tuple(range(8))

    def __str__(self):
        types = [np.dtype(o.spec.dtype).name for o in self.operands if isinstance(o, Operand)]
        return "-".join([self.name, *types[:2]])

    def build(self):
        """The model and its inputs."""
        random = np.random.default_rng(zlib.crc32(repr(self).encode()))
        model, indices, inputs = Model(), [], []
        for operand in self.operands:
            if not isinstance(operand, Operand):
                indices.append(None if operand is None else model.constant(operand))
            elif operand.spec.is_variable:
                indices.append(model.tensor(operand.spec))
            elif operand.is_constant:
                indices.append(model.constant(operand.draw(random), operand.spec))
            else:
                indices.append(model.input(operand.spec))
                inputs.append(operand.draw(random))
        first = next((o for o in self.operands if isinstance(o, Operand)), None)
        outputs = self.outputs or replace(first.spec, shape=())
        specs = outputs if isinstance(outputs, list) else [outputs]
        return model.outputs(*model.op(self.name, indices, specs, **self.options)), inputs

    def check(self, devices=DEVICES):
        model, inputs = self.build()
        data = model.to_bytes()
        (expected,) = check(data, inputs, resolver=self.resolver, devices=devices)
        if self.loose is not None:
            for found, wanted in zip(self._run_symbolic(data, inputs), expected, strict=False):
                assert_same(np.asarray(found), wanted, "with symbolic shapes")

    def _run_symbolic(self, data, inputs):
        """The runtime would hide a failure here, by lowering again for the actual shapes."""
        sizes, arguments = {}, []
        operands = [o for o in self.operands if isinstance(o, Operand) and not o.is_constant]
        for position, (operand, array) in enumerate(zip(operands, inputs, strict=True)):
            shape = list(array.shape)
            for axis in set(self.loose) & set(range(array.ndim)) if operand.values is None else ():
                name = f"input{position}_axis{axis}"
                sizes[name], shape[axis] = shape[axis], dims.symbol(name)
            arguments.append(Argument(tuple(shape)))
        graph = open_source(data, "model").lower(arguments)
        return evaluate(graph, [*inputs, *(s.initial for s in graph.state)], Context(sizes))


def case(name, *operands, out=None, resolver="BUILTIN_REF", loose=Case.loose, **options):
    return Case(name, list(operands), out, options, resolver, loose)


def each(cases):
    """Compiling is slow, so a third go to the CPU. `conformance/tflite.py` sends them all."""
    rows = (
        pytest.param(case, DEVICES if number % 3 == 0 else ["reference"], id=str(case))
        for number, case in enumerate(cases)
    )
    return pytest.mark.parametrize(("case", "devices"), list(rows))
