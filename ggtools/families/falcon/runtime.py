"""After llama.cpp's src/models/falcon-h1.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.families.common.runtime_parts import mamba_layer
from ggtools.model.attention import Attention
from ggtools.model.parts import Linear, Norm, Part, Sum, chain


class FalconH1(Graph):
    architecture = "falcon-h1"
    loads_all_biases = True

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        return replace(attention, output=Linear(attention.output.weight))  # Its bias is not added.

    def branches(self, name: str, layer: int) -> list[Part]:
        mamba = mamba_layer(self, name, layer, requires_norm=False)
        norm = Norm(self.n_embd, self.epsilon, self.vector(f"{name}.ffn_norm", self.n_embd))
        return [
            chain(self.norm(f"{name}.attn_norm"), Sum(self.attention(name, layer), mamba)),
            chain(norm, self.feed_forward(name, layer)),
        ]
