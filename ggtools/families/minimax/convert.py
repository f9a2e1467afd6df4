"""MiniMax-M2 to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import NUMBERED_PROJECTIONS, Layer
from ggtools.families.common.rope import RopeSupport
from ggtools.families.common.routing_rules import SELECTION_BIAS, add_sigmoid_keys, restore_experts
from ggtools.formats.header import Header


class MiniMaxM2(Converter):
    model_type = "minimax_m2"
    architecture = "minimax-m2"
    requires_head = True
    rope = RopeSupport(partial=True)

    def add_keys(self) -> None:
        super().add_keys()
        add_sigmoid_keys(self, self.config.intermediate_size)

    def add_mixer(self, layer: Layer) -> None:
        layer.attention()
        layer.norms_across_heads()

    def add_feed_forward(self, layer: Layer) -> None:
        config = self.config
        layer.experts(config.intermediate_size, "block_sparse_moe", NUMBERED_PROJECTIONS)
        layer.add("block_sparse_moe.e_score_correction_bias", SELECTION_BIAS, (config.num_experts,))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | restore_experts(header)
