"""After configuration_*.py in transformers' models/qwen*."""

from ggtools.source.config import FULL, SLIDING, Config, Wrapper, periodic_layer_types
from ggtools.source.tokenizer_classes import TokenizerClasses

LINEAR = "linear_attention"

_TOKENIZERS = ("Qwen2Tokenizer", "Qwen3_5Tokenizer")
_QWEN2_TOKENIZER = TokenizerClasses(default="Qwen2Tokenizer", heeded=_TOKENIZERS)
_QWEN35_TOKENIZER = TokenizerClasses(default="Qwen3_5Tokenizer", heeded=_TOKENIZERS)
# The released models name Qwen2's class, and hold its pattern, by mistake.
_RELEASED_QWEN35_TOKENIZER = _QWEN35_TOKENIZER._replace(actual="Qwen3_5Tokenizer")


class Qwen2Config(Config):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER._replace(imposed="Qwen2Tokenizer")
    defaults = Config.defaults | {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    layer_kinds = (FULL, SLIDING)

    def default_layer_types(self) -> list[str]:
        first = self.count("max_window_layers", least=0)
        return [SLIDING if i >= first else FULL for i in range(self.num_layers)]

    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))


class Qwen3Config(Qwen2Config):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER
    defaults = Qwen2Config.defaults | {"head_dim": 128}

    def has_bias(self, name: str) -> bool:
        return ".self_attn." in name and self.flag("attention_bias")


class Qwen3MoeConfig(Config):
    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER
    defaults = Config.defaults | {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    spellings = {"num_local_experts": "num_experts"}

    def default_layer_types(self) -> list[str]:
        return [SLIDING] * self.num_layers


class Qwen35Config(Config):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    tokenizer_classes = _QWEN35_TOKENIZER
    defaults = Config.defaults | {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    layer_kinds = (FULL, LINEAR)
    norm_offset = 1.0
    keeps_draft_layer = True

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, self.count("full_attention_interval"), LINEAR)


class Qwen35MoeConfig(Qwen35Config):
    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    tokenizer_classes = _RELEASED_QWEN35_TOKENIZER
    defaults = Qwen35Config.defaults | {
        "hidden_size": 2048,
        "intermediate_size": None,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    spellings = {"num_local_experts": "num_experts"}


class Qwen35Wrapper(Wrapper):
    model_type = "qwen3_5"
    text_type = "qwen3_5_text"
    tied = False
    tokenizer_classes = _RELEASED_QWEN35_TOKENIZER


class Qwen35MoeWrapper(Wrapper):
    model_type = "qwen3_5_moe"
    text_type = "qwen3_5_moe_text"
    tied = False
    tokenizer_classes = _RELEASED_QWEN35_TOKENIZER
