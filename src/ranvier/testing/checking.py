"""Runs what a device accepts of many graphs, and compares each result with the reference's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from ranvier.devices import registry
from ranvier.devices.protocol import Call, Control, Device, Options, Refusal
from ranvier.graph import dims
from ranvier.graph.evaluate import evaluate
from ranvier.graph.ir import Graph, Node
from ranvier.graph.op import Context, Op
from ranvier.graph.types import Array, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32
from ranvier.rewrites import simplify
from ranvier.runtime import memory
from ranvier.runtime.partitioning.extraction import extract
from ranvier.testing import functions, layers
from ranvier.testing.graphs import assert_same, random_graph

_RANDOM_GRAPHS_PER_SEED = 16
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2**-10
_DTYPES = f32, i8, i32, u8, f16, boolean, i16, i64, f64, u16, u32


def check_device(
    device: Device | str, seeds: Iterable[int] = range(12), *, threads: int = 1
) -> Counter[str]:
    """Check a device against `reference` on all that it accepts, and count the operators checked.

    The first wrong result raises an `AssertionError`, with the seed and the graph as a note.
    """
    device = registry.find(device) if isinstance(device, str) else device
    checked: Counter[str] = Counter()
    for seed in seeds:
        for name, case in _cases(seed):
            for graph, inputs, sizes in _accepted_stretches(device, case):
                try:
                    _check(device, graph, inputs, sizes, Options(threads))
                except Exception as error:
                    place = f"on {device.name}, in {name} of seed {seed}, at {sizes}"
                    error.add_note(f"{place}:\n{graph}")
                    raise
                checked.update(node.op.name for node in graph.nodes)
    if not checked:
        raise AssertionError(f"{device.name} accepted nothing, so nothing was checked")
    return checked


def _cases(seed: int) -> Iterator[tuple[str, layers.Case]]:
    dtype = _DTYPES[seed % len(_DTYPES)]
    yield f"the functions of {dtype}", functions.every_function(dtype, seed)
    for name, make in layers.CASES.items():
        yield name, make(seed)
    for number in range(seed * _RANDOM_GRAPHS_PER_SEED, (seed + 1) * _RANDOM_GRAPHS_PER_SEED):
        case = random_graph(number)
        yield f"random graph {number}", layers.Case(case.graph, *case.sample(seed))


def _accepted_stretches(
    device: Device, case: layers.Case
) -> Iterator[tuple[Graph, list[Array], dict[str, int]]]:
    """Each run of nodes that the device takes, with the reference's inputs for it."""
    graph, sizes = simplify(case.graph), dict(case.sizes)
    verdicts = [_accepts(device, node) for node in graph.nodes]
    runs = groupby(range(len(verdicts)), verdicts.__getitem__)
    parts = [(not is_accepted, list(positions)) for is_accepted, positions in runs]
    if not any(verdicts):
        return
    arrays = dict(enumerate(case.inputs))
    for (is_refused, _), piece in zip(parts, extract(graph, parts)[1], strict=True):
        inputs = [arrays[slot] for slot in piece.inputs]
        if not is_refused:
            yield piece.graph, inputs, {name: sizes[name] for name in piece.graph.free_symbols}
        if len(parts) > 1:
            results = evaluate(piece.graph, inputs, Context(sizes))
            arrays.update(zip(piece.outputs, results, strict=True))


def _accepts(device: Device, node: Node[Op]) -> bool:
    verdict = device.assess(node)
    if not isinstance(verdict, Refusal) and not verdict >= 0:
        raise AssertionError(f"{device.name} gave {node.op} a cost of {verdict}")
    return not isinstance(verdict, Refusal)


def _check(
    device: Device, graph: Graph, inputs: Sequence[Array], sizes: dict[str, int], options: Options
) -> None:
    expected_sizes = dict(sizes)
    expected = evaluate(graph, inputs, Context(expected_sizes))
    given = [memory.copy(array) for array in inputs]
    outputs = [
        memory.empty(dims.evaluate(value.shape, sizes) or (), value.dtype)
        if dims.symbols_of(value.shape) <= sizes.keys()
        else None
        for value in graph.outputs
    ]
    call = device.prepare(graph, options).workspace(Control()).bind(given, outputs, sizes)
    # A second launch must not depend on what the first left behind.
    for junk in (0xA5, 0x01):
        for output in outputs:
            if output is not None:
                memory.region(output)[...] = junk
        results = _launched(call)
        for result, output, right in zip(results, outputs, expected, strict=True):
            tolerance = _HALF_TOLERANCE if right.dtype == f16 else _TOLERANCE
            assert_same([result, result if output is None else output], [right, right], tolerance)
        np.testing.assert_equal(given, list(inputs), "the device wrote to an input")
        bound = {name: sizes.get(name) for node in graph.nodes for name in node.binds}
        np.testing.assert_equal(bound, {name: expected_sizes[name] for name in bound}, "sizes")


def _launched(call: Call) -> list[Array]:
    if status := call.launch():
        raise call.failure(status)
    return call.results()
