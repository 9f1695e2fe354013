"""Draw digits, train a small network on them, and write the package's sample model and picture.

It needs NumPy, Pillow, and ai-edge-litert for the TFLite schema. It takes about a minute.
"""

import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

SAMPLE = Path(__file__).resolve().parents[1] / "src" / "ranvier" / "sample"
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIDE = 28
# Each layer is a convolution with stride 2 and no padding: (output channels, window).
LAYERS = ((16, 6), (32, 4), (64, 5), (len(NAMES), 1))
STRIDE = 2
EXAMPLES, EPOCHS, BATCH = 24_000, 6, 64


def arc(x, y, width, height, start=0, end=360):
    """Points on an ellipse round (x, y). Angles run clockwise from three o'clock."""
    angles = np.radians(np.linspace(start, end, 10))
    return list(zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True))


# The ways of writing each digit: one stroke of the pen, in a box 6 wide and 10 high.
STROKES = (
    [arc(3, 5, 3, 5)],
    [[(3, 0), (3, 10)], [(1, 2), (3.5, 0), (3.5, 10)], [(1, 2), (3, 0), (3, 10), (1, 10), (5, 10)]],
    [[*arc(3, 2.6, 2.7, 2.6, 190, 390), (0, 10), (6, 10)]],
    [arc(2.8, 2.4, 2.6, 2.4, 200, 450) + arc(2.8, 7.4, 3, 2.6, 270, 520)],
    [
        [(4.5, 10), (4.5, 0), (0, 7), (6.5, 7)],
        [(0.8, 0), (0, 5.5), (6, 5.5), (5, 5.5), (5, 0), (5, 10)],
    ],
    [[(5.5, 0), (1, 0), *arc(2.8, 7, 3, 3, 225, 510)]],
    [arc(4.2, 7, 4.2, 7, 280, 180) + arc(3, 7.2, 3, 2.8, 180, -180)],
    [[(0, 0), (6, 0), (2, 10)], [(0, 0), (6, 0), (4, 5), (1.5, 5), (6, 5), (4, 5), (2, 10)]],
    [arc(3, 2.3, 2.4, 2.3, 90, 450) + arc(3, 7.3, 2.9, 2.7, 270, 630)],
    [
        [*arc(3, 2.8, 2.8, 2.8), (5, 10)],
        arc(3, 2.8, 3, 2.8) + arc(2.5, 5, 3.5, 5, 0, 120),
    ],
)


def draw(rng, digit, side=SIDE):
    """The digit in an unsteady hand, dark on light or light on dark, with values in 0..1."""
    ways = STROKES[digit]
    points = np.array(ways[rng.integers(len(ways))], np.float32) - (3, 5)
    points += 0.45 * np.sin(points[:, ::-1] * rng.uniform(0.2, 0.7, 2) + rng.uniform(0, 7, 2))
    warp = np.eye(2) + rng.normal(0, [[0.14, 0.08], [0.16, 0.07]])
    points = points @ warp * rng.uniform(0.055, 0.08) + rng.normal(0.5, 0.04, 2)
    pen = points[:, 0] + 1j * points[:, 1]
    centres = (np.arange(side) + 0.5) / side
    offsets = (centres + 1j * centres[:, None])[..., None] - pen[:-1]
    segments = np.diff(pen) + 1e-6
    distance = np.abs(offsets - np.clip((offsets / segments).real, 0, 1) * segments).min(axis=-1)
    ink = np.clip((rng.uniform(0.02, 0.07) - distance) * side + 0.5, 0, 1)
    paper, colour = rng.permutation([rng.uniform(0, 0.3) ** 2, 1 - rng.uniform(0, 0.55) ** 2])
    noise = rng.normal(0, rng.uniform(0, 0.03), ink.shape)
    return np.clip(paper + (colour - paper) * ink + noise, 0, 1).astype(np.float32)


def examples(rng, count):
    digits = rng.integers(len(NAMES), size=count)
    return np.stack([draw(rng, digit) for digit in digits])[..., None] * 2 - 1, digits


def patches(x, window):
    """(batch, rows, columns, window, window, channels)"""
    seen = sliding_window_view(x, (window, window), axis=(1, 2))[:, ::STRIDE, ::STRIDE]
    return seen.transpose(0, 1, 2, 4, 5, 3)


def forward(layers, x):
    """The input, then each layer's output. The last is the logits."""
    outputs = [x]
    for weights, bias in layers:
        y = np.tensordot(patches(outputs[-1], weights.shape[1]), weights.transpose(1, 2, 3, 0), 3)
        outputs.append(np.maximum(y + bias, 0) if len(outputs) < len(layers) else y + bias)
    return outputs


def gradients(layers, x, digits):
    """Of the cross-entropy, for each layer's weights and bias."""
    *inputs, logits = forward(layers, x)
    slope = np.exp(logits - logits.max(axis=-1, keepdims=True))
    slope /= slope.sum(axis=-1, keepdims=True)
    slope[np.arange(len(x)), 0, 0, digits] -= 1
    found = []
    for (weights, _), given in zip(layers[::-1], inputs[::-1], strict=True):
        window, places = weights.shape[1], (0, 1, 2)
        found[:0] = np.tensordot(slope, patches(given, window), (places, places)), slope.sum(places)
        if given is not x:
            spread, reach = np.tensordot(slope, weights, 1), STRIDE * slope.shape[1]
            slope = np.zeros_like(given)
            for i, j in np.ndindex(window, window):
                slope[:, i : i + reach : STRIDE, j : j + reach : STRIDE] += spread[:, :, :, i, j]
            slope *= given > 0
    return found


