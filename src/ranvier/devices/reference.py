"""The device that runs every operator by its NumPy reference."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ranvier.devices.protocol import Control, Options, Sample, stopped
from ranvier.graph import dims
from ranvier.graph.errors import DeviceError

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph, Node
    from ranvier.graph.op import Op
    from ranvier.graph.types import Array

_SECONDS_PER_NODE = 2e-5
_SECONDS_PER_ELEMENT = 2e-9


def _seconds(node: Node[Op]) -> float:
    work = [node.multiply_accumulates, *(value.type.size for value in node.outputs)]
    return _SECONDS_PER_NODE + _SECONDS_PER_ELEMENT * sum(map(dims.typical, work))


class ReferenceDevice:
    """Slow, and refuses nothing: the oracle for kernels, and the last resort."""

    name = "reference"
    version = f"NumPy {np.__version__}"
    is_host = is_last_resort = True

    def unavailable(self) -> None:
        return None

    def assess(self, node: Node[Op]) -> float:
        from ranvier.ops.passes import estimate

        return estimate(node, _seconds)

    def transfer_seconds(self, nbytes: int) -> float:
        return 0.0

    def prepare(self, graph: Graph, options: Options) -> _Executable:
        return _Executable(graph, options.profile)


class _Executable:
    def __init__(self, graph: Graph, profile: bool) -> None:
        self.graph, self.profile = graph, profile

    def workspace(self, control: Control) -> _Workspace:
        return _Workspace(self.graph, self.profile, control)


class _Workspace:
    def __init__(self, graph: Graph, profile: bool, control: Control) -> None:
        self._graph, self._profile, self._control = graph, profile, control
        self._samples: dict[Node[Op], Sample] = {}

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array | None], sizes: dict[str, int]
    ) -> _Call:
        return _Call(self, list(inputs), list(outputs), sizes)

    def samples(self) -> list[Sample]:
        return list(self._samples.values())

    def evaluate(self, inputs: list[Array], sizes: dict[str, int]) -> list[Array]:
        # A warm start on generated code has no use for the operators' definitions.
        from ranvier.graph.evaluate import evaluate
        from ranvier.graph.op import Context

        context = Context(sizes, self._control.loop_timeout_ns / 1e9 or None, self._poll)
        if not self._profile:
            return evaluate(self._graph, inputs, context)
        started = time.perf_counter()

        def record(node: Node[Op]) -> None:
            nonlocal started
            self._record(node, time.perf_counter() - started, sizes)
            started = time.perf_counter()

        return evaluate(self._graph, inputs, context, after_each=record)

    def _poll(self) -> None:
        if self._control.is_due():
            raise stopped()

    def _record(self, node: Node[Op], seconds: float, sizes: dict[str, int]) -> None:
        def count(dim: dims.Dim) -> int:
            return math.prod(dims.evaluate([dim], sizes) or [0])

        before = self._samples.get(node) or Sample(node.op.name, (node.origin,), 0, 0.0)
        self._samples[node] = before._replace(
            executions=before.executions + 1,
            cost=before.cost + seconds,
            multiply_accumulates=count(node.multiply_accumulates),
            bytes_moved=sum(count(value.type.nbytes) for value in node.inputs + node.outputs),
        )


class _Call:
    def __init__(
        self,
        workspace: _Workspace,
        inputs: list[Array],
        outputs: list[Array | None],
        sizes: dict[str, int],
    ) -> None:
        self._workspace, self._sizes = workspace, sizes
        self._inputs, self._outputs = inputs, outputs
        self._results: list[Array] = []

    def launch(self) -> int:
        results = self._workspace.evaluate(self._inputs, self._sizes)
        self._results = []
        for result, output in zip(results, self._outputs, strict=True):
            if output is None:
                # The result may be a strided view of an input or of a constant.
                output = np.array(result, order="C")
            elif (result.dtype, result.shape) == (output.dtype, output.shape):
                output[...] = result
            else:
                raise DeviceError(
                    f"a result is {result.dtype}{list(result.shape)},"
                    f" but its shape rule gave {output.dtype}{list(output.shape)}"
                )
            self._results.append(output)
        return 0

    def failure(self, status: int) -> DeviceError:
        return DeviceError(f"the status was {status}")

    def results(self) -> list[Array]:
        return self._results
