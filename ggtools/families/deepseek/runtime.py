"""After llama.cpp's src/models/deepseek2.cpp."""

import math

from ggtools.errors import GGToolsError
from ggtools.families.common.runtime_parts import RoutedGraph
from ggtools.model.attention import Attention, Rope
from ggtools.model.latent_attention import LatentAttention
from ggtools.model.parts import Linear, Part, chain
from ggtools.model.run import Weight


class Deepseek2(RoutedGraph):
    architecture = "deepseek2"
    adjacent_pairs = True
    loads_draft_layers = True

    def _stated_vocabulary(self) -> int:
        return self.header.count("vocab_size", self.n_vocab())

    def usual_gating(self) -> str | None:
        is_glm = self.header.layers in (47, 48) and self._stated_vocabulary() == 154880
        return "sigmoid" if is_glm else "softmax"

    def selection_bias(self, name: str, count: int) -> Weight | None:
        return super().selection_bias(name, count) if f"{name}.exp_probs_b.bias" in self else None

    def shared_expert_count(self) -> int:
        return self.header.positive("expert_shared_count")

    def head_size(self, layer: int) -> int:
        return self.header.positive("attention.key_length")

    def _log_multiplier(self) -> float:
        return self.header.real("rope.scaling.yarn_log_multiplier", 0)

    def yarn_settings(self, factor: float) -> tuple[tuple[float, float], float]:
        betas, boost = super().yarn_settings(factor)
        return betas, 1.0 if self._log_multiplier() else boost

    def _score_magnitude(self, rope: Rope) -> float:
        kind = self.header.text("rope.scaling.type", "linear")
        log_factor = 0 if kind == "none" else math.log(self.rope_factor())
        magnitude = rope.rope_attention_factor * (1 if kind == "yarn" else 1 + 0.1 * log_factor)
        return magnitude * (1 + self._log_multiplier() * log_factor)

    def _query(self, name: str, height: int) -> tuple[Part | None, Linear]:
        layers = self.header.layers
        is_lite = layers in (26, 27) or (layers, self._stated_vocabulary()) == (48, 128256)
        if is_lite or not (rank := self.header.count("attention.q_lora_rank")):
            return None, Linear(self.weight(f"{name}.attn_q.weight", height, self.n_embd))
        down = self.linear(f"{name}.attn_q_a", rank, self.n_embd)
        step = chain(down, self.norm(f"{name}.attn_q_a_norm", rank))
        return step, self.linear(f"{name}.attn_q_b", height, rank)

    def _check_attention(self, name: str, layer: int, latent: int) -> None:
        header = self.header
        if f"{name}.attn_kv_b.weight" in self:
            raise GGToolsError(
                f"{header.checkpoint.name} has the older layout of latent attention, with "
                "attn_kv_b, which ggtools cannot run. Convert its source again"
            )
        sizes = self.kv_heads[layer], self.head_size(layer), header.count("attention.value_length")
        if sizes != (1, latent + 2 * self.rotated_pairs(layer), latent):
            raise header.error("attention.kv_lora_rank", "does not fit the other attention keys")
        header.check_type("attention.temperature_length")
        self.expect(
            "attention.temperature_scale", not header.real("attention.temperature_scale", 0)
        )

    def attention(self, name: str, layer: int) -> Attention:
        header = self.header
        latent = header.positive("attention.kv_lora_rank")
        self._check_attention(name, layer, latent)
        heads = self.heads[layer]
        query_size = header.positive("attention.key_length_mla")
        value_size = header.positive("attention.value_length_mla")
        plain = query_size - 2 * self.rotated_pairs(layer)
        query_step, query = self._query(name, heads * query_size)
        rope = self.rope(layer)
        assert rope
        return LatentAttention(
            layer=layer,
            query_step=query_step,
            query=query,
            query_to_latent=self.linear(f"{name}.attn_k_b", heads, latent, plain),
            key=self.linear(f"{name}.attn_kv_a_mqa", self.head_size(layer), self.n_embd),
            latent_norm=self.norm(f"{name}.attn_kv_a_norm", latent),
            value=None,
            latent_to_value=self.linear(f"{name}.attn_v_b", heads, value_size, latent),
            output=self.linear(f"{name}.attn_output", self.n_embd, heads * value_size),
            head_count=heads,
            kv_head_count=1,
            head_size=self.head_size(layer),
            attention_scale=self._score_magnitude(rope) ** 2 * query_size**-0.5,
            rope=rope,
            adjacent_pairs=True,
            causal=self.is_causal(layer),
        )
