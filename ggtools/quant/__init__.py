"""Block quantization: bit layouts, the scale search, compiled kernels and llama.cpp's mixes."""
