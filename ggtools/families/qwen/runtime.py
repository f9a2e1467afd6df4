"""After qwen*.cpp in llama.cpp's src/models/."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Projections
from ggtools.model.delta_net import DeltaNet
from ggtools.model.parts import Gated, Linear, Part, Sum

_SECTIONS = "rope.dimension_sections"


class Qwen2(Graph):
    architecture = "qwen2"


class Qwen3(Graph):
    architecture = "qwen3"
    head_norms = True
    loads_dense = True
    loads_classifier = True


class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"
    loads_dense = False
    loads_classifier = False

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.experts(name, layer, self.n_ff_exp(layer))


def _turns_every_pair(sections: list[int], pairs: int) -> bool:
    """Pairs go to three axes in turn. One that finds its axis full gets position 0."""
    sectors = (pair % sum(sections) for pair in range(pairs))
    return all(sector < 3 * sections[sector % 3] for sector in sectors)


def _sections(graph: Graph) -> list[int]:
    sections = graph.header.items(_SECTIONS)
    if len(sections) != 4 or min(sections) < 0 or not any(sections[:3]):
        raise graph.header.error(_SECTIONS, "must give four sizes")
    return sections


class Qwen2VL(Qwen2):
    architecture = "qwen2vl"

    def attention(self, name: str, layer: int) -> Attention:
        """Each axis takes a run of pairs. The fourth has position 0."""
        *axes, still = _sections(self)
        self.expect(_SECTIONS, not still or sum(axes) >= self.rotated_pairs(layer))
        return super().attention(name, layer)


class Qwen3VL(Qwen3):
    architecture = "qwen3vl"
    loads_dense = False

    def attention(self, name: str, layer: int) -> Attention:
        """The released sections leave two of the slowest pairs still, which no key can mend."""
        pairs = self.rotated_pairs(layer)
        self.header.check_type("n_deepstack_layers")
        self.expect(_SECTIONS, _turns_every_pair(_sections(self), pairs - pairs // 16))
        return super().attention(name, layer)


class Qwen3VLMoe(Qwen3Moe, Qwen3VL):
    architecture = "qwen3vlmoe"


class Qwen35(Qwen3):
    architecture = "qwen35"
    loads_dense = False
    loads_classifier = False
    feed_forward_norm = "post_attention_norm"
    loads_draft_layers = True
    has_sections: ClassVar[bool] = True
    tiles_heads: ClassVar[bool] = True

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        """Each head's query is followed by its gate."""
        return super().projections(name, layer, 2 * q_size, kv_size)

    def attention(self, name: str, layer: int) -> Attention:
        if self.has_sections:
            self.expect(_SECTIONS, _turns_every_pair(_sections(self), self.rotated_pairs(layer)))
        attention = super().attention(name, layer)
        query, gate = attention.query.unzip(self.head_size(layer))
        return replace(attention, query=query, gate=gate)

    def _pair(self, name: str, fused: str, heights: dict[str, int]) -> list[Linear]:
        """Two projections of the layer's input, which newer converters fuse."""
        if f"{name}.{fused}.weight" in self:
            both = self.linear(f"{name}.{fused}", sum(heights.values()), self.n_embd)
            return both.split(*heights.values())
        return [self.linear(f"{name}.{own}", rows, self.n_embd) for own, rows in heights.items()]

    def delta_inputs(self, name: str, channels: int, inner: int, heads: int) -> list[Linear]:
        return [
            *self._pair(name, "attn_qkv_gate", {"attn_qkv": channels, "attn_gate": inner}),
            *self._pair(name, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
        ]

    def delta_net(self, name: str, layer: int) -> DeltaNet:
        size = self.header.positive("ssm.state_size")
        key_heads = self.header.positive("ssm.group_count")
        heads = self.header.positive("ssm.time_step_rank")
        inner = self.header.positive("ssm.inner_size")
        taps = self.header.positive("ssm.conv_kernel")
        if inner != heads * size or heads % key_heads:
            raise self.header.error("ssm.inner_size", "does not fit the other ssm keys")
        channels = 2 * key_heads * size + inner
        mixed, gate, beta, alpha = self.delta_inputs(name, channels, inner, heads)
        return DeltaNet(
            layer=layer,
            mixed=mixed,
            convolution=self.vector(f"{name}.ssm_conv1d.weight", channels, taps),
            gate=gate,
            step=alpha,
            step_bias=self.vector(f"{name}.ssm_dt.bias", heads),
            decay=self.vector(f"{name}.ssm_a", heads),
            strength=beta,
            norm=self.norm(f"{name}.ssm_norm", size),
            output=self.linear(f"{name}.ssm_out", self.n_embd, inner),
            key_head_count=key_heads,
            value_head_count=heads,
            head_size=size,
            tiled_heads=self.tiles_heads,
        )

    def is_recurrent(self, layer: int) -> bool:
        if "attention.recurrent_layers" in self.header:
            return bool(self.header.per_layer("attention.recurrent_layers")[layer])
        return (layer + 1) % self.header.positive("full_attention_interval", 4) != 0

    def mixer(self, name: str, layer: int) -> Part:
        if self.is_recurrent(layer):
            return self.delta_net(name, layer)
        return self.attention(name, layer)


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"

    def feed_forward(self, name: str, layer: int) -> Part:
        n_ff = self.header.count("expert_shared_feed_forward_length", 0) or self.n_ff(layer)
        shared = self.dense(name, n_ff, "_shexp")
        gate = self.linear(f"{name}.ffn_gate_inp_shexp", 1, self.n_embd)
        return Sum(self.experts(name, layer, self.n_ff_exp(layer)), Gated(shared, gate))


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"
    has_sections = False
    tiles_heads = False

    def _mixed_and_gate(self, name: str, channels: int, inner: int, size: int) -> list[Linear]:
        """The first files kept them in one tensor, grouped by key head."""
        if f"{name}.ssm_in.weight" not in self:
            heights = {"attn_qkv": channels, "attn_gate": inner}
            return [self.linear(f"{name}.{own}", n, self.n_embd) for own, n in heights.items()]
        fused = self.linear(f"{name}.ssm_in", channels + inner, self.n_embd)
        groups = self.header.count("ssm.group_count")
        rows = np.arange(channels + inner).reshape(groups, -1)
        *mixed, gate = np.split(rows, [size, 2 * size, channels // groups], axis=1)
        orders = np.concatenate(mixed, axis=None), gate.ravel()
        return [fused.selected(rows.size, order.tolist()) for order in orders]

    def delta_inputs(self, name: str, channels: int, inner: int, heads: int) -> list[Linear]:
        both = self.linear(f"{name}.ssm_ba", 2 * heads, self.n_embd)
        per_key_head = heads // self.header.count("ssm.group_count")
        return [
            *self._mixed_and_gate(name, channels, inner, inner // heads),
            *both.unzip(per_key_head),
        ]
