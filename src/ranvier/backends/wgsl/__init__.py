"""WGSL compute shaders, for any GPU that WebGPU reaches. Nothing here imports `wgpu`."""
