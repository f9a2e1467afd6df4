"""After transformers' models/gpt2/configuration_gpt2.py."""

from ggtools.source.config import Config
from ggtools.source.tokenizer_classes import TokenizerClasses


class Gpt2Config(Config):
    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    tokenizer_classes = TokenizerClasses(default="GPT2Tokenizer")
    defaults = Config.defaults | {
        "vocab_size": 50257,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 1024,
        "hidden_act": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
    }
    spellings = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "intermediate_size": "n_inner",
        "hidden_act": "activation_function",
    }
    epsilon_key = "layer_norm_epsilon"
    root = "transformer."
    embedding_name = "transformer.wte.weight"
    norm_names = ("ln_1.weight", "ln_2.weight", "ln_f.weight")

    @property
    def intermediate_size(self) -> int:
        return self.count("intermediate_size", 4 * self.hidden_size)

    def head_size(self, layer: int = 0) -> int:
        return self.hidden_size // self.num_heads

    def num_kv_heads(self, layer: int = 0) -> int:
        return self.num_heads

    def uses_rope(self, layer: int) -> bool:
        return False

    def is_stored_transposed(self, name: str) -> bool:
        return name.startswith("transformer.h.")
