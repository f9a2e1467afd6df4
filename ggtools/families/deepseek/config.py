"""After configuration_*.py in transformers' models/{deepseek_v3,glm4_moe_lite,kimi_k25}."""

from typing import Any

from ggtools.source.config import MAX_HEAD_SIZE, Wrapper
from ggtools.source.rope import yarn_magnitude
from ggtools.source.routing import RoutedConfig

LATENT_EPSILON = 1e-6
"""Of the norms within attention, whatever rms_norm_eps is."""


class DeepseekV3Config(RoutedConfig):
    model_type = "deepseek_v3"
    class_name = "DeepseekV3ForCausalLM"
    defaults = RoutedConfig.defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_interleave": True,
    }

    def _size(self, key: str) -> int:
        if self.count(key) > MAX_HEAD_SIZE:
            raise self.error(key, f"but the limit is {MAX_HEAD_SIZE}")
        return self.count(key)

    def head_size(self, layer: int = 0) -> int:
        """Only the part that RoPE turns, as in transformers."""
        return self._size("qk_rope_head_dim")

    def num_kv_heads(self, layer: int = 0) -> int:
        return self.num_heads

    @property
    def plain_size(self) -> int:
        """The rest of a query's or a key's head."""
        return self._size("qk_nope_head_dim")

    @property
    def value_size(self) -> int:
        return self._size("v_head_dim")

    @property
    def latent_size(self) -> int:
        return self._size("kv_lora_rank")

    @property
    def query_rank(self) -> int:
        """0 if the queries come from one projection."""
        return self.count("q_lora_rank", 0, least=0)

    @property
    def score_magnitude(self) -> float:
        """Scores are multiplied by its square (yarn_apply_mscale in modeling_rope_utils.py)."""
        rope = self.rope()
        return yarn_magnitude(rope.factor, rope.stated.real("mscale_all_dim", 0, positive=False))


class KimiK2Config(DeepseekV3Config):
    """Its own code is DeepSeek-V3's."""

    model_type = "kimi_k2"

    @classmethod
    def as_saved(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"model_type": DeepseekV3Config.model_type}


class KimiK25Wrapper(Wrapper):
    model_type = "kimi_k25"
    text_type = "deepseek_v3"
    tied = True


class Glm4MoeLiteConfig(DeepseekV3Config):
    model_type = "glm4_moe_lite"
    class_name = "Glm4MoeLiteForCausalLM"
    defaults = DeepseekV3Config.defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
    }

    def has_experts(self, layer: int) -> bool:
        if not self.has("mlp_layer_types"):
            return layer > 0
        return bool(self.items("mlp_layer_types", str, self.num_layers)[layer].lower() == "sparse")

    @property
    def leading_dense_layers(self) -> int:
        return next(filter(self.has_experts, range(self.num_layers)), self.num_layers)
