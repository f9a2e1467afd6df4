"""The value of each byte, in the 8-bit float types of safetensors.

ml_dtypes knows these too, but importing it takes longer than converting a small model.
"""

import functools

import numpy as np
from numpy.typing import NDArray

_SIGNED = {
    "F8_E4M3": (3, 7, [0x7F, 0xFF]),
    "F8_E5M2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "F8_E4M3FNUZ": (3, 8, [0x80]),
    "F8_E5M2FNUZ": (2, 16, [0x80]),
}
"""The bits of the mantissa, the exponent's bias, and the codes of NaN."""
TYPES = (*_SIGNED, "F8_E8M0")


@functools.cache
def values_of(kind: str) -> NDArray[np.float32]:
    codes = np.arange(256)
    if kind == "F8_E8M0":
        return np.append(2.0 ** (codes[:-1] - 127), np.nan).astype(np.float32)
    bits, bias, nans = _SIGNED[kind]
    exponents, mantissas = np.divmod(codes & 0x7F, 1 << bits)
    sizes = ((exponents > 0) + mantissas / (1 << bits)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    if kind == "F8_E5M2":
        sizes[[0x7C, 0xFC]] = np.inf
    values: NDArray[np.float32] = np.where(codes & 0x80, -sizes, sizes).astype(np.float32)
    values[nans] = np.nan
    return values
