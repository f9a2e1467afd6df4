"""A draft (MTP) layer's tensor rules, after _QwenMtpMixin in llama.cpp's conversion/qwen.py."""

from ggtools.families.common.convert import Converter, blueprint_of
from ggtools.families.common.layer import Layer
from ggtools.families.common.rules import Rule
from ggtools.source.config import Config
from ggtools.source.drafts import ROOT, similar_layer

_NORMS = {
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


class _DraftLayer(Layer):
    """An ordinary layer, named as the block after the last."""

    def __init__(self, converter: Converter) -> None:
        super().__init__(converter, similar_layer(converter.config), ROOT)
        self.prefix = f"{ROOT}.layers.0"

    def names(self, source: str, target: str) -> tuple[str, str]:
        return f"{self.prefix}.{source}", f"blk.{self.config.num_layers}.{target}"


def draft_blueprint(config: Config) -> Converter:
    """One with only the draft layer's rules."""
    converter = blueprint_of(config, has_head=False)
    assert isinstance(converter, Converter)
    width = config.hidden_size
    block = f"blk.{config.num_layers}.nextn"
    converter.constants = {}
    converter.rules = [Rule(f"{ROOT}.fc.weight", f"{block}.eh_proj.weight", (width, 2 * width))]
    for source, target in _NORMS.items():
        names = f"{ROOT}.{source}.weight", f"{block}.{target}.weight"
        converter.add(*names, (width,), converter.norm_transform)
    converter.add_layer(_DraftLayer(converter))
    return converter
