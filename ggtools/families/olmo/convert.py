"""OLMo to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import POST_NORMS, Layer
from ggtools.families.common.rope import pop_rope_parameters
from ggtools.families.common.windows import add_window, restore_window
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING

_USUAL_PERIOD = 4


class Olmo2(Converter):
    model_type = "olmo2"
    architecture = "olmo2"
    any_head_size = False
    requires_head = True

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")

    def add_norms(self, layer: Layer) -> None:
        layer.norms(POST_NORMS)

    def add_mixer(self, layer: Layer) -> None:
        layer.attention()
        layer.norms_across_heads()

    @classmethod
    def claims(cls, header: Header) -> bool:
        return not header.count("attention.sliding_window", 0)


class Olmo3(Olmo2):
    model_type = "olmo3"
    has_window = True

    def add_keys(self) -> None:
        super().add_keys()
        config = self.config
        sliding, full = (config.rope_of(kind, config.head_size()) for kind in (SLIDING, FULL))
        if sliding.kind != "default" or sliding.dimensions != full.dimensions:
            raise sliding.stated.error("rope_type", "but llama.cpp has plain RoPE in these layers")
        if sliding.theta != full.theta:
            raise sliding.stated.error("rope_theta", "but llama.cpp has one base for all layers")
        if SLIDING in config.layer_types:
            add_window(self, _USUAL_PERIOD)

    @classmethod
    def claims(cls, header: Header) -> bool:
        return not super().claims(header)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        sliding = {"rope_type": "default", "rope_theta": values["rope_theta"]}
        values["rope_parameters"] = {SLIDING: sliding, FULL: pop_rope_parameters(values)}
        return values | restore_window(header, _USUAL_PERIOD)
