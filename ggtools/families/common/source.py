"""A plain decoder as transformers runs it, in pieces that each family replaces.

It follows models/llama/modeling_llama.py, and reads config.json and the source's own tensor names.
"""

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ggtools import families
from ggtools.errors import GGToolsError, listing
from ggtools.model.attention import Attention, Projections, Rope, yarn_divisors
from ggtools.model.experts import Experts
from ggtools.model.network import DYNAMIC_ROPE, LanguageHead, Model, TokenInputs
from ggtools.model.parts import (
    ACTIVATIONS,
    FeedForward,
    Linear,
    Norm,
    Part,
    Residual,
    chain,
)
from ggtools.model.run import Weight
from ggtools.source.config import Config
from ggtools.source.loading import HEAD
from ggtools.source.rope import RopeSettings
from ggtools.source.task import SCORE, Task, dense_name
from ggtools.tensors import InMemory, Mapped, Reshaped, Stacked, Tensor, Zeros, shifted, widened

if TYPE_CHECKING:
    from ggtools.model.pooling import PooledHead, TextNetwork

NUMBERED = ("w1", "w3", "w2")


def _yarn(rope: RopeSettings) -> Rope:
    """_compute_yarn_parameters in modeling_rope_utils.py."""
    settings = rope.theta, rope.dimensions // 2, rope.factor, rope.original_context, rope.betas
    rounded = tuple(yarn_divisors(*settings))
    if rope.stated.flag("truncate", True):
        return Rope(rope.theta, rounded, rope.magnitude)
    exact = tuple(yarn_divisors(*settings, rounded=False))
    return Rope(rope.theta, exact, rope.magnitude, rounded_scaling=rounded)


