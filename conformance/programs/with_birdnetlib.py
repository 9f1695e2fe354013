import json
from datetime import datetime

import numpy as np
from birdnetlib import RecordingBuffer
from birdnetlib.analyzer import Analyzer
from birdnetlib.species import SpeciesList

# Falling whistles, as many birds sing them.
time = np.arange(6 * 48000) / 48000 % 0.5
song = np.sin(2 * np.pi * (5000 - 4000 * time) * time) * np.sin(np.pi * np.minimum(time / 0.3, 1))
sound = 0.3 * song + np.random.default_rng(0).normal(0, 0.01, len(time))
recording = RecordingBuffer(Analyzer(), sound.astype(np.float32), 48000, min_conf=0.02)
recording.analyze()
found = recording.detections
local = SpeciesList().return_list(lat=42.4, lon=-76.5, date=datetime(2024, 5, 10))
assert found and local
answers = {
    "birds": str([x["common_name"] for x in found]),
    "confidences": [x["confidence"] for x in found],
    "local birds": str(sorted(x["common_name"] for x in local)),
    "frequencies": [float(x["threshold"]) for x in local],
}
print(json.dumps(answers))
