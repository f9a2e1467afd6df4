"""The GLM-4 families to GGUF and back. Each pairs RoPE's rows as llama.cpp does."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import RENAMED_PRE_NORMS, Layer
from ggtools.families.common.rope import RopeSupport
from ggtools.families.common.routing_rules import RoutedConverter, restore_routing
from ggtools.formats.header import Header


class Glm4(Converter):
    model_type = "glm4"
    architecture = "glm4"
    rope = RopeSupport(partial=True)

    def add_norms(self, layer: Layer) -> None:
        super().add_norms(layer)
        layer.norms(
            {
                "post_self_attn_layernorm": "post_attention_norm",
                "post_mlp_layernorm": "post_ffw_norm",
            }
        )

    def add_mixer(self, layer: Layer) -> None:
        layer.attention(bias=self.config.flag("attention_bias"))

    def add_feed_forward(self, layer: Layer) -> None:
        layer.fused_feed_forward()


class Glm4Moe(RoutedConverter):
    model_type = "glm4_moe"
    architecture = "glm4moe"
    rope = RopeSupport(partial=True)

    def add_norms(self, layer: Layer) -> None:
        layer.norms(RENAMED_PRE_NORMS)

    def add_mixer(self, layer: Layer) -> None:
        layer.attention(bias=self.config.flag("attention_bias"))
        if self.config.flag("use_qk_norm"):
            layer.head_norms()

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header) | restore_routing(header, "sigmoid")
        return values | {"use_qk_norm": "blk.0.attn_q_norm.weight" in header.tensors}
