"""After llama.cpp's src/models/gpt2.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Rope
from ggtools.model.network import TokenInputs
from ggtools.model.parts import Norm, Part


class Gpt2(Graph):
    architecture = "gpt2"
    activation = "gelu_tanh"
    epsilon_key = "attention.layer_norm_epsilon"
    requires_biases = True

    def norm(self, name: str, size: int = 0) -> Norm:
        norm = super().norm(name)
        return replace(norm, bias=self.vector(f"{name}.bias", self.n_embd), centered=True)

    def rope(self, layer: int) -> Rope | None:
        return None

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.gateless_dense(name, self.n_ff(layer))

    def inputs(self) -> TokenInputs:
        inputs = super().inputs()
        positions = self.weight("position_embd.weight", self.context_length, self.n_embd)
        return replace(inputs, positions=positions)
