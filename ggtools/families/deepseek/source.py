"""After transformers' models/deepseek_v3/modeling_deepseek_v3.py."""

from dataclasses import replace

from ggtools.families.common.source_parts import RoutedDecoder
from ggtools.families.deepseek.config import LATENT_EPSILON, DeepseekV3Config
from ggtools.model.attention import Attention
from ggtools.model.latent_attention import LatentAttention
from ggtools.model.parts import Linear, Norm, Part, chain
from ggtools.model.run import Weight
from ggtools.tensors import select_rows, transposed


class DeepseekV3(RoutedDecoder):
    model_type = "deepseek_v3"
    config: DeepseekV3Config

    def _latent_norm(self, name: str, size: int) -> Norm:
        norm = self.norm(name, size)
        if norm.norm_epsilon == LATENT_EPSILON:
            return norm
        return replace(norm, norm_epsilon=LATENT_EPSILON, runtime_epsilon=norm.norm_epsilon)

    def _query(self, name: str, height: int) -> tuple[Part | None, Linear]:
        if not (rank := self.config.query_rank):
            return None, self.linear(f"{name}.q_proj", height, self.hidden_size)
        down = self.linear(f"{name}.q_a_proj", rank, self.hidden_size)
        norm = self._latent_norm(f"{name}.q_a_layernorm", rank)
        return chain(down, norm), self.linear(f"{name}.q_b_proj", height, rank)

    def _expansions(self, name: str) -> tuple[Linear, Linear]:
        """kv_b_proj makes each head's key and value. Its keys' half, turned, serves the queries."""
        config = self.config
        period = config.plain_size + config.value_size
        both = self.weight(
            f"{name}.kv_b_proj.weight", config.num_heads * period, config.latent_size
        )
        by_head = both.tensor.window(0, (config.num_heads, period, config.latent_size))
        keys = select_rows(by_head, period, range(config.plain_size))
        values = select_rows(by_head, period, range(config.plain_size, period))
        return Linear(Weight(both.name, transposed(keys))), Linear(Weight(both.name, values))

    def attention(self, name: str, layer: int) -> Attention:
        config = self.config
        heads = config.num_heads
        query_size = config.plain_size + config.head_size()
        cached_size = config.latent_size + config.head_size()
        query_step, query = self._query(name, heads * query_size)
        query_to_latent, latent_to_value = self._expansions(name)
        return LatentAttention(
            layer=layer,
            query_step=query_step,
            query=query,
            query_to_latent=query_to_latent,
            key=self.linear(f"{name}.kv_a_proj_with_mqa", cached_size, self.hidden_size),
            latent_norm=self._latent_norm(f"{name}.kv_a_layernorm", config.latent_size),
            value=None,
            latent_to_value=latent_to_value,
            output=self.attention_output(name, heads * config.value_size),
            head_count=heads,
            kv_head_count=1,
            head_size=cached_size,
            attention_scale=config.score_magnitude**2 * query_size**-0.5,
            rope=self.rope(layer),
            adjacent_pairs=config.flag("rope_interleave"),
            causal=self.is_causal(layer),
        )


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
