"""What llama.cpp's decoder graphs share, in pieces that each architecture replaces."""

import math
from dataclasses import replace

import numpy as np

from ggtools.dtypes import F32
from ggtools.errors import listing
from ggtools.formats.header import Header, UnloadableError
from ggtools.model.attention import Attention, Rope, yarn_divisors
from ggtools.model.from_gguf import common_keys
from ggtools.model.network import NO_WINDOW, Model
from ggtools.model.parts import Experts, FeedForward, Linear, Norm, Part, Residual, chain
from ggtools.model.run import Weight


class Graph:
    adjacent_pairs = False
    activation = "silu"
    head_norms = False
    loads_all_biases = False
    """Those of Q, K and V are always loaded; the rest only by some architectures."""
    loads_rope_factors = False
    loads_draft_layers = False
    has_window = False
    own_sliding_sizes = False
    """Whether sliding layers have heads of another size."""
    head: bool | None = None
    """Whether output.weight is required, forbidden or, if None, optional."""
    feed_forward_norm = "ffn_norm"
    epsilon_key = "attention.layer_norm_rms_epsilon"

    def __init__(self, header: Header) -> None:
        self.header, self.unused = header, dict.fromkeys(header.tensors)
        self.width = header.positive("embedding_length")
        self.context = header.positive("context_length")
        self.epsilon = header.real(self.epsilon_key)
        self.heads = header.per_layer("attention.head_count")
        self.kv_heads = (
            header.per_layer("attention.head_count_kv", 0)
            if "attention.head_count_kv" in header
            else self.heads
        )
        if (
            not self.heads
            or min(self.heads + self.kv_heads) < 1
            or self.heads[0] % self.kv_heads[0]
        ):
            raise header.error("attention.head_count", "does not fit block_count and head_count_kv")
        common_keys.check_types(header)
        self.has_experts = False
        self.departures: set[str] = set()

    def expect(self, key: str, is_usual: bool) -> None:
        """Report a key of this architecture's own that is not modelled, unless it is idle."""
        if not is_usual:
            self.departures.add(common_keys.describe(self.header, self.header.full_key(key)))

    def __contains__(self, name: str) -> bool:
        return name in self.header.tensors

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self:
            raise UnloadableError(f"tensor {name} is missing")
        tensor = self.header.tensors[name]
        rank = max(len(shape), len(tensor.shape))
        if len({(1,) * (rank - len(each)) + each for each in (shape, tensor.shape)}) > 1:
            found, wanted = list(tensor.shape[::-1]), list(shape[::-1])
            raise UnloadableError(
                f"tensor {name} has dimensions {found}, but the keys call for {wanted}"
            )
        self.unused.pop(name, None)
        return Weight(name, tensor if tensor.shape == shape else tensor.window(0, shape))

    def vector(self, name: str, *shape: int) -> Weight:
        """A tensor that is added or multiplied elementwise, which ggml does only in F32."""
        weight = self.weight(name, *shape)
        if weight.tensor.dtype != F32:
            raise UnloadableError(f"tensor {name} is {weight.tensor.dtype}, but must be F32")
        return weight

    def linear(self, name: str, *shape: int, bias: bool | None = None) -> Linear:
        """`bias`: required, never loaded or, if None, as this architecture usually has it."""
        if bias is None:
            loaded = self.loads_all_biases or name.endswith(
                ("attn_q", "attn_k", "attn_v", "attn_qkv")
            )
            bias = loaded and f"{name}.bias" in self
        offset = self.vector(f"{name}.bias", *shape[:-1]) if bias else None
        return Linear(self.weight(f"{name}.weight", *shape), offset)

    def norm(self, name: str, size: int = 0) -> Norm:
        return Norm(
            size or self.width, self.epsilon, self.vector(f"{name}.weight", size or self.width)
        )

    def head_size(self, layer: int) -> int:
        size = self.header.positive("attention.key_length", self.width // self.heads[0])
        if self.header.count("attention.value_length", self.width // self.heads[0]) != size:
            raise self.header.error("attention.value_length", "differs from key_length")
        return size

    def rotated_pairs(self, layer: int, key: str = "rope.dimension_count") -> int:
        size = self.head_size(layer)
        usual = self.header.count("rope.dimension_count", size)  # Also of sliding layers.
        if (count := self.header.positive(key, usual, most=size)) % 2:
            raise self.header.error(key, f"is {count}, but must be even")
        return count // 2

    def yarn_settings(self, factor: float) -> tuple[tuple[float, float], float]:
        """The betas, and the factor on queries and keys."""
        return (32, 1), 1 + 0.1 * math.log(factor)

    def _factors(self, name: str, pairs: int) -> np.ndarray:
        return (
            self.vector(name, pairs).tensor.array().astype(float)
            if name in self
            else np.ones(pairs)
        )

    def rope(self, layer: int) -> Rope | None:
        header, pairs = self.header, self.rotated_pairs(layer)
        base, kind = header.real("rope.freq_base", 1e4), header.text("rope.scaling.type", "linear")
        factor = header.real("rope.scaling.factor", header.real("rope.scale_linear", 0)) or 1.0
        if not factor > 0 or not base > 1:
            raise header.error(
                "rope.scaling.type", f"is {kind} with factor {factor} and base {base}"
            )
        original = header.count("rope.scaling.original_context_length", 0) or self.context
        divisors = np.full(pairs, 1.0 if kind == "none" else factor)
        magnitude = header.real("rope.scaling.attn_factor", 1)
        if kind == "yarn":
            betas, boost = self.yarn_settings(factor)
            divisors = yarn_divisors(base, pairs, factor, original, betas)
            magnitude = magnitude * boost
        if self.uses_longrope(kind):
            short, long = (
                divisors * self._factors(f"rope_factors_{n}.weight", pairs)
                for n in ("short", "long")
            )
            if not np.array_equal(short, long):
                return Rope(base, tuple(short), magnitude, tuple(long), original)
            divisors = short
        elif self.loads_rope_factors:
            divisors = divisors * self._factors("rope_freqs.weight", pairs)
        return Rope(base, tuple(divisors), magnitude)

    def uses_longrope(self, kind: str) -> bool:
        return self.loads_rope_factors and kind == "longrope"

    def window(self, layer: int) -> int | None:
        return None

    def slides(self, layer: int, period: int) -> bool:
        """Every `period`-th layer sees everything, unless a key gives another period or a list."""
        key = "attention.sliding_window_pattern"
        if self.header.is_array(key):
            return any(self.header.items(key, "BOOL", "UINT32", "INT32")[layer : layer + 1])
        period = self.header.count(key, period)
        return period == 0 or (layer + 1) % period != 0

    def patterned_window(self, layer: int, period: int, default: int | None = None) -> int | None:
        """With a `default` of 0, the architecture may have no window at all."""
        key = "attention.sliding_window"
        window = self.header.count(key) if default is None else self.header.count(key, default)
        if not window and default != 0:
            raise self.header.error(key, "is 0, but this architecture has sliding layers")
        return window if window and self.slides(layer, period) else None

    def with_sliding_base(self, rope: Rope | None, layer: int) -> Rope | None:
        """For architectures whose sliding layers scale RoPE as the rest do, on their own base."""
        base = self.header.real("rope.freq_base_swa", self.header.real("rope.freq_base", 1e4))
        return replace(rope, rope_base=base) if rope and self.window(layer) else rope

    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        """Query, key and value."""
        if f"{name}.attn_qkv.weight" in self:
            return [
                *self.linear(f"{name}.attn_qkv", wide + 2 * narrow, self.width).split(
                    wide, narrow, narrow
                )
            ]
        return [
            self.linear(f"{name}.attn_{n}", h, self.width)
            for n, h in (("q", wide), ("k", narrow), ("v", narrow))
        ]

    def attention(self, name: str, layer: int) -> Attention:
        size, heads, kv_heads = self.head_size(layer), self.heads[layer], self.kv_heads[layer]
        query, key, value = self.projections(name, layer, heads * size, kv_heads * size)
        assert query
        output = self.linear(f"{name}.attn_output", self.width, heads * size)
        return Attention(
            layer, query, key, value, output, heads, kv_heads, size, size**-0.5,
            self.rope(layer), self.adjacent_pairs, self.window(layer),
            query_norm=self.norm(f"{name}.attn_q_norm", size) if self.head_norms else None,
            key_norm=self.norm(f"{name}.attn_k_norm", size) if self.head_norms and key else None,
        )  # fmt: skip

    def hidden(self, layer: int) -> int:
        return self.header.per_layer("feed_forward_length")[layer]

    def dense(
        self, name: str, hidden: int, suffix: str = "", stack: tuple[int, ...] = ()
    ) -> FeedForward:
        if stack and f"{name}.ffn_gate_up_exps.weight" in self:
            gate, up = self.linear(
                f"{name}.ffn_gate_up_exps", *stack, 2 * hidden, self.width
            ).unzip(hidden)
        else:
            gate, up = (
                self.linear(f"{name}.ffn_{n}{suffix}", *stack, hidden, self.width)
                for n in ("gate", "up")
            )
        down = self.linear(f"{name}.ffn_down{suffix}", *stack, self.width, hidden)
        return FeedForward(gate, up, down, self.activation)

    def experts(self, name: str, layer: int, hidden: int) -> Experts:
        self.has_experts = True
        count = self.header.positive("expert_count")
        router = self.linear(f"{name}.ffn_gate_inp", count, self.width)
        used = self.header.per_layer("expert_used_count")[layer]
        if used < 1:
            raise self.header.error("expert_used_count", f"is {used} in layer {layer}")
        return Experts(router, self.dense(name, hidden, "_exps", (count,)), used)

    def expert_hidden(self, layer: int) -> int:
        return self.header.per_layer("expert_feed_forward_length")[layer]

    def mixer(self, name: str, layer: int) -> Part:
        return self.attention(name, layer)

    def feed_forward(self, name: str, layer: int) -> Part:
        return self.dense(name, self.hidden(layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        mixer = chain(self.norm(f"{name}.attn_norm"), self.mixer(name, layer))
        return [
            mixer,
            chain(self.norm(f"{name}.{self.feed_forward_norm}"), self.feed_forward(name, layer)),
        ]

    def layer(self, name: str, layer: int) -> Part:
        return chain(*map(Residual, self.branches(name, layer)))

    def vocabulary_size(self) -> int:
        tokens = self.header.checkpoint.metadata.get("tokenizer.ggml.tokens")
        return (
            len(tokens)
            if tokens is not None and not isinstance(tokens, np.generic)
            else self.header.count("vocab_size")
        )

    def model(self) -> Model:
        shape = self.vocabulary_size(), self.width
        embedding = head = self.weight("token_embd.weight", *shape)
        if self.head or (self.head is None and "output.weight" in self):
            head = self.weight("output.weight", *shape)
        layers = tuple(self.layer(f"blk.{i}", i) for i in range(self.header.layers))
        caveats = frozenset() if self.has_window else frozenset({NO_WINDOW})
        departures = common_keys.departures(self.header, self.has_experts, self.own_sliding_sizes)
        return Model(
            embedding,
            layers,
            self.norm("output_norm"),
            Linear(head),
            self.context,
            caveats=caveats,
            departures=frozenset(departures | self.departures),
        )

    def check_all_used(self) -> None:
        unused = self.header.without_drafts(self.unused) if self.loads_draft_layers else self.unused
        if unused:
            raise UnloadableError(f"{self.header.architecture} does not use {listing(unused)}")
