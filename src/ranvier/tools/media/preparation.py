"""How a picture or a sound becomes one input of a model, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ranvier.graph.errors import InputError

FITS = ("stretch", "crop", "letterbox")


class UnpreparedError(InputError):
    """Nothing says how to prepare an input. The remedy has the flags that would."""


class Normalization(NamedTuple):
    """`real = (value - mean) / std`, for all channels or for each. `basis` says who chose it."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    basis: str = "as given"

    def describe(self, value: str) -> str:
        return f"({value} - {_listed(self.mean)}) / {_listed(self.std)} ({self.basis})"

    @property
    def flags(self) -> str:
        return f"--mean {_listed(self.mean)} --std {_listed(self.std)}"

    def because(self, basis: str) -> Normalization:
        return self._replace(basis=basis)


PLAIN = Normalization((0.0,), (1.0,))
UNIT = Normalization((0.0,), (255.0,))
CENTRED = Normalization((127.5,), (127.5,))
IMAGENET = Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
CAFFE = Normalization((103.939, 116.779, 123.68), (1.0,))


class Preparation(NamedTuple):
    """None means that nothing has said."""

    # Pictures. The mean and std are in the order of the input's channels.
    pixels: Normalization | None = None
    bgr: bool | None = None
    fit: str | None = None
    # The part of the largest possible crop that is kept, along each side.
    crop: float | None = None
    bicubic: bool | None = None
    # For an input that leaves its size open: the height and width, or else the least length
    # of the short edge and the most of the long one.
    size: tuple[int, int] | None = None
    edges: tuple[int, int] | None = None
    # Sounds. The hop is in seconds.
    samples: Normalization | None = None
    standardize: bool | None = None
    rate: int | None = None
    hop: float | None = None
    first_window: bool | None = None
    # Arrays: whether real numbers may stand for a quantized input.
    quantize: bool | None = None

    def over(self, weaker: Preparation) -> Preparation:
        """This, with whatever it leaves unsaid taken from the other."""
        return weaker._replace(**{k: v for k, v in self._asdict().items() if v is not None})

    def plain(self) -> dict[str, Any]:
        """What decides the input, in JSON's types."""
        return {name: _plain(value) for name, value in self._asdict().items() if value}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Preparation:
        fields: dict[str, Any] = {name: _restored(value) for name, value in plain.items()}
        return cls(**fields)


def unknown_pixels(name: str, channels: int) -> UnpreparedError:
    choices = [
        (CENTRED.flags, "-1..1, as in TensorFlow's MobileNets"),
        (UNIT.flags, "0..1, as in YOLO"),
        (PLAIN.flags, "0..255"),
    ]
    if channels == 3:
        choices.append((IMAGENET.flags, "ImageNet's, as in PyTorch"))
        choices.append((f"{CAFFE.flags} --bgr", "Caffe's, as in Keras's ResNet"))
    return UnpreparedError(
        f"nothing says what range of pixels input {name!r} was trained on",
        remedy=listing("add the flags for the range that it was trained on:", choices),
    )


def listing(title: str, choices: list[tuple[str, str]]) -> str:
    """Each line can be pasted into a shell whole."""
    return "\n".join([title, *(f"    {flags}  # {meaning}" for flags, meaning in choices)])


def _listed(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:zg}" for number in numbers)


def _plain(value: object) -> object:
    if isinstance(value, Normalization):
        return {"mean": list(value.mean), "std": list(value.std)}
    return list(value) if isinstance(value, tuple) else value


def _restored(value: Any) -> object:
    if isinstance(value, dict):
        return Normalization(tuple(value["mean"]), tuple(value["std"]), "as recorded")
    return tuple(value) if isinstance(value, list) else value
