"""Runs a graph in generated shaders, on whichever adapter there is."""

import functools

import numpy as np

from ranvier.devices import registry
from ranvier.devices.protocol import Control, Options, Refusal
from ranvier.graph import dims
from ranvier.graph.errors import DeviceError
from tests.support import needs


@functools.cache
def device():
    needs.module("wgpu", "wgpu")
    try:
        return registry.find("gpu")
    except DeviceError as error:
        return needs.missing(f"needs an adapter, as mesa-vulkan-drivers has: {error.cause}")


def accepts(graph):
    return not any(isinstance(device().assess(node), Refusal) for node in graph.nodes)


class Shaders:
    def __init__(self, graph, on=None):
        self.graph, self.executable = graph, (on or device()).prepare(graph, Options())
        self.workspace = self.executable.workspace(Control())

    def __call__(self, *inputs, sizes=()):
        sizes = dict(sizes)
        shapes = [(dims.evaluate(value.shape, sizes), value.dtype) for value in self.graph.outputs]
        outputs = [None if shape is None else np.ones(shape, dtype) for shape, dtype in shapes]
        call = self.workspace.bind([np.array(x, order="C") for x in inputs], outputs, sizes)
        assert call.launch() == 0
        return call.results()
