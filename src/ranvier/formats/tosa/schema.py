"""The numbers in TOSA's flatbuffer schema, under the names that MLIR gives the same things."""

from enum import IntEnum


class RootField(IntEnum):
    VERSION, REGIONS, SOFTWARE_VERSION, COMPATIBILITY = range(4)


class RegionField(IntEnum):
    NAME, BLOCKS = range(2)


class BlockField(IntEnum):
    NAME, OPERATORS, TENSORS, INPUTS, OUTPUTS, SHAPES = range(6)


class OperatorField(IntEnum):
    CODE, ATTRIBUTES_TAG, ATTRIBUTES, INPUTS, OUTPUTS, LOCATION = range(6)


class TensorField(IntEnum):
    NAME, SHAPE, TYPE, DATA, IS_VARIABLE, IS_UNRANKED, VARIABLE_NAME, OFFSET, SIZE = range(9)
    SCALE_TYPE, SCALE_DATA, BLOCK_SHAPE, SCALE_OFFSET, SCALE_SIZE = range(9, 14)


class ShapeField(IntEnum):
    NAME, RANK, DATA = range(3)


OPERATORS = (
    "unknown", "argmax", "avg_pool2d", "conv2d", "conv3d", "depthwise_conv2d", "fft2d", "matmul",
    "max_pool2d", "rfft2d", "transpose_conv2d", "clamp", "erf", "sigmoid", "tanh", "add",
    "arithmetic_right_shift", "bitwise_and", "bitwise_or", "bitwise_xor", "intdiv", "logical_and",
    "logical_left_shift", "logical_right_shift", "logical_or", "logical_xor", "maximum", "minimum",
    "mul", "pow", "sub", "table", "abs", "bitwise_not", "ceil", "clz", "cos", "exp", "floor", "log",
    "logical_not", "negate", "reciprocal", "rsqrt", "sin", "select", "equal", "greater",
    "greater_equal", "reduce_all", "reduce_any", "reduce_max", "reduce_min", "reduce_product",
    "reduce_sum", "concat", "pad", "reshape", "reverse", "slice", "tile", "transpose", "gather",
    "scatter", "resize", "cast", "rescale", "const", "identity", "custom", "cond_if", "while_loop",
    "variable", "variable_write", "variable_read", "const_shape", "matmul_t_block_scaled",
    "cast_from_block_scaled", "cast_to_block_scaled", "dim", "concat_shape", "add_shape",
    "sub_shape", "mul_shape", "slice_shape", "exp2_shape", "log2_ceil_shape", "log2_floor_shape",
    "max_shape", "min_shape", "mod_shape", "div_ceil_shape", "div_floor_shape",
    "assert_equal_shape", "conv2d_block_scaled", "max_pool2d_adaptive", "avg_pool2d_adaptive",
    "reshape_block_scaled", "row_gather_block_scaled", "row_gather", "matmul_t", "argmin",
)  # fmt: skip
ELEMENTS = (
    "unknown", "i1", "i4", "i8", "i16", "i32", "i48", "f32", "f16", "bf16", "shape", "f8E4M3FN",
    "f8E5M2", "f6E2M3FN", "f6E3M2FN", "f4E2M1FN", "f8E8M0FNU", "i64", "mxint8",
)  # fmt: skip
ENUMERATIONS = {
    "acc_type": ELEMENTS,
    "block_size": ("UNKNOWN", "BLOCK_SIZE_1", *(f"BLOCK_SIZE_{n}" for n in range(2, 33))),
    "mode": ("UNKNOWN", "NEAREST_NEIGHBOR", "BILINEAR"),
    "nan_mode": ("UNKNOWN", "PROPAGATE", "IGNORE"),
    "rounding_mode": ("UNKNOWN", "SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"),
}
# The bits of the features that a file may ask its reader for: MXFP and CAST_INPUT_UNSIGNED.
FEATURES_SLOT, KNOWN_FEATURES = 1, 0b11
LISTS = ("kernel", "stride", "pad", "dilation", "out_pad", "perms")
FLAGS = (
    "local_bound", "inverse", "round", "scale32", "per_channel", "input_unsigned",
    "output_unsigned", "allow_broadcast",
)  # fmt: skip

_CONVOLUTION = ("pad", "stride", "dilation", "local_bound", "acc_type")
# The fields of each operator's table of attributes, in order.
ATTRIBUTES: dict[str, tuple[str, ...]] = {
    **{kind: ("block_size",) for kind in OPERATORS if kind.endswith("_block_scaled")},
    "argmax": ("axis", "nan_mode"),
    "argmin": ("axis", "nan_mode"),
    "arithmetic_right_shift": ("round",),
    "assert_equal_shape": ("allow_broadcast",),
    "avg_pool2d": ("kernel", "stride", "pad", "acc_type"),
    "avg_pool2d_adaptive": ("acc_type",),
    "cast": ("input_unsigned",),
    "clamp": ("min_val", "max_val", "nan_mode"),
    "concat": ("axis",),
    "cond_if": ("then_graph", "else_graph"),
    "conv2d": _CONVOLUTION,
    "conv3d": _CONVOLUTION,
    "custom": ("operator_name", "domain_name", "implementation_attrs"),
    "depthwise_conv2d": _CONVOLUTION,
    "dim": ("axis",),
    "fft2d": ("inverse", "local_bound"),
    "max_pool2d": ("kernel", "stride", "pad", "nan_mode"),
    "max_pool2d_adaptive": ("nan_mode",),
    "maximum": ("nan_mode",),
    "minimum": ("nan_mode",),
    "reduce_all": ("axis",),
    "reduce_any": ("axis",),
    "reduce_max": ("axis", "nan_mode"),
    "reduce_min": ("axis", "nan_mode"),
    "reduce_product": ("axis",),
    "reduce_sum": ("axis",),
    "rescale": ("scale32", "rounding_mode", "per_channel", "input_unsigned", "output_unsigned"),
    "resize": ("mode",),
    "reverse": ("axis",),
    "rfft2d": ("local_bound",),
    "transpose": ("perms",),
    "transpose_conv2d": ("out_pad", "stride", "local_bound", "acc_type"),
    "while_loop": ("cond_graph", "body_graph"),
}
