"""Models written as a few lines of Python, for tests of the runtime."""

import uuid

import numpy as np

import ranvier
from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.origin import Origin
from ranvier.graph.source import Port
from ranvier.graph.state import State
from ranvier.graph.types import TensorType, f32, i32
from ranvier.ops.tensor import Tensor


class Sketch:
    """A source whose operators are (name, function) pairs.

    Each function takes the list of tensors so far (inputs, state, then the operators' results),
    and `outputs` and `carried` index that list. A string in a shape is a symbol.
    """

    name = "sketch"

    def __init__(self, inputs, operators, outputs=(-1,), state=(), carried=()):
        self.inputs = tuple(_port(*port) for port in inputs)
        self.outputs = tuple(Port(f"y{i}", f32, None) for i in range(len(outputs)))
        self.operators = tuple(Origin(self.name, i, op[0]) for i, op in enumerate(operators))
        self.fingerprint = uuid.uuid4().hex
        self.lowerings = 0
        self._functions = [function for _, function in operators]
        self._results, self._state = (*outputs, *carried), [State(*pair) for pair in state]

    def lower(self, arguments):
        self.lowerings += 1
        builder, tensors = Builder(), []
        for port, argument in zip(self.inputs, arguments, strict=True):
            shape = argument.shape if argument else (0,)
            value = builder.input(TensorType(port.dtype, shape), port.name)
            if argument and argument.value is not None:
                value = builder.constant(argument.value)
            tensors.append(argument and Tensor(builder, value))
        for name, initial, *_ in self._state:
            value = builder.input(TensorType(initial.dtype, initial.shape), name)
            tensors.append(Tensor(builder, value))
        for origin, function in zip(self.operators, self._functions, strict=True):
            with builder.at(origin):
                tensors.append(function(tensors))
        results = [tensors[i] for i in self._results]
        self.outputs = tuple(
            port._replace(dtype=result.dtype)
            for port, result in zip(self.outputs, results, strict=False)
        )
        return builder.finish([result.value for result in results], self._state)


def _port(name, shape, dtype=f32):
    if shape is not None:
        shape = tuple(dims.symbol(dim) if isinstance(dim, str) else dim for dim in shape)
    return Port(name, np.dtype(dtype), shape)


def sketch(*args, **kwargs):
    return ranvier.Model(Sketch(*args, **kwargs))


# Operators on the latest tensor, which no rewrite merges with their neighbours.
SIN = ("SIN", lambda t: t[-1].unary("sin"))
COS = ("COS", lambda t: t[-1].unary("cos"))
DOUBLE = ("ADD", lambda t: t[-1] + t[-1])
POSITIVES = ("WHERE", lambda t: positives(t[-1]))


def positives(x):
    """The elements of a vector that are above zero: its size depends on data."""
    places = x.compare(">", 0).apply(ops.NonZero(x.builder.fresh()))
    return x.gather(places, 0)


def count_to(limit):
    """A while loop that steps from zero by two until it meets `limit`: for ever, if that is odd."""
    graphs = []
    for is_body in (False, True):
        inner = limit.builder.child()
        counter, end = (Tensor(inner, inner.input(TensorType(i32, ()))) for _ in range(2))
        result = counter + 2 if is_body else counter.compare("!=", end)
        graphs.append(inner.finish([result.value]))
    return limit.like(0).apply(ops.While(*graphs), limit)


def doubler(shape=(4,)):
    return sketch([("x", shape)], [DOUBLE])


def looper():
    return sketch([("limit", (), i32)], [("WHILE", lambda t: count_to(t[0]))])


def accumulator(*after, size=3):
    """Adds its input to its state, and gives the new total, passed through any more operators."""
    operators = [("ADD", lambda t: t[0] + t[1]), *after]
    state = [("total", np.ones(size, f32))]
    return sketch([("x", (size,))], operators, state=state, carried=[2])


def floats(*values):
    return np.array(values, f32)
