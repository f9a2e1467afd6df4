"""After configuration_*.py in transformers' models/olmo*."""

from ggtools.source.config import Config


class Olmo2Config(Config):
    model_type = "olmo2"
    class_name = "Olmo2ForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 50304,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
    }
