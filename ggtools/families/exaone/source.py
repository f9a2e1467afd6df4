"""After transformers' models/exaone4/modeling_exaone4.py."""

from ggtools.families.common.source import Decoder
from ggtools.model.parts import Part


class Exaone4(Decoder):
    model_type = "exaone4"
    head_norms = True

    def branches(self, name: str, layer: int) -> list[Part]:
        return self.post_normed_branches(name, layer)
