"""GPT-NeoX to GGUF and back."""

from typing import Any

import numpy as np

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import PRE_NORMS, Layer
from ggtools.families.common.rope import RopeSupport
from ggtools.families.common.rules import reorder
from ggtools.formats.header import Header
from ggtools.tensors import Zeros


class GptNeoX(Converter):
    model_type = "gpt_neox"
    architecture = "gptneox"
    layers_name = "gpt_neox.layers"
    final_norm_names = ("gpt_neox.final_layer_norm", "output_norm")
    activations = ("gelu", "gelu_tanh")
    epsilon_key = "attention.layer_norm_epsilon"
    any_head_size = False
    requires_head = True
    rope = RopeSupport(partial=True)

    def add_keys(self) -> None:
        super().add_keys()
        self.set_key("use_parallel_residual", self.config.flag("use_parallel_residual"))
        self.inexpressible.update(("hidden_act", "attention_bias"))

    def add_final_norm(self) -> None:
        super().add_final_norm()
        source, target = self.final_norm_names
        self.add(f"{source}.bias", f"{target}.bias", (self.config.hidden_size,))

    def add_norms(self, layer: Layer) -> None:
        for source, target in PRE_NORMS.items():
            layer.linear(source, target, (self.config.hidden_size,), bias=True)

    def add_mixer(self, layer: Layer) -> None:
        """The source has each head's query, key and value together."""
        config = self.config
        width = config.hidden_size
        has_bias = config.flag("attention_bias")
        order = np.arange(3 * width).reshape(config.num_heads, 3, -1).swapaxes(0, 1).ravel()
        by_role = reorder(order.tolist())
        layer.linear("attention.query_key_value", "attn_qkv", (3 * width, width), by_role, has_bias)
        layer.linear("attention.dense", "attn_output", (width, width), bias=has_bias)
        if not has_bias:
            self.constants[f"blk.{layer.index}.attn_qkv.bias"] = Zeros((3 * width,))
            self.constants[f"blk.{layer.index}.attn_output.bias"] = Zeros((width,))

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(bias=True, spelling={"up": "dense_h_to_4h", "down": "dense_4h_to_h"})

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        is_parallel = header.flag("use_parallel_residual", True)
        return super().restore(header) | {
            "use_parallel_residual": is_parallel,
            "attention_bias": True,
        }
