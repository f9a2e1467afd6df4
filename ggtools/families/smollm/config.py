"""After configuration_*.py in transformers' models/{smollm3,smolvlm,idefics3}."""

from ggtools.source.config import FULL, SLIDING, Config, Wrapper


class SmolLM3Config(Config):
    model_type = "smollm3"
    class_name = "SmolLM3ForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
    }
    layer_kinds = (FULL, SLIDING)

    def uses_rope(self, layer: int) -> bool:
        if not self.has("no_rope_layers"):
            return (layer + 1) % self.count("no_rope_layer_interval") != 0
        listed = self.items("no_rope_layers", int)  # Despite the name, 1 stands for RoPE.
        if len(listed) < self.num_layers:
            raise self.error("no_rope_layers", f"but must have {self.num_layers} items")
        return bool(listed[layer])

    def default_layer_types(self) -> list[str]:
        return [FULL if self.uses_rope(i) else SLIDING for i in range(self.num_layers)]


class SmolVLMWrapper(Wrapper):
    model_type = "smolvlm"
    text_type = "llama"
    tied = False


class Idefics3Wrapper(SmolVLMWrapper):
    model_type = "idefics3"
