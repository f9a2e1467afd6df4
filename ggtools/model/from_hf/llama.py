"""Llama's close relatives in transformers."""

from dataclasses import replace

from ggtools.model.attention import Attention
from ggtools.model.from_hf.decoder import Decoder
from ggtools.model.network import Model
from ggtools.model.parts import FeedForward, Linear, Part, Residual, chain
from ggtools.source.rope import ORIGINAL_CONTEXT


class Mixtral(Decoder):
    def feed_forward(self, name: str, layer: int) -> Part:
        name = f"{name}.block_sparse_moe"
        return self.experts(
            name, self.expert_stack(f"{name}.experts", self.config.hidden, ("w1", "w3", "w2"))
        )


class Ministral3(Decoder):
    def attention(self, name: str, layer: int) -> Attention:
        stated = self.config.rope(layer).stated
        beta = stated.real("llama_4_scaling_beta", 0, positive=False)
        step = stated.count(ORIGINAL_CONTEXT) if beta else 0
        return replace(
            super().attention(name, layer), temperature_scale=beta, temperature_step=step
        )


class Granite(Decoder):
    def _multiplier(self, key: str) -> float:
        return self.config.real(key, positive=False)

    def attention(self, name: str, layer: int) -> Attention:
        return replace(
            super().attention(name, layer), attention_scale=self._multiplier("attention_multiplier")
        )

    def layer(self, name: str, layer: int) -> Part:
        scale = self._multiplier("residual_multiplier")
        return chain(*(Residual(branch, scale) for branch in self.branches(name, layer)))

    def model(self) -> Model:
        return replace(
            super().model(),
            embedding_scale=self._multiplier("embedding_multiplier"),
            logit_scale=1 / self.config.real("logits_scaling"),
        )


class Olmo2(Decoder):
    def branches(self, name: str, layer: int) -> list[Part]:
        attention = self.attention(f"{name}.self_attn", layer)
        attention = replace(
            attention,
            query_norm=self.norm(
                f"{name}.self_attn.q_norm", attention.head_count * attention.head_size
            ),
            key_norm=self.norm(
                f"{name}.self_attn.k_norm", attention.kv_head_count * attention.head_size
            ),
        )
        return [
            chain(attention, self.norm(f"{name}.post_attention_layernorm")),
            chain(self.feed_forward(name, layer), self.norm(f"{name}.post_feedforward_layernorm")),
        ]


class Phi3(Decoder):
    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        fused = self.linear(f"{name}.qkv_proj", wide + 2 * narrow, self.width)
        return [*fused.split(wide, narrow, narrow), self.linear(f"{name}.o_proj", self.width, wide)]

    def dense(self, name: str, hidden: int) -> FeedForward:
        gate, up = self.linear(f"{name}.gate_up_proj", 2 * hidden, self.width).split(hidden, hidden)
        return FeedForward(
            gate, up, self.linear(f"{name}.down_proj", self.width, hidden), self.activation
        )


BUILDERS: dict[str, type[Decoder]] = {
    "llama": Decoder,
    "mistral": Decoder,
    "smollm3": Decoder,
    "mixtral": Mixtral,
    "ministral3": Ministral3,
    "granite": Granite,
    "olmo2": Olmo2,
    "phi3": Phi3,
}
