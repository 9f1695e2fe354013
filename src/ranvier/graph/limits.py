"""The stated limits. Anything past them is refused before memory or time is spent on it."""

MAX_FILE_BYTES = 1 << 34
MAX_TENSOR_BYTES = 1 << 32
MAX_EXTENT = (1 << 31) - 1
MAX_RANK = 16
MAX_OPERATORS = 200_000
MAX_NODES = 2_000_000
MAX_NESTING = 32
MAX_SEQUENCE = 4096
MAX_EXPRESSION_TERMS = 4096
MAX_EXPRESSION_DEPTH = 64
