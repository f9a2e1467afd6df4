"""After modeling_*.py in transformers' models/{gemma3,gemma4,gemma4_unified}."""

from collections.abc import Callable

import numpy as np

from ggtools.families.common.vision.source import Encoder, SiglipEncoder, by_colour
from ggtools.model.parts import Chain, Linear, Norm, Part, Residual, Scale, chain
from ggtools.model.run import Weight
from ggtools.model.vision import (
    Average,
    AxisPositions,
    Block,
    Clipped,
    GridRope,
    PatchAttention,
    Perceptron,
    Sizing,
    Standardize,
)
from ggtools.tensors import select_rows, shifted, transposed


class Gemma3(SiglipEncoder):
    names = ("gemma3",)
    tower_name = "vision_tower"
    layers_name = "vision_tower.encoder.layers"

    def head(self) -> Chain:
        config = self.config
        norm = self.weight("multi_modal_projector.mm_soft_emb_norm.weight")
        projection = self.weight("multi_modal_projector.mm_input_projection_weight")
        return chain(
            self.norm("vision_tower.post_layernorm"),
            Average(config.merge_size),
            Norm(config.width, config.epsilon, Weight(norm.name, shifted(norm.tensor, 1))),
            Linear(Weight(projection.name, transposed(projection.tensor))),
        )

    def sizing(self) -> Sizing:
        return Sizing(self.config.count("image_size"))


class Gemma4(Encoder):
    names = ("gemma4",)
    layers_name = "vision_tower.encoder.layers"
    centered = False

    def _range(self, name: str) -> list[float]:
        ends = (self.weight(f"{name}_{end}").tensor.values() for end in ("min", "max"))
        return [float(np.nan_to_num(end).flat[0]) for end in ends]

    def _clippable(self, name: str) -> Part:
        linear = self.linear(f"{name}.linear", bias=False)
        if not self.config.flag("use_clipped_linears"):
            return linear
        return Clipped(linear, self._range(f"{name}.input"), self._range(f"{name}.output"))

    def inputs(self) -> Chain:
        name = "vision_tower.patch_embedder"
        embedding = self.patch_matrix(f"{name}.input_proj", bias=False)
        tables = self.weight(f"{name}.position_embedding_table")
        by_column, by_row = (Weight(tables.name, tables.tensor.item(axis)) for axis in range(2))
        positions = AxisPositions(by_column, by_row)
        return chain(self.pixels().centered(), self.patches(), embedding, positions)

    def _attention(self, name: str) -> PatchAttention:
        config = self.config
        return PatchAttention(
            query=chain(self._clippable(f"{name}.q_proj"), self.norm(f"{name}.q_norm")),
            key=chain(self._clippable(f"{name}.k_proj"), self.norm(f"{name}.k_norm")),
            value=chain(self._clippable(f"{name}.v_proj"), Norm(config.head_size, config.epsilon)),
            output=self._clippable(f"{name}.o_proj"),
            head_size=config.head_size,
            attention_scale=1.0,
            rope=GridRope(config.rope_theta, "within each half", columns_first=True),
        )

    def block(self, name: str, layer: int) -> Block:
        gate, up, down = (self._clippable(f"{name}.mlp.{x}_proj") for x in ("gate", "up", "down"))
        attention = chain(
            self.norm(f"{name}.input_layernorm"),
            self._attention(f"{name}.self_attn"),
            self.norm(f"{name}.post_attention_layernorm"),
        )
        feed_forward = chain(
            self.norm(f"{name}.pre_feedforward_layernorm"),
            Perceptron(gate, up, down, self.config.activation),
            self.norm(f"{name}.post_feedforward_layernorm"),
        )
        return Block(chain(Residual(attention), Residual(feed_forward)))

    def _standardize(self) -> Standardize | None:
        if not self.config.flag("standardize"):
            return None
        bias = self.weight("vision_tower.std_bias")
        return Standardize(bias, self.weight("vision_tower.std_scale"))

    def head(self) -> Chain:
        config = self.config
        return chain(
            Average(config.merge_size),
            Scale(multiplier=config.width**0.5),
            self._standardize(),
            Norm(config.width, config.epsilon),
            self.linear("embed_vision.embedding_projection", bias=False),
        )


class Gemma4Unified(Encoder):
    names = ("gemma4_unified",)
    layers_name = ""

    def _layer_norm(self, name: str, order: Callable[[Weight], Weight] = lambda w: w) -> Norm:
        """With torch's default epsilon."""
        weight = order(self.weight(f"embed_vision.{name}.weight"))
        bias = order(self.weight(f"embed_vision.{name}.bias"))
        return Norm(weight.tensor.count, 1e-5, weight, bias, centered=True)

    def inputs(self) -> Chain:
        table = self.weight("embed_vision.pos_embedding")
        rows = table.tensor.window(0, (table.tensor.rows, table.tensor.columns))
        by_column, by_row = (Weight(table.name, select_rows(rows, 2, [axis])) for axis in range(2))
        return chain(
            self.pixels(),
            self.patches(),
            self._layer_norm("patch_ln1", by_colour),
            self.patch_matrix("embed_vision.patch_dense", bias=True),
            self._layer_norm("patch_ln2"),
            AxisPositions(by_column, by_row),
            self._layer_norm("pos_norm"),
        )

    def head(self) -> Chain:
        projection = self.linear("embed_vision.embedding_projection", bias=False)
        return chain(Norm(self.config.width, self.config.epsilon), projection)
