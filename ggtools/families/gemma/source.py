"""After modeling_*.py in transformers' models/gemma*."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention, Projections
from ggtools.model.experts import Experts
from ggtools.model.network import LanguageHead, LayerInput, LayerInputs, TokenInputs
from ggtools.model.parts import Norm, Part, Scale, Sum, chain
from ggtools.source.config import FULL


class Gemma(Decoder):
    model_type = "gemma"

    def inputs(self) -> TokenInputs:
        return replace(super().inputs(), embedding_scale=self.hidden_size**0.5)


class Gemma2(Gemma):
    model_type = "gemma2"

    def _cap(self, key: str) -> float | None:
        return self.config.real(key, 0, positive=False) or None

    def attention(self, name: str, layer: int) -> Attention:
        return replace(
            super().attention(name, layer),
            attention_scale=self.config.real("query_pre_attn_scalar", 1) ** -0.5,
            attention_soft_cap=self._cap("attn_logit_softcapping"),
        )

    def normed_feed_forward(self, name: str, layer: int) -> Part:
        return chain(self.norm(f"{name}.pre_feedforward_layernorm"), self.feed_forward(name, layer))

    def branches(self, name: str, layer: int) -> list[Part]:
        return [
            chain(
                self.norm(f"{name}.input_layernorm"),
                self.mixer(name, layer),
                self.norm(f"{name}.post_attention_layernorm"),
            ),
            chain(
                self.normed_feed_forward(name, layer),
                self.norm(f"{name}.post_feedforward_layernorm"),
            ),
        ]

    def head(self) -> LanguageHead:
        return replace(super().head(), final_soft_cap=self._cap("final_logit_softcapping"))


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    head_norms = True

    @property
    def _is_two_way(self) -> bool:
        return self.config.task is not None and self.config.flag("use_bidirectional_attention")

    def is_causal(self, layer: int) -> bool:
        return not self._is_two_way and super().is_causal(layer)

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        if not self._is_two_way:
            return attention
        from ggtools.model.pooling import TwoWayAttention

        window = self.config.window(layer)  # Gemma3TextConfig halves it.
        return TwoWayAttention.of(attention, window and window // 2)


class Gemma4(Gemma3):
    model_type = "gemma4_text"

    @property
    def _first_shared_layer(self) -> int:
        """From here on, layers read the keys and values of earlier ones."""
        return self.config.num_layers - self.config.count("num_kv_shared_layers", least=0)

    @property
    def _layer_input_size(self) -> int:
        return self.config.count("hidden_size_per_layer_input", 0, least=0)

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        query = self.linear(f"{name}.q_proj", q_size, self.hidden_size)
        if layer >= self._first_shared_layer:
            for ignored in ("k_proj", "v_proj", "k_norm"):  # Released checkpoints hold them.
                self.unused.pop(f"{name}.{ignored}.weight", None)
            return query, None, None
        key = self.linear(f"{name}.k_proj", kv_size, self.hidden_size)
        if self.config.flag("attention_k_eq_v") and self.config.layer_types[layer] == FULL:
            return query, key, None
        return query, key, self.linear(f"{name}.v_proj", kv_size, self.hidden_size)

    def _kv_source_layer(self, layer: int) -> int | None:
        """The last unshared layer of each kind serves the shared ones of that kind."""
        types = self.config.layer_types
        alike = [i for i in range(self._first_shared_layer) if types[i] == types[layer]]
        if not alike:
            problem = "which leaves a kind of layer without keys"
            raise self.config.error("num_kv_shared_layers", problem)
        is_sharing = self._first_shared_layer < len(types) and layer >= alike[-1]
        return alike[-1] if is_sharing else None

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        return replace(
            attention,
            attention_scale=1.0,
            value_norm=Norm(attention.head_size, self.config.epsilon) if attention.key else None,
            kv_source_layer=self._kv_source_layer(layer),
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        size = self.config.intermediate_size
        if self.config.flag("use_double_wide_mlp") and layer >= self._first_shared_layer:
            size *= 2
        return self.dense(f"{name}.mlp", size)

    def _routed(self, name: str) -> Experts:
        config = self.config
        router = chain(
            Norm(self.hidden_size, config.epsilon),
            Scale(self.weight(f"{name}.router.scale", self.hidden_size), self.hidden_size**-0.5),
            self.linear(f"{name}.router.proj", config.num_experts, self.hidden_size),
        )
        return Experts(
            router,
            self.expert_stack(f"{name}.experts", config.count("moe_intermediate_size")),
            config.num_experts_used,
            input_step=self.norm(f"{name}.pre_feedforward_layernorm_2"),
            scales=self.weight(f"{name}.router.per_expert_scale", config.num_experts),
        )

    def normed_feed_forward(self, name: str, layer: int) -> Part:
        dense = super().normed_feed_forward(name, layer)
        if not self.config.flag("enable_moe_block"):
            return dense
        return Sum(
            chain(dense, self.norm(f"{name}.post_feedforward_layernorm_1")),
            chain(self._routed(name), self.norm(f"{name}.post_feedforward_layernorm_2")),
        )

    def branches(self, name: str, layer: int) -> list[Part]:
        branches = super().branches(name, layer)
        if size := self._layer_input_size:
            gate = self.linear(f"{name}.per_layer_input_gate", size, self.hidden_size)
            projection = self.linear(f"{name}.per_layer_projection", self.hidden_size, size)
            own = LayerInput(layer, gate, projection, self.activation)
            branches.append(chain(own, self.norm(f"{name}.post_per_layer_input_norm")))
        return branches

    def layer(self, name: str, layer: int) -> Part:
        return chain(super().layer(name, layer), Scale(self.weight(f"{name}.layer_scalar", 1)))

    def inputs(self) -> TokenInputs:
        inputs = super().inputs()
        if not self._layer_input_size:
            return inputs
        rows = self.config.count("vocab_size_per_layer_input")
        total = self.config.num_layers * self._layer_input_size
        layer_inputs = LayerInputs(
            self.weight("model.embed_tokens_per_layer.weight", rows, total),
            self.linear("model.per_layer_model_projection", total, self.hidden_size),
            self.norm("model.per_layer_projection_norm", self._layer_input_size),
        )
        return replace(inputs, layer_inputs=layer_inputs)


class Gemma4Unified(Gemma4):
    model_type = "gemma4_unified_text"
