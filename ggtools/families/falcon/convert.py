"""Falcon-H1 to GGUF and back. llama.cpp has a key for none of its multipliers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.families.common.mamba_rules import add_mamba, add_mamba_keys, restore_mamba
from ggtools.families.falcon.config import MULTIPLIERS, FalconH1Config
from ggtools.formats.header import Header


class FalconH1(Converter):
    model_type = "falcon_h1"
    architecture = "falcon-h1"
    final_norm_names = ("model.final_layernorm", "output_norm")
    config: FalconH1Config

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")  # It loads that of the output, and never adds it.

    def add_keys(self) -> None:
        super().add_keys()
        add_mamba_keys(self, self.config.mamba)
        self.inexpressible.update(MULTIPLIERS, ("mlp_multipliers", "ssm_multipliers"))

    def writes_head(self) -> bool:
        real = self.config.real
        return self.has_head or real("embedding_multiplier") != real("lm_head_multiplier")

    def multipliers(self) -> Mapping[str, float | np.ndarray]:
        config = self.config
        of_inputs = config.real("attention_in_multiplier")
        of_gate, of_down = config.multiplier_list("mlp_multipliers", 2)
        return {
            "token_embd.weight": config.real("embedding_multiplier"),
            "output.weight": config.real("lm_head_multiplier"),
            "attn_q.weight": of_inputs,
            "attn_k.weight": of_inputs * config.real("key_multiplier"),
            "attn_v.weight": of_inputs,
            "attn_output.weight": config.real("attention_out_multiplier"),
            "ssm_in.weight": config.real("ssm_in_multiplier") * config.projection_multipliers,
            "ssm_out.weight": config.real("ssm_out_multiplier"),
            "ffn_gate.weight": of_gate,
            "ffn_gate.bias": of_gate,
            "ffn_down.weight": of_down,
            "ffn_down.bias": of_down,
        }

    def add_norms(self, layer: Layer) -> None:
        layer.norms({"input_layernorm": "attn_norm"})
        layer.add("pre_ff_layernorm.weight", "ffn_norm", (self.config.hidden_size,))

    def add_mixer(self, layer: Layer) -> None:
        layer.attention()
        add_mamba(layer, "mamba", self.config.mamba)

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(bias=self.config.flag("mlp_bias"), module="feed_forward")

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return {
            **super().restore(header),
            **restore_mamba(header),
            "mamba_d_ssm": header.count("ssm.inner_size"),
            "mamba_rms_norm": "blk.0.ssm_norm.weight" in header.tensors,
            "mamba_norm_before_gate": False,
        }
