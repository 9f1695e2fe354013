import json
import sys

import numpy as np
from openwakeword.model import Model

answers = {}
for framework in ("tflite", "onnx"):
    # It starts its buffers from noise.
    np.random.seed(0)
    model = Model(["alexa", "hey jarvis"], inference_framework=framework, vad_threshold=0.01)
    scores = model.predict_clip(sys.argv[1])
    answers[f"{framework} scores"] = [1.0, *(float(x) for each in scores for x in each.values())]
    answers[f"{framework} features"] = model.preprocessor.get_features(16).tolist()
    answers[f"{framework} speech"] = list(map(float, model.vad.prediction_buffer))
print(json.dumps(answers))
