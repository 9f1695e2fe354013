"""The numbers in TFLite's schema: element types, operator codes and the layouts of options."""

from __future__ import annotations

IDENTIFIER = b"TFL3"
VERSION = 3

# Each element type by its code, under NumPy's name where there is one.
TENSOR_TYPES = (
    "float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64", "int8",
    "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4",
    "bfloat16", "int2", "uint4", "float8_e4m3fn", "float8_e5m2",
)  # fmt: skip

# Each operator by its code.
BUILTINS = (
    "ADD", "AVERAGE_POOL_2D", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D", "DEPTH_TO_SPACE",
    "DEQUANTIZE", "EMBEDDING_LOOKUP", "FLOOR", "FULLY_CONNECTED", "HASHTABLE_LOOKUP",
    "L2_NORMALIZATION", "L2_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION", "LOGISTIC", "LSH_PROJECTION",
    "LSTM", "MAX_POOL_2D", "MUL", "RELU", "RELU_N1_TO_1", "RELU6", "RESHAPE", "RESIZE_BILINEAR",
    "RNN", "SOFTMAX", "SPACE_TO_DEPTH", "SVDF", "TANH", "CONCAT_EMBEDDINGS", "SKIP_GRAM", "CALL",
    "CUSTOM", "EMBEDDING_LOOKUP_SPARSE", "PAD", "UNIDIRECTIONAL_SEQUENCE_RNN", "GATHER",
    "BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND", "TRANSPOSE", "MEAN", "SUB", "DIV", "SQUEEZE",
    "UNIDIRECTIONAL_SEQUENCE_LSTM", "STRIDED_SLICE", "BIDIRECTIONAL_SEQUENCE_RNN", "EXP", "TOPK_V2",
    "SPLIT", "LOG_SOFTMAX", "DELEGATE", "BIDIRECTIONAL_SEQUENCE_LSTM", "CAST", "PRELU", "MAXIMUM",
    "ARG_MAX", "MINIMUM", "LESS", "NEG", "PADV2", "GREATER", "GREATER_EQUAL", "LESS_EQUAL",
    "SELECT", "SLICE", "SIN", "TRANSPOSE_CONV", "SPARSE_TO_DENSE", "TILE", "EXPAND_DIMS", "EQUAL",
    "NOT_EQUAL", "LOG", "SUM", "SQRT", "RSQRT", "SHAPE", "POW", "ARG_MIN", "FAKE_QUANT",
    "REDUCE_PROD", "REDUCE_MAX", "PACK", "LOGICAL_OR", "ONE_HOT", "LOGICAL_AND", "LOGICAL_NOT",
    "UNPACK", "REDUCE_MIN", "FLOOR_DIV", "REDUCE_ANY", "SQUARE", "ZEROS_LIKE", "FILL", "FLOOR_MOD",
    "RANGE", "RESIZE_NEAREST_NEIGHBOR", "LEAKY_RELU", "SQUARED_DIFFERENCE", "MIRROR_PAD", "ABS",
    "SPLIT_V", "UNIQUE", "CEIL", "REVERSE_V2", "ADD_N", "GATHER_ND", "COS", "WHERE", "RANK", "ELU",
    "REVERSE_SEQUENCE", "MATRIX_DIAG", "QUANTIZE", "MATRIX_SET_DIAG", "ROUND", "HARD_SWISH", "IF",
    "WHILE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "SCATTER_ND", "SELECT_V2",
    "DENSIFY", "SEGMENT_SUM", "BATCH_MATMUL", "PLACEHOLDER_FOR_GREATER_OP_CODES", "CUMSUM",
    "CALL_ONCE", "BROADCAST_TO", "RFFT2D", "CONV_3D", "IMAG", "REAL", "COMPLEX_ABS", "HASHTABLE",
    "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE", "REDUCE_ALL", "CONV_3D_TRANSPOSE",
    "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "BROADCAST_ARGS", "RANDOM_STANDARD_NORMAL",
    "BUCKETIZE", "RANDOM_UNIFORM", "MULTINOMIAL", "GELU", "DYNAMIC_UPDATE_SLICE", "RELU_0_TO_1",
    "UNSORTED_SEGMENT_PROD", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_SUM", "ATAN2",
    "UNSORTED_SEGMENT_MIN", "SIGN", "BITCAST", "BITWISE_XOR", "RIGHT_SHIFT", "STABLEHLO_LOGISTIC",
    "STABLEHLO_ADD", "STABLEHLO_DIVIDE", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM",
    "STABLEHLO_RESHAPE", "STABLEHLO_CLAMP", "STABLEHLO_CONCATENATE", "STABLEHLO_BROADCAST_IN_DIM",
    "STABLEHLO_CONVOLUTION", "STABLEHLO_SLICE", "STABLEHLO_CUSTOM_CALL", "STABLEHLO_REDUCE",
    "STABLEHLO_ABS", "STABLEHLO_AND", "STABLEHLO_COSINE", "STABLEHLO_EXPONENTIAL",
    "STABLEHLO_FLOOR", "STABLEHLO_LOG", "STABLEHLO_MINIMUM", "STABLEHLO_NEGATE", "STABLEHLO_OR",
    "STABLEHLO_POWER", "STABLEHLO_REMAINDER", "STABLEHLO_RSQRT", "STABLEHLO_SELECT",
    "STABLEHLO_SUBTRACT", "STABLEHLO_TANH", "STABLEHLO_SCATTER", "STABLEHLO_COMPARE",
    "STABLEHLO_CONVERT", "STABLEHLO_DYNAMIC_SLICE", "STABLEHLO_DYNAMIC_UPDATE_SLICE",
    "STABLEHLO_PAD", "STABLEHLO_IOTA", "STABLEHLO_DOT_GENERAL", "STABLEHLO_REDUCE_WINDOW",
    "STABLEHLO_SORT", "STABLEHLO_WHILE", "STABLEHLO_GATHER", "STABLEHLO_TRANSPOSE", "DILATE",
    "STABLEHLO_RNG_BIT_GENERATOR", "REDUCE_WINDOW", "STABLEHLO_COMPOSITE", "STABLEHLO_SHIFT_LEFT",
    "STABLEHLO_CBRT", "STABLEHLO_CASE",
)  # fmt: skip

