"""GPT-2 and gpt-oss in transformers. Both store some matrices as (inputs, outputs)."""

from dataclasses import replace

from ggtools.model.attention import Attention
from ggtools.model.from_hf.decoder import Decoder
from ggtools.model.network import Model
from ggtools.model.parts import CLAMPED_SWIGLU, FeedForward, Linear, Norm, Part, chain
from ggtools.model.run import Weight
from ggtools.tensors import select_rows, transposed


def _turned(weight: Weight) -> Weight:
    return replace(weight, tensor=transposed(weight.tensor))


class Gpt2(Decoder):
    root = "transformer.h"

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        weight = _turned(self.weight(f"{name}.weight", inputs, outputs))
        return Linear(weight, self.weight(f"{name}.bias", outputs))

    def norm(self, name: str, size: int = 0) -> Norm:
        return replace(
            super().norm(name), bias=self.weight(f"{name}.bias", self.width), centered=True
        )

    def branches(self, name: str, layer: int) -> list[Part]:
        config, width, size = self.config, self.width, self.config.head_size()
        query, key, value = self.linear(f"{name}.attn.c_attn", 3 * width, width).split(
            width, width, width
        )
        scale = size**-0.5 if config.flag("scale_attn_weights") else 1.0
        scale /= layer + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        output = self.linear(f"{name}.attn.c_proj", width, width)
        attention = Attention(
            layer, query, key, value, output, config.heads, config.heads, size, scale
        )
        up = self.linear(f"{name}.mlp.c_fc", config.hidden, width)
        down = self.linear(f"{name}.mlp.c_proj", width, config.hidden)
        return [
            chain(self.norm(f"{name}.ln_1"), attention),
            chain(self.norm(f"{name}.ln_2"), FeedForward(None, up, down, self.activation)),
        ]

    def final_norm(self) -> Norm:
        return self.norm("transformer.ln_f")

    def model(self) -> Model:
        positions = self.weight("transformer.wpe.weight", self.config.context, self.width)
        return replace(super().model(), positions=positions)


class GptOss(Decoder):
    def attention(self, name: str, layer: int) -> Attention:
        return replace(
            super().attention(name, layer), sinks=self.weight(f"{name}.sinks", self.config.heads)
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        config, stem = self.config, f"{name}.mlp.experts"
        for key, known in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)):
            if config.real(key) != known:
                raise config.error(key, "which the verifier cannot compute")
        (count, _), hidden = config.experts, config.hidden
        both = Linear(_turned(self.weight(f"{stem}.gate_up_proj", count, self.width, 2 * hidden)))
        biases = self.weight(f"{stem}.gate_up_proj_bias", count, 2 * hidden)
        gate, up = (
            replace(half, bias=replace(biases, tensor=select_rows(biases.tensor, 2, [parity], -1)))
            for parity, half in enumerate(both.unzip(1))
        )
        down = Linear(
            _turned(self.weight(f"{stem}.down_proj", count, hidden, self.width)),
            self.weight(f"{stem}.down_proj_bias", count, self.width),
        )
        return self.experts(f"{name}.mlp", FeedForward(gate, up, down, CLAMPED_SWIGLU), "router")


BUILDERS: dict[str, type[Decoder]] = {"gpt2": Gpt2, "gpt_oss": GptOss}
