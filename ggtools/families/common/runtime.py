"""A plain decoder as llama.cpp runs it, in pieces that each architecture replaces.

It reads standard keys and GGUF's tensor names. Facts that no file holds are taken from llama.cpp's
src/models/, src/llama-model.cpp and src/llama-graph.cpp, never from our converter.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ggtools import families
from ggtools.dtypes import F32
from ggtools.errors import GGToolsError, listing
from ggtools.families.common import runtime_keys
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.key_types import POOLING_TYPES
from ggtools.formats.scales import folded
from ggtools.model.attention import Attention, Projections, Rope, yarn_divisors
from ggtools.model.experts import Experts
from ggtools.model.network import NO_WINDOW, LanguageHead, Model, TokenInputs
from ggtools.model.parts import FeedForward, Linear, Norm, Part, Residual, chain
from ggtools.model.run import Weight
from ggtools.tensors import Shape

if TYPE_CHECKING:
    from ggtools.model.pooling import PooledHead, TextNetwork

_ALWAYS_LOAD_BIAS = ("attn_q", "attn_k", "attn_v", "attn_qkv")  # create_tensor_qkv


def _without_leading_ones(shape: Shape) -> Shape:
    """ggml pads every shape with dimensions of 1."""
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


class Graph:
    architecture: ClassVar[str]
    activation: ClassVar[str] = "silu"
    epsilon_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    feed_forward_norm: ClassVar[str] = "ffn_norm"
    adjacent_pairs: ClassVar[bool] = False
    """LLAMA_ROPE_TYPE_NORM, as against NEOX, in llama_model_rope_type."""
    head_norms: ClassVar[bool] = False
    has_window: ClassVar[bool] = False
    own_sliding_sizes: ClassVar[bool] = False
    """Whether sliding layers have heads of another size."""
    is_hybrid: ClassVar[bool] = False
    """Whether a layer with no KV heads is one without attention."""
    final_norm_name: ClassVar[str] = "output_norm"
    requires_head: ClassVar[bool] = False
    requires_biases: ClassVar[bool] = False
    loads_head: ClassVar[bool] = True
    loads_all_biases: ClassVar[bool] = False
    """Those of Q, K and V are always loaded; the rest only by some architectures."""
    loads_experts: ClassVar[bool] = False
    """Whether expert_count turns every feed-forward layer into experts of its size."""
    loads_rope_factors: ClassVar[bool] = False
    loads_draft_layers: ClassVar[bool] = False
    loads_dense: ClassVar[bool] = False
    """Whether dense_2 may follow the pooling."""
    loads_classifier: ClassVar[bool] = False
    """Whether it loads cls.output, and takes the softmax of that."""
    always_pools: ClassVar[bool] = False
    """Whether it gives no logits."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.unused = dict.fromkeys(header.tensors)
        self.has_experts = False
        self.departures: set[str] = set()

        self.n_embd = header.positive("embedding_length")
        self.context_length = header.positive("context_length")
        self.epsilon = header.real(self.epsilon_key)
        self.heads = header.per_layer("attention.head_count")
        self.kv_heads = self.heads
        if "attention.head_count_kv" in header:
            self.kv_heads = header.per_layer("attention.head_count_kv")
        counts = zip(self.heads, self.kv_heads, strict=True)
        attending = [(heads, kv) for heads, kv in counts if kv or not self.is_hybrid]
        if self.heads[0] < 1 or any(min(each) < 1 or each[0] % each[1] for each in attending):
            raise header.error("attention.head_count", "does not fit block_count and head_count_kv")
        runtime_keys.check_types(header)

    def expect(self, key: str, is_usual: bool) -> None:
        """Report a key of this architecture's own that is not modelled, unless it has no effect."""
        if not is_usual:
            self.departures.add(runtime_keys.describe(self.header, self.header.full_key(key)))

    # Tensors

    def __contains__(self, name: str) -> bool:
        return name in self.header.tensors

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self:
            raise UnloadableError(f"tensor {name} is missing")
        tensor = self.header.tensors[name]
        if _without_leading_ones(tensor.shape) != _without_leading_ones(shape):
            raise UnloadableError(
                f"tensor {name} has dimensions {list(tensor.shape[::-1])}, "
                f"but the keys call for {list(shape[::-1])}"
            )
        self.unused.pop(name, None)
        return Weight(name, tensor if tensor.shape == shape else tensor.window(0, shape))

    def vector(self, name: str, *shape: int) -> Weight:
        """A tensor that is added or multiplied elementwise, which ggml does only in F32."""
        weight = self.weight(name, *shape)
        if weight.tensor.dtype != F32:
            raise UnloadableError(f"tensor {name} is {weight.tensor.dtype}, but must be F32")
        return weight

    def linear(self, name: str, *shape: int) -> Linear:
        loads_bias = self.loads_all_biases or name.endswith(_ALWAYS_LOAD_BIAS)
        has_bias = self.requires_biases or (loads_bias and f"{name}.bias" in self)
        bias = self.vector(f"{name}.bias", *shape[:-1]) if has_bias else None
        return Linear(self.weight(f"{name}.weight", *shape), bias)

    def norm(self, name: str, size: int = 0) -> Norm:
        size = size or self.n_embd
        return Norm(size, self.epsilon, self.vector(f"{name}.weight", size))

    # RoPE

    def rotated_pairs(self, layer: int, key: str = "rope.dimension_count") -> int:
        size = self.head_size(layer)
        usual = self.header.count("rope.dimension_count", size)  # Also of sliding layers.
        if (count := self.header.positive(key, usual, most=size)) % 2:
            raise self.header.error(key, f"is {count}, but must be even")
        return count // 2

    def yarn_settings(self, factor: float) -> tuple[tuple[float, float], float]:
        """The betas, and the factor on queries and keys (src/llama-context.cpp)."""
        return (32, 1), 1 + 0.1 * math.log(factor)

    def uses_longrope(self, kind: str) -> bool:
        return self.loads_rope_factors and kind == "longrope"

    def _factors(self, name: str, pairs: int) -> np.ndarray:
        if name not in self:
            return np.ones(pairs)
        return self.vector(name, pairs).tensor.array().astype(float)

    def rope_factor(self) -> float:
        older = self.header.real("rope.scale_linear", 0)
        return self.header.real("rope.scaling.factor", older) or 1.0

    def rope(self, layer: int) -> Rope | None:
        header = self.header
        pairs = self.rotated_pairs(layer)
        base = header.real("rope.freq_base", 1e4)
        kind = header.text("rope.scaling.type", "linear")
        factor = self.rope_factor()
        if not base > 1:
            raise header.error("rope.freq_base", f"is {base:g}, but must exceed 1")
        if not factor > 0:
            raise header.error("rope.scaling.factor", f"is {factor:g}, but must be positive")
        original = header.count("rope.scaling.original_context_length", 0) or self.context_length
        divisors = np.full(pairs, 1.0 if kind == "none" else factor)
        magnitude = header.real("rope.scaling.attn_factor", 1)
        if kind == "yarn":
            betas, boost = self.yarn_settings(factor)
            divisors = yarn_divisors(base, pairs, factor, original, betas)
            magnitude *= boost
        if self.uses_longrope(kind):
            short = divisors * self._factors("rope_factors_short.weight", pairs)
            long = divisors * self._factors("rope_factors_long.weight", pairs)
            if not np.array_equal(short, long):
                return Rope(base, tuple(short), magnitude, tuple(long), original)
            divisors = short
        elif self.loads_rope_factors:
            divisors = divisors * self._factors("rope_freqs.weight", pairs)
        return Rope(base, tuple(divisors), magnitude)

    def with_sliding_base(self, rope: Rope | None, layer: int) -> Rope | None:
        """For architectures whose sliding layers scale RoPE as the rest do, on their own base."""
        base = self.header.real("rope.freq_base_swa", self.header.real("rope.freq_base", 1e4))
        return replace(rope, rope_base=base) if rope and self.window(layer) else rope

    # Attention

    def is_causal(self, layer: int) -> bool:
        return self.header.flag("attention.causal", True)

    def window(self, layer: int) -> int | None:
        return None

    def _slides(self, layer: int, period: int) -> bool:
        """load_swa_pattern: every `period`-th layer sees all, unless a key says otherwise."""
        key = "attention.sliding_window_pattern"
        if self.header.is_array(key):
            return any(self.header.items(key)[layer : layer + 1])
        period = self.header.count(key, period)
        return period == 0 or (layer + 1) % period != 0

    def patterned_window(self, layer: int, period: int, default: int | None = None) -> int | None:
        """With a `default` of 0, the architecture may have no window at all."""
        key = "attention.sliding_window"
        window = self.header.count(key) if default is None else self.header.count(key, default)
        if not window and default != 0:
            raise self.header.error(key, "is 0, but this architecture has sliding layers")
        if window and not any(self._slides(each, period) for each in range(self.header.layers)):
            raise self.header.error(f"{key}_pattern", "leaves no sliding layer")
        return window if window and self._slides(layer, period) else None

    def head_size(self, layer: int) -> int:
        usual = self.n_embd // self.heads[0]
        size = self.header.positive("attention.key_length", usual)
        if self.header.count("attention.value_length", usual) != size:
            raise self.header.error("attention.value_length", "differs from key_length")
        return size

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        if f"{name}.attn_qkv.weight" in self:
            fused = self.linear(f"{name}.attn_qkv", q_size + 2 * kv_size, self.n_embd)
            query, key, value = fused.split(q_size, kv_size, kv_size)
            return query, key, value
        return (
            self.linear(f"{name}.attn_q", q_size, self.n_embd),
            self.linear(f"{name}.attn_k", kv_size, self.n_embd),
            self.linear(f"{name}.attn_v", kv_size, self.n_embd),
        )

    def attention(self, name: str, layer: int) -> Attention:
        size = self.head_size(layer)
        q_size = self.heads[layer] * size
        query, key, value = self.projections(name, layer, q_size, self.kv_heads[layer] * size)
        return Attention(
            layer=layer,
            query=query,
            key=key,
            value=value,
            output=self.linear(f"{name}.attn_output", self.n_embd, q_size),
            head_count=self.heads[layer],
            kv_head_count=self.kv_heads[layer],
            head_size=size,
            attention_scale=size**-0.5,
            rope=self.rope(layer),
            adjacent_pairs=self.adjacent_pairs,
            causal=self.is_causal(layer),
            sliding_window=self.window(layer),
            query_norm=self.norm(f"{name}.attn_q_norm", size) if self.head_norms else None,
            key_norm=self.norm(f"{name}.attn_k_norm", size) if self.head_norms and key else None,
        )

    def with_norms_across_heads(self, name: str, attention: Attention) -> Attention:
        size = attention.head_size
        return replace(
            attention,
            query_norm=self.norm(f"{name}.attn_q_norm", attention.head_count * size),
            key_norm=self.norm(f"{name}.attn_k_norm", attention.kv_head_count * size),
        )

    # Feed-forward layers

    def n_ff(self, layer: int) -> int:
        return self.header.per_layer("feed_forward_length")[layer]

    def n_ff_exp(self, layer: int) -> int:
        return self.header.per_layer("expert_feed_forward_length")[layer]

    def dense(self, name: str, n_ff: int, suffix: str = "", stack: Shape = ()) -> FeedForward:
        """`stack` is the leading axis of a tensor of experts."""
        if stack and f"{name}.ffn_gate_up_exps.weight" in self:
            fused = self.linear(f"{name}.ffn_gate_up_exps", *stack, 2 * n_ff, self.n_embd)
            gate, up = fused.unzip(n_ff)
        else:
            gate = self.linear(f"{name}.ffn_gate{suffix}", *stack, n_ff, self.n_embd)
            up = self.linear(f"{name}.ffn_up{suffix}", *stack, n_ff, self.n_embd)
        down = self.linear(f"{name}.ffn_down{suffix}", *stack, self.n_embd, n_ff)
        return FeedForward(gate, up, down, self.activation)

    def fused_dense(self, name: str, n_ff: int) -> FeedForward:
        gate, up = self.linear(f"{name}.ffn_up", 2 * n_ff, self.n_embd).split(n_ff, n_ff)
        down = self.linear(f"{name}.ffn_down", self.n_embd, n_ff)
        return FeedForward(gate, up, down, self.activation)

    def gateless_dense(self, name: str, n_ff: int, suffix: str = "") -> FeedForward:
        up = self.linear(f"{name}.ffn_up{suffix}", n_ff, self.n_embd)
        down = self.linear(f"{name}.ffn_down{suffix}", self.n_embd, n_ff)
        return FeedForward(None, up, down, self.activation)

    def routed(self, name: str, layer: int, stack: FeedForward) -> Experts:
        """build_moe_ffn in src/llama-graph.cpp."""
        self.has_experts = True
        router = self.linear(f"{name}.ffn_gate_inp", stack.up.weight.tensor.shape[0], self.n_embd)
        used = self.header.per_layer("expert_used_count")[layer]
        if used < 1:
            raise self.header.error("expert_used_count", f"is {used} in layer {layer}")
        groups, groups_used = runtime_keys.expert_groups(self.header)
        return Experts(
            router, stack, used, expert_group_count=groups, expert_groups_used=groups_used
        )

    def experts(self, name: str, layer: int, n_ff: int) -> Experts:
        count = self.header.positive("expert_count")
        return self.routed(name, layer, self.dense(name, n_ff, "_exps", (count,)))

    # A layer

    def mixer(self, name: str, layer: int) -> Part:
        """Attention, or whatever else mixes tokens in this kind of layer."""
        return self.attention(name, layer)

    def feed_forward(self, name: str, layer: int) -> Part:
        if self.loads_experts and self.header.count("expert_count", 0):
            return self.experts(name, layer, self.n_ff(layer))
        return self.dense(name, self.n_ff(layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        """What each of a layer's residual connections goes around."""
        return [
            chain(self.norm(f"{name}.attn_norm"), self.mixer(name, layer)),
            chain(self.norm(f"{name}.{self.feed_forward_norm}"), self.feed_forward(name, layer)),
        ]

    def sandwiched_branches(self, name: str, layer: int) -> list[Part]:
        """With a norm after each branch, as well as before."""
        return [
            chain(
                self.norm(f"{name}.attn_norm"),
                self.mixer(name, layer),
                self.norm(f"{name}.post_attention_norm"),
            ),
            chain(
                self.norm(f"{name}.ffn_norm"),
                self.feed_forward(name, layer),
                self.norm(f"{name}.post_ffw_norm"),
            ),
        ]

    def post_normed_branches(self, name: str, layer: int) -> list[Part]:
        """With a norm after each branch, and none before."""
        return [
            chain(self.mixer(name, layer), self.norm(f"{name}.post_attention_norm")),
            chain(self.feed_forward(name, layer), self.norm(f"{name}.post_ffw_norm")),
        ]

    def layer(self, name: str, layer: int) -> Part:
        return chain(*map(Residual, self.branches(name, layer)))

    # The model

    def n_vocab(self) -> int:
        tokens = self.header.checkpoint.metadata.get("tokenizer.ggml.tokens")
        if tokens is None or isinstance(tokens, np.generic):
            return self.header.count("vocab_size")
        return len(tokens)

    def inputs(self) -> TokenInputs:
        return TokenInputs(self.weight("token_embd.weight", self.n_vocab(), self.n_embd))

    def head(self) -> LanguageHead:
        is_apart = self.requires_head or (self.loads_head and "output.weight" in self)
        name = "output.weight" if is_apart else "token_embd.weight"
        weight = self.weight(name, self.n_vocab(), self.n_embd)
        return LanguageHead(self.norm(self.final_norm_name), Linear(weight))

    def model(self) -> Model:
        inputs = self.inputs()
        head = self.head()
        layers = tuple(self.layer(f"blk.{i}", i) for i in range(self.header.layers))
        caveats = frozenset() if self.has_window else frozenset({NO_WINDOW})
        return Model(inputs, layers, head, self.context_length, caveats, self.all_departures())

    def all_departures(self) -> frozenset[str]:
        common = runtime_keys.departures(self.header, self.has_experts, self.own_sliding_sizes)
        unmodelled = set() if self.pools else runtime_keys.pooling_departures(self.header)
        return frozenset(common | unmodelled | self.departures)

    # Embedders and rerankers: build_pooling and build_dense_out in src/llama-graph.cpp

    @property
    def pools(self) -> bool:
        return self.always_pools or self.header.count("pooling_type", 0) != 0

    def label_count(self) -> int:
        return len(self.header.items("classifier.output_labels", default=[])) or 1

    def classifier_pooling(self) -> int:
        return self.header.count("classifier.pooling_type", 0)

    def classifier_steps(self) -> list[Part | None]:
        if not (self.loads_classifier and "cls.output.weight" in self):
            return []
        return [Linear(self.weight("cls.output.weight", self.label_count(), self.n_embd))]

    def dense_steps(self) -> list[Part]:
        size = self.header.count("embedding_length_out", 0) or self.n_embd
        if not (self.loads_dense and "dense_2.weight" in self):
            self.expect("embedding_length_out", size == self.n_embd)
            return []
        bias = self.vector("dense_2.bias", size) if "dense_2.bias" in self else None
        return [Linear(self.weight("dense_2.weight", size, self.n_embd), bias)]

    def pooled_head(self, final_norm: Norm | None) -> "PooledHead":
        from ggtools.model.pooling import PooledHead

        if (number := self.header.count("pooling_type", 0)) >= len(POOLING_TYPES):
            raise self.header.error("pooling_type", f"is {number}, which llama.cpp does not know")
        classifier = self.classifier_steps()  # It is loaded whatever the pooling.
        dense = self.dense_steps()
        # llama.cpp's converter gives a cross-encoder no pooling, and leaves that to --rerank.
        if POOLING_TYPES[number] != "rank" and (number or not classifier):
            return PooledHead(final_norm, POOLING_TYPES[number], chain(*dense))
        pooling = "last" if self.is_causal(0) else "cls"
        if self.classifier_pooling() == POOLING_TYPES.index("mean"):
            pooling = "mean"
        steps = chain(*classifier, *dense)
        return PooledHead(
            final_norm, pooling, steps, gives_scores=True, applies_softmax=self.loads_classifier
        )

    def network(self) -> "TextNetwork":
        model = self.model()
        if not self.pools:
            return model
        return self.pooled_head(model.head.final_norm).on_body_of(model)

    def check_all_used(self) -> None:
        unused = self.header.without_drafts(self.unused) if self.loads_draft_layers else self.unused
        if unused:
            raise UnloadableError(f"{self.architecture} does not use {listing(unused)}")


def build_from_gguf(checkpoint: Checkpoint) -> "TextNetwork":
    """Raises UnloadableError for whatever would stop llama.cpp loading the file."""
    header = Header(replace(checkpoint, tensors=folded(checkpoint.tensors)))
    found = families.find("runtime", Graph, header.architecture)
    if found is None:
        raise GGToolsError(
            f"{checkpoint.name} has the architecture {header.architecture}, which ggtools cannot "
            "run. `dump`, `edit`, `split` and `convert` take any architecture"
        )
    graph = found(header)
    model = graph.network()
    graph.check_all_used()
    return model