class Decoder:
    model_type: ClassVar[str]
    layers_name: ClassVar[str] = "model.layers"
    final_norm_name: ClassVar[str] = "model.norm"
    projection_names: ClassVar[tuple[str, ...]] = ("gate_proj", "up_proj", "down_proj")
    adjacent_pairs: ClassVar[bool] = False
    """Whether RoPE pairs up neighbouring rows."""
    head_norms: ClassVar[bool] = False
    """Whether each head's queries and keys are normalized."""

    def __init__(self, config: Config, tensors: dict[str, Tensor]) -> None:
        self.config = config
        self.tensors = {**tensors, **config.task.tensors} if config.task else tensors
        self.unused = dict.fromkeys(tensors)
        self.hidden_size = config.hidden_size
        self.caveats: set[str] = set()

    # Tensors

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self.tensors:
            raise GGToolsError(f"the source has no tensor {name}")
        if self.tensors[name].shape != shape:
            found = list(self.tensors[name].shape)
            raise GGToolsError(f"the source's {name} has shape {found}, not {list(shape)}")
        self.unused.pop(name, None)
        return Weight(name, self.tensors[name])

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.weight(f"{name}.bias", outputs) if f"{name}.bias" in self.tensors else None
        return Linear(self.weight(f"{name}.weight", outputs, inputs), bias)

    def bias_or_zeros(self, name: str, size: int, is_stored: bool) -> Weight:
        """Files hold zeros for a bias that llama.cpp demands."""
        return self.weight(name, size) if is_stored else Weight(name, Zeros((size,)))

    def kernel(self, name: str, channels: int, taps: int) -> Weight:
        """A convolution's."""
        stored = self.weight(f"{name}.weight", channels, 1, taps)
        return replace(stored, tensor=Reshaped(stored.tensor, (channels, taps)))

    def decay(self, name: str, heads: int) -> Weight:
        """A recurrent layer's A."""
        stored = self.weight(f"{name}.A_log", heads)
        return replace(stored, tensor=Mapped(stored.tensor, lambda log_rate: -np.exp(log_rate)))

    def norm(self, name: str, size: int = 0) -> Norm:
        size = size or self.hidden_size
        weight = self.weight(f"{name}.weight", size)
        if offset := self.config.norm_offset:
            weight = replace(weight, tensor=shifted(weight.tensor, offset))
        return Norm(size, self.config.epsilon, weight)

    # Attention

    def rope(self, layer: int) -> Rope | None:
        if not self.config.uses_rope(layer):
            return None
        rope = self.config.rope(layer)
        if rope.kind == "yarn":
            return _yarn(rope)
        if rope.kind == "dynamic":
            self.caveats.add(DYNAMIC_ROPE)
        factor = rope.factor if rope.kind == "linear" else 1.0
        divisors = rope.divisors or (factor,) * (rope.dimensions // 2)
        if rope.long_divisors in ((), divisors):
            return Rope(rope.theta, divisors, rope.magnitude)
        return Rope(rope.theta, divisors, rope.magnitude, rope.long_divisors, rope.original_context)

    def is_causal(self, layer: int) -> bool:
        key = self.config.bidirectional_key
        if key and self.config.window(layer):  # That window would reach both ways.
            raise self.config.error(key, "which the verifier cannot compute in sliding layers")
        return key is None

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        return (
            self.linear(f"{name}.q_proj", q_size, self.hidden_size),
            self.linear(f"{name}.k_proj", kv_size, self.hidden_size),
            self.linear(f"{name}.v_proj", kv_size, self.hidden_size),
        )

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.o_proj", self.hidden_size, q_size)

    def attention(self, name: str, layer: int) -> Attention:
        config = self.config
        size = config.head_size(layer)
        q_size = config.num_heads * size
        query, key, value = self.projections(name, layer, q_size, config.num_kv_heads(layer) * size)
        return Attention(
            layer=layer,
            query=query,
            key=key,
            value=value,
            output=self.attention_output(name, q_size),
            head_count=config.num_heads,
            kv_head_count=config.num_kv_heads(layer),
            head_size=size,
            attention_scale=size**-0.5,
            rope=self.rope(layer),
            adjacent_pairs=self.adjacent_pairs,
            causal=self.is_causal(layer),
            sliding_window=config.window(layer),
            query_norm=self.norm(f"{name}.q_norm", size) if self.head_norms else None,
            key_norm=self.norm(f"{name}.k_norm", size) if self.head_norms and key else None,
        )

    def with_norms_across_heads(self, name: str, attention: Attention) -> Attention:
        size = attention.head_size
        return replace(
            attention,
            query_norm=self.norm(f"{name}.q_norm", attention.head_count * size),
            key_norm=self.norm(f"{name}.k_norm", attention.kv_head_count * size),
        )

    # Feed-forward layers

    @property
    def activation(self) -> str:
        if self.config.activation not in ACTIVATIONS:
            raise self.config.error("hidden_act", "which the verifier cannot compute")
        return self.config.activation

    def dense(self, name: str, size: int) -> FeedForward:
        gate, up, down = (f"{name}.{module}" for module in self.projection_names)
        return FeedForward(
            self.linear(gate, size, self.hidden_size),
            self.linear(up, size, self.hidden_size),
            self.linear(down, self.hidden_size, size),
            self.activation,
        )

    def fused_dense(self, gate_and_up: str, down: str, size: int) -> FeedForward:
        gate, up = self.linear(gate_and_up, 2 * size, self.hidden_size).split(size, size)
        return FeedForward(gate, up, self.linear(down, self.hidden_size, size), self.activation)

    def gateless_dense(self, up: str, down: str, size: int) -> FeedForward:
        widening = self.linear(up, size, self.hidden_size)
        narrowing = self.linear(down, self.hidden_size, size)
        return FeedForward(None, widening, narrowing, self.activation)

    def stacked(self, name: str, module: str, *shape: int) -> Linear:
        count = self.config.num_experts
        parts = [self.weight(f"{name}.{e}.{module}.weight", *shape).tensor for e in range(count)]
        return Linear(Weight(f"{name}.*.{module}.weight", Stacked(parts, (count, *shape))))

    def expert_stack(self, name: str, size: int) -> FeedForward:
        """Released checkpoints hold each expert apart; transformers 5 may save them fused."""
        count = self.config.num_experts
        for suffix in ("", ".weight"):
            if f"{name}.gate_up_proj{suffix}" in self.tensors:
                both = self.weight(
                    f"{name}.gate_up_proj{suffix}", count, 2 * size, self.hidden_size
                )
                gate, up = Linear(both).unzip(size)
                down = self.weight(f"{name}.down_proj{suffix}", count, self.hidden_size, size)
                return FeedForward(gate, up, Linear(down), self.activation)
        return FeedForward(
            self.stacked(name, self.projection_names[0], size, self.hidden_size),
            self.stacked(name, self.projection_names[1], size, self.hidden_size),
            self.stacked(name, self.projection_names[2], self.hidden_size, size),
            self.activation,
        )

    def experts(self, name: str, stack: FeedForward, router: str = "gate") -> Experts:
        scores = self.linear(f"{name}.{router}", self.config.num_experts, self.hidden_size)
        return Experts(scores, stack, self.config.num_experts_used)

    def sigmoid_experts(self, name: str, stack: FeedForward, bias: Weight) -> Experts:
        return replace(self.experts(name, stack), gating="sigmoid", selection_bias=bias)

    # A layer

    def mixer(self, name: str, layer: int) -> Part:
        """Attention, or whatever else mixes tokens in this kind of layer."""
        return self.attention(f"{name}.self_attn", layer)

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.dense(f"{name}.mlp", self.config.intermediate_size)

    def branches(self, name: str, layer: int) -> list[Part]:
        """What each of a layer's residual connections goes around."""
        return [
            chain(self.norm(f"{name}.input_layernorm"), self.mixer(name, layer)),
            chain(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, layer)),
        ]

    def sandwiched_branches(self, name: str, layer: int, *norms: str) -> list[Part]:
        """`norms` come before and after the mixer, and before and after the feed-forward layer."""
        first, second, third, fourth = (self.norm(f"{name}.{norm}") for norm in norms)
        return [
            chain(first, self.mixer(name, layer), second),
            chain(third, self.feed_forward(name, layer), fourth),
        ]

    def post_normed_branches(self, name: str, layer: int) -> list[Part]:
        """With a norm after each branch, and none before."""
        return [
            chain(self.mixer(name, layer), self.norm(f"{name}.post_attention_layernorm")),
            chain(self.feed_forward(name, layer), self.norm(f"{name}.post_feedforward_layernorm")),
        ]

    def layer(self, name: str, layer: int) -> Part:
        return chain(*map(Residual, self.branches(name, layer)))

    # The model

    def inputs(self) -> TokenInputs:
        config = self.config
        return TokenInputs(self.weight(config.embedding_name, config.vocab_size, self.hidden_size))

    def head(self) -> LanguageHead:
        name = HEAD if HEAD in self.tensors else self.config.embedding_name
        weight = self.weight(name, self.config.vocab_size, self.hidden_size)
        return LanguageHead(self.norm(self.final_norm_name), Linear(weight))

    def model(self) -> Model:
        config = self.config
        inputs = self.inputs()
        layers = tuple(self.layer(f"{self.layers_name}.{i}", i) for i in range(config.num_layers))
        return Model(inputs, layers, self.head(), config.context_length, frozenset(self.caveats))

    # Embedders and rerankers

    def classifier(self, task: Task, final_norm: Norm | None) -> "PooledHead":
        """Gives chances. A lone logit is set against zero, which makes the softmax a sigmoid."""
        from ggtools.model.pooling import PooledHead

        if task.answers:
            head = self.head().output.weight
            rows = [head.tensor.part(index, index + 1) for index in task.answers]
        else:
            head = self.weight(SCORE, len(task.labels), self.hidden_size)
            rows = [head.tensor]
        if len(task.labels) == 1:
            rows = [widened(head.tensor), InMemory.of(np.zeros(head.tensor.shape, np.float32))]
        matrix = Stacked(rows, (2, self.hidden_size)) if len(rows) > 1 else rows[0]
        steps = chain(Linear(Weight(head.name, matrix)))
        return PooledHead(final_norm, "last", steps, gives_scores=True, applies_softmax=True)

    def pooled_head(self, task: Task, final_norm: Norm | None) -> "PooledHead":
        from ggtools.model.pooling import PooledHead

        if task.ranks:
            return self.classifier(task, final_norm)
        sizes = pairwise((self.hidden_size, *task.dense_sizes))
        dense = (self.linear(dense_name(i), out, size) for i, (size, out) in enumerate(sizes))
        return PooledHead(final_norm, task.pooling, chain(*dense))

    def network(self) -> "TextNetwork":
        model = self.model()
        if (task := self.config.task) is None:
            return model
        return self.pooled_head(task, model.head.final_norm).on_body_of(model)


def decoder_of(config: Config, tensors: dict[str, Tensor]) -> Decoder:
    decoder = families.find("source", Decoder, config.model_type)
    assert decoder, f"no source.py has the model_type {config.model_type}"
    return decoder(config, tensors)


def build_from_source(config: Config, tensors: dict[str, Tensor]) -> "TextNetwork":
    decoder = decoder_of(config, tensors)
    model = decoder.network()
    # transformers passes over spare tensors, but code that was never read may use them.
    if config.is_assumed and decoder.unused:
        raise GGToolsError(f"{config.model_type} has no use for {listing(decoder.unused)}")
    return model
