"""After transformers' models/llama/configuration_llama.py."""

from ggtools.source.config import Config
from ggtools.source.tokenizer_classes import TokenizerClasses


class LlamaConfig(Config):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    tokenizer_classes = TokenizerClasses(
        heeded=("LlamaTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
    )
    defaults = Config.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }
