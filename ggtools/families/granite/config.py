"""After transformers' models/granite/configuration_granite.py."""

from ggtools.source.config import Config


class GraniteConfig(Config):
    model_type = "granite"
    class_name = "GraniteForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
    }
