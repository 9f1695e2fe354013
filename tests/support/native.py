"""Runs a graph in generated code, with a guard page against the end of every array."""

import ctypes
import mmap

import numpy as np

from ranvier.devices.cpu import CpuDevice
from ranvier.devices.protocol import Control, Options
from ranvier.graph import dims
from ranvier.native.memory import address_of, libc, pages


def guarded(array, *, at_end=True):
    """A copy that ends, or else starts, where touching memory stops the process."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = pages(room + 2 * mmap.PAGESIZE)
    for guard in (0, room + mmap.PAGESIZE):
        start = ctypes.c_void_p(address_of(memory) + guard)
        assert libc.mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    offset = mmap.PAGESIZE + (room - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


class Native:
    def __init__(self, graph, target=None, threads=1, profile=False):
        self.graph, self.control = graph, Control()
        self.executable = CpuDevice(target).prepare(graph, Options(threads, profile))
        self.workspace = self.executable.workspace(self.control)

    def __call__(self, *inputs, sizes=(), at_end=True):
        sizes, outputs = dict(sizes), []
        for value in self.graph.outputs:
            shape = dims.evaluate(value.shape, sizes)
            junk = None if shape is None else np.ones(shape, value.dtype)
            outputs.append(None if junk is None else guarded(junk, at_end=at_end))
        bound = [guarded(np.asarray(x), at_end=at_end) for x in inputs]
        call = self.workspace.bind(bound, outputs, sizes)
        if status := call.launch():
            raise call.failure(status)
        return [result.copy() for result in call.results()]
