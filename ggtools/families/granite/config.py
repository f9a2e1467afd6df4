"""After configuration_*.py in transformers' models/granite*."""

from ggtools.source.config import FULL, LINEAR, Config
from ggtools.source.mamba import MambaSettings, read_mamba
from ggtools.source.mlx_layout import MlxLayout

_RELEASED_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
"""For tensors of block_sparse_moe (conversion_mapping.py). Adapters know them by the new names."""


class GraniteConfig(Config):
    model_type = "granite"
    class_name = "GraniteForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
    }


class GraniteMoeConfig(GraniteConfig):
    model_type = "granitemoe"
    class_name = "GraniteMoeForCausalLM"
    defaults = GraniteConfig.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}

    @property
    def has_experts(self) -> bool:
        return True

    @property
    def shared_size(self) -> int:
        """Of the feed-forward layer that every token goes through, if there is one."""
        return 0

    def plain_name(self, bare: str) -> str | None:
        for new, released in _RELEASED_NAMES.items():
            bare = bare.replace(f"_moe.{released}", f"_moe.{new}")
        return super().plain_name(bare)

    def saved_name(self, name: str) -> str:
        for new, released in _RELEASED_NAMES.items():
            name = name.replace(f"_moe.{new}", f"_moe.{released}")
        return name


class GraniteMoeSharedConfig(GraniteMoeConfig):
    model_type = "granitemoeshared"
    class_name = "GraniteMoeSharedForCausalLM"
    defaults = GraniteMoeConfig.defaults | {"shared_intermediate_size": 0}

    @property
    def shared_size(self) -> int:
        return self.count("shared_intermediate_size", least=0)


class GraniteMoeHybridConfig(GraniteMoeConfig):
    model_type = "granitemoehybrid"
    class_name = "GraniteMoeHybridForCausalLM"
    defaults = GraniteMoeConfig.defaults | {
        "shared_intermediate_size": 1024,
        "mamba_expand": 2,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
    }
    older_spellings = {"layer_types": "layers_block_type"}
    layer_kinds = (FULL, LINEAR)

    def default_layer_types(self) -> list[str]:
        return [LINEAR] * self.num_layers

    def uses_rope(self, layer: int) -> bool:
        return self.word("position_embedding_type", "") == "rope"

    @property
    def has_experts(self) -> bool:
        return self.count("num_local_experts", least=0) > 0

    @property
    def shared_size(self) -> int:
        return self.count("shared_intermediate_size")

    @property
    def mamba(self) -> MambaSettings:
        return read_mamba(self, self.count("mamba_expand") * self.hidden_size)

    @property
    def mlx_layout(self) -> MlxLayout:
        return MlxLayout(
            names={"mlp.down_proj": "shared_mlp.output_linear"},
            halves={"shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj")},
        )
