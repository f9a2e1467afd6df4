"""After llama.cpp's src/models/openai-moe.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Rope
from ggtools.model.parts import CLAMPED_SWIGLU, Part


class GptOss(Graph):
    architecture = "gpt-oss"
    activation = CLAMPED_SWIGLU
    feed_forward_norm = "post_attention_norm"
    has_window = True
    requires_biases = True
    requires_head = True

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 2)

    def rope(self, layer: int) -> Rope | None:
        return self.with_sliding_base(super().rope(layer), layer)

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        return replace(attention, sinks=self.vector(f"{name}.attn_sinks.weight", self.heads[layer]))

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.experts(name, layer, self.n_ff_exp(layer))
