"""The Mistral families to GGUF and back."""

from typing import Any

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import NUMBERED_PROJECTIONS, Layer
from ggtools.families.common.rope import FREQUENCY_KINDS, RopeSupport, pop_rope_parameters
from ggtools.formats.header import Header
from ggtools.source.rope import ORIGINAL_CONTEXT


class Mistral(Converter):
    model_type = "mistral"
    architecture = "llama"
    permutes = True
    rope = RopeSupport(FREQUENCY_KINDS)

    @classmethod
    def claims(cls, header: Header) -> bool:
        return not header.count("expert_count", 0)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | {"sliding_window": None}


class Ministral(Mistral):
    model_type = "ministral"


class Mixtral(Mistral):
    model_type = "mixtral"

    def add_keys(self) -> None:
        super().add_keys()
        self.add_expert_keys()

    def add_feed_forward(self, layer: Layer) -> None:
        layer.experts(self.config.intermediate_size, "block_sparse_moe", NUMBERED_PROJECTIONS)

    @classmethod
    def claims(cls, header: Header) -> bool:
        return header.count("expert_count", 0) > 0


class Ministral3(Converter):
    model_type = "ministral3"
    architecture = "mistral3"
    permutes = True
    rope = RopeSupport(FREQUENCY_KINDS, yarn_keys=True)

    def add_keys(self) -> None:
        super().add_keys()
        stated = self.config.rope().stated
        if beta := stated.real("llama_4_scaling_beta", 0, positive=False):
            self.set_key("attention.temperature_scale", beta)
            self.set_key("rope.scaling.original_context_length", stated.count(ORIGINAL_CONTEXT))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        context = header.count("context_length")
        values["rope_parameters"] = pop_rope_parameters(values) | {
            "llama_4_scaling_beta": header.real("attention.temperature_scale", 0),
            ORIGINAL_CONTEXT: header.count("rope.scaling.original_context_length", context),
        }
        return values
