"""FP8 and INT8 weights, with a scale for the tensor, each row, each group or each tile."""

from collections.abc import Sequence

import numpy as np

from ggtools.quant.codec import Floats
from ggtools.quant.scaled import decode_scaled
from ggtools.source.quantized.parts import Decoded, Module, flat, retyped
from ggtools.source.settings import Settings
from ggtools.tensors import Stored, Tensor

_TYPES = ("F8_E4M3", "F8_E5M2", "I8")


class _Scaled(Decoded):
    def __init__(self, module: Module, weight: str, scale: str, tile: Sequence[int]) -> None:
        self.weight = module.take(weight, *_TYPES)
        self.scales = module.take(scale, "U8", "F8_E8M0", "F16", "BF16", "F32", "F64")
        if self.scales.dtype.name == "U8":  # MXFP8's exponents.
            module.require(self.weight.dtype.name == "F8_E4M3", scale, self.scales)
            self.scales = retyped(self.scales, "F8_E8M0")
        super().__init__(self.weight.shape)
        module.require(len(self.shape) in (2, 3), weight, self.weight)
        self.zeros = None
        if "weight_zero_point" in module:
            self.zeros = module.take("weight_zero_point", *_TYPES, shape=self.scales.shape)
        self.height = self.shape[-2]
        each = self.scales.count * self.height // self.rows
        if each <= 1:
            self.tile = self.height, self.columns
        else:
            self.tile = (tile[0], tile[1]) if tile else (1, self.columns * self.height // each)
        self.grid = [
            -(-size // max(unit, 1)) for size, unit in zip(self.shape[-2:], self.tile, strict=True)
        ]
        fits = self.scales.count * self.height == self.rows * self.grid[0] * self.grid[1]
        fits = fits and (min(self.grid) == 1 or self.scales.columns == self.grid[1])
        module.require(fits and min(self.tile) > 0, scale, self.scales)

    def _for_rows(self, numbers: Stored, start: int, stop: int) -> Floats:
        matrix, row = np.divmod(np.arange(start, stop), self.height)
        band = matrix * self.grid[0] + row // self.tile[0]
        first = int(band[0])
        width = self.grid[1]
        values = flat(numbers, first * width, (int(band[-1]) + 1) * width).values()
        return np.asarray(values.reshape(-1, width)[band - first])

    def compute(self, start: int, stop: int) -> Floats:
        scales = self._for_rows(self.scales, start, stop)
        zeros = self._for_rows(self.zeros, start, stop) if self.zeros else 0
        return decode_scaled(
            self.weight.read(start, stop),
            self.weight.dtype.name,
            self.columns,
            scales,
            self.tile[1],
            zeros,
        )


def stated_tile(settings: Settings, key: str) -> list[int]:
    return settings.items(key, int, 2) if settings.has(key) else []


def decode_fp8(tensors: dict[str, Tensor], settings: Settings) -> None:
    decode_eight_bit(tensors, stated_tile(settings, "weight_block_size"))


def decode_eight_bit(tensors: dict[str, Tensor], tile: Sequence[int] = ()) -> None:
    for suffix in ("_scale_inv", "_scale"):  # Despite the name, both multiply.
        for name in [n.removesuffix(suffix) for n in tensors if n.endswith(suffix)]:
            if name in tensors:
                prefix, dot, weight = name.rpartition(".")
                tensors[name] = _Scaled(
                    Module(tensors, prefix + dot), weight, weight + suffix, tile
                )
