"""Large models of random weights, for timing."""

import json
import shutil

import numpy as np

from ggtools.dtypes import BF16, DTYPES, F16, F32
from ggtools.families.common.convert import blueprint_of
from ggtools.families.loading import parse_config
from ggtools.pipeline.execute import Workers, write
from ggtools.pipeline.plan import Entry, lay_out_parts
from ggtools.quant.codec import encode
from ggtools.tensors import InMemory, Placeholder, Tensor

_RANDOM = np.random.default_rng(0)
_NORMAL = _RANDOM.normal(0, 0.02, (1, 1 << 22)).astype(np.float32)


class Repeating(Tensor):
    def __init__(self, shape, dtype, pool):
        super().__init__(shape, dtype)
        self.pool = pool.view(np.uint8).ravel()

    def read(self, start, stop):
        width = self.dtype.nbytes(self.columns)
        first = start * width % (len(self.pool) // 2)
        return np.resize(self.pool[first:][: (stop - start) * width], (stop - start, width))


_WEIGHTS = encode(_NORMAL.view(np.uint8), F32, BF16)
_BYTES = _RANDOM.integers(0, 120, 1 << 23, np.uint8)


def codes(dtype, *shape):
    return Repeating(shape, DTYPES[dtype], _BYTES)


def scales(dtype, *shape):
    return Repeating(shape, dtype, (abs(_NORMAL[:, :4096]) / 8 + 1e-3).astype(f"f{dtype.size}"))


def text_tensor(text):
    return InMemory(np.frombuffer(text.encode(), np.uint8)[None], (len(text),), DTYPES["U8"])


PACKINGS = {
    "FP8, per block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda o, i: {
            "weight": codes("F8_E4M3", o, i),
            "weight_scale_inv": scales(F32, -(-o // 128), -(-i // 128)),
        },
    ),
    "compressed-tensors, 4 bits": (
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"a": {"weights": {"num_bits": 4}}},
        },
        lambda o, i: {
            "weight_packed": codes("I32", o, i // 8),
            "weight_scale": scales(F16, o, i // 128),
            "weight_shape": InMemory(np.int64([[o, i]]).view(np.uint8), (2,), DTYPES["I64"]),
        },
    ),
    "GPTQ": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        lambda o, i: {
            "qweight": codes("I32", i // 8, o),
            "qzeros": codes("I32", i // 128, o // 8),
            "scales": scales(F16, i // 128, o),
        },
    ),
    "AWQ": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        lambda o, i: {
            "qweight": codes("I32", i, o // 8),
            "qzeros": codes("I32", i // 128, o // 8),
            "scales": scales(F16, i // 128, o),
        },
    ),
    "bitsandbytes NF4": (
        {"quant_method": "bitsandbytes"},
        lambda o, i: {
            "weight": codes("U8", o * i // 2, 1),
            "weight.absmax": scales(F32, o * i // 64),
            "weight.quant_map": InMemory.of(np.linspace(-1, 1, 16)),
            "weight.quant_state.bitsandbytes__nf4": text_tensor(
                json.dumps({"shape": [o, i], "blocksize": 64})
            ),
        },
    ),
}


def weights(config, packing=None):
    blueprint = blueprint_of(parse_config(config), not parse_config(config).tied)
    planned = {rule.target: Placeholder(rule.shape, F32) for rule in blueprint.rules}
    tensors = {}
    for name, tensor in (
        item for rule in blueprint.rules for item in rule.scatter(planned).items()
    ):
        if packing == "MXFP4" and name.endswith(("gate_up_proj", "down_proj")):
            shape = tensor.shape[0], tensor.shape[2], tensor.shape[1] // 32
            tensors |= {
                f"{name}_blocks": codes("U8", *shape, 16),
                f"{name}_scales": codes("U8", *shape),
            }
        elif packing in PACKINGS and name.endswith(("_proj.weight", "_mqa.weight")):
            tensors |= {
                name.removesuffix("weight") + part: t
                for part, t in PACKINGS[packing][1](*tensor.shape).items()
            }
        else:
            tensors[name] = Repeating(tensor.shape, BF16, _WEIGHTS)
    return tensors


def save(folder, config, packing=None, shard_size=None, sparse=False, tokenizer_from=None):
    """With `sparse`, all rows but each tensor's first are zero, and take no room on disk.

    A tensor of zeros alone would be refused as a stopped download.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    entries = [
        Entry(name, t, t.dtype, verbatim=True, supplied=sparse)
        for name, t in weights(config, packing).items()
    ]
    outputs = lay_out_parts(
        folder / "model.safetensors", "safetensors", {"format": "pt"}, entries, shard_size
    )
    for output in outputs if sparse else ():
        with open(output.path, "wb") as file:
            file.write(output.header)
            file.truncate(output.size)
            for entry, offset in zip(output.entries, output.offsets, strict=True):
                file.seek(offset)
                file.write(entry.tensor.read(0, 1))
    if not sparse:
        write(outputs, (), False, Workers())
    if packing:
        config = config | {
            "quantization_config": PACKINGS[packing][0]
            if packing in PACKINGS
            else {"quant_method": "mxfp4"}
        }
    (folder / "config.json").write_text(json.dumps(config))
    for path in tokenizer_from.glob("tokenizer*") if tokenizer_from else ():
        shutil.copy(path, folder)
    return folder


def many_experts(layers, experts):
    return {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 256,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 256,
        "num_experts": experts,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "architectures": ["Qwen3MoeForCausalLM"],
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
    }
