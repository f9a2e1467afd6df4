"""Four-bit floats: bitsandbytes' NF4 and FP4, and gpt-oss's MXFP4."""

import numpy as np

from ggtools.dtypes import DTYPES
from ggtools.errors import GGToolsError
from ggtools.jsontext import parse_json
from ggtools.quant.codec import Floats, Rows
from ggtools.quant.scaled import decode_scaled
from ggtools.source.quantized.parts import Decoded, Module, flat, modules_with, raw_bytes
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor, transposed

_LARGEST_EXPONENT = 252  # Beyond it, six times the scale overflows float32; 255 is NaN.


class _BitsAndBytes(Decoded):
    """One flat run of table indices, with a scale, itself perhaps quantized, for each block."""

    def __init__(self, module: Module, state_name: str) -> None:
        stored = module.take(state_name, "U8")
        origin = module.prefix + state_name
        state = Settings(parse_json(raw_bytes(stored, 0, stored.count).tobytes(), origin), origin)
        super().__init__(tuple(state.items("shape", int, 2)))
        self.block = state.count("blocksize")
        self.codes = module.take(
            "weight", "U8", "BF16", "F16", "F32"
        )  # Any type may carry the bytes.
        fits = min(self.shape) > 0 and self.columns % 2 == 0 and 2 * self.codes.nbytes == self.count
        module.require(fits, "weight", self.codes)
        self.levels = module.take("weight.quant_map", "F32", shape=(16,)).array()
        blocks, self.nested = -(-self.count // self.block), None
        if "weight.nested_absmax" in module:
            run = state.count("nested_blocksize")
            self.nested = (
                module.take("weight.nested_quant_map", "F32", shape=(256,)),
                module.take("weight.nested_absmax", "F32", shape=(-(-blocks // run),)),
                run,
                np.float32(state.real("nested_offset", positive=False)),
            )
        self.scales = module.take("weight.absmax", "U8" if self.nested else "F32", shape=(blocks,))

    def _scales(self, first: int, last: int) -> Floats:
        if not self.nested:
            return flat(self.scales, first, last).values()
        table, outer, run, offset = self.nested
        factors = flat(outer, first // run, -(-last // run)).array().repeat(run)[first % run :]
        return np.asarray(
            table.array()[raw_bytes(self.scales, first, last)] * factors[: last - first] + offset
        )

    def compute(self, start: int, stop: int) -> Floats:
        begin = start * self.columns
        end = stop * self.columns
        first, before = divmod(begin, self.block)
        groups = np.arange(before, before + end - begin) // self.block if before else self.block
        codes = raw_bytes(self.codes, begin // 2, end // 2)
        scales = self._scales(first, -(-end // self.block))
        return decode_scaled(
            codes, "TABLE4", end - begin, scales, groups, table=self.levels
        ).reshape(stop - start, -1)


def decode_bitsandbytes(tensors: dict[str, Tensor], settings: Settings) -> None:
    if settings.flag("load_in_8bit"):
        raise settings.error("load_in_8bit", "but only bitsandbytes' 4-bit forms can be decoded")
    for state in (f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")):
        for module in modules_with(tensors, state):
            tensors[module.prefix + "weight"] = _BitsAndBytes(module, state)


class _Mxfp4(Tensor):
    """Experts, repacked without loss as GGUF's MXFP4, in (expert, out, in) order."""

    def __init__(self, module: Module) -> None:
        blocks = module.take("_blocks", "U8")
        module.require(len(blocks.shape) == 4 and blocks.columns == 16, "_blocks", blocks)
        self.blocks = blocks
        self.scales = module.take("_scales", "U8", shape=blocks.shape[:3])
        self.name = module.prefix
        super().__init__((*blocks.shape[:2], 32 * blocks.shape[2]), DTYPES["MXFP4"])

    def read(self, start: int, stop: int) -> Rows:
        exponents = self.scales.read(start, stop).ravel()
        per_row = self.scales.columns
        if exponents.max() > _LARGEST_EXPONENT:
            raise GGToolsError(f"tensor {self.name}_scales holds NaN or Inf values")
        # A byte holds weights 2j and 2j+1 here, but j and j+16 in GGUF.
        low, high = self.blocks.read(start * per_row, stop * per_row).view("<u8").T
        nibbles = np.uint64(0x0F0F0F0F0F0F0F0F)
        even = (low & nibbles | (high & nibbles) << 4).view(np.uint8).astype("<u2")
        even |= (low >> 4 & nibbles | high & ~nibbles).view(np.uint8).astype("<u2") << 8
        out = np.empty(len(exponents), [("exponent", "u1"), ("codes", "V16")])
        out["exponent"], out["codes"] = exponents, even.view("V16")
        return out.view(np.uint8).reshape(stop - start, -1)


def decode_mxfp4(tensors: dict[str, Tensor], _: Settings) -> None:
    for module in modules_with(tensors, "_blocks"):
        # Float checkpoints store (expert, in, out). Transposing back will cost nothing.
        tensors[module.prefix] = transposed(_Mxfp4(module))
