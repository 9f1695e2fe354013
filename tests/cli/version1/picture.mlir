func.func @main(%x: tensor<1x2x2x3xf32>) -> tensor<1x3xf32> {
  %0 = tosa.reduce_sum %x {axis = 1 : i32} : (tensor<1x2x2x3xf32>) -> tensor<1x1x2x3xf32>
  %1 = tosa.reduce_max %0 {axis = 2 : i32} : (tensor<1x1x2x3xf32>) -> tensor<1x1x1x3xf32>
  %s = tosa.const_shape {values = dense<[1, 3]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %2 = tosa.reshape %1, %s : (tensor<1x1x1x3xf32>, !tosa.shape<2>) -> tensor<1x3xf32>
  return %2 : tensor<1x3xf32>
}
