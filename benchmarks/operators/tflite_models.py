"""One-operator TFLite models in LiteRT and in `ranvier.litert`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranvier import litert
from ranvier.tools.measuring.peers import quiet_native_log
from tests.support.tflite_models import interpreter
from tests.tflite import cases


class Case(NamedTuple):
    """`complete` adds what else the model needs, such as subgraphs."""

    described: cases.Case
    tolerance: float | None
    complete: Callable

    peer = "litert"

    @property
    def name(self):
        return self.described.name

    def __str__(self):
        def show(operand):
            if isinstance(operand, cases.Operand):
                return f"{np.dtype(operand.spec.dtype).str[1:]}{list(operand.spec.shape)}"
            return (
                "" if np.size(operand) > 8 or operand is None else str(np.array(operand).tolist())
            )

        options = self.described.options.items()
        settings = [f"{key}={value}" for key, value in options if isinstance(value, int) and value]
        parts = [self.name, *map(show, self.described.operands[:3]), *settings[:3]]
        return " ".join(part.replace(" ", "") for part in parts if part)

    def start(self, threads):
        """Our call, the peer's, and what gives the results to hold ours against, in turn.

        The delegate's integers may be a step off those of LiteRT's reference kernels.
        """
        model, inputs = self.described.build()
        self.complete(model)
        data = model.to_bytes()
        with quiet_native_log():
            theirs = _call(interpreter(data, "AUTO", num_threads=threads), inputs)
        ours = _call(litert.Interpreter(model_content=data, num_threads=threads), inputs)
        return ours, theirs, [theirs, lambda: _call(interpreter(data), inputs)()]


def _call(runtime, inputs):
    runtime.allocate_tensors()
    feeds = [
        (port["index"], x) for port, x in zip(runtime.get_input_details(), inputs, strict=True)
    ]
    outputs = [port["index"] for port in runtime.get_output_details()]

    def call():
        for index, array in feeds:
            runtime.set_tensor(index, array)
        runtime.invoke()
        return [runtime.get_tensor(index) for index in outputs]

    return call


def case(name, *operands, tolerance=1e-4, complete=lambda model: None, **keywords):
    return Case(cases.case(name, *operands, **keywords), tolerance, complete)
