"""Checkpoints that are already quantized, decoded with their scales as rows are read."""

import re
from collections.abc import Callable

from ggtools.errors import GGToolsError
from ggtools.quant.codec import is_float
from ggtools.source.config import Config
from ggtools.source.quantized.eight_bit import decode_eight_bit
from ggtools.source.quantized.four_bit import decode_bitsandbytes, decode_mxfp4
from ggtools.source.quantized.packed import decode_compressed_tensors, decode_gptq_or_awq
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

_SCHEMES: dict[str, Callable[[dict[str, Tensor], Settings], None]] = {
    "fp8": decode_eight_bit,
    "fbgemm_fp8": decode_eight_bit,
    "compressed-tensors": decode_compressed_tensors,
    "gptq": decode_gptq_or_awq,
    "awq": decode_gptq_or_awq,
    "bitsandbytes": decode_bitsandbytes,
    "mxfp4": decode_mxfp4,
}
_SIGNS_OF = {
    "qweight": "GPTQ or AWQ", "weight_scale_inv": "FP8", "weight_scale": "compressed-tensors",
    "weight_packed": "compressed-tensors", "absmax": "bitsandbytes", "SCB": "bitsandbytes",
    "down_proj_blocks": "MXFP4",
}  # fmt: skip
_ACTIVATION_SCALES = re.compile(
    r"(activation|input|output|\.[qkv]|\.kv)_(scale|scale_ub|zero_point)$"
)


def _drop_blank_biases(tensors: dict[str, Tensor], config: Config) -> None:
    """AutoGPTQ saves a bias of zeros for every layer, even in models that have none."""
    for name in [name for name in tensors if name.endswith("_proj.bias")]:
        is_attention = ".self_attn." in name
        expected = config.flag("attention_bias" if is_attention else "mlp_bias")
        expected |= config.model_type == "qwen2" and is_attention and ".o_proj." not in name
        if not expected and not tensors[name].values().any():
            del tensors[name]


def decode_all(stored: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Replace each group of quantized tensors by the weight it stands for. Nothing is just cast."""
    owner = config.outer if config.outer.has("quantization_config") else config
    settings, tensors = owner.section("quantization_config"), stored
    explanation = "config.json has no quantization_config"
    if settings.values:
        explanation = "quantization_config does not cover it"
        method = settings.word(
            "quant_method", "bitsandbytes" if settings.has("load_in_4bit") else None
        )
        if method not in _SCHEMES:
            raise settings.error("quant_method", f"but only {', '.join(_SCHEMES)} can be decoded")
        tensors = {n: t for n, t in tensors.items() if not _ACTIVATION_SCALES.search(n)}
        _SCHEMES[method](tensors, settings)
        if method == "gptq":
            _drop_blank_biases(tensors, config)
    for name in tensors:
        if scheme := _SIGNS_OF.get(name.rpartition(".")[2]):
            raise GGToolsError(f"tensor {name} comes from {scheme} quantization, but {explanation}")
    for name, tensor in tensors.items():
        if not is_float(tensor.dtype):
            raise GGToolsError(
                f"tensor {name} is {tensor.dtype}, not a float type, and {explanation}"
            )
    return tensors
