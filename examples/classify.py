"""Name what is in a picture, with a MobileNet or a model like it.

python examples/classify.py mobilenet_v2_224_int8.tflite cat.png imagenet_labels.txt
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import ranvier


def main(model_path, picture_path, labels_path):
    model = ranvier.load(model_path)
    (entry,), (result,) = model.inputs, model.outputs
    _, height, width, _ = entry.shape

    picture = ImageOps.exif_transpose(Image.open(picture_path)).convert("RGB")
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))[None]
    if entry.dtype == np.float32:
        pixels = pixels / 127.5 - 1
    elif entry.dtype == np.int8:
        pixels = pixels.astype(int) - 128

    (output,) = model.compile().run(pixels.astype(entry.dtype))
    scores = output[0].astype(float)
    if result.quantization:
        scores = (scores - result.quantization.zero_point) * result.quantization.scale
    labels = Path(labels_path).read_text("utf-8-sig").splitlines()
    for number in np.argsort(-scores)[:3]:
        print(f"{scores[number]:.2f}  {labels[number]}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
