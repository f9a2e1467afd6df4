"""After llama.cpp's src/models/phi3.cpp."""

from ggtools.families.common.runtime import Graph
from ggtools.model.parts import Part


class Phi3(Graph):
    architecture = "phi3"

    def uses_longrope(self, kind: str) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        self.header.check_type("attention.sliding_window")  # Read, and then switched off.
        return None

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.fused_dense(name, self.n_ff(layer))
