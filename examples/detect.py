"""Find objects with an SSD. This is a LiteRT program in which only the import was changed.

python examples/detect.py ssd_mobilenet_v1_uint8.tflite cat.png coco_labels.txt
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ranvier.litert import Interpreter  # In place of ai_edge_litert.interpreter.

THRESHOLD = 0.5


def main(model_path, picture_path, labels_path):
    interpreter = Interpreter(model_path=model_path)
    interpreter.allocate_tensors()
    (entry,) = interpreter.get_input_details()
    _, height, width, _ = entry["shape"]

    picture = ImageOps.exif_transpose(Image.open(picture_path)).convert("RGB")
    resized = picture.resize((width, height), Image.Resampling.BILINEAR)
    interpreter.set_tensor(entry["index"], np.asarray(resized)[None])
    interpreter.invoke()

    results = interpreter.get_output_details()
    boxes, classes, scores, count = (interpreter.get_tensor(r["index"])[0] for r in results)
    labels = Path(labels_path).read_text("utf-8-sig").splitlines()
    for i in np.flatnonzero(scores[: int(count)] >= THRESHOLD):
        corners = boxes[i].clip(0, 1) * ([picture.height, picture.width] * 2)
        top, left, bottom, right = corners.round().astype(int)
        print(f"{scores[i]:.2f}  {labels[int(classes[i])]}  ({left}, {top}) to ({right}, {bottom})")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
