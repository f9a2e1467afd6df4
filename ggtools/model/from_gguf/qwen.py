"""llama.cpp's Qwen architectures."""

from dataclasses import replace

from ggtools.model.attention import Attention
from ggtools.model.delta_net import DeltaNet
from ggtools.model.from_gguf.graph import Graph
from ggtools.model.parts import Gated, Linear, Part, Sum


class Qwen3(Graph):
    head_norms = True


class Qwen3Moe(Qwen3):
    def feed_forward(self, name: str, layer: int) -> Part:
        return self.experts(name, layer, self.expert_hidden(layer))


def _turns_every_pair(sections: list[int], pairs: int) -> bool:
    """Pairs are dealt to three axes in turn. One that finds its axis full gets position 0."""
    sectors = (pair % sum(sections) for pair in range(pairs))
    return all(sector < 3 * sections[sector % 3] for sector in sectors)


class Qwen35(Qwen3):
    feed_forward_norm = "post_attention_norm"
    loads_draft_layers = True

    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        return super().projections(name, layer, 2 * wide, narrow)

    def attention(self, name: str, layer: int) -> Attention:
        key = "rope.dimension_sections"
        sections = self.header.items(key, "INT32", "UINT32")
        if len(sections) != 4 or min(sections) < 0 or not any(sections[:3]):
            raise self.header.error(key, "must give four sizes")
        self.expect(key, _turns_every_pair(sections, self.rotated_pairs(layer)))
        attention = super().attention(name, layer)
        query, gate = attention.query.unzip(self.head_size(layer))
        return replace(attention, query=query, gate=gate)

    def is_recurrent(self, layer: int) -> bool:
        if "attention.recurrent_layers" in self.header:
            return bool(self.header.per_layer("attention.recurrent_layers")[layer])
        return (layer + 1) % self.header.positive("full_attention_interval", 4) != 0

    def mixer(self, name: str, layer: int) -> Part:
        count = self.header.positive
        if not self.is_recurrent(layer):
            return self.attention(name, layer)
        size = count("ssm.state_size")
        key_heads = count("ssm.group_count")
        heads = count("ssm.time_step_rank")
        if count("ssm.inner_size") != heads * size or heads % key_heads:
            raise self.header.error("ssm.inner_size", "does not fit the other ssm keys")
        channels, inner = (2 * key_heads + heads) * size, heads * size
        # Newer converters fuse these inputs in pairs.
        if f"{name}.attn_qkv_gate.weight" in self:
            mixed, gate = self.linear(f"{name}.attn_qkv_gate", channels + inner, self.width).split(
                channels, inner
            )
        else:
            mixed = self.linear(f"{name}.attn_qkv", channels, self.width)
            gate = self.linear(f"{name}.attn_gate", inner, self.width)
        if f"{name}.ssm_beta_alpha.weight" in self:
            beta, alpha = self.linear(f"{name}.ssm_beta_alpha", 2 * heads, self.width).split(
                heads, heads
            )
        else:
            beta, alpha = (
                self.linear(f"{name}.ssm_{n}", heads, self.width) for n in ("beta", "alpha")
            )
        return DeltaNet(
            layer,
            mixed,
            self.vector(f"{name}.ssm_conv1d.weight", channels, count("ssm.conv_kernel")),
            gate,
            alpha,
            self.vector(f"{name}.ssm_dt.bias", heads),
            self.vector(f"{name}.ssm_a", heads),
            beta,
            self.norm(f"{name}.ssm_norm", size),
            self.linear(f"{name}.ssm_out", self.width, inner),
            key_heads,
            heads,
            size,
            dealt_heads=True,
        )


class Qwen35Moe(Qwen35):
    def feed_forward(self, name: str, layer: int) -> Part:
        hidden = self.header.count("expert_shared_feed_forward_length", 0) or self.hidden(layer)
        shared = Gated(
            self.dense(name, hidden, "_shexp"),
            self.linear(f"{name}.ffn_gate_inp_shexp", 1, self.width),
        )
        return Sum(self.experts(name, layer, self.expert_hidden(layer)), shared)


GRAPHS: dict[str, type[Graph]] = {
    "qwen2": Graph,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
}
