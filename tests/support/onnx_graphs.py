"""Seeded random ONNX graphs, for comparing with ONNX Runtime.

A graph grows a node at a time. ONNX Runtime runs each new node at once on two feeds, whose open
extents differ. So a node that it refuses is dropped, and later nodes can be chosen by the values.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.support.onnx_text import onnx, oracle

OPSET = 23
FEEDS = 2
SPECIALS = [np.nan, np.inf, -np.inf, 0.0]


class Unfit(Exception):
    """The operator has no operand here, or no result that two runtimes must agree on."""


class Tensor(NamedTuple):
    """`arrays` has one for each feed. Without `is_exact`, rounding may differ between runtimes,
    in proportion to `scale`: the largest finite magnitude on the way here."""

    name: str
    arrays: list
    is_exact: bool = True
    scale: float = 1.0

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def dtype(self):
        return self.arrays[0].dtype

    def all(self, test):
        return all(np.all(test(array)) for array in self.arrays)


def need(condition):
    if not condition:
        raise Unfit


class Graph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.tensors = [], {}, {}, []
        self._read, self._names = set(), (f"t{number}" for number in range(1 << 30))
        self._has_specials, self._has_empties = self.chance(0.5), self.chance(0.15)
        self._openness = self.choose(0, 0.3, 1)

    def chance(self, probability):
        return self.rng.random() < probability

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def axis(self, x):
        need(x.rank)
        return self.integer(-x.rank, x.rank - 1)

    def extent(self):
        return (
            0 if self._has_empties and self.chance(0.15) else self.choose(1, 1, 2, 3, 4, 5, 7, 17)
        )

    def data(self, shape, dtype, plain=False):
        """Floats are quarters, so that short sums and products of them are exact."""
        dtype, rng = np.dtype(dtype), self.rng
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.6)
        if dtype.kind == "f":
            array, specials = rng.integers(-12, 13, shape) / 4, SPECIALS
        else:
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            low, high = (least, most) if dtype.itemsize == 1 else (-9, 9)
            array = rng.integers(low, high + 1, shape)
            specials = [least, least + 1, most, most - 1, most // 2 + 2, math.isqrt(most) + 2]
        array = np.asarray(array).astype(dtype)
        if self._has_specials and not plain and array.size:
            for place in rng.integers(array.size, size=self.integer(0, 3)):
                array.flat[place] = self.choose(*specials)
        return array

    def input(self, rank, dtype):
        declared, shapes = [], [[] for _ in range(FEEDS)]
        name = next(self._names)
        for axis in range(rank):
            is_open, extent = self.chance(self._openness), self.extent()
            declared.append(f"{name}_{axis}" if is_open else extent)
            for shape in shapes:
                shape.append(extent)
                extent = self.extent() if is_open and (axis == 0 or self.chance(0.3)) else extent
        tensor = Tensor(name, [self.data(shape, dtype) for shape in shapes], scale=3.0)
        self.inputs[name] = tensor, declared
        self.tensors.append(tensor)
        return tensor

    def constant(self, data, dtype=None):
        name, array = next(self._names), np.asarray(data, dtype)
        self.constants[name] = array
        return Tensor(name, [array] * FEEDS)

    def given(self, data, dtype=None):
        """A constant, or sometimes an input that always has this value."""
        tensor = self.constant(data, dtype)
        if self.chance(0.25):
            self.inputs[tensor.name] = tensor, self.constants.pop(tensor.name).shape
        return tensor

    def weights(self, *shape, dtype=np.float32):
        return self.given(self.data(shape, dtype, plain=True))

    def pick(self, *dtypes, ranks=range(5), exact=False):
        """A tensor of the graph, or else a new input."""
        fitting = [
            x
            for x in self.tensors
            if x.dtype.name in dtypes and x.rank in ranks and (x.is_exact or not exact)
        ]
        if fitting and self.chance(0.9):
            return fitting[-1] if self.chance(0.6) else self.choose(*fitting)
        return self.input(self.choose(*ranks), self.choose(*dtypes))

    def partner(self, x, exact=False):
        """A tensor that probably broadcasts against this one."""
        alike = [y for y in self.tensors if (y.dtype, y.shape) == (x.dtype, x.shape)]
        alike = [y for y in alike if y.is_exact or not exact]
        if alike and self.chance(0.5):
            return self.choose(*alike)
        shape = [n if self.chance(0.5) else 1 for n in x.shape[self.integer(0, x.rank) :]]
        return self.given(self.data(shape, x.dtype))

    def add(self, operator, *operands, exact=True, outputs=1, **attributes):
        """The first result. `exact` says that the operator itself adds no rounding."""
        domain, _, kind = operator.rpartition(".")
        names = [next(self._names) for _ in range(outputs)]
        inputs = [x.name if x else "" for x in operands]
        node = onnx.helper.make_node(kind, inputs, names, domain=domain, **attributes)
        used = {x.name: x for x in operands if x}
        ports = [_port(x.name, x.dtype, [None] * x.rank) for x in used.values()]
        try:
            session = oracle(_model([node], ports, names, {}), optimize=False)
            feeds = ({name: x.arrays[feed] for name, x in used.items()} for feed in range(FEEDS))
            results = list(zip(*(session.run(None, feed) for feed in feeds), strict=True))
        except Exception:  # It has no common base for its errors.
            raise Unfit from None
        need(all(array.size < 20_000 for arrays in results for array in arrays))
        need(all(len({array.ndim for array in arrays}) == 1 for arrays in results))
        is_exact = exact and all(x.is_exact for x in used.values())
        for name, arrays in zip(names, results, strict=True):
            scale = max(*map(_magnitude, arrays), *(x.scale for x in used.values()), 1.0)
            is_whole = arrays[0].dtype.kind != "f"
            self.tensors.append(Tensor(name, list(arrays), is_exact or is_whole, scale))
        self.nodes.append(node)
        self._read.update(used)
        return self.tensors[-outputs]

    def finish(self):
        """The model, its feeds, and its outputs: all that nothing reads, and a few more."""
        made = [x for x in self.tensors if x.name not in self.inputs]
        outputs = [x for x in made if x.name not in self._read or self.chance(0.2)]
        inputs = [pair for name, pair in self.inputs.items() if name in self._read]
        ports = [_port(x.name, x.dtype, declared) for x, declared in inputs]
        constants = {name: data for name, data in self.constants.items() if name in self._read}
        model = _model(self.nodes, ports, [], constants)
        model.graph.output.extend(_port(x.name, x.dtype, None) for x in outputs)
        feeds = [{x.name: x.arrays[feed] for x, _ in inputs} for feed in range(FEEDS)]
        return model, feeds, outputs


def _magnitude(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind == "f" else 0


def _port(name, dtype, shape):
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_value_info(name, code, shape)


def _model(nodes, inputs, outputs, constants):
    tensors = [onnx.numpy_helper.from_array(data, name) for name, data in constants.items()]
    untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = onnx.helper.make_graph(nodes, "random", inputs, untyped, tensors)
    opsets = [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
