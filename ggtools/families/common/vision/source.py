"""An image encoder's forward pass as transformers has it, in steps that each family replaces."""

from typing import ClassVar

from ggtools.errors import GGToolsError, listing
from ggtools.families.common import vision
from ggtools.families.common.vision.config import EMBEDDING, VisionSource
from ggtools.model.parts import ACTIVATIONS, Chain, Linear, Norm, Part, Residual, Sum, chain
from ggtools.model.run import Weight
from ggtools.model.vision import (
    Block,
    Flattened,
    GridPositions,
    GridRope,
    Merge,
    PatchAttention,
    Perceptron,
    Pixels,
    Sizing,
    Tower,
)
from ggtools.tensors import InMemory, select_rows


def by_colour(weight: Weight) -> Weight:
    """The processor puts each pixel's colours together; `patches` puts each colour's pixels."""
    columns = weight.tensor.columns
    order = [column for colour in range(3) for column in range(colour, columns, 3)]
    return Weight(weight.name, select_rows(weight.tensor, columns, order, axis=-1))


class Encoder:
    names: ClassVar[tuple[str, ...]]
    layers_name: ClassVar[str]
    centered: ClassVar[bool] = True
    """Whether norms are LayerNorms, as against RMS norms."""

    def __init__(self, source: VisionSource) -> None:
        self.config = source.config
        self.tensors = source.tensors
        self.unused = dict.fromkeys(name for name in source.tensors if name != EMBEDDING)

    def weight(self, name: str) -> Weight:
        if name not in self.tensors:
            raise GGToolsError(f"the source's weights have no {name}")
        self.unused.pop(name, None)
        return Weight(name, self.tensors[name])

    def linear(self, name: str, bias: bool = True) -> Linear:
        return Linear(self.weight(f"{name}.weight"), self.weight(f"{name}.bias") if bias else None)

    def norm(self, name: str) -> Norm:
        weight = self.weight(f"{name}.weight")
        bias = self.weight(f"{name}.bias") if self.centered else None
        return Norm(weight.tensor.count, self.config.epsilon, weight, bias, self.centered)

    def pixels(self) -> Pixels:
        return Pixels(*self.config.normalization())

    def patches(self) -> Merge:
        return Merge(self.config.patch_size, channels_first=True)

    def convolution(self, name: str, bias: bool) -> Linear:
        stored = self.linear(name, bias)
        return Linear(Weight(stored.weight.name, Flattened(stored.weight.tensor)), stored.bias)

    def patch_matrix(self, name: str, bias: bool) -> Linear:
        stored = self.linear(name, bias)
        return Linear(by_colour(stored.weight), stored.bias)

    def two_frames(self, kernel: Weight, bias: Weight | None) -> Sum:
        """An image is a video of two equal frames. The kernel has each colour's two together."""
        width = self.config.width
        values = kernel.tensor.array().reshape(width, 3, 2, -1)
        first, second = (
            Weight(kernel.name, InMemory.of(values[:, :, frame].reshape(width, -1)))
            for frame in range(2)
        )
        return Sum(Linear(first, bias), Linear(second))

    def attention(
        self, projections: list[Part], rope: GridRope | None = None, window: int | None = None
    ) -> PatchAttention:
        query, key, value, output = projections
        size = self.config.head_size
        return PatchAttention(query, key, value, output, size, size**-0.5, rope, window)

    def inputs(self) -> Chain:
        raise NotImplementedError

    def block(self, name: str, layer: int) -> Block:
        raise NotImplementedError

    def head(self) -> Chain:
        raise NotImplementedError

    def sizing(self) -> Sizing:
        return Sizing()

    def tower(self) -> Tower:
        config = self.config
        if config.activation not in (*ACTIVATIONS, "quick_gelu"):
            raise config.error("hidden_act", "which is not a known activation")
        blocks = (self.block(f"{self.layers_name}.{i}", i) for i in range(config.num_layers))
        return Tower(
            inputs=self.inputs(),
            blocks=tuple(blocks),
            head=self.head(),
            sizing=self.sizing(),
            patch_size=config.patch_size,
            merge_size=config.merge_size,
            text_width=config.text.hidden_size,
        )


def pre_norm(first: Norm, attention: Part, second: Norm, feed_forward: Part) -> Chain:
    return chain(Residual(chain(first, attention)), Residual(chain(second, feed_forward)))


class SiglipEncoder(Encoder):
    """After models/siglip/modeling_siglip.py."""

    tower_name: ClassVar[str]

    def inputs(self) -> Chain:
        name = f"{self.tower_name}.embeddings"
        return chain(
            self.pixels(),
            self.patches(),
            self.convolution(f"{name}.patch_embedding", bias=True),
            GridPositions(self.weight(f"{name}.position_embedding.weight")),
        )

    def block(self, name: str, layer: int) -> Block:
        modules = "q_proj", "k_proj", "v_proj", "out_proj"
        attention = self.attention([self.linear(f"{name}.self_attn.{each}") for each in modules])
        up = self.linear(f"{name}.mlp.fc1")
        mlp = Perceptron(None, up, self.linear(f"{name}.mlp.fc2"), self.config.activation)
        first = self.norm(f"{name}.layer_norm1")
        return Block(pre_norm(first, attention, self.norm(f"{name}.layer_norm2"), mlp))


def tower_from_source(source: VisionSource) -> Tower:
    family = vision.find("source", Encoder, source.config.names[0])
    assert family, f"no vision/source.py has the name {source.config.names[0]}"
    encoder = family(source)
    tower = encoder.tower()
    if encoder.unused:
        raise GGToolsError(f"the source has unexpected tensors: {listing(encoder.unused)}")
    return tower
