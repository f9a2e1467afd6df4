"""After llama.cpp's src/models/gptneox.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.parts import Norm, Part, Sum

_PARALLEL = "use_parallel_residual"


class GptNeoX(Graph):
    architecture = "gptneox"
    activation = "gelu_tanh"
    epsilon_key = "attention.layer_norm_epsilon"
    requires_biases = True
    requires_head = True

    def norm(self, name: str, size: int = 0) -> Norm:
        bias = self.vector(f"{name}.bias", self.n_embd)
        return replace(super().norm(name), bias=bias, centered=True)

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.gateless_dense(name, self.n_ff(layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        if _PARALLEL not in self.header:
            raise self.header.error(_PARALLEL, "is missing")
        branches = super().branches(name, layer)
        return [Sum(*branches)] if self.header.flag(_PARALLEL, True) else branches
