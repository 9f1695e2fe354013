"""Converts networks with `torch.backends._nnapi`, and compares them with PyTorch's own results."""

import sys
import warnings

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.backends._nnapi.prepare import convert_model_to_nnapi

FLOAT_TOLERANCE = 1e-4
# In steps of the output. NNAPI allows a whole quantized MobileNet as much.
QUANTIZED_TOLERANCE = 3


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Bottleneck(nn.Module):
    def __init__(self, channels):
        super().__init__()
        wide, self.sum = 4 * channels, FloatFunctional()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, wide, 1), nn.ReLU()),
            *(nn.Conv2d(wide, wide, 3, padding=1, groups=wide), nn.ReLU()),
            nn.Conv2d(wide, channels, 1),
        )

    def forward(self, x):
        return self.sum.add(x, self.layers(x))


def features():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), Bottleneck(8), nn.MaxPool2d(2))


def classifier():
    return nn.Sequential(features(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


def decoder():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.PReLU(), nn.AvgPool2d(2), nn.ReLU6()
    joined = Function(lambda x: torch.cat([x, torch.sigmoid(x) * x], 1))
    return nn.Sequential(*layers, joined, nn.Upsample(scale_factor=2.0), nn.Conv2d(16, 2, 1))


def upscaler():
    """Of the operators for which PyTorch's client allows open sizes."""
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), Bottleneck(8), nn.AvgPool2d(2)
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2.0), nn.Conv2d(8, 2, 1))


def gated():
    return nn.Sequential(
        nn.ConvTranspose2d(3, 4, 2, 2), nn.Sigmoid(), Function(lambda x: x.mean([2, 3]))
    )


def others():
    layers = nn.ConvTranspose2d(3, 4, 2, 2), Function(lambda x: x[:, 1:3].mean([2, 3]))
    return nn.Sequential(*layers, nn.Softmax(1), Function(lambda x: x.unsqueeze(1)))


def perceptron():
    return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 5), nn.LogSoftmax(1))


def quantized(network, x):
    """The network from bytes to bytes, and what makes its inputs."""
    whole = nn.Sequential(quantization.QuantStub(), network).eval()
    whole.qconfig = quantization.get_default_qconfig("qnnpack")
    quantization.prepare(whole, inplace=True)(x)
    stub, network = quantization.convert(whole)
    return network, stub


def check(make, shape, open_axes=(), is_quantized=False, channels_last=False):
    network, prepare = make().eval(), nn.Identity()
    if is_quantized:
        network, prepare = quantized(network, torch.randn(shape))

    def tensor(extents):
        x = prepare(torch.randn(extents))
        if channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
            x.nnapi_nhwc = True
        return x

    traced = torch.jit.trace(network, tensor(shape))
    # PyTorch's client takes an extent of 0 as open, and fixes it at a module's first call.
    declared = [0 if axis in open_axes else n for axis, n in enumerate(shape)]
    larger = [n + 8 * (axis in open_axes) for axis, n in enumerate(shape)]
    worst = 0.0
    for extents in [shape, larger] if open_axes else [shape]:
        converted = convert_model_to_nnapi(traced, [tensor(declared)])
        for x in (tensor(extents) for _ in range(3)):
            found, expected = converted(x), network(x)
            if found.shape != expected.shape:
                return float("inf")
            if is_quantized:
                found, expected = found.int_repr().int(), expected.int_repr().int()
            worst = max(worst, (found - expected).abs().nan_to_num(float("inf")).max().item())
    return worst


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.quantized.engine = "qnnpack"
    picture, passed = (1, 3, 32, 32), True
    for make, shape, options in [
        (classifier, picture, {}),
        (classifier, picture, {"channels_last": True}),
        (decoder, picture, {}),
        (others, picture, {}),
        (perceptron, (4, 20), {}),
        (upscaler, picture, {"open_axes": (2, 3)}),
        (upscaler, picture, {"open_axes": (2, 3), "channels_last": True}),
        (gated, picture, {"is_quantized": True}),
        (classifier, picture, {"is_quantized": True, "channels_last": True}),
        (features, picture, {"is_quantized": True}),
        (upscaler, picture, {"is_quantized": True, "open_axes": (2, 3), "channels_last": True}),
    ]:
        error = check(make, shape, **options)
        is_right = error <= (QUANTIZED_TOLERANCE if "is_quantized" in options else FLOAT_TOLERANCE)
        print(f"{'ok' if is_right else 'WRONG':<6}{make.__name__:<12}off by {error:<9.2g}{options}")
        passed &= is_right
    return not passed


if __name__ == "__main__":
    sys.exit(main())
