"""Language and speech models. This imports nothing, so that `start` times only its runtime."""
