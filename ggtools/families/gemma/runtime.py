"""After gemma.cpp, gemma2.cpp, gemma3.cpp, gemma-embedding.cpp and gemma4.cpp in src/models/."""

from dataclasses import replace
from typing import ClassVar

from ggtools.families.common.runtime import Graph
from ggtools.model.attention import Attention, Projections, Rope
from ggtools.model.experts import Experts
from ggtools.model.network import LanguageHead, LayerInput, LayerInputs, Model, TokenInputs
from ggtools.model.parts import Norm, Part, Scale, Sum, chain


class Gemma(Graph):
    architecture = "gemma"
    activation = "gelu_tanh"
    loads_head = False

    def inputs(self) -> TokenInputs:
        return replace(super().inputs(), embedding_scale=self.n_embd**0.5)


class Gemma2(Gemma):
    architecture = "gemma2"
    has_window = True
    default_final_cap: ClassVar[float] = 30.0
    layers_of_27b: ClassVar[int] = 46

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 2, 4096)

    def rope(self, layer: int) -> Rope | None:
        return self.with_sliding_base(super().rope(layer), layer)

    def score_cap(self) -> float | None:
        return self.header.real("attn_logit_softcapping", 50)

    def attention(self, name: str, layer: int) -> Attention:
        is_27b = self.header.layers == self.layers_of_27b
        scalar = self.n_embd // self.heads[0] if is_27b else self.head_size(layer)
        return replace(
            super().attention(name, layer),
            attention_scale=scalar**-0.5,
            attention_soft_cap=self.score_cap(),
        )

    def normed_feed_forward(self, name: str, layer: int) -> Part:
        return chain(self.norm(f"{name}.ffn_norm"), self.feed_forward(name, layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(
                self.norm(f"{name}.attn_norm"),
                self.attention(name, layer),
                self.norm(f"{name}.post_attention_norm"),
            ),
            chain(self.normed_feed_forward(name, layer), self.norm(f"{name}.post_ffw_norm")),
        ]

    def head(self) -> LanguageHead:
        cap = self.header.real("final_logit_softcapping", self.default_final_cap)
        return replace(super().head(), final_soft_cap=cap or None)


class Gemma3(Gemma2):
    architecture = "gemma3"
    head_norms = True
    loads_head = True
    default_final_cap = 0.0
    layers_of_27b = 62
    sliding_pairs_key: ClassVar[str] = "rope.dimension_count"

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 6, 0)

    def score_cap(self) -> float | None:
        return None

    def rope(self, layer: int) -> Rope | None:
        if not self.window(layer):
            return super().rope(layer)
        pairs = self.rotated_pairs(layer, self.sliding_pairs_key)
        magnitude = self.header.real("rope.scaling.attn_factor", 1)
        return Rope(self.header.real("rope.freq_base_swa", 1e4), (1.0,) * pairs, magnitude)


