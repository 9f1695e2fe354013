import json
import sys

import numpy as np
from faster_whisper import decode_audio
from faster_whisper.vad import get_speech_timestamps, get_vad_model

sound = np.tile(np.pad(decode_audio(sys.argv[1]), 32000), 2)
spans = get_speech_timestamps(sound)
assert len(spans) == 2, spans
chances = get_vad_model()(sound[: len(sound) // 512 * 512])
print(json.dumps({"spans": str(spans), "chances": chances.tolist()}))
