"""llama.cpp's gpt2 and gpt-oss architectures."""

from dataclasses import replace

from ggtools.model.attention import Attention, Rope
from ggtools.model.from_gguf.graph import Graph
from ggtools.model.network import Model
from ggtools.model.parts import CLAMPED_SWIGLU, FeedForward, Linear, Norm, Part


class _Biased(Graph):
    def linear(self, name: str, *shape: int, bias: bool | None = None) -> Linear:
        return super().linear(name, *shape, bias=True)


class Gpt2(_Biased):
    epsilon_key = "attention.layer_norm_epsilon"

    def norm(self, name: str, size: int = 0) -> Norm:
        return replace(
            super().norm(name), bias=self.vector(f"{name}.bias", self.width), centered=True
        )

    def rope(self, layer: int) -> Rope | None:
        return None

    def feed_forward(self, name: str, layer: int) -> Part:
        up = self.linear(f"{name}.ffn_up", self.hidden(layer), self.width)
        return FeedForward(
            None, up, self.linear(f"{name}.ffn_down", self.width, self.hidden(layer)), "gelu_tanh"
        )

    def model(self) -> Model:
        return replace(
            super().model(), positions=self.weight("position_embd.weight", self.context, self.width)
        )


class GptOss(_Biased):
    activation, feed_forward_norm = CLAMPED_SWIGLU, "post_attention_norm"
    head = has_window = True

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 2)

    def rope(self, layer: int) -> Rope | None:
        return self.with_sliding_base(super().rope(layer), layer)

    def attention(self, name: str, layer: int) -> Attention:
        return replace(
            super().attention(name, layer),
            sinks=self.vector(f"{name}.attn_sinks.weight", self.heads[layer]),
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.experts(name, layer, self.expert_hidden(layer))


GRAPHS: dict[str, type[Graph]] = {"gpt2": Gpt2, "gpt-oss": GptOss}
