"""After llama.cpp's src/models/muse-glimmer.cpp."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Rope
from ggtools.model.network import LanguageHead, TokenInputs
from ggtools.model.parts import Norm, Part


class MuseGlimmer(Graph):
    architecture = "muse-glimmer"
    adjacent_pairs = True
    head_norms = True
    has_window = True
    requires_head = True

    def norm(self, name: str, size: int = 0) -> Norm:
        norm = super().norm(name, size)
        return replace(norm, norm_epsilon=1e-8) if ".post_" in name else norm

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 4)

    def rope(self, layer: int) -> Rope | None:
        rope = self.with_sliding_base(super().rope(layer), layer)
        if rope is None or not self.window(layer):
            return None
        return replace(rope, rope_scaling=(1.0,) * self.rotated_pairs(layer))

    def attention(self, name: str, layer: int) -> Attention:
        height = self.heads[layer] * self.head_size(layer)
        gate = self.linear(f"{name}.attn_gate", height, self.n_embd)
        return replace(super().attention(name, layer), gate=gate)

    def branches(self, name: str, layer: int) -> list[Part]:
        return self.sandwiched_branches(name, layer)

    def inputs(self) -> TokenInputs:
        return replace(super().inputs(), input_norm=Norm(self.n_embd, self.epsilon))

    def head(self) -> LanguageHead:
        return replace(
            super().head(),
            logit_scale=self.header.real("logit_scale"),
            final_soft_cap=self.header.real("final_logit_softcapping", 30) or None,
        )
