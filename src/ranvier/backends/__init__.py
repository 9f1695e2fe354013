"""A back end lowers a graph for its hardware, has it scheduled, and emits an image."""
