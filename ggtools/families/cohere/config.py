"""After transformers' models/cohere2/configuration_cohere2.py."""

from ggtools.source.config import FULL, SLIDING, Config, periodic_layer_types
from ggtools.source.tokenizer_classes import TokenizerClasses


class Cohere2Config(Config):
    model_type = "cohere2"
    class_name = "Cohere2ForCausalLM"
    tokenizer_classes = TokenizerClasses(default="CohereTokenizer")
    defaults = Config.defaults | {
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "logit_scale": 0.0625,
        "sliding_window": 4096,
    }
    spellings = {"rms_norm_eps": "layer_norm_eps"}
    layer_kinds = (FULL, SLIDING)

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, self.count("sliding_window_pattern", 4))

    def uses_rope(self, layer: int) -> bool:
        return self.layer_types[layer] == SLIDING
