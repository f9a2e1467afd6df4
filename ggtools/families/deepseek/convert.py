"""The DeepSeek-V3 families to GGUF and back."""

import math
from typing import Any

import numpy as np

from ggtools.families.common.layer import (
    Layer,
)
from ggtools.families.common.routing_rules import (
    RoutedConverter,
    restore_routing,
)
from ggtools.families.common.rules import SAME, TRANSPOSE, Axis, Share, Transform, reorder
from ggtools.families.deepseek.config import LATENT_EPSILON, DeepseekV3Config
from ggtools.formats.header import Header
from ggtools.source.rope import yarn_magnitude

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_ATTENTION_FACTOR = "rope.scaling.attn_factor"


def _by_head(heads: int, height: int, width: int) -> Transform:
    return Transform(
        Axis.NONE,
        lambda tensor: tensor.window(0, (heads, height, width)),
        lambda tensor: tensor.window(0, (heads * height, width)),
    )


class DeepseekV3(RoutedConverter):
    model_type = "deepseek_v3"
    architecture = "deepseek2"
    config: DeepseekV3Config

    def check(self) -> None:
        super().check()
        config = self.config
        self.forbid("attention_bias")
        layers = config.num_layers
        is_lite = layers in (26, 27) or (layers, config.vocab_size) == (48, 128256)
        if is_lite and config.query_rank:
            raise self.refusal("q_lora_rank", f"never reads it for {layers} layers")
        if not all(map(config.has_experts, range(config.leading_dense_layers, layers))):
            raise self.refusal("mlp_layer_types", "has dense layers only at the start")
        if config.rope().kind == "linear":
            raise config.rope().stated.error("factor", "which llama.cpp takes for YaRN's here")

    def _add_yarn_magnitudes(self) -> None:
        """llama.cpp's factor on scores is that on RoPE, times 1 + multiplier * log(factor)."""
        rope = self.config.rope()
        self.keys.pop(f"{self.architecture}.{_ATTENTION_FACTOR}", None)
        applied = yarn_magnitude(rope.factor)
        ratio = self.config.score_magnitude / rope.magnitude
        if rope.factor > 1 and not math.isclose(ratio, 1):
            self.set_key(_LOG_MULTIPLIER, (ratio - 1) / math.log(rope.factor))
            applied = 1.0
        elif not math.isclose(ratio, 1):
            raise rope.stated.error(
                "attention_factor", "but llama.cpp would scale scores by it too"
            )
        if not math.isclose(rope.magnitude, applied):
            self.set_key(_ATTENTION_FACTOR, rope.magnitude / applied)

    def add_attention_keys(self) -> None:
        super().add_attention_keys()
        config = self.config
        self.set_key("attention.head_count_kv", 1)
        self.set_key("attention.key_length", config.latent_size + config.head_size())
        self.set_key("attention.value_length", config.latent_size)
        self.set_key("attention.key_length_mla", config.plain_size + config.head_size())
        self.set_key("attention.value_length_mla", config.value_size)
        self.set_key("attention.kv_lora_rank", config.latent_size)
        self.set_key("attention.q_lora_rank", config.query_rank)
        self.inexpressible.add("rope_interleave")
        if config.rope().kind == "yarn":
            self._add_yarn_magnitudes()
        if config.epsilon != LATENT_EPSILON:
            self.notes.append(
                "llama.cpp uses rms_norm_eps within attention too, where transformers has "
                f"{LATENT_EPSILON:g}, so logits differ slightly from the source's"
            )

    def _paired(self, plain: int) -> Transform:
        """Makes neighbours of RoPE's pairs, in the rows that follow `plain` others."""
        if self.config.flag("rope_interleave"):
            return SAME
        rotated = np.arange(self.config.head_size()).reshape(2, -1).T.ravel()
        return reorder([*range(plain), *(plain + rotated)])

    def _add_queries(self, layer: Layer) -> None:
        config = self.config
        height = config.num_heads * (config.plain_size + config.head_size())
        paired = self._paired(config.plain_size)
        if rank := config.query_rank:
            layer.linear("self_attn.q_a_proj", "attn_q_a", (rank, config.hidden_size))
            layer.norms({"self_attn.q_a_layernorm": "attn_q_a_norm"}, size=rank)
            layer.linear("self_attn.q_b_proj", "attn_q_b", (height, rank), paired)
        else:
            layer.linear("self_attn.q_proj", "attn_q", (height, config.hidden_size), paired)

    def add_mixer(self, layer: Layer) -> None:
        config = self.config
        heads = config.num_heads
        latent = config.latent_size
        plain = config.plain_size
        period = plain + config.value_size
        self._add_queries(layer)
        shape = latent + config.head_size(), config.hidden_size
        layer.linear("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", shape, self._paired(latent))
        layer.norms({"self_attn.kv_a_layernorm": "attn_kv_a_norm"}, size=latent)
        shares = (
            Share("attn_k_b.weight", range(plain), _by_head(heads, plain, latent).then(TRANSPOSE)),
            Share("attn_v_b.weight", range(plain, period), _by_head(heads, period - plain, latent)),
        )
        layer.split("self_attn.kv_b_proj.weight", (heads * period, latent), shares)
        shape = config.hidden_size, heads * config.value_size
        layer.linear("self_attn.o_proj", "attn_output", shape)

    @classmethod
    def restore_rope(cls, header: Header) -> dict[str, Any]:
        values = super().restore_rope(header)
        scaling = values["rope_scaling"]
        if not scaling or scaling["factor"] <= 1:
            return values
        log_factor = math.log(scaling["factor"])
        multiplier = header.real(_LOG_MULTIPLIER, 0)
        magnitude = header.real(_ATTENTION_FACTOR, 1)
        magnitude *= 1 if multiplier else yarn_magnitude(scaling["factor"])
        mscale = round((magnitude * (1 + multiplier * log_factor) - 1) / (0.1 * log_factor), 6)
        scaling |= {"mscale": mscale, "mscale_all_dim": mscale, "attention_factor": magnitude}
        return values

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header) | restore_routing(header)
        values.pop("partial_rotary_factor", None)
        rotated = header.count("rope.dimension_count")
        return values | {
            "num_key_value_heads": values["num_attention_heads"],
            "head_dim": rotated,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": header.count("attention.key_length_mla") - rotated,
            "v_head_dim": header.count("attention.value_length_mla"),
            "kv_lora_rank": header.count("attention.kv_lora_rank"),
            "q_lora_rank": header.count("attention.q_lora_rank", 0) or None,
        }


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        dense = values["first_k_dense_replace"]
        kinds = ["dense" if layer < dense else "sparse" for layer in range(header.layers)]
        return values | {"mlp_layer_types": kinds}
