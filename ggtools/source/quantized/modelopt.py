"""NVIDIA's ModelOpt, after modelopt/torch/export/quant_utils.py."""

from ggtools.formats.folder import Folder
from ggtools.source.quantized import fp4
from ggtools.source.quantized.eight_bit import decode_eight_bit
from ggtools.source.quantized.parts import modules_with
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

SETTINGS = "hf_quant_config.json"
"""Older exports have nothing in config.json."""
_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")


def read_settings(folder: Folder) -> Settings:
    stated = Settings(folder.json(SETTINGS), SETTINGS).section("quantization")
    return Settings({**stated.values, "quant_method": "modelopt"}, stated.origin)


def _check_algorithms(settings: Settings) -> None:
    schemes = [settings.section("quantization") if settings.has("quantization") else settings]
    if schemes[0].word("quant_algo", "") == "mixed_precision":
        layers = schemes[0].section("quantized_layers")
        schemes = [layers.section(name) for name in layers.values]
    for scheme in schemes:
        # Without one, only the KV cache is quantized.
        if scheme.has("quant_algo") and scheme.word("quant_algo") not in _ALGORITHMS:
            known = ", ".join(_ALGORITHMS).upper()
            raise scheme.error("quant_algo", f"but only {known} can be decoded")


def decode(tensors: dict[str, Tensor], settings: Settings) -> None:
    _check_algorithms(settings)
    for module in modules_with(tensors, "weight_scale_2"):
        codes = module.take("weight", "U8")
        scales = module.take("weight_scale", "F8_E4M3")
        weight = fp4.nvfp4(module, codes, scales, module.take("weight_scale_2"))
        tensors[module.prefix + "weight"] = weight
    decode_eight_bit(tensors)
