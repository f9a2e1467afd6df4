"""After llama.cpp's src/models/granite.cpp. A scale of zero means that there is none."""

import math
from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Rope
from ggtools.model.network import LanguageHead, Model, TokenInputs
from ggtools.model.parts import Part, Residual, chain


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

    def layer(self, name: str, layer: int) -> Part:
        scale = self.header.real("residual_scale", 0) or 1.0
        return chain(*(Residual(branch, scale) for branch in self.branches(name, layer)))

    def inputs(self) -> TokenInputs:
        scale = self.header.real("embedding_scale", 0) or 1.0
        return replace(super().inputs(), embedding_scale=scale)

    def head(self) -> LanguageHead:
        divisor = self.header.real("logit_scale")
        return replace(super().head(), logit_scale=1 / divisor if divisor else math.inf)

    def model(self) -> Model:
        for key in ("expert_shared_feed_forward_length", "deepstack_mapping"):
            self.expect(key, key not in self.header)
        return super().model()
