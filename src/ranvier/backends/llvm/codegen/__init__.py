"""A typed builder of machine code over llvmlite, with one class per instruction set."""
