"""After configuration_*.py in transformers' models/{glm4,glm4_moe}."""

from ggtools.source.config import Config
from ggtools.source.routing import RoutedConfig

_SHARED = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
}


class _GlmConfig(Config):
    def has_bias(self, name: str) -> bool:
        is_input = name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))
        return is_input and self.flag("attention_bias")


class Glm4Config(_GlmConfig):
    model_type = "glm4"
    class_name = "Glm4ForCausalLM"
    defaults = Config.defaults | {
        **_SHARED,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
    }


class Glm4MoeConfig(_GlmConfig, RoutedConfig):
    model_type = "glm4_moe"
    class_name = "Glm4MoeForCausalLM"
    defaults = RoutedConfig.defaults | {
        **_SHARED,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 1,
        "use_qk_norm": False,
    }
