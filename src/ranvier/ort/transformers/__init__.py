"""The part of ONNX Runtime's tools for transformers that programs need to run a model."""
