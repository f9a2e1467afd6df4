"""Each way of saving weights, against the same model in BF16."""

import json
import shutil

import numpy as np

from ggtools.dtypes import BF16, DTYPES, F16, F32
from ggtools.pipeline.execute import Workers, write
from ggtools.pipeline.plan import Entry, lay_out_parts
from ggtools.tensors import InMemory
from tests.benchmark import synthetic
from tests.benchmark.scale import _SIZES, Ratios
from tests.benchmark.synthetic import Repeating, codes, scales

_DENSE = _SIZES | {"model_type": "llama", "num_hidden_layers": 8, "vocab_size": 8192}
_EXPERTS = _DENSE | {
    "model_type": "mixtral",
    "num_local_experts": 16,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
}
_STACKS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _exponents(*shape):
    return Repeating(shape, DTYPES["U8"], np.arange(1 << 16, dtype=np.uint8) % 4 + 118)


def _affine(bits):
    def parts(*shape):
        *outer, inputs = shape
        return {
            "weight": codes("U32", *outer, inputs * bits // 32),
            "scales": scales(F16, *outer, inputs // 64),
            "biases": scales(F16, *outer, inputs // 64),
        }

    return {"quantization": {"bits": bits, "group_size": 64}}, parts


def _gptq(bits):
    return lambda o, i: {
        "qweight": codes("I32", i * bits // 32, o),
        "qzeros": codes("I32", i // 128, o * bits // 32),
        "scales": scales(F16, i // 128, o),
    }


def _stated(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


_NVFP4 = (
    _stated("modelopt", quant_algo="NVFP4"),
    lambda o, i: {
        "weight": codes("U8", o, i // 2),
        "weight_scale": codes("F8_E4M3", o, i // 16),
        "weight_scale_2": InMemory.of([1e-4]),
    },
)
SOURCES = {
    "Llama, BF16": (_DENSE, {}, None),
    "MLX, 4 bits": (_DENSE, *_affine(4)),
    "MLX, 6 bits": (_DENSE, *_affine(6)),
    "MLX, MXFP4": (
        _DENSE,
        {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}},
        lambda o, i: {"weight": codes("U32", o, i // 8), "scales": _exponents(o, i // 32)},
    ),
    "MLX, stacked experts in BF16": (_EXPERTS, {}, None),
    "MLX, stacked experts in 4 bits": (_EXPERTS, *_affine(4)),
    "bitsandbytes, 8 bits": (
        _DENSE,
        _stated("bitsandbytes"),
        lambda o, i: {"weight": codes("I8", o, i), "SCB": scales(F32, o)},
    ),
    "NVFP4": (_DENSE, *_NVFP4),
    "AutoRound, 3 bits": (
        _DENSE,
        _stated("auto-round", packing_format="auto_round", bits=3, group_size=128),
        _gptq(3),
    ),
}


def _stacked(tensors, experts):
    """As mlx-lm saves experts."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, tensor in tensors.items():
        module, found, own = name.partition(".experts.0.")
        if found:
            stack = f"{module}.switch_mlp.{_STACKS[own.removesuffix('.weight')]}.weight"
            result[stack] = Repeating((experts, *tensor.shape), BF16, tensor.pool)
    return result


def save(folder, config, settings, parts):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tensors = _stacked(synthetic.weights(config), config.get("num_local_experts"))
    for name in [name for name in tensors if parts and name.endswith("_proj.weight")]:
        packed = parts(*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + part: each for part, each in packed.items()}
    entries = [Entry(name, tensor, tensor.dtype, verbatim=True) for name, tensor in tensors.items()]
    outputs = lay_out_parts(folder / "model.safetensors", "safetensors", {}, entries, None)
    write(outputs, (), False, Workers())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def sources(bench):
    rows = Ratios(bench, "Ways of saving, to q4_k_m")
    for label, source in SOURCES.items():
        rows.add(label, save(rows.free_folder, *source))
    shutil.rmtree(rows.free_folder.parent)
