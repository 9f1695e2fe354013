import json
import sys

from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

texts = ["A cat sits on the mat.", "Inference runtimes turn graphs into machine code."]
tokens = AutoTokenizer.from_pretrained(sys.argv[1])(texts, padding=True, return_tensors="pt")
model = ORTModelForFeatureExtraction.from_pretrained(
    sys.argv[1], subfolder="onnx", file_name="model.onnx"
)
answers = {"plain": model(**tokens).last_hidden_state.tolist()}
model.use_io_binding = True
answers["bound"] = model(**tokens).last_hidden_state.tolist()
model.save_pretrained("saved")
print(json.dumps(answers))
