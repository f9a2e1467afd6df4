"""compressed-tensors, after its compressors/. A model may mix formats; the tensors tell which."""

import numpy as np

from ggtools.source.quantized import fp4
from ggtools.source.quantized.eight_bit import decode_eight_bit, stated_tile
from ggtools.source.quantized.packed import PackedRows
from ggtools.source.quantized.parts import Module, checked_bits, modules_with
from ggtools.source.settings import Settings
from ggtools.tensors import Mapped, Tensor

_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


def _checked_groups(settings: Settings) -> list[Settings]:
    for key in ("transform_config", "sparsity_config"):
        extra = settings.section(key)
        if extra.values and extra.word("format", "") != "dense":
            raise settings.error(key, "which cannot be decoded")
    form = settings.word("format", "")
    # "dense" at the top means that weights were saved unrounded, beside their scales.
    if form == "dense" or form not in (*_FORMATS, "mixed-precision"):
        raise settings.error("format", "which cannot be decoded")
    listed = settings.section("config_groups")
    groups = [listed.section(name) for name in listed.values]
    if not groups:
        raise settings.error("config_groups", "but must describe the weights")
    for group in groups:
        if group.word("format", form) not in _FORMATS:
            raise group.error("format", "which cannot be decoded")
    return groups


def _four_bit_floats(module: Module) -> Tensor:
    codes = module.take("weight_packed", "U8")
    scales = module.take("weight_scale", "F8_E4M3", "U8")
    if scales.dtype.name == "U8":
        return fp4.mxfp4(module, codes, scales)
    return fp4.nvfp4(
        module, codes, scales, Mapped(module.take("weight_global_scale"), np.reciprocal)
    )


def decode_compressed_tensors(tensors: dict[str, Tensor], settings: Settings) -> None:
    widths = set()
    tiles = set()
    for group in (each for each in _checked_groups(settings) if each.has("weights")):
        weights = group.section("weights")
        if group.word("format", settings.word("format")).endswith("pack-quantized"):
            widths.add(checked_bits(weights, "num_bits", tuple(range(1, 9))))
        else:
            tiles.add(tuple(stated_tile(weights, "block_structure")))
    for module in modules_with(tensors, "weight_packed"):
        is_bytes = tensors[module.prefix + "weight_packed"].dtype.name == "U8"
        weight = _four_bit_floats(module) if is_bytes else PackedRows(module, sorted(widths))
        tensors[module.prefix + "weight"] = weight
    if len(tiles) > 1:
        raise settings.error(
            "config_groups", "but its unpacked groups must agree on block_structure"
        )
    decode_eight_bit(tensors, *tiles)
