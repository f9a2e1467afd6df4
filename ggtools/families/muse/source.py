"""After transformers' models/muse_glimmer/modeling_muse_glimmer.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention
from ggtools.model.network import LanguageHead, TokenInputs
from ggtools.model.parts import Norm, Part
from ggtools.model.run import Weight
from ggtools.tensors import InMemory


class MuseGlimmer(Decoder):
    model_type = "muse_glimmer_text"

    def _head_norm(self, name: str, scale: float) -> Norm:
        """It has no weight of its own, where a file has one."""
        size = self.config.head_size()
        return Norm(size, self.config.epsilon, Weight(name, InMemory.of([scale] * size)))

    def attention(self, name: str, layer: int) -> Attention:
        attention = super().attention(name, layer)
        height = attention.head_count * attention.head_size
        return replace(
            attention,
            query_norm=self._head_norm("qk_scale_factor", self.config.real("qk_scale_factor")),
            key_norm=self._head_norm(f"{name}.qk_norm", 1),
            gate=self.linear(f"{name}.gate_proj", height, self.hidden_size),
        )

    def norm(self, name: str, size: int = 0) -> Norm:
        norm = super().norm(name, size)
        closes = ".post_" in name
        return replace(norm, norm_epsilon=self.config.real("post_norm_eps")) if closes else norm

    def branches(self, name: str, layer: int) -> list[Part]:
        around_mixer = "input_layernorm", "post_attention_layernorm"
        around_feed_forward = "pre_feedforward_layernorm", "post_feedforward_layernorm"
        return self.sandwiched_branches(name, layer, *around_mixer, *around_feed_forward)

    def inputs(self) -> TokenInputs:
        return replace(super().inputs(), input_norm=Norm(self.hidden_size, self.config.epsilon))

    def head(self) -> LanguageHead:
        config = self.config
        weight = self.weight("model.norm.weight", self.hidden_size)  # This one has no offset.
        return replace(
            super().head(),
            final_norm=Norm(self.hidden_size, config.epsilon, weight),
            logit_scale=config.real("output_multiplier"),
            final_soft_cap=config.real("final_logit_softcapping"),
        )
