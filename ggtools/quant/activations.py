"""How llama.cpp rounds a weight's inputs on a CPU: `vec_dot_type` in ggml-cpu/ggml-cpu.c."""

import numpy as np

from ggtools.dtypes import DType
from ggtools.quant.codec import Floats

SMALL_BLOCK = 32
LARGE_BLOCK = 256


def activation_block(dtype: DType) -> int | None:
    """How many inputs share a scale when they meet a weight of this type. None: no rounding."""
    if not dtype.quantized:
        return None
    return LARGE_BLOCK if dtype.block == LARGE_BLOCK else SMALL_BLOCK


def round_activations(x: Floats, block: int) -> Floats:
    """To 8 bits, with the largest value of each block at 127."""
    blocks = x.reshape(-1, block)
    peaks = np.abs(blocks).view(np.int32).max(axis=1, keepdims=True)  # Integers reduce faster.
    steps = np.maximum(peaks.view(np.float32) / 127, 1e-30)
    rounded: Floats = np.rint(blocks / steps)
    rounded *= steps.astype(np.float16) if block == SMALL_BLOCK else steps
    return rounded.reshape(x.shape)
