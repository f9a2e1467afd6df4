"""After configuration_*.py in transformers' models/olmo*."""

from ggtools.source.config import FULL, SLIDING, Config, periodic_layer_types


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


class Olmo3Config(Olmo2Config):
    model_type = "olmo3"
    class_name = "Olmo3ForCausalLM"
    defaults = Olmo2Config.defaults | {"rope_theta": 5e5, "sliding_window": 4096}
    layer_kinds = (FULL, SLIDING)
    scales_sliding_rope = False

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, 4)
