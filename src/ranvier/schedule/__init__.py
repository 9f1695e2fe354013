"""In which order a graph is computed, and into which buffers. It knows no instruction set."""
