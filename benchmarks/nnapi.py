"""MobileNetV2 through NNAPI's C library, called as PyTorch calls it, against `compiled.run`."""

import ctypes
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.tables import Column, Table, duration, text
from ranvier.nnapi import FuseCode, PaddingCode
from ranvier.tools.measuring.timing import interleave
from ranvier.tools.nnapi_library import write_library

TABLE = Table(
    "NNAPI's C library",
    [
        text("Model", 24, "model"),
        text("Threads", 7, "threads"),
        duration("compiled.run", "run"),
        duration("Library", "library"),
        Column("Library over run", 16, lambda row: f"{row['library'] / row['run']:.3f}×"),
    ],
)
# The expansion, the channels, the number of blocks and the first block's stride.
STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
)  # fmt: skip
SCALE = 2**-5


class MobileNet:
    """MobileNetV2 with random weights, in the form of a conformance case."""

    def __init__(self, is_quantized):
        self.is_quantized, self.random = is_quantized, np.random.default_rng(0)
        self.operands, self.operations = [], []
        x = self.convolve(self.tensor([1, 224, 224, 3], "input"), 32, 3, 2)
        for expansion, channels, count, first_stride in STAGES:
            for stride in [first_stride] + [1] * (count - 1):
                x = self.block(x, expansion, channels, stride)
        x = self.convolve(x, 1280)
        x = self.apply("AVERAGE_POOL_2D", [x], [PaddingCode.VALID, 1, 1, 7, 7, 0], [1, 1, 1, 1280])
        x = self.convolve(x, 1000, activation=FuseCode.NONE)
        self.operands[x]["lifetime"] = "output"
        graph = {"operands": self.operands, "operations": self.operations}
        self.case = {"subgraphs": [graph | {"inputs": [0], "outputs": [x]}], "relaxed": False}

    def operand(self, type, dims, lifetime, data=None, scale=0, zero_point=0):
        described = {"type": type, "dims": dims, "lifetime": lifetime, "data": data}
        self.operands.append(described | {"scale": scale, "zero_point": zero_point})
        return len(self.operands) - 1

    def tensor(self, dims, lifetime="temporary", data=None, scale=SCALE):
        if not self.is_quantized:
            return self.operand("TENSOR_FLOAT32", dims, lifetime, data)
        data = None if data is None else np.clip(data / scale + 128, 1, 255)
        return self.operand("TENSOR_QUANT8_ASYMM", dims, lifetime, data, scale, 128)

    def apply(self, type, inputs, parameters, dims):
        inputs += [self.operand("INT32", [], "constant", [number]) for number in parameters]
        self.operations.append(
            {"type": type, "inputs": inputs, "outputs": [y := self.tensor(dims)]}
        )
        return y

    def convolve(self, x, channels=None, size=1, stride=1, activation=FuseCode.RELU6):
        """Without `channels`, it is depthwise."""
        _, extent, _, depth = self.operands[x]["dims"]
        type, multiplier = ("CONV_2D", []) if channels else ("DEPTHWISE_CONV_2D", [1])
        shape, spread = (
            [channels or 1, size, size, depth],
            (depth if channels else 1) ** -0.5 / size,
        )
        weights = self.tensor(shape, "constant", self.random.normal(0, spread, shape), spread / 40)
        channels, extent = channels or depth, -(-extent // stride)
        kind, scale = ("INT32", SCALE * spread / 40) if self.is_quantized else ("FLOAT32", 0)
        bias = self.operand(f"TENSOR_{kind}", [channels], "constant", np.ones(channels), scale)
        parameters = [PaddingCode.SAME, stride, stride, *multiplier, activation]
        return self.apply(type, [x, weights, bias], parameters, [1, extent, extent, channels])

    def block(self, x, expansion, channels, stride):
        dims = self.operands[x]["dims"]
        y = self.convolve(x, dims[3] * expansion) if expansion > 1 else x
        y = self.convolve(self.convolve(y, None, 3, stride), channels, activation=FuseCode.NONE)
        return self.apply("ADD", [x, y], [0], dims) if self.operands[y]["dims"] == dims else y


def measure(settings):
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(write_library(Path(folder)).library)
        for name, is_quantized in (("MobileNetV2, float32", False), ("MobileNetV2, uint8", True)):
            yield {"model": name} | _compare(library, MobileNet(is_quantized).case, settings)


def _compare(library, case, settings):
    from tests.support.nnapi_cases import build, dtype_of, ports
    from tests.support.nnapi_client import Client, type_of

    (port,), compiled = ports(case, "inputs"), build(case).compile()
    x = np.random.default_rng(0).uniform(0, 255, port["dims"]).astype(dtype_of(port))
    (expected,) = compiled.run(x)
    # Each call has other buffers than the one before, for both contestants.
    inputs, outputs = [x, x.copy()], [np.zeros_like(expected) for _ in range(2)]
    pairs = zip(inputs, outputs, strict=True)
    arrays = cycle(inputs)
    addresses = cycle([[ctypes.c_void_p(array.ctypes.data) for array in pair] for pair in pairs])
    sizes = ctypes.c_size_t(x.nbytes), ctypes.c_size_t(expected.nbytes)
    execution, extents, type = ctypes.c_void_p(), (ctypes.c_uint32 * 4)(), type_of(port)
    made = ctypes.byref(execution)

    def through_the_library():
        source, target = next(addresses)
        library.ANeuralNetworksExecution_create(compilation, made)
        library.ANeuralNetworksExecution_setInput(execution, 0, type, source, sizes[0])
        library.ANeuralNetworksExecution_setOutput(execution, 0, None, target, sizes[1])
        library.ANeuralNetworksExecution_compute(execution)
        library.ANeuralNetworksExecution_getOutputOperandRank(execution, 0, extents)
        library.ANeuralNetworksExecution_getOutputOperandDimensions(execution, 0, extents)
        library.ANeuralNetworksExecution_free(execution)

    with Client(library) as nn:
        compilation = nn.compilation(nn.model(case))
        contestants = {"run": lambda: compiled.run(next(arrays)), "library": through_the_library}
        latencies = interleave(contestants, settings.seconds)
    return {
        "threads": compiled.threads,
        "correct": all(np.array_equal(output, expected) for output in outputs),
        **{name: latency.median for name, latency in latencies.items()},
    }
