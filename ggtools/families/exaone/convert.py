"""EXAONE 4 to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import POST_NORMS, Layer
from ggtools.families.common.rope import RopeSupport
from ggtools.families.common.windows import add_window, require_window, restore_window
from ggtools.formats.header import Header
from ggtools.source.config import FULL

_WINDOWED_LAYERS = 64
"""llama.cpp tells the one model with a window by its depth."""
_USUAL_PERIOD = 4


class Exaone4(Converter):
    model_type = "exaone4"
    architecture = "exaone4"
    any_head_size = False
    has_window = True
    rope = RopeSupport(("llama3",))

    def check(self) -> None:
        super().check()
        if not self.config.has("sliding_window"):
            return
        if self.config.num_layers != _WINDOWED_LAYERS:
            raise self.refusal("sliding_window", f"has one only with {_WINDOWED_LAYERS} layers")
        require_window(self)

    def add_keys(self) -> None:
        super().add_keys()
        if self.config.num_layers == _WINDOWED_LAYERS:
            add_window(self, _USUAL_PERIOD)

    def add_norms(self, layer: Layer) -> None:
        layer.norms(POST_NORMS)

    def add_mixer(self, layer: Layer) -> None:
        layer.attention()
        layer.head_norms()

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        if header.layers == _WINDOWED_LAYERS:
            return values | restore_window(header, _USUAL_PERIOD, usual_window=4096)
        return values | {"sliding_window": None, "layer_types": [FULL] * header.layers}
