"""The Gemma families in transformers."""

from dataclasses import replace

from ggtools.model.attention import Attention
from ggtools.model.from_hf.decoder import Decoder
from ggtools.model.network import LayerInput, LayerInputs, Model
from ggtools.model.parts import Experts, Linear, Norm, Part, Scale, Sum, chain
from ggtools.source.config import FULL


class Gemma(Decoder):
    norm_offset = 1.0

    def model(self) -> Model:
        return replace(super().model(), embedding_scale=self.width**0.5)


class Gemma2(Gemma):
    def _cap(self, key: str) -> float | None:
        return self.config.real(key, 0, positive=False) or None

    def attention(self, name: str, layer: int) -> Attention:
        return replace(
            super().attention(name, layer),
            attention_scale=self.config.real("query_pre_attn_scalar", 1) ** -0.5,
            attention_soft_cap=self._cap("attn_logit_softcapping"),
        )

    def inner_feed_forward(self, name: str, layer: int) -> Part:
        return chain(self.norm(f"{name}.pre_feedforward_layernorm"), self.feed_forward(name, layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        before, after = (self.norm(f"{name}.{n}_layernorm") for n in ("input", "post_attention"))
        return [
            chain(before, self.mixer(name, layer), after),
            chain(
                self.inner_feed_forward(name, layer),
                self.norm(f"{name}.post_feedforward_layernorm"),
            ),
        ]

    def model(self) -> Model:
        return replace(super().model(), final_soft_cap=self._cap("final_logit_softcapping"))


class Gemma3(Gemma2):
    head_norms = True


class Gemma4(Gemma3):
    norm_offset = 0.0

    @property
    def _own_kv(self) -> int:
        return self.config.layers - self.config.count("num_kv_shared_layers", least=0)

    @property
    def _extra(self) -> int:
        return self.config.count("hidden_size_per_layer_input", 0, least=0)

    def projections(self, name: str, layer: int, wide: int, narrow: int) -> list[Linear | None]:
        own = layer < self._own_kv
        key_is_value = (
            self.config.flag("attention_k_eq_v") and self.config.layer_types[layer] == FULL
        )
        return [
            self.linear(f"{name}.q_proj", wide, self.width),
            self.linear(f"{name}.k_proj", narrow, self.width) if own else None,
            self.linear(f"{name}.v_proj", narrow, self.width) if own and not key_is_value else None,
            self.linear(f"{name}.o_proj", self.width, wide),
        ]

    def attention(self, name: str, layer: int) -> Attention:
        attention, types = super().attention(name, layer), self.config.layer_types
        source = max((i for i in range(self._own_kv) if types[i] == types[layer]), default=None)
        if source is None:
            raise self.config.error(
                "num_kv_shared_layers", "which leaves a kind of layer without keys"
            )
        shares = self._own_kv < len(types) and layer >= source
        return replace(
            attention,
            attention_scale=1.0,
            value_norm=Norm(attention.head_size, self.config.epsilon) if attention.key else None,
            kv_source_layer=source if shares else None,
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        doubled = self.config.flag("use_double_wide_mlp") and layer >= self._own_kv
        return self.dense(f"{name}.mlp", self.config.hidden * (1 + doubled))

    def inner_feed_forward(self, name: str, layer: int) -> Part:
        dense, config = super().inner_feed_forward(name, layer), self.config
        if not config.flag("enable_moe_block"):
            return dense
        count, used = config.experts
        router = chain(
            Norm(self.width, config.epsilon),
            Scale(self.weight(f"{name}.router.scale", self.width), self.width**-0.5),
            self.linear(f"{name}.router.proj", count, self.width),
        )
        experts = Experts(
            router,
            self.expert_stack(f"{name}.experts", config.count("moe_intermediate_size")),
            used,
            input_norm=self.norm(f"{name}.pre_feedforward_layernorm_2"),
            scales=self.weight(f"{name}.router.per_expert_scale", count),
        )
        first, second = (self.norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))
        return Sum(chain(dense, first), chain(experts, second))

    def branches(self, name: str, layer: int) -> list[Part]:
        branches = super().branches(name, layer)
        if self._extra:
            gate = self.linear(f"{name}.per_layer_input_gate", self._extra, self.width)
            projection = self.linear(f"{name}.per_layer_projection", self.width, self._extra)
            own = LayerInput(layer, gate, projection, self.activation)
            branches.append(chain(own, self.norm(f"{name}.post_per_layer_input_norm")))
        return branches

    def layer(self, name: str, layer: int) -> Part:
        return chain(super().layer(name, layer), Scale(self.weight(f"{name}.layer_scalar", 1)))

    def model(self) -> Model:
        if not self._extra:
            return super().model()
        rows = self.config.count("vocab_size_per_layer_input")
        total = self.config.layers * self._extra
        inputs = LayerInputs(
            self.weight("model.embed_tokens_per_layer.weight", rows, total),
            self.linear("model.per_layer_model_projection", total, self.width),
            self.norm("model.per_layer_projection_norm", self._extra),
        )
        return replace(super().model(), layer_inputs=inputs)


BUILDERS: dict[str, type[Decoder]] = {
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
}
