"""After modeling_*.py in transformers' models/{qwen2_vl,qwen2_5_vl,qwen3_vl,qwen3_5}."""

from dataclasses import replace
from typing import ClassVar

from ggtools.families.common.vision.source import Encoder, pre_norm
from ggtools.families.qwen.vision.config import (
    Qwen3VisionConfig,
    Qwen25VisionConfig,
    QwenVisionConfig,
)
from ggtools.model.parts import Chain, Part, Sum, chain
from ggtools.model.run import Weight
from ggtools.model.vision import Block, GridPositions, GridRope, Merge, Perceptron, Sizing


class Qwen2(Encoder):
    names: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    layers_name = "visual.blocks"
    config: QwenVisionConfig

    def patch_embedding(self, bias: Weight | None) -> Sum:
        config = self.config
        kernel = self.weight("visual.patch_embed.proj.weight")
        if kernel.tensor.shape != (config.width, 3, 2, config.patch_size, config.patch_size):
            raise config.error("temporal_patch_size", f"but {kernel.name} must have two frames")
        return self.two_frames(kernel, bias)

    def inputs(self) -> Chain:
        return chain(self.pixels(), self.patches(), self.patch_embedding(None))

    def window(self, layer: int) -> int | None:
        return None

    def perceptron(self, up: str, down: str, activation: str) -> Perceptron:
        return Perceptron(None, self.linear(up), self.linear(down), activation)

    def feed_forward(self, name: str) -> Part:
        return self.perceptron(f"{name}.fc1", f"{name}.fc2", self.config.activation)

    def block(self, name: str, layer: int) -> Block:
        width = self.config.width
        projections = self.linear(f"{name}.attn.qkv").split(width, width, width)
        attention = self.attention(
            [*projections, self.linear(f"{name}.attn.proj")],
            GridRope(self.config.rope_theta, "across the head"),
            self.window(layer),
        )
        mlp = self.feed_forward(f"{name}.mlp")
        first = self.norm(f"{name}.norm1")
        return Block(pre_norm(first, attention, self.norm(f"{name}.norm2"), mlp))

    def head(self) -> Chain:
        mlp = self.perceptron("visual.merger.mlp.0", "visual.merger.mlp.2", "gelu")
        return chain(self.norm("visual.merger.ln_q"), Merge(self.config.merge_size), mlp)

    def sizing(self) -> Sizing:
        return Sizing(min_pixels=self.config.min_pixels, max_pixels=self.config.max_pixels)


class Qwen25(Qwen2):
    names = ("qwen2_5_vl",)
    centered = False
    config: Qwen25VisionConfig

    def window(self, layer: int) -> int | None:
        config = self.config
        if layer in config.full_layers:
            return None
        tokens = config.count("window_size") // config.merge_size // config.patch_size
        return tokens * config.merge_size

    def feed_forward(self, name: str) -> Part:
        gate, up, down = (self.linear(f"{name}.{role}_proj") for role in ("gate", "up", "down"))
        return Perceptron(gate, up, down, self.config.activation)


class Qwen3(Qwen2):
    names = ("qwen3_vl",)
    config: Qwen3VisionConfig

    def _mlp(self, name: str, activation: str) -> Perceptron:
        return self.perceptron(f"{name}.linear_fc1", f"{name}.linear_fc2", activation)

    def inputs(self) -> Chain:
        embedding = self.patch_embedding(self.weight("visual.patch_embed.proj.bias"))
        positions = GridPositions(self.weight("visual.pos_embed.weight"), stretch="ends aligned")
        return chain(self.pixels(), self.patches(), embedding, positions)

    def feed_forward(self, name: str) -> Part:
        return self._mlp(name, self.config.activation)

    def block(self, name: str, layer: int) -> Block:
        block = super().block(name, layer)
        if layer not in self.config.deepstack_layers:
            return block
        merger = f"visual.deepstack_merger_list.{self.config.deepstack_layers.index(layer)}"
        merge = Merge(self.config.merge_size)
        deepstack = chain(merge, self.norm(f"{merger}.norm"), self._mlp(merger, "gelu"))
        return replace(block, deepstack=deepstack)

    def head(self) -> Chain:
        merge = Merge(self.config.merge_size)
        return chain(self.norm("visual.merger.norm"), merge, self._mlp("visual.merger", "gelu"))
