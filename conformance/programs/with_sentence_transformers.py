import json
import sys

from sentence_transformers import SentenceTransformer

model = SentenceTransformer(
    sys.argv[1], backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"}
)
texts = ["A cat sits on the mat.", "Inference runtimes turn graphs into machine code."]
print(json.dumps({"embeddings": model.encode(texts).tolist()}))
