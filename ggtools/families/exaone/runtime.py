"""After llama.cpp's src/models/exaone4.cpp."""

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Rope
from ggtools.model.parts import Part


class Exaone4(Graph):
    architecture = "exaone4"
    head_norms = True
    has_window = True
    loads_rope_factors = True
    loads_draft_layers = True

    @property
    def _is_32b(self) -> bool:
        return self.header.layers == 64

    def uses_longrope(self, kind: str) -> bool:
        return False

    def window(self, layer: int) -> int | None:
        self.header.check_type("attention.sliding_window")
        return self.patterned_window(layer, 4, 4096) if self._is_32b else None

    def rope(self, layer: int) -> Rope | None:
        return None if self._is_32b and not self.window(layer) else super().rope(layer)

    def branches(self, name: str, layer: int) -> list[Part]:
        return self.post_normed_branches(name, layer)
