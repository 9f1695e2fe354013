"""Loading and compiling models."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranvier import formats
from ranvier.graph import dims
from ranvier.graph.errors import InputError, ModelError
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.source import Argument, NeedsValues


class Placement(NamedTuple):
    index: int
    name: str
    device: str
    refusals: dict


def load(source, *, signature=None):
    if isinstance(source, bytes | bytearray | memoryview):
        return Model(formats.open_source(bytes(source), "model", None, signature))
    path = Path(source)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(str(error.strerror), where=path) from None
    return Model(formats.open_source(data, path.name, path, signature))


class Model:
    def __init__(self, source):
        self.source, self.inputs, self.outputs = source, source.inputs, source.outputs

    def compile(self, devices=None, threads=None, fallback=True, shapes=None):
        return CompiledModel(self.source)


class CompiledModel:
    def __init__(self, source):
        self.source = source
        self.placement = [Placement(o.position, o.operator, "reference", {}) for o in source.operators]

    def execution(self):
        return Execution(self.source)

    def run(self, *arrays):
        if len(arrays) == 1 and isinstance(arrays[0], dict):
            arrays = [arrays[0].get(port.name) for port in self.source.inputs]
        execution = self.execution()
        for i, array in enumerate(arrays):
            execution.set_input(i, array)
        execution.compute()
        return execution.results


class Execution:
    def __init__(self, source):
        self.source, self.arrays, self.buffers, self.carried = source, [None] * len(source.inputs), {}, None

    def set_input(self, i, array):
        self.arrays[i] = None if array is None else np.asarray(array)

    def set_output(self, i, buffer):
        self.buffers[i] = buffer

    def compute(self):
        wanted = frozenset()
        while True:
            try:
                graph = self.source.lower([
                    None if a is None else Argument(a.shape, a if i in wanted else None)
                    for i, a in enumerate(self.arrays)
                ])
                break
            except NeedsValues as need:
                if need.positions <= wanted:
                    raise InputError("an omitted input is needed") from None
                wanted |= need.positions
        if self.carried is None:
            self.carried = [state.initial for state in graph.state]
        arrays = [np.empty(0, v.dtype) if a is None else a for a, v in zip(self.arrays, graph.inputs)]
        results = [np.array(r) for r in evaluate(graph, arrays + self.carried, Context(loop_timeout=2))]
        count = len(results) - len(graph.state)
        self.results, self.carried = results[:count], results[count:]
        for i, buffer in self.buffers.items():
            buffer.reshape(-1)[: self.results[i].size] = self.results[i].ravel()

    def output(self, i):
        return self.results[i]

    def output_shape(self, i):
        return self.results[i].shape
