"""The image encoders of Gemma 3 and Gemma 4 to projector files."""

from collections.abc import Mapping

import numpy as np

from ggtools.families.common.rules import PLUS_ONE, SAME, Axis, Pool, Rule, Transform, reorder
from ggtools.families.common.vision.convert import (
    ProjectorConverter,
    SiglipConverter,
    channels_first,
)
from ggtools.tensors import Mapped, Reshaped, Shape, Tensor

_NOMINAL_SIZE = 224  # As llama.cpp's own converter has it for Gemma 4, whose sizes vary.
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class _BoundRule(Rule):
    """A scalar, which is infinite at an open end, becomes a finite vector of one item."""

    def gather(self, pool: Pool) -> Tensor | None:
        scalar = pool.take(self.source, ())
        return scalar and Mapped(Reshaped(scalar, self.shape), np.nan_to_num)

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self.source: Reshaped(tensors[self.target], ())}


class Gemma3(SiglipConverter):
    names = ("gemma3",)
    projector_type = "gemma3"
    restored_settings = {"vision_use_head": False}
    tower_name = "vision_tower"
    layers_name = "vision_tower.encoder.layers"

    def add_head(self) -> None:
        super().add_head()
        name = "multi_modal_projector"
        norm = f"{name}.mm_soft_emb_norm.weight"
        self.add(norm, "mm.soft_emb_norm.weight", (self.width,), PLUS_ONE)
        shape = self.width, self.text_width
        self.add(f"{name}.mm_input_projection_weight", "mm.input_projection.weight", shape)
        self.unquantized.add("mm.input_projection.weight")  # The graph transposes it.


class Gemma4(ProjectorConverter):
    names = ("gemma4",)
    projector_type = "gemma4v"
    layers_name = "vision_tower.encoder.layers"
    block_norms = {
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
    }
    feed_forward_names = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
    norm_biases = False
    rope_theta = 100.0

    def check(self) -> None:
        super().check()
        if self.vision.activation not in ("gelu_tanh", "gelu"):
            raise self.refusal("hidden_act", "always uses GELU")

    def image_size(self) -> int:
        return _NOMINAL_SIZE

    def add_keys(self) -> None:
        super().add_keys()
        self.set_count("projector.scale_factor", self.vision.merge_size)
        self.set_count("attention.head_count_kv", self.vision.num_kv_heads)
        self.set_count("attention.head_dim", self.vision.head_size)

    def block_linear(
        self, source: str, target: str, shape: Shape, transform: Transform = SAME
    ) -> None:
        self.add(f"{source}.linear.weight", f"{target}.weight", shape, transform)
        for bound in _BOUNDS if self.vision.flag("use_clipped_linears") else ():
            self.rules.append(_BoundRule(f"{source}.{bound}", f"{target}.{bound}", (1,)))

    def add_inputs(self) -> None:
        name = "vision_tower.patch_embedder"
        self.add_patch_matrix(f"{name}.input_proj.weight")
        tables = 2, self.vision.count("position_embedding_size"), self.width
        self.add(f"{name}.position_embedding_table", "v.position_embd.weight", tables)

    def add_block(self, source: str, target: str, layer: int) -> None:
        super().add_block(source, target, layer)
        for each in ("q_norm", "k_norm"):
            self.norm(f"{source}.self_attn.{each}", f"{target}.attn_{each}", self.vision.head_size)

    def add_head(self) -> None:
        for name in ("std_bias", "std_scale") if self.vision.flag("standardize") else ():
            self.add(f"vision_tower.{name}", f"v.{name}", (self.width,))
        shape = self.text_width, self.width
        self.add("embed_vision.embedding_projection.weight", "mm.input_projection.weight", shape)


class Gemma4Unified(ProjectorConverter):
    names = ("gemma4_unified",)
    projector_type = "gemma4uv"

    def check(self) -> None:
        if self.vision.num_layers:
            raise self.refusal("num_hidden_layers", "has no blocks")

    def image_size(self) -> int:
        return _NOMINAL_SIZE

    def add_keys(self) -> None:
        super().add_keys()
        self.set_count("projector.scale_factor", 1)  # patch_size is already that of a token.

    def _add_positions(self) -> None:
        """Each place has its vectors for x and y together; llama.cpp has a table for each."""
        places = self.vision.count("mm_posemb_size")
        stored = places, 2, self.width
        tables = 2, places, self.width
        flat = 2 * places, self.width
        order = reorder([*range(0, 2 * places, 2), *range(1, 2 * places, 2)])
        transform = Transform(
            Axis.ROWS,
            lambda tensor: order.forward(tensor.window(0, flat)).window(0, tables),
            lambda tensor: order.backward(tensor.window(0, flat)).window(0, stored),
        )
        names = "embed_vision.pos_embedding", "v.position_embd.weight"
        self.rules.append(Rule(*names, tables, transform, stored))

    def add_inputs(self) -> None:
        pixels = self.vision.patch_size**2
        order = channels_first(pixels)
        self.linear("embed_vision.patch_ln1", "v.patch_norm.1", (3 * pixels,), True, order)
        dense = "embed_vision.patch_dense"
        self.add(f"{dense}.weight", "v.patch_embd.weight", (self.width, 3 * pixels), order)
        self.add(f"{dense}.bias", "v.patch_embd.bias", (self.width,))
        self.norm("embed_vision.patch_ln2", "v.patch_norm.2")
        self._add_positions()
        self.norm("embed_vision.pos_norm", "v.patch_norm.3")

    def add_head(self) -> None:
        shape = self.text_width, self.width
        self.add("embed_vision.embedding_projection.weight", "mm.input_projection.weight", shape)
