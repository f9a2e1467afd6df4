"""After transformers' models/gpt2/modeling_gpt2.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Projections
from ggtools.model.network import TokenInputs
from ggtools.model.parts import Linear, Norm, Part, chain
from ggtools.tensors import transposed


class Gpt2(Decoder):
    model_type = "gpt2"
    layers_name = "transformer.h"
    final_norm_name = "transformer.ln_f"

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        stored = self.weight(f"{name}.weight", inputs, outputs)
        weight = replace(stored, tensor=transposed(stored.tensor))
        return Linear(weight, self.weight(f"{name}.bias", outputs))

    def norm(self, name: str, size: int = 0) -> Norm:
        bias = self.weight(f"{name}.bias", self.hidden_size)
        return replace(super().norm(name), bias=bias, centered=True)

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        size = self.hidden_size
        query, key, value = self.linear(f"{name}.c_attn", 3 * size, size).split(size, size, size)
        return query, key, value

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.c_proj", self.hidden_size, q_size)

    def mixer(self, name: str, layer: int) -> Part:
        attention = self.attention(f"{name}.attn", layer)
        scale = attention.attention_scale if self.config.flag("scale_attn_weights") else 1.0
        if self.config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        return replace(attention, attention_scale=scale)

    def feed_forward(self, name: str, layer: int) -> Part:
        size = self.config.intermediate_size
        return self.gateless_dense(f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", size)

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(self.norm(f"{name}.ln_1"), self.mixer(name, layer)),
            chain(self.norm(f"{name}.ln_2"), self.feed_forward(name, layer)),
        ]

    def inputs(self) -> TokenInputs:
        shape = self.config.context_length, self.hidden_size
        return replace(super().inputs(), positions=self.weight("transformer.wpe.weight", *shape))
