"""After modeling_*.py in transformers' models/{lfm2_vl,siglip2,lfm3_vl}."""

from dataclasses import replace

from ggtools.families.common.vision.source import Encoder, SiglipEncoder, pre_norm
from ggtools.families.lfm.vision.config import Lfm2VisionConfig, Lfm3VisionConfig, LfmVisionConfig
from ggtools.model.parts import ACTIVATIONS, Chain, Norm, Part, chain
from ggtools.model.vision import (
    Block,
    GatedGridConvolution,
    GridPositions,
    GridRope,
    Merge,
    Perceptron,
    Sizing,
)

_PROJECTOR = "multi_modal_projector"


class _Lfm(Encoder):
    config: LfmVisionConfig

    def projector_norm(self, epsilon: float) -> Norm:
        weight = self.weight(f"{_PROJECTOR}.layer_norm.weight")
        bias = self.weight(f"{_PROJECTOR}.layer_norm.bias")
        return Norm(weight.tensor.count, epsilon, weight, bias, centered=True)

    def projector(self) -> Perceptron:
        config = self.config
        if config.projector_activation not in ACTIVATIONS:
            raise config.text.outer.error("projector_hidden_act", "which is not a known activation")
        up, down = (
            self.linear(f"{_PROJECTOR}.linear_{number}", config.has_projector_bias)
            for number in (1, 2)
        )
        return Perceptron(None, up, down, config.projector_activation)


class Lfm2(_Lfm, SiglipEncoder):
    names = ("lfm2_vl",)
    layers_name = "vision_tower.encoder.layers"
    config: Lfm2VisionConfig

    def inputs(self) -> Chain:
        name = "vision_tower.embeddings"
        return chain(
            self.pixels(),
            self.patches(),
            self.patch_matrix(f"{name}.patch_embedding", bias=True),
            GridPositions(self.weight(f"{name}.position_embedding.weight"), "antialiased"),
        )

    def head(self) -> Chain:
        return chain(
            self.norm("vision_tower.post_layernorm"),
            Merge(self.config.merge_size),
            self.projector_norm(1e-5) if self.config.has_projector_norm else None,
            self.projector(),
        )

    def sizing(self) -> Sizing:
        config = self.config
        token = (config.patch_size * config.merge_size) ** 2
        pixels = {key: count * token for key, count in config.unusual_tokens().items()}
        return Sizing(
            min_pixels=pixels.get("min_image_tokens"),
            max_pixels=pixels.get("max_image_tokens"),
            resample=config.resample,
            tile_size=config.processor.count("tile_size"),
            min_tiles=config.tiles("min_tiles"),
            max_tiles=config.tiles("max_tiles"),
            max_pixels_tolerance=config.processor.real("max_pixels_tolerance"),
        )


class Lfm3(_Lfm):
    names = ("lfm3_vl",)
    layers_name = "vision_tower.layers"
    centered = False
    config: Lfm3VisionConfig

    def inputs(self) -> Chain:
        config = self.config
        kernel = self.weight("vision_tower.patch_embed.weight")
        if kernel.tensor.shape != (config.width, 3 * 2 * config.patch_size**2):
            raise config.error("temporal_patch_size", f"but {kernel.name} must have two frames")
        norm = self.norm("vision_tower.embedding_norm")
        return chain(self.pixels(), self.patches(), self.two_frames(kernel, None), norm)

    def _convolution(self, name: str) -> Part:
        return GatedGridConvolution(
            self.linear(f"{name}.in_proj", bias=False),
            self.weight(f"{name}.spatial_conv.weight"),
            self.linear(f"{name}.out_proj", bias=False),
        )

    def _attention(self, name: str) -> Part:
        roles = "q", "k", "v", "out"
        plain = self.attention(
            [self.linear(f"{name}.{role}_proj", bias=False) for role in roles],
            GridRope(self.config.rope_theta, "across the head"),
        )
        query = chain(plain.query, self.norm(f"{name}.q_norm"))
        return replace(plain, query=query, key=chain(plain.key, self.norm(f"{name}.k_norm")))

    def block(self, name: str, layer: int) -> Block:
        if self.config.is_convolution(layer):
            mixer = self._convolution(f"{name}.conv")
        else:
            mixer = self._attention(f"{name}.self_attn")
        gate, up, down = (self.linear(f"{name}.feed_forward.w{n}", bias=False) for n in (1, 3, 2))
        mlp = Perceptron(gate, up, down, self.config.activation)
        first = self.norm(f"{name}.operator_norm")
        return Block(pre_norm(first, mixer, self.norm(f"{name}.ffn_norm"), mlp))

    def head(self) -> Chain:
        return chain(self.projector_norm(1e-6), Merge(self.config.merge_size), self.projector())

    def sizing(self) -> Sizing:
        config = self.config
        return Sizing(
            min_pixels=config.min_pixels, max_pixels=config.max_pixels, resample=config.resample
        )
