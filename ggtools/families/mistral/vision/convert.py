"""Pixtral's image encoder to a projector file."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ggtools.families.common.rules import SAME, Pool, Rule, Transform, pair_halves
from ggtools.families.common.vision.config import EMBEDDING
from ggtools.families.common.vision.convert import ProjectorConverter
from ggtools.families.mistral.vision.config import Mistral3VisionConfig
from ggtools.tensors import Tensor


@dataclass(frozen=True)
class _TokenRule(Rule):
    """A copy of one row of the text model's embedding."""

    token: Callable[[], int] = field(kw_only=True)
    """Finds the row. Only a conversion has the tokenizer that this takes."""

    def gather(self, pool: Pool) -> Tensor | None:
        return pool.tensors[self.source].window(self.token(), self.shape)

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {}


class Pixtral(ProjectorConverter):
    names = ("mistral3", "llava")
    projector_type = "pixtral"
    layers_name = "vision_tower.transformer.layers"
    block_norms = {"attention_norm": "ln1", "ffn_norm": "ln2"}
    feed_forward_names = {role: f"feed_forward.{role}_proj" for role in ("gate", "up", "down")}
    attention_name = "attention"
    output_name = "attention.o_proj"
    linear_biases = False
    norm_biases = False
    rope_theta = 1e4
    vision: Mistral3VisionConfig

    def check(self) -> None:
        super().check()
        settings = self.vision
        if settings.projector_activation not in ("gelu", "gelu_tanh"):
            raise self.config.outer.error("projector_hidden_act", "but llama.cpp always uses GELU")
        if settings.merges_patches and not math.isclose(self.config.epsilon, settings.epsilon):
            needed = f"but llama.cpp gives the projector's norm the tower's {settings.epsilon:g}"
            raise self.config.error("rms_norm_eps", needed)

    def add_keys(self) -> None:
        super().add_keys()
        self.set_count("preproc_image_size", self.vision.longest_edge)
        if self.vision.merges_patches:
            self.set_count("spatial_merge_size", self.vision.merge_size)

    def add_inputs(self) -> None:
        self.linear("vision_tower.patch_conv", "v.patch_embd", self.kernel_shape, bias=False)
        self.norm("vision_tower.ln_pre", "v.pre_ln")

    def add_projections(self, source: str, target: str, rotated: Transform = SAME) -> None:
        super().add_projections(source, target, pair_halves(self.vision.head_size))

    def add_head(self) -> None:
        settings = self.vision
        name = "multi_modal_projector"
        if settings.merges_patches:
            shape = self.width, self.width * settings.merge_size**2
            self.norm(f"{name}.norm", "mm.input_norm")
            self.linear(f"{name}.patch_merger.merging_layer", "mm.patch_merger", shape, bias=False)
            self.unquantized.add("mm.patch_merger.weight")
        bias = settings.has_projector_bias
        self.linear(f"{name}.linear_1", "mm.1", (self.text_width, self.width), bias)
        self.linear(f"{name}.linear_2", "mm.2", (self.text_width, self.text_width), bias)
        row = (self.text_width,)
        self.rules.append(
            _TokenRule(EMBEDDING, "v.token_embd.img_break", row, token=lambda: settings.break_id)
        )
