"""After transformers' models/minimax_m2/modeling_minimax_m2.py."""

from ggtools.families.common.source import NUMBERED, Decoder
from ggtools.model.attention import Attention
from ggtools.model.parts import Part


class MiniMaxM2(Decoder):
    model_type = "minimax_m2"
    projection_names = NUMBERED

    def attention(self, name: str, layer: int) -> Attention:
        return self.with_norms_across_heads(name, super().attention(name, layer))

    def feed_forward(self, name: str, layer: int) -> Part:
        name = f"{name}.block_sparse_moe"
        stack = self.expert_stack(f"{name}.experts", self.config.intermediate_size)
        bias = self.weight(f"{name}.e_score_correction_bias", self.config.num_experts)
        return self.sigmoid_experts(name, stack, bias)
