"""MLX's modes of quantization, after `quantize` in mlx.core and `load_model` in mlx_lm/utils.py."""

import re
from collections.abc import Mapping

from ggtools.quant.codec import Floats
from ggtools.quant.scaled import decode_scaled
from ggtools.source.config import Config
from ggtools.source.quantized import fp4
from ggtools.source.quantized.parts import Decoded, Module, checked_bits, modules_with, retyped
from ggtools.source.settings import Settings
from ggtools.tensors import Stored, Tensor, scaled

_FLOAT_MODES = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
"""Each one's bits and group size."""
_NVFP4_RANGE = 448 * 6
"""A global scale is a matrix's largest magnitude, which the largest scale and level stand for."""
_EXPERTS = re.compile(r"\.(switch_mlp|experts)\.")


class _Grouped(Decoded):
    """value * scale, and in the affine mode + bias."""

    def __init__(
        self, codes: Stored, kind: str, scales: Stored, group_size: int, biases: Stored | None
    ) -> None:
        super().__init__((*codes.shape[:-1], scales.columns * group_size))
        self.codes = codes
        self.kind = kind
        self.scales = scales
        self.group_size = group_size
        self.biases = biases

    def compute(self, start: int, stop: int) -> Floats:
        codes = self.codes.read(start, stop)
        scales = self.scales.values(start, stop)
        biases = self.biases.values(start, stop) if self.biases else None
        return decode_scaled(codes, self.kind, self.columns, scales, self.group_size, biases=biases)


def stated_settings(config: Config) -> Settings:
    """Empty unless MLX quantized the model. Other tools give this key other meanings."""
    stated = config.outer.values.get("quantization")
    if isinstance(stated, dict) and {"bits", "group_size"} <= stated.keys():
        return config.outer.section("quantization")
    return Settings({}, config.origin)


def _of_float_mode(module: Module, codes: Stored, scales: Stored, mode: str) -> Tensor:
    if mode == "mxfp8":
        return _Grouped(codes, "F8_E4M3", retyped(scales, "F8_E8M0"), _FLOAT_MODES[mode][1], None)
    if mode == "mxfp4":
        is_experts = _EXPERTS.search(module.prefix) is not None
        return (fp4.mxfp4_experts if is_experts else fp4.mxfp4)(module, codes, scales)
    factors = None
    if "global_scale" in module:
        peaks = module.take("global_scale", shape=codes.shape[:-2])
        factors = scaled(peaks, 1 / _NVFP4_RANGE)
    return fp4.nvfp4(module, codes, scales, factors)


def _weight(module: Module, settings: Settings) -> Tensor:
    codes = module.take("weight", "U32")
    scales = module.take("scales", "U8", "F16", "BF16", "F32")
    module.require(len(codes.shape) > 1 and scales.shape[:-1] == codes.shape[:-1], "scales", scales)
    bits_of_group = 32 * codes.columns / scales.columns
    if scales.dtype.name == "U8":  # The shapes tell these modes apart.
        modes = [m for m, (bits, size) in _FLOAT_MODES.items() if bits * size == bits_of_group]
        module.require(bool(modes), "scales", scales)
        return _of_float_mode(module, codes, scales, modes[0])
    path = module.prefix.removesuffix(".")
    own = settings.section(path) if isinstance(settings.values.get(path), dict) else settings
    bits = checked_bits(own, "bits", (2, 3, 4, 5, 6, 8))
    group_size = own.count("group_size")
    module.require(bits * group_size == bits_of_group, "scales", scales)
    biases = module.take("biases", shape=scales.shape)
    return _Grouped(codes, f"U{bits}", scales, group_size, biases)


def decoded(stored: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """`stored` has the names of mlx-lm's modules."""
    tensors = dict(stored)
    settings = stated_settings(config)
    for module in modules_with(tensors, "scales") if settings.values else ():
        if module.prefix.endswith("."):
            tensors[module.prefix + "weight"] = _weight(module, settings)
    return tensors
