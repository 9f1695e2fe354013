func.func @main(%x: tensor<1x64xf32>) -> tensor<1x64xf32> {
  %0 = tosa.abs %x : (tensor<1x64xf32>) -> tensor<1x64xf32>
  return %0 : tensor<1x64xf32>
}
