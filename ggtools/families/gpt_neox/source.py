"""After transformers' models/gpt_neox/modeling_gpt_neox.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Projections
from ggtools.model.parts import Linear, Norm, Part, Sum


class GptNeoX(Decoder):
    model_type = "gpt_neox"
    layers_name = "gpt_neox.layers"
    final_norm_name = "gpt_neox.final_layer_norm"

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.bias_or_zeros(f"{name}.bias", outputs, self.config.has_bias(f"{name}.bias"))
        return Linear(self.weight(f"{name}.weight", outputs, inputs), bias)

    def norm(self, name: str, size: int = 0) -> Norm:
        bias = self.weight(f"{name}.bias", self.hidden_size)
        return replace(super().norm(name), bias=bias, centered=True)

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        """Each head's query is followed by its key and its value."""
        size = self.config.head_size()
        fused = self.linear(f"{name}.query_key_value", 3 * q_size, self.hidden_size)
        starts = range(0, 3 * size, size)
        query, key, value = (fused.selected(3 * size, range(i, i + size)) for i in starts)
        return query, key, value

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.dense", self.hidden_size, q_size)

    def mixer(self, name: str, layer: int) -> Part:
        return self.attention(f"{name}.attention", layer)

    def feed_forward(self, name: str, layer: int) -> Part:
        names = f"{name}.mlp.dense_h_to_4h", f"{name}.mlp.dense_4h_to_h"
        return self.gateless_dense(*names, self.config.intermediate_size)

    def branches(self, name: str, layer: int) -> list[Part]:
        branches = super().branches(name, layer)
        return [Sum(*branches)] if self.config.flag("use_parallel_residual") else branches
