"""A fast, bit-exact inference runtime for TFLite, TOSA and ONNX models."""