# The operators that have versions past 1, by the newest that LiteRT 2.4.1 has.
_BY_NEWEST_VERSION = {
    2: "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL "
    "LOG LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT "
    "SQUARED_DIFFERENCE SQUEEZE SUM WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN "
    "FLOOR_DIV GELU GREATER GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD "
    "REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 "
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR "
    "REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
NEWEST_VERSIONS = {
    name: version for version, names in _BY_NEWEST_VERSION.items() for name in names.split()
}

# An operator has two unions of options, because a tag is one byte. This is added to the second's.
SECOND_UNION = 256

# Each table of options: its tag, then its fields in order as `name:type` or `name:type=default`.
OPTIONS: dict[str, tuple[int, str]] = {
    "Conv2D": (
        1,
        "padding:i8 stride_w:i32 stride_h:i32 activation:i8 dilation_w:i32=1 dilation_h:i32=1 "
        "quantized_bias_type:i8",
    ),
    "DepthwiseConv2D": (
        2,
        "padding:i8 stride_w:i32 stride_h:i32 depth_multiplier:i32 activation:i8 "
        "dilation_w:i32=1 dilation_h:i32=1",
    ),
    "LSHProjection": (4, "type:i8"),
    "Pool2D": (
        5,
        "padding:i8 stride_w:i32 stride_h:i32 filter_width:i32 filter_height:i32 activation:i8",
    ),
    "SVDF": (6, "rank:i32 activation:i8 asymmetric_quantize_inputs:bool"),
    "RNN": (7, "activation:i8 asymmetric_quantize_inputs:bool"),
    "FullyConnected": (
        8,
        "activation:i8 weights_format:i8 keep_num_dims:bool asymmetric_quantize_inputs:bool "
        "quantized_bias_type:i8 quant_spec:bytes",
    ),
    "Softmax": (9, "beta:f32"),
    "Concatenation": (10, "axis:i32 activation:i8"),
    "Add": (11, "activation:i8 pot_scale_int16:bool=1"),
    "L2Norm": (12, "activation:i8"),
    "LocalResponseNormalization": (13, "radius:i32 bias:f32 alpha:f32 beta:f32"),
    "LSTM": (
        14,
        "activation:i8 cell_clip:f32 proj_clip:f32 kernel_type:i8 asymmetric_quantize_inputs:bool",
    ),
    "ResizeBilinear": (
        15,
        "new_height:i32 new_width:i32 align_corners:bool half_pixel_centers:bool",
    ),
    "Reshape": (17, "new_shape:i32[]"),
    "SpaceToDepth": (19, "block_size:i32"),
    "EmbeddingLookupSparse": (20, "combiner:i8"),
    "Mul": (21, "activation:i8"),
    "Gather": (23, "axis:i32 batch_dims:i32"),
    "Reducer": (27, "keep_dims:bool"),
    "Sub": (28, "activation:i8 pot_scale_int16:bool=1"),
    "Div": (29, "activation:i8"),
    "Squeeze": (30, "squeeze_dims:i32[]"),
    "SequenceRNN": (31, "time_major:bool activation:i8 asymmetric_quantize_inputs:bool"),
    "StridedSlice": (
        32,
        "begin_mask:i32 end_mask:i32 ellipsis_mask:i32 new_axis_mask:i32 shrink_axis_mask:i32 "
        "offset:bool",
    ),
    "Split": (35, "num_splits:i32"),
    "Cast": (37, "in_data_type:i8 out_data_type:i8"),
    "ArgMax": (40, "output_type:i8"),
    "TransposeConv": (
        49,
        "padding:i8 stride_w:i32 stride_h:i32 activation:i8 quantized_bias_type:i8",
    ),
    "SparseToDense": (50, "validate_indices:bool"),
    "Shape": (55, "out_type:i8"),
    "ArgMin": (57, "output_type:i8"),
    "FakeQuant": (58, "min:f32 max:f32 num_bits:i32 narrow_range:bool"),
    "Pack": (59, "values_count:i32 axis:i32"),
    "OneHot": (61, "axis:i32"),
    "Unpack": (64, "num:i32 axis:i32"),
    "BidirectionalSequenceLSTM": (
        69,
        "activation:i8 cell_clip:f32 proj_clip:f32 merge_outputs:bool time_major:bool=1 "
        "asymmetric_quantize_inputs:bool",
    ),
    "BidirectionalSequenceRNN": (
        70,
        "time_major:bool activation:i8 merge_outputs:bool asymmetric_quantize_inputs:bool",
    ),
    "UnidirectionalSequenceLSTM": (
        71,
        "activation:i8 cell_clip:f32 proj_clip:f32 time_major:bool "
        "asymmetric_quantize_inputs:bool diagonal_recurrent_tensors:bool",
    ),
    "ResizeNearestNeighbor": (74, "align_corners:bool half_pixel_centers:bool"),
    "LeakyRelu": (75, "alpha:f32"),
    "MirrorPad": (77, "mode:i8"),
    "SplitV": (79, "num_splits:i32"),
    "Unique": (80, "idx_out_type:i8=2"),
    "ReverseSequence": (87, "seq_dim:i32 batch_dim:i32"),
    "If": (92, "then_subgraph_index:i32 else_subgraph_index:i32"),
    "While": (93, "cond_subgraph_index:i32 body_subgraph_index:i32"),
    "DepthToSpace": (94, "block_size:i32"),
    "BatchMatMul": (101, "adj_x:bool adj_y:bool asymmetric_quantize_inputs:bool"),
    "Cumsum": (102, "exclusive:bool reverse:bool"),
    "CallOnce": (103, "init_subgraph_index:i32"),
    "Conv3D": (
        106,
        "padding:i8 stride_d:i32 stride_w:i32 stride_h:i32 activation:i8 dilation_d:i32=1 "
        "dilation_w:i32=1 dilation_h:i32=1",
    ),
    "VarHandle": (111, "container:text shared_name:text"),
    "Random": (114, "seed:i64 seed2:i64"),
    "Bucketize": (115, "boundaries:f32[]"),
    "Gelu": (116, "approximate:bool"),
    "StablehloScatter": (
        SECOND_UNION + 7,
        "indices_are_sorted:bool update_window_dims:i64[] inserted_window_dims:i64[] "
        "scatter_dims_to_operand_dims:i64[] index_vector_dim:i64 unique_indices:bool "
        "update_computation_subgraph_index:i32",
    ),
    "StablehloPad": (
        SECOND_UNION + 10,
        "edge_padding_low:i64[] edge_padding_high:i64[] interior_padding:i64[]",
    ),
    "StablehloReduceWindow": (
        SECOND_UNION + 13,
        "window_dimensions:i64[] window_strides:i64[] base_dilations:i64[] "
        "window_dilations:i64[] padding:i64[] body_subgraph_index:i32",
    ),
    "StablehloGather": (
        SECOND_UNION + 16,
        "offset_dims:i64[] collapsed_slice_dims:i64[] start_index_map:i64[] "
        "index_vector_dim:i64 slice_sizes:i64[] indices_are_sorted:bool",
    ),
    "StablehloRngBitGenerator": (SECOND_UNION + 19, "algorithm:i8"),
    "ReduceWindow": (SECOND_UNION + 20, "reduce_function:i32"),
    "StableHLOComposite": (
        SECOND_UNION + 21,
        "name:text decomposition_subgraph_index:i32 composite_attributes:bytes "
        "composite_attributes_format:i8 version:i32",
    ),
    "StablehloCase": (SECOND_UNION + 23, "branch_subgraph_indices:i32[]"),
}

# MediaPipe's older operators have LiteRT's C structures, of 32-bit integers, as their options.
STRUCTURES = {
    "TransposeConvParams": "padding stride_w stride_h",
    "PoolParams": "padding stride_w stride_h filter_width filter_height activation "
    "computed_width computed_height computed_width_offset computed_height_offset",
}
