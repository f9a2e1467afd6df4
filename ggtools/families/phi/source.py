"""After transformers' models/phi3/modeling_phi3.py."""

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Projections
from ggtools.model.parts import FeedForward


class Phi3(Decoder):
    model_type = "phi3"

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        fused = self.linear(f"{name}.qkv_proj", q_size + 2 * kv_size, self.hidden_size)
        query, key, value = fused.split(q_size, kv_size, kv_size)
        return query, key, value

    def dense(self, name: str, size: int) -> FeedForward:
        gate, up = self.linear(f"{name}.gate_up_proj", 2 * size, self.hidden_size).split(size, size)
        down = self.linear(f"{name}.down_proj", self.hidden_size, size)
        return FeedForward(gate, up, down, self.activation)
