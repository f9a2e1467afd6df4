"""Granite to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import Layer
from ggtools.families.common.rope import FREQUENCY_KINDS, RopeSupport
from ggtools.formats.header import Header

_MULTIPLIERS = {
    "logits_scaling": "logit_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
}


class Granite(Converter):
    model_type = "granite"
    architecture = "granite"
    permutes = True
    rope = RopeSupport(FREQUENCY_KINDS)

    def add_keys(self) -> None:
        super().add_keys()
        for setting, key in _MULTIPLIERS.items():
            # This refuses a zero, which llama.cpp would read as "unset".
            self.set_key(key, self.config.real(setting))

    def add_mixer(self, layer: Layer) -> None:
        bias = self.config.flag("attention_bias")
        layer.attention(self.permutes, bias=bias, output_bias=bias)

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(bias=self.config.flag("mlp_bias"))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        for setting, key in _MULTIPLIERS.items():
            unset = max(values["head_dim"], 1) ** -0.5 if key == "attention.scale" else 1.0
            values[setting] = header.real(key, 0) or unset
        return values
