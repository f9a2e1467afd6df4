"""After configuration_*.py in transformers' models/gemma*."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.source.config import FULL, SLIDING, Config, Wrapper, periodic_layer_types
from ggtools.source.settings import Settings

_SHARED_DEFAULTS = Config.defaults | {
    "head_dim": 256,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
}


class GemmaConfig(Config):
    model_type = "gemma"
    class_name = "GemmaForCausalLM"
    defaults = _SHARED_DEFAULTS | {
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_position_embeddings": 8192,
    }
    norm_offset = 1.0

    @property
    def activation(self) -> str:
        """The released configs say "gelu" and mean its tanh form; transformers corrects them."""
        name = super().activation
        return "gelu_tanh" if name == "gelu" else name


class Gemma2Config(Config):
    model_type = "gemma2"
    class_name = "Gemma2ForCausalLM"
    defaults = _SHARED_DEFAULTS | {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    spellings = {"hidden_act": "hidden_activation"}
    layer_kinds = (FULL, SLIDING)
    norm_offset = 1.0

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, 2)


class Gemma3Config(Gemma2Config):
    model_type = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    defaults = Gemma2Config.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
    }
    scales_sliding_rope = False

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, self.count("sliding_window_pattern"))

    def rope_theta(self, layer_type: str) -> float:
        if layer_type == SLIDING:
            return self.real("rope_local_base_freq", 1e4)
        return super().rope_theta(layer_type)

    def check_embedding_adapter(self, adapter: Settings) -> None:
        """PEFT began to apply the embedding's scale, and to record its version, in 0.18."""
        if not adapter.has("peft_version"):
            raise GGToolsError(
                "the adapter changes Gemma 3's embedding and comes from PEFT before 0.18, which "
                "scaled that change differently from later versions. To merge it as they do, add "
                f'"peft_version": "0.18.0" to {adapter.origin}'
            )


class Gemma4Config(Config):
    model_type = "gemma4_text"
    class_name = "Gemma4ForCausalLM"
    defaults = _SHARED_DEFAULTS | {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    spellings = {
        "hidden_act": "hidden_activation",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "top_k_experts",
    }
    layer_kinds = (FULL, SLIDING)

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, 6)

    @cached_property
    def layer_types(self) -> list[str]:
        """The last is full, whatever is listed."""
        return [*super().layer_types[:-1], FULL]

    def layer_overrides(self, layer: int) -> Mapping[str, Any]:
        if self.has("per_layer_config") or self.layer_types[layer] != FULL:
            return super().layer_overrides(layer)
        overrides = {"head_dim": self.count("global_head_dim")}
        if self.flag("attention_k_eq_v") and self.has("num_global_key_value_heads"):
            overrides["num_key_value_heads"] = self.count("num_global_key_value_heads")
        return overrides


class Gemma4UnifiedConfig(Gemma4Config):
    """The 12B model's text, which has neither inputs for each layer nor experts."""

    model_type = "gemma4_unified_text"
    class_name = "Gemma4UnifiedForCausalLM"
    defaults = Gemma4Config.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


class Gemma3Wrapper(Wrapper):
    model_type = "gemma3"
    text_type = "gemma3_text"
    tied = True
    needs_text_config = False


class Gemma4Wrapper(Wrapper):
    model_type = "gemma4"
    text_type = "gemma4_text"
    tied = True


class Gemma4UnifiedWrapper(Gemma4Wrapper):
    model_type = "gemma4_unified"
    text_type = "gemma4_unified_text"
