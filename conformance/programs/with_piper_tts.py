import json
import sys
from pathlib import Path

from piper import PiperVoice, SynthesisConfig

voice = PiperVoice.load(next(Path(sys.argv[1]).rglob("en_US-ljspeech-medium.onnx")))
without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize("Hello there. This is a test.", without_noise)
print(json.dumps({f"sentence {n}": x.audio_float_array.tolist() for n, x in enumerate(chunks)}))
