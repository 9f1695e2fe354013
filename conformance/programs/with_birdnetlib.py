import json
from datetime import datetime

import numpy as np
from birdnetlib import RecordingBuffer
from birdnetlib.analyzer import Analyzer

# A whistle in two notes, as a chickadee's is.
time = np.arange(6 * 48000) / 48000
phase = time % 1.5
song = np.sin(2 * np.pi * np.where(phase < 0.4, 4000, 3400) * time) * (phase < 0.9)
sound = 0.3 * song + np.random.default_rng(0).normal(0, 0.01, len(time))
place = {"lat": 42.4, "lon": -76.5, "date": datetime(2024, 5, 10)}
recording = RecordingBuffer(Analyzer(), sound.astype(np.float32), 48000, min_conf=0.01, **place)
recording.analyze()
found = recording.detections
assert found
answers = {"birds": str([x["common_name"] for x in found])}
print(json.dumps(answers | {"confidences": [x["confidence"] for x in found]}))
