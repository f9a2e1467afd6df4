"""After transformers' models/phi3/configuration_phi3.py."""

from ggtools.source.config import SLIDING, Config


class Phi3Config(Config):
    model_type = "phi3"
    class_name = "Phi3ForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096,
    }
    rope_aliases = {"su": "longrope", "yarn": "longrope"}

    def default_layer_types(self) -> list[str]:
        return [SLIDING] * self.num_layers
