"""After configuration_*.py in transformers' models/{mistral*,ministral*,mixtral}."""

from ggtools.source.config import FULL, SLIDING, Config, Wrapper
from ggtools.source.tokenizer_classes import TokenizerClasses


class _Windowed(Config):
    """The window, if there is one, holds in every layer."""

    def default_layer_types(self) -> list[str]:
        return [SLIDING] * self.num_layers


class MistralConfig(_Windowed):
    model_type = "mistral"
    class_name = "MistralForCausalLM"
    tokenizer_classes = TokenizerClasses(fix_mistral_regex=True)
    defaults = Config.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }


class MinistralConfig(MistralConfig):
    model_type = "ministral"
    class_name = "MinistralForCausalLM"
    layer_kinds = (FULL, SLIDING)


class MixtralConfig(_Windowed):
    model_type = "mixtral"
    class_name = "MixtralForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    renamed_modules = {"mlp": "block_sparse_moe"}  # conversion_mapping.py


class Ministral3Config(_Windowed):
    model_type = "ministral3"
    class_name = "Ministral3ForCausalLM"
    tokenizer_classes = TokenizerClasses(fix_mistral_regex=True)
    defaults = Config.defaults | {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1,
        },
    }


class Mistral3Wrapper(Wrapper):
    model_type = "mistral3"
    text_type = "mistral"
    tied = True
    tokenizer_classes = TokenizerClasses(fix_mistral_regex=True)


class PixtralWrapper(Wrapper):
    """The first Pixtral was released under LLaVA's type."""

    model_type = "llava"
    text_type = "llama"
    tied = False
