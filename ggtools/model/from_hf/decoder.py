"""transformers' Llama, in pieces that other families replace."""

from dataclasses import replace

from ggtools.errors import GGToolsError
from ggtools.model.attention import Attention, Rope, yarn_divisors
from ggtools.model.network import DYNAMIC_ROPE, Model
from ggtools.model.parts import (
    ACTIVATIONS,
    Experts,
    FeedForward,
    Linear,
    Norm,
    Part,
    Residual,
    chain,
)
from ggtools.model.run import Weight
from ggtools.source.config import Config
from ggtools.source.loading import HEAD, embedding_name
from ggtools.tensors import Shape, Stacked, Tensor, shifted


class Decoder:
    root = "model.layers"
    norm_offset = 0.0
    """Added to every norm's stored weight."""
    head_norms = False

    def __init__(self, config: Config, tensors: dict[str, Tensor]) -> None:
        self.config, self.tensors, self.width = config, tensors, config.width
        self.caveats: set[str] = set()

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self.tensors:
            raise GGToolsError(f"the source has no tensor {name}")
        if self.tensors[name].shape != shape:
            found = list(self.tensors[name].shape)
            raise GGToolsError(f"the source's {name} has shape {found}, not {list(shape)}")
        return Weight(name, self.tensors[name])

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.weight(f"{name}.bias", outputs) if f"{name}.bias" in self.tensors else None
        return Linear(self.weight(f"{name}.weight", outputs, inputs), bias)

    def norm(self, name: str, size: int = 0) -> Norm:
        weight = self.weight(f"{name}.weight", size or self.width)
        if self.norm_offset:
            weight = replace(weight, tensor=shifted(weight.tensor, self.norm_offset))
        return Norm(size or self.width, self.config.epsilon, weight)

    @property
    def activation(self) -> str:
        if self.config.activation not in ACTIVATIONS:
            raise self.config.error("hidden_act", "which the verifier cannot compute")
        return self.config.activation

    def rope(self, layer: int) -> Rope | None:
        if not self.config.rope_layers[layer]:
            return None
        rope = self.config.rope(layer)
        pairs = rope.dimensions // 2
        divisors = rope.divisors or (rope.factor if rope.kind == "linear" else 1.0,) * pairs
        if rope.kind == "yarn":
            settings = rope.theta, pairs, rope.factor, rope.original_context, rope.betas
            divisors = tuple(yarn_divisors(*settings))
            if not rope.stated.flag("truncate", True):
                exact = tuple(yarn_divisors(*settings, rounded=False))
                return Rope(rope.theta, exact, rope.magnitude, rounded_scaling=divisors)
        elif rope.kind == "dynamic":
            self.caveats.add(DYNAMIC_ROPE)
        if rope.long_divisors in ((), divisors):
            return Rope(rope.theta, divisors, rope.magnitude)
        return Rope(rope.theta, divisors, rope.magnitude, rope.long_divisors, rope.original_context)

    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        """Query, key, value and output."""
        heights = {"q": wide, "k": narrow, "v": narrow}
        inputs = [
            self.linear(f"{name}.{n}_proj", height, self.width) for n, height in heights.items()
        ]
        return [*inputs, self.linear(f"{name}.o_proj", self.width, wide)]

    def attention(self, name: str, layer: int) -> Attention:
        config = self.config
        size, kv_heads = config.head_size(layer), config.kv_heads(layer)
        query, key, value, output = self.projections(
            name, layer, config.heads * size, kv_heads * size
        )
        assert query and output
        return Attention(
            layer, query, key, value, output, config.heads, kv_heads, size, size**-0.5,
            self.rope(layer),
            sliding_window=config.window(layer),
            query_norm=self.norm(f"{name}.q_norm", size) if self.head_norms else None,
            key_norm=self.norm(f"{name}.k_norm", size) if self.head_norms and key else None,
        )  # fmt: skip

    def dense(self, name: str, hidden: int) -> FeedForward:
        gate, up = (self.linear(f"{name}.{n}_proj", hidden, self.width) for n in ("gate", "up"))
        return FeedForward(
            gate, up, self.linear(f"{name}.down_proj", self.width, hidden), self.activation
        )

    def expert_stack(
        self, name: str, hidden: int, roles: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> FeedForward:
        count, _ = self.config.experts

        def stacked(role: str, shape: Shape) -> Weight:
            parts = [self.weight(f"{name}.{e}.{role}.weight", *shape).tensor for e in range(count)]
            return Weight(f"{name}.*.{role}.weight", Stacked(parts, (count, *shape)))

        suffix = next(
            (s for s in ("", ".weight") if f"{name}.gate_up_proj{s}" in self.tensors), None
        )
        if suffix is None:
            shapes = (hidden, self.width), (hidden, self.width), (self.width, hidden)
            gate, up, down = map(Linear, map(stacked, roles, shapes))
        else:
            both = self.weight(f"{name}.gate_up_proj{suffix}", count, 2 * hidden, self.width)
            gate, up = Linear(both).unzip(hidden)
            down = Linear(self.weight(f"{name}.down_proj{suffix}", count, self.width, hidden))
        return FeedForward(gate, up, down, self.activation)

    def experts(self, name: str, stack: FeedForward, router: str = "gate") -> Experts:
        count, used = self.config.experts
        renormalize = self.config.flag("norm_topk_prob") or self.config.model_type != "qwen3_moe"
        return Experts(self.linear(f"{name}.{router}", count, self.width), stack, used, renormalize)

    def mixer(self, name: str, layer: int) -> Part:
        return self.attention(f"{name}.self_attn", layer)

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.dense(f"{name}.mlp", self.config.hidden)

    def branches(self, name: str, layer: int) -> list[Part]:
        """What each of a layer's residual connections goes around."""
        return [
            chain(self.norm(f"{name}.input_layernorm"), self.mixer(name, layer)),
            chain(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, layer)),
        ]

    def layer(self, name: str, layer: int) -> Part:
        return chain(*map(Residual, self.branches(name, layer)))

    def final_norm(self) -> Norm:
        return self.norm("model.norm")

    def model(self) -> Model:
        config = self.config
        embedding = self.weight(embedding_name(config), config.vocab, self.width)
        head = self.weight(HEAD, config.vocab, self.width) if HEAD in self.tensors else embedding
        layers = tuple(self.layer(f"{self.root}.{i}", i) for i in range(config.layers))
        caveats = frozenset(self.caveats)
        return Model(
            embedding, layers, self.final_norm(), Linear(head), config.context, caveats=caveats
        )
