"""bitsandbytes' NF4, FP4 and LLM.int8(), after its nn/modules.py and functional.py."""

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.jsontext import parse_json
from ggtools.quant.codec import Floats
from ggtools.quant.scaled import decode_scaled
from ggtools.source.quantized.parts import Decoded, Module, flat, modules_with, raw_bytes
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

_LARGEST_CODE = 127


class _FourBit(Decoded):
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


class _Int8(Decoded):
    """`SCB` is each row's largest magnitude."""

    def __init__(self, module: Module) -> None:
        self.weight = module.take("weight", "I8")
        super().__init__(self.weight.shape)
        module.require(len(self.shape) == 2, "weight", self.weight)
        self.peaks = module.take("SCB", shape=(self.rows,))
        self.name = module.prefix + "weight"
        self.order = module.take("weight_format", "U8") if "weight_format" in module else None

    def compute(self, start: int, stop: int) -> Floats:
        if self.order and self.order.read(0, 1).any():
            raise GGToolsError(
                f"tensor {self.name} is in a GPU's tiled order, which bitsandbytes no longer reads"
            )
        scales = flat(self.peaks, start, stop).values().T / np.float32(_LARGEST_CODE)
        return decode_scaled(
            self.weight.read(start, stop), "I8", self.columns, scales, self.columns
        )


def decode_bitsandbytes(tensors: dict[str, Tensor], _: Settings) -> None:
    for module in modules_with(tensors, "SCB"):
        tensors[module.prefix + "weight"] = _Int8(module)
    for state in (f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")):
        for module in modules_with(tensors, state):
            tensors[module.prefix + "weight"] = _FourBit(module, state)
