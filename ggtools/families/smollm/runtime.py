"""After llama.cpp's src/models/smollm3.cpp."""

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Rope


class SmolLM3(Graph):
    architecture = "smollm3"
    adjacent_pairs = True

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if (layer + 1) % 4 else None
