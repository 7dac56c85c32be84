"""How a step is executed: a fused decoder on the loaded weights, in a CUDA graph where there is a GPU."""
