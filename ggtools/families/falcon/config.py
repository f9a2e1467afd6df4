"""After transformers' models/falcon_h1/configuration_falcon_h1.py."""

import numpy as np

from ggtools.source.config import Config
from ggtools.source.mamba import MambaSettings, read_mamba
from ggtools.source.mlx_layout import MlxLayout
from ggtools.source.settings import Settings

MULTIPLIERS = (
    "embedding_multiplier",
    "lm_head_multiplier",
    "key_multiplier",
    "attention_in_multiplier",
    "attention_out_multiplier",
    "ssm_in_multiplier",
    "ssm_out_multiplier",
)


class FalconH1Config(Config):
    model_type = "falcon_h1"
    class_name = "FalconH1ForCausalLM"
    defaults = Config.defaults | {
        "vocab_size": 128000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "mamba_d_ssm": 1024,
        "mamba_expand": 2,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "mamba_rms_norm": False,
        "mamba_norm_before_gate": True,
        **dict.fromkeys(MULTIPLIERS, 1.0),
    }

    @property
    def mamba(self) -> MambaSettings:
        has_norm = self.flag("mamba_rms_norm")
        if has_norm and self.flag("mamba_norm_before_gate"):
            raise self.error("mamba_norm_before_gate", "but llama.cpp's norm comes after the gate")
        inner_size = self.count("mamba_d_ssm", int(self.real("mamba_expand") * self.hidden_size))
        return read_mamba(self, inner_size)._replace(has_norm=has_norm)

    def multiplier_list(self, key: str, length: int) -> list[float]:
        listed = self.items(key, (int, float), length) if self.has(key) else [1] * length
        return [Settings({key: item}, self.origin).real(key) for item in listed]

    @property
    def projection_multipliers(self) -> np.ndarray:
        """One for each output of Mamba's in_proj (compute_mup_vector in modeling_falcon_h1.py)."""
        mamba = self.mamba
        shared = mamba.groups * mamba.state_size
        heights = mamba.inner_size, mamba.inner_size, shared, shared, mamba.heads
        return np.repeat(self.multiplier_list("ssm_multipliers", len(heights)), heights)

    @property
    def mlx_layout(self) -> MlxLayout:
        """mlx-lm leaves key_multiplier out, and attention_in_multiplier out of the values."""
        for key in (*MULTIPLIERS, "mlp_multipliers", "ssm_multipliers"):
            if self.stated.get(key) is None:
                raise self.error(key, "but must be stated, since mlx-lm has another default")
        gate, down = self.multiplier_list("mlp_multipliers", 2)
        multipliers: dict[str, float | np.ndarray] = {
            "embed_tokens": self.real("embedding_multiplier"),
            "lm_head": self.real("lm_head_multiplier"),
            "q_proj": self.real("attention_in_multiplier"),
            "k_proj": self.real("attention_in_multiplier"),
            "o_proj": self.real("attention_out_multiplier"),
            "in_proj": self.real("ssm_in_multiplier") * self.projection_multipliers,
            "out_proj": self.real("ssm_out_multiplier"),
            "gate_proj": gate,
            "down_proj": down,
        }
        keys = "key_multiplier", "attention_in_multiplier"
        unheeded = tuple(key for key in keys if self.real(key) != 1)
        return MlxLayout(multipliers=multipliers, unheeded=unheeded)
