"""Cohere2 to GGUF and back. It pairs RoPE's rows as llama.cpp does."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.families.common.windows import add_window, require_window, restore_window
from ggtools.formats.header import Header

_USUAL_PERIOD = 4


class Cohere2(Converter):
    model_type = "cohere2"
    architecture = "cohere2"
    epsilon_key = "attention.layer_norm_epsilon"
    any_head_size = False
    has_window = True

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")
        self.forbid_own_head()
        require_window(self)

    def add_keys(self) -> None:
        super().add_keys()
        add_window(self, _USUAL_PERIOD)
        self.set_key("logit_scale", self.config.real("logit_scale"))

    def add_norms(self, layer: Layer) -> None:
        layer.norms({"input_layernorm": "attn_norm"})

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header) | restore_window(header, _USUAL_PERIOD)
        return values | {"logit_scale": header.real("logit_scale") or 1.0}
