"""A device that takes the operators it is told to, and fails when and how it is told to."""

import numpy as np

from ranvier.devices import registry
from ranvier.devices.protocol import Refusal
from ranvier.runtime import memory


class MockDevice:
    """It computes on a real device. `fault(call)` runs in place of each launch, if it is set."""

    version = "1"

    def __init__(self, takes=None, name="mock", seconds=1e-3, transfer=1e-6, real="reference"):
        self.name, self.takes, self.seconds, self.transfer = name, takes, seconds, transfer
        self.real, self.is_host = registry.find(real), name == "cpu"
        self.fault = self.prepare_fault = None
        self.prepared, self.launches, self.binds = [], 0, 0

    def unavailable(self):
        return None

    def assess(self, node):
        if self.takes is None or node.origin.operator in self.takes:
            return self.seconds
        return Refusal("an operator that it knows", node.origin.operator, "use another")

    def transfer_seconds(self, nbytes):
        return self.transfer(nbytes) if callable(self.transfer) else self.transfer

    def prepare(self, graph, options):
        if self.prepare_fault:
            self.prepare_fault(graph)
        self.prepared.append(graph)
        return _Prepared(self, self.real.prepare(graph, options), graph)


class KeepingDevice(MockDevice):
    """One with memory of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kept = []

    def allocate(self, nbytes):
        self.kept.append(memory.aligned_bytes(nbytes))
        return self.kept[-1]

    def holds(self, array):
        return any(np.shares_memory(array, kept) for kept in self.kept)


class _Prepared:
    def __init__(self, device, real, graph):
        self.device, self.real, self.graph = device, real, graph

    def __reduce__(self):
        raise TypeError("a mock's executable is never cached")

    def workspace(self, control):
        return _Workspace(self, control)


class _Workspace:
    def __init__(self, prepared, control):
        self.prepared, self.control = prepared, control
        self.real = prepared.real.workspace(control)

    def bind(self, inputs, outputs, sizes):
        self.prepared.device.binds += 1
        return MockCall(self, inputs, outputs, sizes)

    def samples(self):
        return []


class MockCall:
    def __init__(self, workspace, inputs, outputs, sizes):
        self.device, self.control = workspace.prepared.device, workspace.control
        self.positions = {node.origin.position for node in workspace.prepared.graph.nodes}
        self.inputs, self.outputs, self.sizes = inputs, outputs, sizes
        self.real = workspace.real.bind(inputs, outputs, sizes)
        self.answer = None

    def launch(self):
        self.device.launches += 1
        self.answer = None
        return (self.device.fault or MockCall.work)(self) or 0

    def work(self):
        if status := self.real.launch():
            raise self.real.failure(status)

    def failure(self, status):
        return RuntimeError(f"status {status}")

    def results(self):
        return self.real.results() if self.answer is None else self.answer

    def hardware_seconds(self):
        return 1e-9
