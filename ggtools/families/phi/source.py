"""After transformers' models/phi3/modeling_phi3.py."""

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Projections
from ggtools.model.parts import Part


class Phi3(Decoder):
    model_type = "phi3"

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        fused = self.linear(f"{name}.qkv_proj", q_size + 2 * kv_size, self.hidden_size)
        query, key, value = fused.split(q_size, kv_size, kv_size)
        return query, key, value

    def feed_forward(self, name: str, layer: int) -> Part:
        size = self.config.intermediate_size
        return self.fused_dense(f"{name}.mlp.gate_up_proj", f"{name}.mlp.down_proj", size)
