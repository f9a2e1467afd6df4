"""Four-bit floats (E2M1), two to a byte with the low nibble first: MXFP4 and NVFP4.

GGUF has both, with the same scales and the nibbles in another order, so they can be repacked.
"""

import math

import numpy as np

from ggtools.dtypes import MXFP4, NVFP4, DType
from ggtools.errors import GGToolsError
from ggtools.formats.scales import Factored, factors_of_rows
from ggtools.quant.codec import Floats, Rows, decode
from ggtools.quant.scaled import decode_scaled
from ggtools.source.quantized.parts import Decoded, Module, modules_with, retyped
from ggtools.source.settings import Settings
from ggtools.tensors import Reshaped, Stored, Tensor, transposed

_GROUP_SIZES = {MXFP4: 32, NVFP4: 16}
_SCALE_TYPES = {MXFP4: "F8_E8M0", NVFP4: "F8_E4M3"}
_LARGEST_SCALES = {
    MXFP4: 252,  # Beyond it, six times the scale overflows float32; 255 is NaN.
    NVFP4: 126,  # Beyond it are NaN and the negative numbers, which ggml would read as others.
}


class _Values(Decoded):
    """`factors`, if there are any, has one for each matrix."""

    def __init__(
        self, module: Module, codes: Stored, scales: Stored, dtype: DType, factors: Tensor | None
    ) -> None:
        self.group_size = _GROUP_SIZES[dtype]
        super().__init__((*scales.shape[:-1], scales.columns * self.group_size))
        self.name = module.prefix.removesuffix(".")
        if len(self.shape) < 2 or 2 * codes.nbytes != self.count or codes.rows % self.rows:
            raise GGToolsError(
                f"{self.name} has codes of {list(codes.shape)} and scales of "
                f"{list(scales.shape)}, which do not fit {dtype}"
            )
        self.codes = codes
        self.scales = retyped(scales, _SCALE_TYPES[dtype])
        self.largest_scale = _LARGEST_SCALES[dtype]
        self.factors = factors

    def read_codes(self, start: int, stop: int) -> Rows:
        per_row = self.codes.rows // self.rows
        return self.codes.read(start * per_row, stop * per_row).reshape(stop - start, -1)

    def read_scales(self, start: int, stop: int) -> Rows:
        scales = self.scales.read(start, stop)
        if scales.max() > self.largest_scale:
            raise GGToolsError(f"the scales of {self.name} hold NaN, Inf or negative values")
        return scales

    def compute(self, start: int, stop: int) -> Floats:
        scales = decode(self.read_scales(start, stop), self.scales.dtype)
        if self.factors:
            scales *= factors_of_rows(self.factors, self, start, stop)
        codes = self.read_codes(start, stop)
        return decode_scaled(codes, "E2M1", self.columns, scales, self.group_size)


class _Blocks(Tensor):
    """The same codes and scales as GGUF's blocks."""

    def __init__(self, source: _Values, dtype: DType) -> None:
        super().__init__(source.shape, dtype)
        self.source = source

    def read(self, start: int, stop: int) -> Rows:
        # A byte holds weights 2j and 2j+1 of a group here, but j and j + half a group in GGUF.
        half = np.dtype(f"<u{self.source.group_size // 4}")
        low, high = self.source.read_codes(start, stop).view(half).reshape(-1, 2).T
        nibbles = half.type(np.iinfo(half).max // 0xFF * 0x0F)
        pairs = (low & nibbles | (high & nibbles) << 4).view(np.uint8).astype("<u2")
        pairs |= (low >> 4 & nibbles | high & ~nibbles).view(np.uint8).astype("<u2") << 8
        scale_type = f"V{self.dtype.block // self.source.group_size}"
        code_type = f"V{self.dtype.block // 2}"
        codes = pairs.view(code_type)
        out = np.empty(len(codes), [("scales", scale_type), ("codes", code_type)])
        out["scales"] = self.source.read_scales(start, stop).ravel().view(scale_type)
        out["codes"] = codes
        return out.view(np.uint8).reshape(stop - start, -1)


def _repackable(values: _Values, dtype: DType) -> Tensor:
    if values.columns % dtype.block:
        return values
    return Factored(_Blocks(values, dtype), values.factors, values)


def nvfp4(module: Module, codes: Stored, scales: Stored, factors: Tensor | None) -> Tensor:
    """`factors` has one for each matrix, in any shape."""
    if factors and factors.count != math.prod(scales.shape[:-2]):
        raise GGToolsError(f"{module.prefix}weight does not have one global scale for each matrix")
    vector = factors and Reshaped(factors, (factors.count,))
    return _repackable(_Values(module, codes, scales, NVFP4, vector), NVFP4)


def mxfp4(module: Module, codes: Stored, scales: Stored) -> Tensor:
    return _repackable(_Values(module, codes, scales, MXFP4, None), MXFP4)


def mxfp4_experts(module: Module, codes: Stored, scales: Stored) -> Tensor:
    """They stay MXFP4 in any quantized mix."""
    return _Blocks(_Values(module, codes, scales, MXFP4, None), MXFP4)


def decode_mxfp4(tensors: dict[str, Tensor], _: Settings) -> None:
    for module in modules_with(tensors, "_blocks"):
        blocks = module.take("_blocks", "U8")
        module.require(len(blocks.shape) == 4 and blocks.columns == 16, "_blocks", blocks)
        scales = module.take("_scales", "U8", shape=blocks.shape[:3])
        # Float checkpoints store (expert, in, out). Transposing back will cost nothing.
        tensors[module.prefix] = transposed(mxfp4_experts(module, blocks, scales))
