"""After granite*.cpp in llama.cpp's src/models/. A scale of zero means that there is none."""

import math
from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.families.common.runtime_parts import mamba_layer
from ggtools.model.attention import Attention, Rope
from ggtools.model.network import LanguageHead, Model, TokenInputs
from ggtools.model.parts import Part, Residual, Sum, chain


class Granite(Graph):
    architecture = "granite"
    adjacent_pairs = True
    loads_all_biases = True
    loads_experts = True
    loads_rope_factors = True

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self.header.flag("rope.scaling.finetuned", True) else None

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        scale = self.header.real("attention.scale", 0) or attention.attention_scale
        return replace(attention, attention_scale=scale)

    def feed_forward(self, name: str, layer: int) -> Part:
        own = super().feed_forward(name, layer)
        shared_size = self.header.count("expert_shared_feed_forward_length", 0)
        if shared_size and self.has_experts:
            return Sum(own, self.dense(name, shared_size, "_shexp"))
        return own

    def layer(self, name: str, layer: int) -> Part:
        scale = self.header.real("residual_scale", 0) or 1.0
        return chain(*(Residual(branch, scale) for branch in self.branches(name, layer)))

    def inputs(self) -> TokenInputs:
        scale = self.header.real("embedding_scale", 0) or 1.0
        return replace(super().inputs(), embedding_scale=scale)

    def logit_divisor(self) -> float:
        return self.header.real("logit_scale")

    def head(self) -> LanguageHead:
        divisor = self.logit_divisor()
        return replace(super().head(), logit_scale=1 / divisor if divisor else math.inf)

    def model(self) -> Model:
        self.expect("deepstack_mapping", "deepstack_mapping" not in self.header)
        return super().model()


class GraniteMoe(Granite):
    architecture = "granitemoe"

    def rope(self, layer: int) -> Rope | None:
        return Graph.rope(self, layer)


class GraniteHybrid(Granite):
    architecture = "granitehybrid"
    is_hybrid = True

    def uses_longrope(self, kind: str) -> bool:
        return False

    def logit_divisor(self) -> float:
        return self.header.real("logit_scale", 0) or 1.0

    def mixer(self, name: str, layer: int) -> Part:
        if self.header.count("ssm.inner_size") != 2 * self.n_embd:
            raise self.header.error("ssm.inner_size", "must be twice embedding_length")
        return (
            self.attention(name, layer) if self.kv_heads[layer] else mamba_layer(self, name, layer)
        )
