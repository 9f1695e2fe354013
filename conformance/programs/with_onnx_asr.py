import json
import sys

import onnx_asr
import soundfile
import soxr

folder, recording = sys.argv[1:]
model = onnx_asr.load_model(
    "whisper", folder, preprocessor_config={"use_numpy_preprocessors": False}
)
sound, rate = soundfile.read(recording, dtype="float32")
# At another rate, the sound goes through one of the package's own models first.
text = model.recognize(soxr.resample(sound, rate, 48000), sample_rate=48000, language="en")
assert "yes" in text.lower(), text
print(json.dumps({"text": text}))
