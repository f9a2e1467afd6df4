"""Muse Glimmer to GGUF and back."""

from typing import Any

from ggtools.errors import GGToolsError
from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import SANDWICH_NORMS, Layer
from ggtools.families.common.rules import PLUS_ONE
from ggtools.families.common.windows import add_window, require_window, restore_window
from ggtools.formats.header import Header
from ggtools.source.config import SLIDING
from ggtools.tensors import InMemory

_USUAL_PERIOD = 4
_POST_NORM_EPSILON = 1e-8  # src/models/muse-glimmer.cpp


class MuseGlimmer(Converter):
    model_type = "muse_glimmer_text"
    architecture = "muse-glimmer"
    permutes = True
    has_window = True
    requires_head = True
    is_recent = True

    def check(self) -> None:
        super().check()
        config = self.config
        self.forbid("attention_bias")
        require_window(self)
        if config.real("post_norm_eps") != _POST_NORM_EPSILON:
            raise self.refusal("post_norm_eps", f"always uses {_POST_NORM_EPSILON}")
        if any(
            config.uses_rope(i) != (kind == SLIDING) for i, kind in enumerate(config.layer_types)
        ):
            raise self.refusal("layer_rope_theta", "has RoPE in just the sliding layers")
        if config.rope().kind != "default":
            raise config.rope().stated.error("rope_type", "but llama.cpp never scales RoPE here")

    def add_keys(self) -> None:
        super().add_keys()
        add_window(self, _USUAL_PERIOD)
        self.set_key("logit_scale", self.config.real("output_multiplier"))
        self.set_key("final_logit_softcapping", self.config.real("final_logit_softcapping"))

    def add_norms(self, layer: Layer) -> None:
        layer.norms(SANDWICH_NORMS, PLUS_ONE)

    def add_mixer(self, layer: Layer) -> None:
        config = self.config
        size = config.head_size()
        layer.attention(self.permutes)
        layer.linear(
            "self_attn.gate_proj", "attn_gate", (config.num_heads * size, config.hidden_size)
        )
        for letter, scale in (("q", config.real("qk_scale_factor")), ("k", 1.0)):
            name = f"blk.{layer.index}.attn_{letter}_norm.weight"
            self.constants[name] = InMemory.of([scale] * size)

    @classmethod
    def _restore_query_scale(cls, header: Header) -> float:
        norms = [tensor.array() for name, tensor in header.tensors.items() if "attn_q_norm" in name]
        key_norms = [t.array() for name, t in header.tensors.items() if "attn_k_norm" in name]
        scales = {float(value) for norm in norms for value in norm.flat}
        if len(scales) != 1 or any((norm != 1).any() for norm in key_norms):
            raise GGToolsError(
                f"{header.checkpoint.name} has weights in its query and key norms, which "
                "transformers has no place for"
            )
        return scales.pop()

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header) | restore_window(header, _USUAL_PERIOD)
        theta = header.real("rope.freq_base_swa", values["rope_theta"])
        return values | {
            "rope_theta": theta,
            "layer_rope_theta": [theta if kind == SLIDING else 0 for kind in values["layer_types"]],
            "qk_scale_factor": cls._restore_query_scale(header),
            "output_multiplier": header.real("logit_scale"),
            "final_logit_softcapping": header.real("final_logit_softcapping", 30),
        }
