"""After transformers' models/gpt_neox/configuration_gpt_neox.py."""

from ggtools.source.config import Config
from ggtools.source.mlx_layout import MlxLayout
from ggtools.source.tokenizer_classes import TokenizerClasses


class GptNeoXConfig(Config):
    model_type = "gpt_neox"
    class_name = "GPTNeoXForCausalLM"
    tokenizer_classes = TokenizerClasses(default="GPTNeoXTokenizer")
    defaults = Config.defaults | {
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25,
        "attention_bias": True,
        "use_parallel_residual": True,
    }
    spellings = {
        "rms_norm_eps": "layer_norm_eps",
        "rope_theta": "rotary_emb_base",
        "partial_rotary_factor": "rotary_pct",
    }
    root = "gpt_neox."
    embedding_name = "gpt_neox.embed_in.weight"

    def head_size(self, layer: int = 0) -> int:
        return self.hidden_size // self.num_heads

    def num_kv_heads(self, layer: int = 0) -> int:
        return self.num_heads

    def plain_name(self, bare: str) -> str | None:
        return super().plain_name(bare.removeprefix(self.root).replace("embed_out.", "lm_head."))

    def saved_name(self, name: str) -> str:
        return name.replace("lm_head.", "embed_out.")

    def has_bias(self, name: str) -> bool:
        return ".attention." not in name or self.flag("attention_bias")

    @property
    def mlx_layout(self) -> MlxLayout:
        return MlxLayout(names={"h": "layers"})