class GemmaEmbedding(Gemma3):
    architecture = "gemma-embedding"
    layers_of_27b = 0
    always_pools = True

    def is_causal(self, layer: int) -> bool:
        return False

    def attention(self, name: str, layer: int) -> Attention:
        from ggtools.model.pooling import TwoWayAttention

        window = self.patterned_window(layer, 6)
        return TwoWayAttention.of(super().attention(name, layer), window and window // 2)

    def dense_steps(self) -> list[Part]:
        header = self.header
        shapes = {
            "dense_2": (header.count("dense_2_feat_out", 0), self.n_embd),
            "dense_3": (self.n_embd, header.count("dense_3_feat_in", 0)),
        }
        for key in ("dense_2_feat_in", "dense_3_feat_out"):
            if header.count(key, 0) not in (0, self.n_embd):
                raise header.error(key, "differs from embedding_length")
        present = {name: shape for name, shape in shapes.items() if f"{name}.weight" in self}
        widths = {shapes["dense_2"][0], shapes["dense_3"][1]}
        if present and (len(present) < len(shapes) or len(widths) > 1):
            raise header.error("dense_3_feat_in", "does not fit dense_2's outputs")
        return [self.linear(name, *shape) for name, shape in present.items()]


class Gemma4(Gemma3):
    architecture = "gemma4"
    loads_rope_factors = True
    own_sliding_sizes = True
    default_final_cap = 30.0
    sliding_pairs_key = "rope.dimension_count_swa"

    @property
    def _first_shared_layer(self) -> int:
        """From here on, layers read the keys and values of earlier ones."""
        return self.header.layers - self.header.count("attention.shared_kv_layers", 0)

    @property
    def _layer_input_size(self) -> int:
        return self.header.count("embedding_length_per_layer_input")

    def window(self, layer: int) -> int | None:
        self.header.items("attention.sliding_window_pattern")  # Here it must be an array.
        return self.patterned_window(layer, 0)

    def is_causal(self, layer: int) -> bool:
        """LLAMA_NON_CAUSAL_TYPE_SWA_ONLY: full layers stay causal."""
        return super().is_causal(layer) or not self.window(layer)

    def head_size(self, layer: int) -> int:
        size = self.header.positive("attention.key_length_swa")
        if self.header.count("attention.value_length_swa") != size:
            raise self.header.error("attention.value_length_swa", "differs from key_length_swa")
        return size if self.window(layer) else super().head_size(layer)

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        is_shared = layer >= self._first_shared_layer
        has_values = f"{name}.attn_v.weight" in self or f"{name}.attn_qkv.weight" in self
        if has_values and not is_shared:
            return super().projections(name, layer, q_size, kv_size)
        query = self.linear(f"{name}.attn_q", q_size, self.n_embd)
        if not is_shared:
            return query, self.linear(f"{name}.attn_k", kv_size, self.n_embd), None
        for ignored in ("attn_k", "attn_v", "attn_k_norm"):
            self.unused.pop(f"{name}.{ignored}.weight", None)
        return query, None, None

    def _kv_source_layer(self, layer: int) -> int | None:
        """The last unshared layer serves the full ones, and the one before it the sliding ones."""
        slides = bool(self.window(layer))
        source = self._first_shared_layer - (2 if slides else 1)
        if self._first_shared_layer == self.header.layers or layer < source:
            return None
        if source < 0 or bool(self.window(source)) != slides:
            problem = "must follow a sliding and a full layer"
            raise self.header.error("attention.shared_kv_layers", problem)
        return source

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        return replace(
            attention,
            attention_scale=1.0,
            value_norm=Norm(attention.head_size, self.epsilon) if attention.key else None,
            kv_source_layer=self._kv_source_layer(layer),
        )

    def _routed(self, name: str, layer: int) -> Experts:
        experts = self.experts(name, layer, self.n_ff_exp(layer))
        scale = Scale(self.vector(f"{name}.ffn_gate_inp.scale", self.n_embd), self.n_embd**-0.5)
        return replace(
            experts,
            router=chain(Norm(self.n_embd, self.epsilon), scale, experts.router),
            input_step=self.norm(f"{name}.pre_ffw_norm_2"),
            scales=self.vector(f"{name}.ffn_down_exps.scale", self.header.count("expert_count")),
        )

    def normed_feed_forward(self, name: str, layer: int) -> Part:
        dense = super().normed_feed_forward(name, layer)
        if f"{name}.ffn_gate_inp.weight" not in self:
            return dense
        return Sum(
            chain(dense, self.norm(f"{name}.post_ffw_norm_1")),
            chain(self._routed(name, layer), self.norm(f"{name}.post_ffw_norm_2")),
        )

    def branches(self, name: str, layer: int) -> list[Part]:
        branches = super().branches(name, layer)
        if size := self._layer_input_size:
            gate = self.linear(f"{name}.inp_gate", size, self.n_embd)
            projection = self.linear(f"{name}.proj", self.n_embd, size)
            own = LayerInput(layer, gate, projection, self.activation)
            branches.append(chain(own, self.norm(f"{name}.post_norm")))
        return branches

    def layer(self, name: str, layer: int) -> Part:
        scale = f"{name}.layer_output_scale.weight"
        weight = self.vector(scale, 1) if scale in self else None
        return chain(super().layer(name, layer), Scale(weight))

    def inputs(self) -> TokenInputs:
        inputs = super().inputs()
        if not self._layer_input_size:
            return inputs
        total = self.header.layers * self._layer_input_size
        layer_inputs = LayerInputs(
            self.weight("per_layer_token_embd.weight", self.n_vocab(), total),
            self.linear("per_layer_model_proj", total, self.n_embd),
            self.norm("per_layer_proj_norm", self._layer_input_size),
        )
        return replace(inputs, layer_inputs=layer_inputs)

    def model(self) -> Model:
        self.header.per_layer("expert_feed_forward_length", 0)  # Read even without experts.
        return super().model()
