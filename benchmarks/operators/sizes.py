"""The two sizes at which every case is timed."""

from typing import NamedTuple


class Size(NamedTuple):
    name: str
    # Of a convolutional network's feature map.
    channels: int
    side: int
    # Of a transformer's activations.
    tokens: int
    width: int
    vocabulary: int
    # Of a detector's results.
    boxes: int
    classes: int
    # Of a sound.
    samples: int

    @property
    def nchw(self):
        return 1, self.channels, self.side, self.side

    @property
    def nhwc(self):
        return 1, self.side, self.side, self.channels

    @property
    def text(self):
        return 1, self.tokens, self.width


SIZES = (
    Size("small", 8, 8, 8, 32, 100, 96, 4, 1024),
    # ResNet's first stage, BERT, Llama's vocabulary, YOLO, and a second of speech.
    Size("large", 64, 56, 128, 768, 32000, 8400, 80, 16000),
)
