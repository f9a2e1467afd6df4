"""Checkpoints that are already quantized, decoded with their scales as rows are read."""

import re
from collections.abc import Callable

from ggtools.dtypes import MXFP4
from ggtools.errors import GGToolsError
from ggtools.formats.folder import Folder
from ggtools.quant.codec import is_float
from ggtools.source.config import Config
from ggtools.source.quantized import mlx, modelopt
from ggtools.source.quantized.bitsandbytes import decode_bitsandbytes
from ggtools.source.quantized.compressed_tensors import decode_compressed_tensors
from ggtools.source.quantized.eight_bit import decode_fp8
from ggtools.source.quantized.fp4 import decode_mxfp4
from ggtools.source.quantized.gptq import decode_auto_round, decode_gptq_or_awq
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

_SCHEMES: dict[str, Callable[[dict[str, Tensor], Settings], None]] = {
    "fp8": decode_fp8,
    "fbgemm_fp8": decode_fp8,
    "compressed-tensors": decode_compressed_tensors,
    "gptq": decode_gptq_or_awq,
    "awq": decode_gptq_or_awq,
    "auto-round": decode_auto_round,
    "modelopt": modelopt.decode,
    "bitsandbytes": decode_bitsandbytes,
    "mxfp4": decode_mxfp4,
}
_ROTATES = "the model may rotate its activations as it runs, and ggtools writes no keys for that"
_UNDECODABLE = {
    "rotation": _ROTATES,
    "rotation_config": _ROTATES,
    "spinquant_config": _ROTATES,
    "adapter": "the weights need the correction in that adapter",
    "is_marlin_format": "the weights are in Marlin's order",
    "weight_scale_semantics": "GPTQModel's FP8 scales mean something other than transformers'",
}
"""Settings that may leave no mark on the tensors: GPTQModel's (quantization/config.py), and
AutoRound's (inference/convert_model.py)."""
_GPTQ_SETTINGS = "quantize_config.json"
_SIGNS_OF = {
    "qweight": "GPTQ or AWQ",
    "weight_scale_inv": "FP8",
    "weight_scale": "compressed-tensors or ModelOpt",
    "weight_packed": "compressed-tensors",
    "absmax": "bitsandbytes",
    "biases": "MLX",
    "SCB": "bitsandbytes",
    "down_proj_blocks": "MXFP4",
}
_ACTIVATION_SCALES = re.compile(
    r"(activation|input|output|\.[qkv]|\.kv)_(scale|scale_ub|global_scale|zero_point)$"
)


def _drop_blank_biases(tensors: dict[str, Tensor], config: Config) -> None:
    """AutoGPTQ saves a bias of zeros for every layer, even in models that have none."""
    for name in [name for name in tensors if name.endswith("_proj.bias")]:
        if not config.has_bias(name) and not tensors[name].values().any():
            del tensors[name]


def _read_settings(tensors: dict[str, Tensor], config: Config, folder: Folder) -> Settings:
    """AutoGPTQ and GPTQModel keep a file of their own, which may say more than config.json."""
    owner = config.outer if config.outer.has("quantization_config") else config
    settings = owner.section("quantization_config")
    if mlx.stated_settings(config).values:  # It copies its own settings there.
        return Settings({}, settings.origin)
    if not settings.values and modelopt.SETTINGS in folder:
        return modelopt.read_settings(folder)
    if _GPTQ_SETTINGS not in folder or not any(name.endswith(".qweight") for name in tensors):
        return settings
    own = Settings(folder.json(_GPTQ_SETTINGS), _GPTQ_SETTINGS)
    for key in ("quant_method", "checkpoint_format", "format", "bits", "group_size"):
        stated = {str(each.values[key]).lower() for each in (own, settings) if each.has(key)}
        if len(stated) > 1:
            raise own.error(key, f"but config.json says {settings.values[key]}")
    values = {k: v for each in (settings, own) for k, v in each.values.items() if v is not None}
    origin = f"{settings.origin}, or {own.origin}" if settings.values else own.origin
    return Settings({"quant_method": "gptq"} | values, origin)


def _implied_method(settings: Settings) -> str | None:
    """Early versions of these two libraries wrote no quant_method."""
    if settings.has("load_in_4bit") or settings.has("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if settings.has("quant_algo") else None


def decode_all(stored: dict[str, Tensor], config: Config, folder: Folder) -> dict[str, Tensor]:
    """Replace each group of quantized tensors by the weight it stands for. Nothing is just cast."""
    settings = _read_settings(stored, config, folder)
    tensors = mlx.decoded(stored, config)
    explanation = "config.json has no quantization_config"
    if settings.values:
        explanation = "quantization_config does not cover it"
        method = settings.word("quant_method", _implied_method(settings))
        if method not in _SCHEMES:
            raise settings.error("quant_method", f"but only {', '.join(_SCHEMES)} can be decoded")
        for key, meaning in _UNDECODABLE.items():
            if settings.values.get(key):
                raise settings.error(key, f"which cannot be decoded: {meaning}")
        tensors = {n: t for n, t in tensors.items() if not _ACTIVATION_SCALES.search(n)}
        _SCHEMES[method](tensors, settings)
        if method in ("gptq", "auto-round"):
            _drop_blank_biases(tensors, config)
    for name in tensors:
        if scheme := _SIGNS_OF.get(name.rpartition(".")[2]):
            raise GGToolsError(f"tensor {name} comes from {scheme} quantization, but {explanation}")
    for name, tensor in tensors.items():
        if not is_float(tensor.dtype) and tensor.dtype != MXFP4:
            raise GGToolsError(
                f"tensor {name} is {tensor.dtype}, not a float type, and {explanation}"
            )
    return tensors
