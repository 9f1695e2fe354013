import json
import shutil
import sys
from pathlib import Path

from fastembed import TextEmbedding

# It wants the model beside the tokenizer.
folder = shutil.copytree(sys.argv[1], "minilm", ignore=shutil.ignore_patterns("onnx"))
shutil.copy(Path(sys.argv[1], "onnx", "model.onnx"), folder)
model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
texts = ["A cat sits on the mat.", "Inference runtimes turn graphs into machine code."]
print(json.dumps({"embeddings": [row.tolist() for row in model.embed(texts)]}))
