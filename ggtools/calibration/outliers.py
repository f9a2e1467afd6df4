"""Finds a weight whose inputs llama.cpp would ruin by rounding them in blocks of 256.

One outlier sets the scale of its whole block. Under a type with blocks of 32 it spoils an eighth
as many inputs. Harms here are rough KL divergences, from a sample of the weight's rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from ggtools.dtypes import DTYPES, F32, DType
from ggtools.quant.activations import LARGE_BLOCK, activation_block, round_activations
from ggtools.quant.codec import Floats, Guidance, decode, encode
from ggtools.tensors import Tensor

MAY_SHRINK = (
    "if a tensor's inputs prove to have large outliers, it gets another type, of no more bytes; "
    "with --calibrate norms none does"
)
_SMALL_BLOCK_TYPES = tuple(DTYPES[name] for name in ("Q5_1", "Q5_0", "IQ4_NL"))
_OUTLIER = 30**2
"""Times the median importance. A lesser outlier leaves the other inputs a few levels."""
_KL_PER_ERROR = 5
"""A model's KL divergence over its weights' mean squared relative error, as at q4_k_m."""
_SAMPLED_ROWS = 64


def weights_harm(bits: float) -> float:
    """Of rounding all of a model's weights to this many bits."""
    return _KL_PER_ERROR * (1.7 / 2**bits) ** 2


def may_have_outliers(importance: Floats, median: float) -> bool:
    return len(importance) % LARGE_BLOCK == 0 and bool(importance.max() > _OUTLIER * median)


@dataclass(frozen=True)
class Trial:
    """`matrices` is the number in the model's layers, or None if this one gives the logits."""

    rows: Floats
    inputs: Floats
    guidance: Guidance
    matrices: int | None

    @classmethod
    def of(
        cls, tensor: Tensor, inputs: Floats, guidance: Guidance, matrices: int | None
    ) -> "Trial":
        start = max(tensor.rows - _SAMPLED_ROWS, 0) // 8  # Early tokens are the common ones.
        rows = tensor.values(start, min(start + _SAMPLED_ROWS, tensor.rows))
        return cls(rows, inputs, guidance, matrices)

    def _harm(self, rows: Floats, dtype: DType) -> float:
        exact = self.inputs @ self.rows.T
        noise = round_activations(self.inputs, activation_block(dtype) or 1) @ rows.T - exact
        if self.matrices is None:
            return float(np.median(noise.var(axis=1))) / 2
        errors = np.square(noise).sum(axis=1) / (np.square(exact).sum(axis=1) + 1e-30)
        return _KL_PER_ERROR * float(np.median(errors)) / self.matrices

    def _harm_in(self, dtype: DType) -> float:
        encoded = encode(self.rows.view(np.uint8), F32, dtype, self.guidance)
        return self._harm(decode(encoded, dtype), dtype)

    def better_type(self, dtype: DType, other_harm: float) -> DType | None:
        """One of no more bytes and half the harm, if rounding inputs exceeds `other_harm`."""
        small = next((each for each in _SMALL_BLOCK_TYPES if each.bits <= dtype.bits), None)
        if not small or activation_block(dtype) != LARGE_BLOCK:
            return None
        if not other_harm < self._harm(self.rows, dtype) < math.inf:
            return None
        return small if self._harm_in(small) < self._harm_in(dtype) / 2 else None