def train(rng, images, digits):
    """Adam, with a learning rate that falls to zero."""
    layers, depth = [], 1
    for channels, window in LAYERS:
        weights = rng.normal(0, (2 / depth) ** 0.5 / window, (channels, window, window, depth))
        layers.append((weights.astype(np.float32), np.zeros(channels, np.float32)))
        depth = channels
    parameters = [array for layer in layers for array in layer]
    moments = [np.zeros((2, *array.shape), np.float32) for array in parameters]
    batches = np.concatenate([rng.permutation(len(images)) for _ in range(EPOCHS)])
    batches = batches.reshape(-1, BATCH)
    for step, chosen in enumerate(batches, 1):
        rate = 3e-3 * (1 - step / len(batches)) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        slopes = gradients(layers, images[chosen], digits[chosen])
        for parameter, (mean, square), slope in zip(parameters, moments, slopes, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope * slope - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
    return layers


class Writer:
    """Collects the tensors and operators of a TFLite model."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, name, shape, scales=None, zero_point=0, data=None):
        tensor = schema.TensorT(name=name, shape=list(shape), type=schema.TensorType.INT8)
        if scales is not None:
            scales = np.ravel(scales).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales)
            )
        if data is not None:
            tensor.type = getattr(schema.TensorType, data.dtype.name.upper())
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def operator(self, name, inputs, output, options):
        code = getattr(schema.BuiltinOperator, name)
        codes = self.model.operatorCodes
        if not codes or codes[-1].builtinCode != code:
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        operator = schema.OperatorT(opcodeIndex=len(codes) - 1, inputs=inputs, outputs=[output])
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.graph.operators.append(operator)
        return output

    def finish(self, inputs, outputs):
        self.graph.inputs, self.graph.outputs = inputs, outputs
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def quantize(layers, images):
    """The network in int8, with each tensor's range taken from these images."""
    writer, scale = Writer(), 1 / 127.5
    picture = x = writer.tensor("picture", (1, SIDE, SIDE, 1), scale)
    for number, ((weights, bias), y) in enumerate(
        zip(layers, forward(layers, images)[1:], strict=True)
    ):
        name, is_last = f"layer{number + 1}", number == len(layers) - 1
        steps = np.abs(weights).max(axis=(1, 2, 3)) / 127
        weights = np.round(weights / steps[:, None, None, None]).astype(np.int8)
        bias = np.round(bias / (steps * scale)).astype(np.int32)
        inputs = [
            x,
            writer.tensor(f"{name}/weights", weights.shape, steps, data=weights),
            writer.tensor(f"{name}/bias", bias.shape, steps * scale, data=bias),
        ]
        scale = float(y.max() - y.min()) / 255
        zero_point = round(-128 - float(y.min()) / scale)
        activation = schema.ActivationFunctionType
        options = schema.Conv2DOptionsT(
            padding=schema.Padding.VALID,
            strideW=STRIDE,
            strideH=STRIDE,
            fusedActivationFunction=activation.NONE if is_last else activation.RELU,
        )
        output = writer.tensor(name, (1, *y.shape[1:]), scale, zero_point)
        x = writer.operator("CONV_2D", inputs, output, options)
    row = (1, len(NAMES))
    shape = writer.tensor("shape", [2], data=np.array(row, np.int32))
    logits = writer.tensor("logits", row, scale, zero_point)
    writer.operator("RESHAPE", [x, shape], logits, schema.ReshapeOptionsT(newShape=row))
    probabilities = writer.tensor("probabilities", row, 1 / 256, -128)
    writer.operator("SOFTMAX", [logits], probabilities, schema.SoftmaxOptionsT(beta=1.0))
    return writer.finish([picture], [probabilities])


def accuracy(model, images, digits):
    interpreter = Interpreter(model_content=model)
    interpreter.allocate_tensors()
    (output,) = interpreter.get_output_details()
    right = 0
    for image, digit in zip(images, digits, strict=True):
        interpreter.set_tensor(0, np.round(image[None] * 127.5 - 0.5).astype(np.int8))
        interpreter.invoke()
        right += interpreter.get_tensor(output["index"]).argmax() == digit
    return right / len(digits)


def main():
    rng = np.random.default_rng(0)
    images, digits = examples(rng, EXAMPLES)
    model = quantize(train(rng, images, digits), images[:1000])
    print(f"{accuracy(model, *examples(rng, 2000)):.1%} right on newly drawn digits")
    (SAMPLE / "digits.tflite").write_bytes(model)
    # TFLite models carry their labels in a ZIP archive after the flatbuffer.
    with zipfile.ZipFile(SAMPLE / "digits.tflite", "a") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), "\n".join(NAMES) + "\n")
    picture = draw(np.random.default_rng(1), 7, side=4 * SIDE)
    Image.fromarray(np.round(picture * 255).astype(np.uint8)).save(SAMPLE / "seven.png")


if __name__ == "__main__":
    main()
