"""The attention kernels against the operator's reference, and against one another."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f16, f32, f64, i32
from ranvier.native.host import host_targets
from ranvier.ops.attending import attend
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import run
from tests.support.native import Native

LOWEST = float(np.finfo(f32).min)
QUERIES, KEYS = dims.symbol("queries"), dims.symbol("keys")


class Case:
    """One random operator, for any number of queries and keys."""

    def __init__(self, seed, dtype=f32):
        rng = self.rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        batch, shared, group = pick(1, 2), pick(1, 2), pick(1, 1, 2, 3, 10)
        heads, depth, width = shared * group, pick(3, 8, 22, 64), pick(1, 8, 21, 64, 136)
        self.op = ops.Attention(
            pick(1.0, 0.3),
            cap=pick(0.0, 0.0, 3.0),
            fill=pick(-np.inf, -1e4),
            outside=(None, LOWEST, -np.inf, None, -30.0)[seed % 5],
            replaces=seed % 2 == 0,
            zeroes=("none", "empty", "undefined")[seed % 3],
        )

        def broadcast():
            return pick(1, batch), pick(1, heads), pick(1, QUERIES), pick(1, KEYS, KEYS, KEYS)

        cached = f16 if dtype == f32 and seed % 4 == 2 else dtype
        spans = TensorType(i32, (pick(1, batch), 1, QUERIES, 1))
        self.types = Operands(
            TensorType(dtype, (batch, heads, QUERIES, depth)),
            TensorType(cached, (batch, shared, KEYS, depth)),
            TensorType(cached, (batch, shared, KEYS, width)),
            first=pick(None, spans),
            end=pick(None, spans, spans, spans),
            mask=pick(None, None, TensorType(np.dtype(bool), broadcast())),
            bias=pick(None, TensorType(dtype, broadcast())),
            sink=pick(None, None, TensorType(dtype, (1, heads, 1, 1))),
        )
        builder = Builder()
        given = Operands(*(t and Tensor(builder, builder.input(t)) for t in self.types))
        self.graph = builder.finish([(attend(self.op, given) * 2).value])

    def operands(self, queries, keys, spoilt=False):
        rng, sizes, arrays = self.rng, {"queries": queries, "keys": keys}, {}
        places = np.arange(keys - queries, keys).reshape(-1, 1)
        for name, type in self.types._asdict().items():
            if type is None:
                continue
            shape = dims.evaluate(type.shape, sizes)
            if name in ("first", "end"):
                reach = rng.integers(-90, 0) if name == "first" else rng.integers(-3, 3)
                array = np.broadcast_to(places + reach, shape) + rng.integers(2, size=shape)
            else:
                array = rng.random(shape) < 0.8 if name == "mask" else rng.normal(size=shape)
            if spoilt and name in ("query", "key", "value", "bias") and rng.random() < 0.5:
                array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
            arrays[name] = array.astype(type.dtype)
        return arrays, sizes

    def check(self, native, queries, keys, spoilt=False, tolerance=5e-5):
        arrays, sizes = self.operands(queries, keys, spoilt)
        (found,) = native(*arrays.values(), sizes=sizes, at_end=keys % 2)
        (expected,) = run(self.graph, [*arrays.values()], sizes)
        if spoilt:
            # An infinity times a weight too small for float32 is NaN.
            found, expected = (np.where(np.isinf(x), np.nan, x) for x in (found, expected))
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def seeds():
    best, *others = host_targets()
    yield from ((best, seed) for seed in range(15))
    yield from ((target, 20 * n + i) for n, target in enumerate(others, 1) for i in range(3))


@pytest.mark.parametrize(("target", "seed"), [*seeds()])
def test_attention_equals_the_reference_however_rows_are_shared_out(target, seed):
    case = Case(seed)
    native = Native(case.graph, target, threads=1 + seed % 2)
    for queries, keys in ((1, 1), (1, 200), (3, 7), (9, 5), (33, 64), (70, 131), (12, 0), (0, 4)):
        case.check(native, queries, keys)
    for queries, keys in ((2, 70), (40, 150), (40, 40)):
        case.check(native, queries, keys, spoilt=True)

    arrays, sizes = case.operands(70, 190)
    (together,) = native(*arrays.values(), sizes=sizes)
    for rows in (slice(0, 1), slice(69, 70), slice(13, 50)):
        some = [
            x[:, :, rows] if getattr(case.types, name).shape[2] == QUERIES else x
            for name, x in arrays.items()
        ]
        (alone,) = native(*some, sizes=sizes | {"queries": rows.stop - rows.start})
        np.testing.assert_array_equal(alone, together[:, rows])


@pytest.mark.parametrize(("dtype", "tolerance"), [(f16, 8e-3), (f64, 1e-12)])
@pytest.mark.parametrize("seed", range(3))
def test_other_floats(dtype, tolerance, seed):
    case = Case(seed + 100, dtype)
    case.check(Native(case.graph), 19, 30, tolerance=tolerance)
