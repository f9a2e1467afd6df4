"""After llama.cpp's src/models/phi3.cpp."""

from ggtools.families.common.runtime import Graph
from ggtools.model.parts import FeedForward, Part


class Phi3(Graph):
    architecture = "phi3"

    def uses_longrope(self, kind: str) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        self.header.check_type("attention.sliding_window")  # Read, and then switched off.
        return None

    def feed_forward(self, name: str, layer: int) -> Part:
        n_ff = self.n_ff(layer)
        gate, up = self.linear(f"{name}.ffn_up", 2 * n_ff, self.n_embd).split(n_ff, n_ff)
        down = self.linear(f"{name}.ffn_down", self.n_embd, n_ff)
        return FeedForward(gate, up, down, self.activation)
