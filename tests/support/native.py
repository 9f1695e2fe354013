"""Runs a graph in generated code, with a guard page against the end of every array."""

import ctypes
import mmap
import sys

import numpy as np

from ranvier.devices.cpu import CpuDevice
from ranvier.devices.protocol import Control, Options
from ranvier.graph import dims
from ranvier.native.frame import Slot
from ranvier.native.memory import address_of, function_address, pages
from ranvier.native.systems import system
from ranvier.schedule import arena

_OVERREAD = 3
_GROW = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


def _whole_pages(nbytes):
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _forbid(page):
    place = ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*place, no_access, ctypes.byref(before))
    else:
        assert system.libc.mprotect(*place, 0) == 0


def guarded(array, *, at_end=True):
    """A copy that ends, or else starts, where touching memory stops the process."""
    room = _whole_pages(array.nbytes)
    memory = pages(room + 2 * mmap.PAGESIZE)
    for guard in (0, room + mmap.PAGESIZE):
        _forbid(address_of(memory) + guard)
    offset = mmap.PAGESIZE + (room - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


class Native:
    def __init__(self, graph, target=None, threads=1, profile=False, precision="full"):
        self.graph, self.control = graph, Control()
        self.executable = CpuDevice(target).prepare(graph, Options(threads, profile, precision))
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


class Fenced(Native):
    """Like `Native`, with every temporary, too, in pages of its own between guards.

    Kernels may read a few bytes past a temporary, so its end is that far from the guard.
    """

    def __init__(self, graph, monkeypatch, *, at_end, **options):
        self._guards, self._at_end = [], at_end
        monkeypatch.setattr(arena, "_pack", self._spread)
        monkeypatch.setattr(arena, "_number", self._number)
        super().__init__(graph, **options)
        image, workspace = self.executable.image, self.workspace
        self._arena, self._buffers, self._callback = pages(image.arena_bytes), {}, _GROW(self._grow)
        for guard in self._guards:
            _forbid(address_of(self._arena) + guard)
        # The heap must see none of this memory, so the step is entered directly.
        workspace.words[Slot.STEP] = self.executable.code.address + image.entry_offset
        workspace.image, workspace.table = image._replace(heap=None), type(workspace.table)()
        workspace.words[Slot.ARENA] = address_of(self._arena)
        workspace.words[Slot.TABLE] = ctypes.addressof(workspace.table)
        workspace.words[Slot.GROW] = function_address(self._callback)

    def _spread(self, lifetimes):
        self._guards = [0]
        for buffer in lifetimes:
            start, nbytes = self._guards[-1] + mmap.PAGESIZE, buffer.nbytes + _OVERREAD
            self._guards.append(start + _whole_pages(nbytes))
            buffer.place = self._guards[-1] - nbytes if self._at_end else start
        return self._guards[-1] + mmap.PAGESIZE

    def _number(self, lifetimes):
        for number, buffer in enumerate(lifetimes):
            buffer.place = number
        return len(lifetimes)

    def _grow(self, heap, row, nbytes):
        self._buffers[row] = guarded(np.zeros(nbytes + _OVERREAD, np.uint8), at_end=self._at_end)
        (ctypes.c_int64 * 2).from_address(row)[:] = [self._buffers[row].ctypes.data, nbytes + 1]
        return 0
