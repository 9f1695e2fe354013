"""A compilation, and the executions of Ranvier's that its own executions take turns to use."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Lock
from time import monotonic_ns

import ranvier.model
from ranvier.graph.errors import DataError, DeadlineError, Error, InputError, ShapeError, StateError
from ranvier.model import internals
from ranvier.native import cache
from ranvier.native.arrays import ALIGNMENT
from ranvier.nnapi.library import devices
from ranvier.nnapi.library.codes import PreferenceCode, PriorityCode
from ranvier.nnapi.library.edges import Edge
from ranvier.nnapi.library.models import Model
from ranvier.nnapi.library.pointers import Handle, member
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.execution import Execution


class Compilation(Handle):
    def __init__(self, model: Model, named: Sequence[devices.Device] | None = None) -> None:
        self._devices = None if named is None else devices.chosen(named)
        self._source = model.source
        network = self._source.network
        self.inputs = [Edge(operand, True) for operand in network.select(network.inputs)]
        self.outputs = [Edge(operand, False) for operand in network.select(network.outputs)]
        self.folder: Path | None = None
        self._timeout_ns = 0
        self._is_configuring, self.is_ready = True, False
        self._compiled: CompiledModel | Error = StateError("the compilation is not finished")
        self.idle: list[Execution] = []

    @property
    def compiled(self) -> CompiledModel:
        if isinstance(self._compiled, Error):
            raise self._compiled.with_traceback(None)
        return self._compiled

    def set_preference(self, preference: int) -> None:
        self._expect_configuring()
        member(PreferenceCode, preference)

    def set_priority(self, priority: int) -> None:
        self._expect_configuring()
        member(PriorityCode, priority)

    def set_caching(self, folder: bytes, token: int) -> None:
        """Entries go by the model's contents, so a token that is used twice does no harm."""
        self._expect_configuring()
        self.folder = Path(os.fsdecode(folder)).absolute() if folder else None

    def set_timeout(self, nanoseconds: int) -> None:
        self._expect_configuring()
        self.expect_one_device()
        self._timeout_ns = nanoseconds

    def finish(self) -> None:
        self._expect_configuring()
        self._is_configuring, started = False, monotonic_ns()
        model = ranvier.model.Model(replace(self._source, is_on_disk=self.folder is not None))
        try:
            with self.caching():
                self._compiled = internals.compile_with(
                    model, devices=self._devices, fallback=self._devices is None, batches=False
                )
        except (ShapeError, DataError) as error:
            # NNAPI looks at the operands' values and at their agreement only when it computes.
            self._compiled = error
        if 0 < self._timeout_ns < monotonic_ns() - started:
            raise DeadlineError(f"compiling took over {self._timeout_ns / 1e9:g} s")
        self.is_ready = True

    def caching(self) -> AbstractContextManager[None]:
        """For whatever may compile, which a run does when its shapes are new."""
        return nullcontext() if self.folder is None else cache.located(self.folder)

    def input(self, index: int) -> Edge:
        return self._edge(self.inputs, index)

    def output(self, index: int) -> Edge:
        return self._edge(self.outputs, index)

    def input_alignment(self, index: int) -> int:
        """It is the preferred padding too."""
        self.input(index)
        return ALIGNMENT

    def output_alignment(self, index: int) -> int:
        self.output(index)
        return ALIGNMENT

    def expect_ready(self) -> None:
        if not self.is_ready:
            raise StateError("the compilation is not finished, or has failed")

    def expect_one_device(self) -> None:
        if len(self._devices or ()) != 1:
            raise InputError(
                "timeouts and timing need a compilation for one device",
                remedy="use ANeuralNetworksCompilation_createForDevices",
            )

    def _edge(self, edges: list[Edge], index: int) -> Edge:
        self.expect_ready()
        if not 0 <= index < len(edges):
            raise InputError(f"the index is {index}, but the model has {len(edges)} of these")
        return edges[index]

    def _expect_configuring(self) -> None:
        if not self._is_configuring:
            raise StateError("finish has been called on this compilation")


class Burst(Handle):
    """Every execution keeps its channel to its device, so a burst adds only its rules."""

    def __init__(self, compilation: Compilation) -> None:
        compilation.expect_ready()
        self.compilation, self.turn = compilation, Lock()
