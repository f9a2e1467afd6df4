"""After transformers' models/exaone4/configuration_exaone4.py."""

from ggtools.source.config import FULL, SLIDING, Config, periodic_layer_types


class Exaone4Config(Config):
    model_type = "exaone4"
    class_name = "Exaone4ForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
    }
    layer_kinds = (FULL, SLIDING)

    def default_layer_types(self) -> list[str]:
        """The pattern is a period, or letters such as LLLG."""
        pattern = self.values.get("sliding_window_pattern")
        period = (
            len(pattern) if isinstance(pattern, str) else self.count("sliding_window_pattern", 4, 0)
        )
        return periodic_layer_types(self.num_layers, period)

    def uses_rope(self, layer: int) -> bool:
        return not self.has("sliding_window") or self.layer_types[layer] == SLIDING
