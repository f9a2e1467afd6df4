"""After transformers' models/minimax_m2/configuration_minimax_m2.py."""

from collections.abc import Mapping
from typing import Any

from ggtools.source.config import Config
from ggtools.source.settings import Settings


class MiniMaxM2Config(Config):
    model_type = "minimax_m2"
    class_name = "MiniMaxM2ForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    older_spellings = {"num_local_experts": "num_experts"}
    renamed_modules = {"mlp": "block_sparse_moe"}  # conversion_mapping.py

    def _respelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        stated = super()._respelled(values)
        settings = Settings(self.defaults | stated, self.outer.origin)
        if settings.has("rotary_dim") and not settings.has("partial_rotary_factor"):
            stated["partial_rotary_factor"] = settings.count("rotary_dim") / settings.count(
                "head_dim"
            )
        return stated
