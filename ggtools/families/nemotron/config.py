"""After transformers' models/nemotron_h/configuration_nemotron_h.py."""

from collections.abc import Mapping
from typing import Any

from ggtools.source.config import FULL, LINEAR, activation_name
from ggtools.source.mamba import MambaSettings, read_mamba
from ggtools.source.routing import RoutedConfig
from ggtools.source.settings import Settings

DENSE = "mlp"
EXPERTS = "moe"
_LETTERS = {"M": LINEAR, "*": FULL, "-": DENSE, "E": EXPERTS}


class NemotronHConfig(RoutedConfig):
    model_type = "nemotron_h"
    class_name = "NemotronHForCausalLM"
    defaults = RoutedConfig.defaults | {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "mamba_hidden_act": "silu",
        "mamba_n_heads": 128,
        "mamba_d_head": 64,
        "mamba_n_groups": 8,
        "mamba_d_state": 128,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "num_nextn_predict_layers": 0,
    }
    spellings = RoutedConfig.spellings | {
        "hidden_act": "mlp_hidden_act",
        "rms_norm_eps": "layer_norm_epsilon",
        "layer_types": "layers_block_type",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_proj_bias": "use_bias",
    }
    older_spellings = {
        "mamba_n_groups": "mamba_n_groups",
        "mamba_d_conv": "mamba_d_conv",
        "mamba_conv_bias": "mamba_conv_bias",
        "time_step_limit": "mamba_dt_limit",
    }
    layer_kinds = tuple(_LETTERS.values())
    root = "backbone."
    embedding_name = "backbone.embeddings.weight"
    norm_names = ("norm.weight", "norm_f.weight")

    def _respelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The list of layers decides how many there are."""
        stated = super()._respelled(values)
        settings = Settings(stated, self.outer.origin)
        if not settings.has("layer_types"):
            pattern = settings.word("hybrid_override_pattern", "ME*-").upper()
            if not pattern or set(pattern) - set(_LETTERS):
                letters = ", ".join(_LETTERS)
                raise settings.error("hybrid_override_pattern", f"but must be made of {letters}")
            stated["layer_types"] = [_LETTERS[letter] for letter in pattern]
        return stated | {"num_hidden_layers": len(settings.items("layer_types", str))}

    def uses_rope(self, layer: int) -> bool:
        return False

    def has_bias(self, name: str) -> bool:
        return name.endswith(("up_proj.bias", "down_proj.bias")) and self.flag("mlp_bias")

    @property
    def mamba(self) -> MambaSettings:
        if activation_name(self.word("mamba_hidden_act")) != "silu":
            raise self.error("mamba_hidden_act", "but llama.cpp always uses silu")
        return read_mamba(self, self.count("mamba_n_heads") * self.count("mamba_d_head"))

    @property
    def shared_expert_size(self) -> int:
        return self.count("moe_shared_expert_intermediate_size")

    @property
    def latent_size(self) -> int:
        """The width at which the experts work, or 0 for the model's."""
        return self.count("moe_latent_size", 0, least=0)
