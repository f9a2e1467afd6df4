"""After lfm*.cpp in llama.cpp's src/models/."""

from dataclasses import replace

from ggtools.families.common.runtime import Graph
from ggtools.families.common.runtime_parts import RoutedGraph
from ggtools.model.attention import Attention, Rope
from ggtools.model.convolution import ShortConvolution
from ggtools.model.parts import Part


class _Lfm(Graph):
    is_hybrid = True
    head_norms = True
    has_window = True

    def mixer(self, name: str, layer: int) -> Part:
        if self.kv_heads[layer]:
            return self.attention(name, layer)
        self.expect("attention.causal", self.is_causal(layer))
        width = self.n_embd
        taps = self.header.positive("shortconv.l_cache")
        return ShortConvolution(
            self.linear(f"{name}.shortconv.in_proj", 3 * width, width),
            self.vector(f"{name}.shortconv.conv.weight", width, taps),
            self.linear(f"{name}.shortconv.out_proj", width, width),
        )


class Lfm2(_Lfm):
    architecture = "lfm2"
    final_norm_name = "token_embd_norm"
    loads_dense = True

    def window(self, layer: int) -> int | None:
        self.expect("decision.block_count", not self.header.count("decision.block_count", 0))
        return self.header.count("attention.sliding_window", 0) or None


class Lfm2Moe(_Lfm, RoutedGraph):
    architecture = "lfm2moe"
    final_norm_name = "token_embd_norm"
    loads_dense = True
    reads_weights_keys = False

    def shared_expert_count(self) -> int:
        return 0


class Lfm3(_Lfm):
    architecture = "lfm3"
    loads_rope_factors = True

    def window(self, layer: int) -> int | None:
        self.header.items("attention.sliding_window_pattern")  # Here it must be an array.
        return self.patterned_window(layer, 0)

    def rope(self, layer: int) -> Rope | None:
        base = self.header.real("rope.freq_base_swa")
        if not self.window(layer):
            return super().rope(layer)
        magnitude = self.header.real("rope.scaling.attn_factor", 1)
        return Rope(base, (1.0,) * self.rotated_pairs(layer), magnitude)

    def attention(self, name: str, layer: int) -> Attention:
        gate = self.linear(f"{name}.attn_gate", self.heads[layer], self.n_embd)
        return replace(super().attention(name, layer), gate=gate)

    def branches(self, name: str, layer: int) -> list[Part]:
        if f"{name}.post_attention_norm.weight" in self:
            return self.sandwiched_branches(name, layer)
        return super().branches(name, layer)
