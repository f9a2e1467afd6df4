"""After configuration_*.py in transformers' models/lfm*."""

from typing import ClassVar

from ggtools.source.config import FULL, SLIDING, Config, Wrapper
from ggtools.source.mlx_layout import MlxLayout
from ggtools.source.settings import Settings

CONVOLUTION = "conv"
_DEFAULTS = Config.defaults | {
    "vocab_size": 65536,
    "hidden_size": 2048,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}


class LfmConfig(Config):
    spellings = {"rms_norm_eps": "norm_eps"}
    layer_kinds: ClassVar[tuple[str, ...]] = (FULL, CONVOLUTION)

    @property
    def activation(self) -> str:
        return "silu"

    @property
    def taps(self) -> int:
        return self.count("conv_L_cache", least=2)


class Lfm2Config(LfmConfig):
    model_type = "lfm2"
    class_name = "Lfm2ForCausalLM"
    defaults = _DEFAULTS | {
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    older_spellings = {"tie_word_embeddings": "tie_embedding", "intermediate_size": "block_ff_dim"}

    def default_layer_types(self) -> list[str]:
        if not self.has("full_attn_idxs"):
            return super().default_layer_types()
        attending = self.items("full_attn_idxs", int)
        return [FULL if i in attending else CONVOLUTION for i in range(self.num_layers)]

    @property
    def intermediate_size(self) -> int:
        """As Lfm2MLP works it out."""
        size = self.count("intermediate_size")
        if not self.flag("block_auto_adjust_ff_dim"):
            return size
        size = 2 * size // 3
        if not self.has("block_ffn_dim_multiplier"):
            return size
        unit = self.count("block_multiple_of")
        return -(-int(self.real("block_ffn_dim_multiplier") * size) // unit) * unit


class Lfm2MoeConfig(LfmConfig):
    model_type = "lfm2_moe"
    class_name = "Lfm2MoeForCausalLM"
    defaults = _DEFAULTS | {
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    }
    spellings = LfmConfig.spellings | {"num_local_experts": "num_experts"}
    older_spellings = {"tie_word_embeddings": "tie_embedding"}

    @property
    def leading_dense_layers(self) -> int:
        return min(self.count("num_dense_layers", least=0), self.num_layers)

    @property
    def mlx_layout(self) -> MlxLayout:
        dense = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
        return MlxLayout(names={f"feed_forward.{a}": f"feed_forward.{b}" for a, b in dense.items()})


class Lfm3Config(LfmConfig):
    model_type = "lfm3"
    class_name = "Lfm3ForCausalLM"
    defaults = _DEFAULTS | {
        "vocab_size": 128000,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    }
    layer_kinds = (FULL, SLIDING, CONVOLUTION)
    renamed_modules = {"g_proj": "gate_proj"}  # conversion_mapping.py

    def default_layer_types(self) -> list[str]:
        cycle = SLIDING, CONVOLUTION, FULL, CONVOLUTION
        return [cycle[i % 4] if i else CONVOLUTION for i in range(self.num_layers)]

    @property
    def misnames_rope(self) -> bool:
        """Released models call proportional RoPE "default".

        Their own code and llama.cpp's converter (LFM3Model) then leave the slow pairs unturned.
        transformers' class ignores the share under that name.
        """
        section = super()._rope_section(FULL)
        is_partial = section.real("partial_rotary_factor", 1.0) < 1
        return is_partial and section.word("rope_type", "default") == "default"

    def _rope_section(self, layer_type: str) -> Settings:
        section = super()._rope_section(layer_type)
        if layer_type == FULL and self.misnames_rope:
            return Settings({**section.values, "rope_type": "proportional"}, section.origin)
        return section


class Lfm2VLWrapper(Wrapper):
    model_type = "lfm2_vl"
    text_type = "lfm2"
    tied = True


class Lfm3VLWrapper(Wrapper):
    model_type = "lfm3_vl"
    text_type = "lfm3"
    tied = True
