"""Phi-3 to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.families.common.rope import RopeSupport
from ggtools.formats.header import Header
from ggtools.source.rope import ORIGINAL_CONTEXT


class Phi3(Converter):
    model_type = "phi3"
    architecture = "phi3"
    any_head_size = False
    rope = RopeSupport(("longrope",), partial=True)

    def add_keys(self) -> None:
        super().add_keys()
        self.set_key("attention.sliding_window", 0)  # Older runtimes demand the key; 0 is "none".

    def add_mixer(self, layer: Layer) -> None:
        config = self.config
        rows = (config.num_heads + 2 * config.num_kv_heads()) * config.head_size()
        layer.linear("self_attn.qkv_proj", "attn_qkv", (rows, config.hidden_size))
        layer.linear("self_attn.o_proj", "attn_output", (config.hidden_size, config.hidden_size))

    def add_feed_forward(self, layer: Layer) -> None:
        layer.fused_feed_forward()

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        scaling = values["rope_scaling"] or {}
        return values | {
            ORIGINAL_CONTEXT: scaling.get(ORIGINAL_CONTEXT, values["max_position_embeddings"]),
            "sliding_window": header.count("attention.sliding_window", 0) or None,
        }
