"""Damaged models: only `ranvier.Error` may come of reading, lowering and running them."""

import numpy as np

import ranvier
from ranvier.formats.tflite import open_source
from ranvier.formats.tflite.metadata import read_metadata
from ranvier.graph import dims
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.source import Argument, NeedsValues
from tests.tflite import test_elementwise, test_layers, test_movement

AWKWARD = (0, 0, 1, 1, 2, 3, -1, -1, -2, 7, 255, 65536, 2**31 - 1, -(2**31))
# A model that is valid but larger than this is only lowered.
MOST_ELEMENTS_RUN = 1 << 18


def seed_cases():
    return [*test_elementwise.CASES, *test_layers.CASES, *test_movement.CASES]


def damage_bytes(random, data):
    damaged = bytearray(data)
    for _ in range(random.integers(1, 4)):
        place = random.integers(len(data) // 4) * 4
        if random.random() < 0.5:
            damaged[place : place + 4] = np.int32(random.choice(AWKWARD)).tobytes()
        else:
            damaged[place + random.integers(4)] = random.integers(256)
    return bytes(damaged)


def damage_fields(random, model, other):
    """Leave the flatbuffer sound, so that the damage reaches the lowerings."""

    def pick(items):
        return items[random.integers(len(items))]

    def changed(numbers):
        numbers = list(numbers)
        place = random.integers(len(numbers) + 1)
        numbers[place : place + random.integers(2)] = [pick(AWKWARD)] * random.integers(2)
        return numbers

    tensor, operator = pick(model.table.tensors), model.table.operators[0]
    match random.integers(8):
        case 0 | 1:
            tensor.shape = changed(tensor.shape)
        case 2:
            tensor.type = random.integers(23)
        case 3:
            operator.inputs = changed(operator.inputs)
        case 4:
            model.root.operatorCodes = other.root.operatorCodes
        case 5 if tensor.quantization:
            tensor.quantization.scale[0] = pick((0, -1, 1e-38, 1e-9, 1e9, 3e38, np.nan, np.inf))
            tensor.quantization.zeroPoint[0] = pick(AWKWARD)
        case 6 if tensor.buffer:
            data = model.root.buffers[tensor.buffer].data.copy()
            words = data[: len(data) // 4 * 4].view(np.int32)
            words[random.random(len(words)) < 0.5] = pick(AWKWARD)
            model.root.buffers[tensor.buffer].data = data
        case _ if options := operator.builtinOptions or operator.builtinOptions2:
            name, value = pick(list(vars(options).items()))
            if isinstance(value, list):
                setattr(options, name, changed(value))
            elif value is not None:
                setattr(options, name, pick(AWKWARD))
    try:
        return model.to_bytes()
    except TypeError:
        # The number did not fit its field.
        return other.to_bytes()


def exercise(data):
    """Whether the model ran. Any exception but `ranvier.Error` passes through."""
    try:
        source = open_source(data, "model")
        read_metadata(source.file)
        source.lower([Argument(port.shape or ()) for port in source.inputs])
        shapes = [source.subgraph.tensors[index].shape for index in source.input_indices]
        _ = source.outputs, source.operators
        graph = source.lower([Argument(shape) for shape in shapes])
        values = [*graph.inputs, *(value for node in graph.walk() for value in node.outputs)]
        if any(
            dims.range_of(dims.product(dims.maximum(n, 1) for n in v.shape))[1] > MOST_ELEMENTS_RUN
            for v in values
        ):
            return False
        arrays = [np.ones(value.shape, value.dtype) for value in graph.inputs]
        evaluate(graph, arrays, Context(loop_timeout=0.1))
    except (ranvier.Error, NeedsValues):
        return False
    return True


def damaged_models(seed, count):
    random, cases = np.random.default_rng(seed), seed_cases()
    for _ in range(count):
        model, other = (cases[i].build()[0] for i in random.integers(len(cases), size=2))
        by_bytes = random.random() < 0.25
        yield (
            damage_bytes(random, model.to_bytes())
            if by_bytes
            else damage_fields(random, model, other)
        )
