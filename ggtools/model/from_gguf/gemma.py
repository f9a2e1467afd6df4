"""llama.cpp's Gemma architectures."""

from dataclasses import replace

from ggtools.model.attention import Attention, Rope
from ggtools.model.from_gguf.graph import Graph
from ggtools.model.network import LayerInput, LayerInputs, Model
from ggtools.model.parts import Linear, Norm, Part, Scale, Sum, chain


class Gemma(Graph):
    activation = "gelu_tanh"
    head: bool | None = False
    default_final_cap: float | None = None
    """None: the architecture has no cap."""

    def model(self) -> Model:
        default = self.default_final_cap
        cap = None if default is None else self.header.real("final_logit_softcapping", default)
        return replace(super().model(), embedding_scale=self.width**0.5, final_soft_cap=cap or None)


class Gemma2(Gemma):
    has_window = True
    default_final_cap: float | None = 30.0
    layers_of_27b = 46

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 2, 4096)

    def rope(self, layer: int) -> Rope | None:
        return self.with_sliding_base(super().rope(layer), layer)

    def score_cap(self) -> float | None:
        return self.header.real("attn_logit_softcapping", 50)

    def attention(self, name: str, layer: int) -> Attention:
        is_27b = self.header.layers == self.layers_of_27b
        scalar = self.width // self.heads[0] if is_27b else self.head_size(layer)
        return replace(
            super().attention(name, layer),
            attention_scale=scalar**-0.5,
            attention_soft_cap=self.score_cap(),
        )

    def inner_feed_forward(self, name: str, layer: int) -> Part:
        return chain(self.norm(f"{name}.ffn_norm"), self.feed_forward(name, layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(
                self.norm(f"{name}.attn_norm"),
                self.attention(name, layer),
                self.norm(f"{name}.post_attention_norm"),
            ),
            chain(self.inner_feed_forward(name, layer), self.norm(f"{name}.post_ffw_norm")),
        ]


class Gemma3(Gemma2):
    head, head_norms = None, True
    default_final_cap: float | None = 0.0
    layers_of_27b = 62
    local_pairs_key = "rope.dimension_count"

    def window(self, layer: int) -> int | None:
        return self.patterned_window(layer, 6, 0)

    def score_cap(self) -> float | None:
        return None

    def rope(self, layer: int) -> Rope | None:
        if not self.window(layer):
            return super().rope(layer)
        pairs = self.rotated_pairs(layer, self.local_pairs_key)
        magnitude = self.header.real("rope.scaling.attn_factor", 1)
        return Rope(self.header.real("rope.freq_base_swa", 1e4), (1.0,) * pairs, magnitude)


class Gemma4(Gemma3):
    default_final_cap: float | None = 30.0
    loads_rope_factors = True
    own_sliding_sizes = True
    local_pairs_key = "rope.dimension_count_swa"

    @property
    def _own_kv(self) -> int:
        return self.header.layers - self.header.count("attention.shared_kv_layers", 0)

    @property
    def _extra(self) -> int:
        return self.header.count("embedding_length_per_layer_input")

    def window(self, layer: int) -> int | None:
        self.header.items("attention.sliding_window_pattern", "BOOL", "UINT32", "INT32")  # Needed.
        return self.patterned_window(layer, 0)

    def head_size(self, layer: int) -> int:
        size = self.header.positive("attention.key_length_swa")
        if self.header.count("attention.value_length_swa") != size:
            raise self.header.error("attention.value_length_swa", "differs from key_length_swa")
        return size if self.window(layer) else super().head_size(layer)

    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        has_values = f"{name}.attn_v.weight" in self or f"{name}.attn_qkv.weight" in self
        if layer < self._own_kv and has_values:
            return super().projections(name, layer, wide, narrow)
        query = self.linear(f"{name}.attn_q", wide, self.width)
        if layer < self._own_kv:
            return [query, self.linear(f"{name}.attn_k", narrow, self.width), None]
        for idle in ("attn_k", "attn_v", "attn_k_norm"):
            self.unused.pop(f"{name}.{idle}.weight", None)
        return [query, None, None]

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        source = self._own_kv - (2 if self.window(layer) else 1)
        shares = self._own_kv < self.header.layers and layer >= source
        if shares and (source < 0 or bool(self.window(source)) != bool(self.window(layer))):
            raise self.header.error(
                "attention.shared_kv_layers", "must follow a sliding and a full layer"
            )
        value_norm = Norm(attention.head_size, self.epsilon) if attention.key else None
        return replace(
            attention,
            attention_scale=1.0,
            value_norm=value_norm,
            kv_source_layer=source if shares else None,
        )

    def inner_feed_forward(self, name: str, layer: int) -> Part:
        dense = super().inner_feed_forward(name, layer)
        if f"{name}.ffn_gate_inp.weight" not in self:
            return dense
        experts = self.experts(name, layer, self.expert_hidden(layer))
        scale = Scale(self.vector(f"{name}.ffn_gate_inp.scale", self.width), self.width**-0.5)
        experts = replace(
            experts,
            router=chain(Norm(self.width, self.epsilon), scale, experts.router),
            input_norm=self.norm(f"{name}.pre_ffw_norm_2"),
            scales=self.vector(f"{name}.ffn_down_exps.scale", self.header.count("expert_count")),
        )
        return Sum(
            chain(dense, self.norm(f"{name}.post_ffw_norm_1")),
            chain(experts, self.norm(f"{name}.post_ffw_norm_2")),
        )

    def branches(self, name: str, layer: int) -> list[Part]:
        if not self._extra:
            return super().branches(name, layer)
        gate = self.linear(f"{name}.inp_gate", self._extra, self.width)
        back = self.linear(f"{name}.proj", self.width, self._extra)
        own = chain(LayerInput(layer, gate, back, self.activation), self.norm(f"{name}.post_norm"))
        return [*super().branches(name, layer), own]

    def layer(self, name: str, layer: int) -> Part:
        scale = f"{name}.layer_output_scale.weight"
        return chain(
            super().layer(name, layer), Scale(self.vector(scale, 1) if scale in self else None)
        )

    def model(self) -> Model:
        self.header.per_layer("expert_feed_forward_length", 0)  # Read even without experts.
        model, total = super().model(), self.header.layers * self._extra
        if not total:
            return model
        table = self.weight("per_layer_token_embd.weight", self.vocabulary_size(), total)
        projection = self.linear("per_layer_model_proj", total, self.width)
        return replace(
            model,
            layer_inputs=LayerInputs(
                table, projection, self.norm("per_layer_proj_norm", self._extra)
            ),
        )


GRAPHS: dict[str, type[Graph]] = {
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}
