"""After transformers' models/gpt_oss/configuration_gpt_oss.py."""

from ggtools.source.config import FULL, SLIDING, Config, periodic_layer_types


class GptOssConfig(Config):
    model_type = "gpt_oss"
    class_name = "GptOssForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    layer_kinds = (FULL, SLIDING)

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, 2)
