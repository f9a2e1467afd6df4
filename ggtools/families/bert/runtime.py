"""After bert.cpp, modern-bert.cpp and nomic-bert.cpp in llama.cpp's src/models/."""

from dataclasses import replace
from typing import ClassVar

from ggtools.families.common.runtime import Graph
from ggtools.formats.key_types import POOLING_TYPES
from ggtools.formats.tokens import TYPE_COUNT
from ggtools.model.attention import Attention, Rope
from ggtools.model.network import TokenInputs
from ggtools.model.parts import FeedForward, Linear, Norm, Part, Residual, chain
from ggtools.model.pooling import Activation, Embedder, EncoderInputs, TextNetwork, TwoWayAttention
from ggtools.model.run import Weight

_ACTIVATIONS = {"gelu": "gelu", "silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
"""Of llm_ffn_op_type_from_string, in src/llama-model.cpp."""


class Encoder(Graph):
    epsilon_key = "attention.layer_norm_epsilon"
    always_pools = True
    has_norm_biases: ClassVar[bool] = True
    classifier_activation: ClassVar[str] = "tanh"

    def norm(self, name: str, size: int = 0) -> Norm:
        bias = self.vector(f"{name}.bias", self.n_embd) if self.has_norm_biases else None
        return replace(super().norm(name), bias=bias, centered=True)

    def token_types(self) -> Weight | None:
        count = self.header.positive(TYPE_COUNT)
        name = "token_types.weight"
        return self.vector(name, count, self.n_embd) if name in self else None

    def final_norm(self) -> Norm | None:
        return None

    def classifier_norm(self) -> Norm | None:
        return None

    def classifier_steps(self) -> list[Part | None]:
        steps: list[Part | None] = []
        if "cls.weight" in self:
            activation = self.header.text("classifier.activation", self.classifier_activation)
            if activation not in ("gelu", "silu", "tanh"):
                raise self.header.error("classifier.activation", "is not one that llama.cpp has")
            dense = self.linear("cls", self.n_embd, self.n_embd)
            steps += [dense, Activation(activation), self.classifier_norm()]
        if "cls.output.weight" in self:
            count = self.label_count()
            bias = self.vector("cls.output.bias", count) if "cls.output.bias" in self else None
            steps.append(Linear(self.weight("cls.output.weight", count, self.n_embd), bias))
        return steps

    def layer(self, name: str, layer: int) -> Part:
        return chain(
            Residual(self.attention(name, layer)),
            self.norm(f"{name}.attn_output_norm"),
            Residual(self.feed_forward(name, layer)),
            self.norm(f"{name}.layer_output_norm"),
        )

    def network(self) -> TextNetwork:
        inputs = self.inputs()
        layers = tuple(self.layer(f"blk.{i}", i) for i in range(self.header.layers))
        head = self.pooled_head(self.final_norm())
        return Embedder(inputs, layers, head, self.context_length, departures=self.all_departures())


class Bert(Encoder):
    architecture = "bert"
    activation = "gelu_tanh"
    loads_all_biases = True

    def rope(self, layer: int) -> Rope | None:
        return None

    def feed_forward(self, name: str, layer: int) -> Part:
        up = self.linear(f"{name}.ffn_up", self.n_ff(layer), self.n_embd)
        down = self.linear(f"{name}.ffn_down", self.n_embd, self.n_ff(layer))
        return FeedForward(None, up, down, self.activation)

    def inputs(self) -> TokenInputs:
        return EncoderInputs(
            super().inputs().embedding,
            positions=self.weight("position_embd.weight", self.context_length, self.n_embd),
            token_types=self.token_types(),
            input_norm=self.norm("token_embd_norm"),
        )


class NomicBert(Encoder):
    architecture = "nomic-bert"

    def classifier_steps(self) -> list[Part | None]:
        return []

    def inputs(self) -> TokenInputs:
        norm = self.norm("token_embd_norm")
        embedding = super().inputs().embedding
        return EncoderInputs(embedding, token_types=self.token_types(), input_norm=norm)


class ModernBert(Encoder):
    architecture = "modern-bert"
    has_norm_biases = False
    classifier_activation = "gelu"

    def window(self, layer: int) -> int | None:
        key = "attention.sliding_window_pattern"
        if self.header.is_array(key):
            slides = any(self.header.items(key)[layer : layer + 1])
        else:
            period = self.header.count(key, 3)
            slides = period == 0 or layer % period != 0
        window = self.header.count("attention.sliding_window", 0)
        return window if window and slides else None

    def rope(self, layer: int) -> Rope | None:
        rope = super().rope(layer)
        base = self.header.real("rope.freq_base_swa", 1e4)
        return replace(rope, rope_base=base) if rope and self.window(layer) else rope

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        if attention.causal:
            return attention
        window = self.window(layer)
        return TwoWayAttention.of(attention, window and window // 2)

    def feed_forward(self, name: str, layer: int) -> Part:
        size = self.n_ff(layer)
        gate, up = self.linear(f"{name}.ffn_up", 2 * size, self.n_embd).split(size, size)
        down = self.linear(f"{name}.ffn_down", self.n_embd, size)
        stated = self.header.text("hidden_activation", "gelu")
        self.expect("hidden_activation", stated in _ACTIVATIONS)
        return FeedForward(gate, up, down, _ACTIVATIONS.get(stated, "gelu"))

    def layer(self, name: str, layer: int) -> Part:
        has_norm = layer or f"{name}.attn_norm.weight" in self
        norm = self.norm(f"{name}.attn_norm") if has_norm else None
        return chain(
            Residual(chain(norm, self.attention(name, layer))),
            Residual(chain(self.norm(f"{name}.ffn_norm"), self.feed_forward(name, layer))),
        )

    def inputs(self) -> TokenInputs:
        return EncoderInputs(super().inputs().embedding, input_norm=self.norm("token_embd_norm"))

    def final_norm(self) -> Norm | None:
        return self.norm("output_norm")

    def classifier_norm(self) -> Norm | None:
        return self.norm("cls.norm") if "cls.norm.weight" in self else None

    def classifier_pooling(self) -> int:
        return self.header.count("classifier.pooling_type", POOLING_TYPES.index("mean"))
