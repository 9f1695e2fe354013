"""The lowerings, by family. Importing a module registers its operators."""

from ranvier.formats.onnx.operators import (  # noqa: F401
    casts,
    contrib,
    control,
    detection,
    elementwise,
    indexing,
    linear,
    loops,
    normalization,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    slicing,
    windows,
)
