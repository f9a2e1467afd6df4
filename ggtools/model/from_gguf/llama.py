"""llama.cpp's llama architecture and its close relatives."""

import math
from dataclasses import replace

from ggtools.model.attention import Attention, Rope
from ggtools.model.from_gguf.graph import Graph
from ggtools.model.network import Model
from ggtools.model.parts import FeedForward, Part, Residual, chain


class Llama(Graph):
    adjacent_pairs = loads_all_biases = loads_rope_factors = True

    def feed_forward(self, name: str, layer: int) -> Part:
        if self.header.count("expert_count", 0):
            return self.experts(name, layer, self.hidden(layer))
        return super().feed_forward(name, layer)


class Mistral3(Llama):
    def yarn_settings(self, factor: float) -> tuple[tuple[float, float], float]:
        real = self.header.real
        betas = real("rope.scaling.yarn_beta_fast", 32), real("rope.scaling.yarn_beta_slow", 1)
        multiplier = real("rope.scaling.yarn_log_multiplier", 0)
        if not (min(betas) > 0 and multiplier >= 0):
            raise self.header.error("rope.scaling.yarn_beta_fast", "or its like is not positive")
        growth = 0.1 * math.log(max(factor, 1))
        return betas, (1 + growth) / (1 + multiplier * growth)

    def attention(self, name: str, layer: int) -> Attention:
        self.expect("realtime_delay_tokens", not self.header.count("realtime_delay_tokens", 0))
        self.yarn_settings(1)  # Read even without YaRN.
        scale = self.header.real("attention.temperature_scale", 0)
        step = (
            self.header.positive("rope.scaling.original_context_length", self.context)
            if scale
            else 0
        )
        return replace(
            super().attention(name, layer), temperature_scale=scale, temperature_step=step
        )


class Granite(Llama):
    """A scale of zero means that there is none."""

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self.header.flag("rope.scaling.finetuned", True) else None

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        return replace(
            attention,
            attention_scale=self.header.real("attention.scale", 0) or attention.attention_scale,
        )

    def layer(self, name: str, layer: int) -> Part:
        scale = self.header.real("residual_scale", 0) or 1.0
        return chain(*(Residual(branch, scale) for branch in self.branches(name, layer)))

    def model(self) -> Model:
        for key in ("expert_shared_feed_forward_length", "deepstack_mapping"):
            self.expect(key, key not in self.header)
        divisor = self.header.real("logit_scale")
        return replace(
            super().model(),
            embedding_scale=self.header.real("embedding_scale", 0) or 1.0,
            logit_scale=1 / divisor if divisor else math.inf,
        )


class SmolLM3(Graph):
    adjacent_pairs = True

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if (layer + 1) % 4 else None


class Olmo2(Graph):
    head = True

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 4, 0)

    def branches(self, name: str, layer: int) -> list[Part]:
        narrow = self.kv_heads[layer] * self.head_size(layer)
        norms = self.norm(f"{name}.attn_q_norm"), self.norm(f"{name}.attn_k_norm", narrow)
        attention = replace(self.attention(name, layer), query_norm=norms[0], key_norm=norms[1])
        return [
            chain(attention, self.norm(f"{name}.post_attention_norm")),
            chain(self.feed_forward(name, layer), self.norm(f"{name}.post_ffw_norm")),
        ]


class Phi3(Graph):
    def uses_longrope(self, kind: str) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        self.header.count("attention.sliding_window", 0)  # Read, and then switched off.
        return None

    def feed_forward(self, name: str, layer: int) -> Part:
        hidden = self.hidden(layer)
        gate, up = self.linear(f"{name}.ffn_up", 2 * hidden, self.width).split(hidden, hidden)
        return FeedForward(gate, up, self.linear(f"{name}.ffn_down", self.width, hidden), "silu")


GRAPHS: dict[str, type[Graph]] = {
    "llama": Llama,
    "mistral3": Mistral3,
    "granite": Granite,
    "smollm3": SmolLM3,
    "olmo2": Olmo2,
    "phi3": Phi3,
}
