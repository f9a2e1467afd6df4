"""How an image encoder maps to a projector file, in steps that each family replaces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.families.common import vision
from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.rules import SAME, Axis, Pool, Rule, Transform, reorder
from ggtools.families.common.vision.config import EMBEDDING, VisionConfig
from ggtools.formats.header import Header
from ggtools.formats.projector import ARCHITECTURE
from ggtools.tensors import InMemory, Reshaped, Shape, Tensor, select_rows

_ACTIVATION_KEYS = {
    "gelu_tanh": "clip.use_gelu",
    "gelu": "clip.use_gelu",  # llama.cpp has only the tanh form.
    "silu": "clip.use_silu",
    "quick_gelu": None,
}
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")


def channels_first(pixels: int) -> Transform:
    """For a matrix that takes each pixel's colours together."""
    return reorder(np.arange(3 * pixels).reshape(pixels, 3).T.ravel().tolist(), Axis.COLUMNS)


@dataclass(frozen=True)
class _FrameRule(Rule):
    """The kernel spans two frames of a video, and llama.cpp has a convolution for each."""

    def gather(self, pool: Pool) -> Tensor | None:
        assert self.stored_shape
        stored = pool.take(self.source, self.stored_shape)
        if stored is None:
            return None
        side = self.shape[-1]
        first = _FRAMES.index(self.target) * side
        rows = Reshaped(stored, (stored.count // side, side))
        return select_rows(rows, 2 * side, range(first, first + side)).window(0, self.shape)

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.stored_shape
        kernel = np.stack([tensors[name].array() for name in _FRAMES], axis=2)
        return {self.source: InMemory.of(kernel.reshape(self.stored_shape))}


class ProjectorConverter(Blueprint):
    """Fills itself with a family's keys and rules, or refuses settings that llama.cpp lacks."""

    architecture = ARCHITECTURE
    names: ClassVar[tuple[str, ...]]
    projector_type: ClassVar[str]
    layers_name: ClassVar[str]
    block_norms: ClassVar[Mapping[str, str]]
    feed_forward_names: ClassVar[Mapping[str, str]]
    """For "up", "down" and any "gate", the module within a layer."""
    output_name: ClassVar[str] = "self_attn.o_proj"
    attention_name: ClassVar[str] = "self_attn"
    linear_biases: ClassVar[bool] = True
    norm_biases: ClassVar[bool] = True
    swaps_square_layers: ClassVar[bool] = False
    """Whether llama.cpp takes up and down to be misnamed if ffn_down's rows are as long as the
    width (is_ffn_swapped in tools/mtmd/mtmd-model.cpp)."""
    rope_theta: ClassVar[float | None] = None
    """The base that llama.cpp always uses."""

    restored_settings: ClassVar[Mapping[str, Any]] = {}
    """What an exported vision_config must say, since the file lacks weights that the source had."""
    text_module: ClassVar[str] = "language_model"
    """The text model's name within the whole."""

    def __init__(self, settings: VisionConfig) -> None:
        super().__init__(settings.text, has_head=False)
        self.vision = settings
        self.width = settings.width
        self.text_width = settings.text.hidden_size
        self.unquantized: set[str] = set()
        """Matrices that llama.cpp takes only in F16 or F32."""
        self.ignored.add(EMBEDDING)
        self.check()
        self.add_keys()
        self.add_inputs()
        for index in range(settings.num_layers):
            self.add_block(f"{self.layers_name}.{index}", f"v.blk.{index}", index)
        self.add_head()

    def refusal(self, key: str, needed: str) -> GGToolsError:
        return self.vision.error(key, f"but llama.cpp's {self.projector_type} {needed}")

    # Settings to keys

    def check(self) -> None:
        settings = self.vision
        if settings.activation not in _ACTIVATION_KEYS:
            raise self.refusal("hidden_act", "has only GELU, quick GELU and SiLU")
        if self.rope_theta is None:
            return
        if settings.rope_theta != self.rope_theta:
            key = "rope_parameters" if settings.has("rope_parameters") else "rope_theta"
            raise self.refusal(key, f"always has a base of {self.rope_theta:g}")
        if settings.head_size % 4:
            raise self.refusal("num_attention_heads", "needs heads of a multiple of 4")

    def set_count(self, key: str, value: int) -> None:
        self.keys[f"clip.vision.{key}"] = np.uint32(value)

    def image_size(self) -> int:
        """llama.cpp demands one even where sizes vary."""
        return self.vision.count("image_size")

    def add_keys(self) -> None:
        settings = self.vision
        mean, deviation = settings.normalization()
        self.keys["clip.has_vision_encoder"] = np.True_
        self.keys["clip.projector_type"] = self.projector_type
        if key := _ACTIVATION_KEYS[settings.activation]:
            self.keys[key] = np.True_
        self.set_count("image_size", self.image_size())
        self.set_count("patch_size", settings.patch_size)
        self.set_count("embedding_length", self.width)
        self.set_count("feed_forward_length", settings.intermediate_size)
        self.set_count("block_count", settings.num_layers)
        self.set_count("projection_dim", self.text_width)
        self.set_count("attention.head_count", settings.num_heads)
        self.keys["clip.vision.attention.layer_norm_epsilon"] = np.float32(settings.epsilon)
        self.keys["clip.vision.image_mean"] = np.array(mean, np.float32)
        self.keys["clip.vision.image_std"] = np.array(deviation, np.float32)

    # Tensor rules

    @property
    def kernel_shape(self) -> Shape:
        return self.width, 3, self.vision.patch_size, self.vision.patch_size

    def linear(
        self, source: str, target: str, shape: Shape, bias: bool, transform: Transform = SAME
    ) -> None:
        self.add(f"{source}.weight", f"{target}.weight", shape, transform)
        if bias:
            self.add(f"{source}.bias", f"{target}.bias", shape[:1], transform)

    def block_linear(
        self, source: str, target: str, shape: Shape, transform: Transform = SAME
    ) -> None:
        self.linear(source, target, shape, self.linear_biases, transform)

    def norm(self, source: str, target: str, size: int = 0) -> None:
        self.linear(source, target, (size or self.width,), self.norm_biases)

    def add_patch_matrix(self, source: str) -> None:
        """A linear layer over a patch's pixels becomes the convolution's kernel."""
        pixels = self.vision.patch_size**2
        stored = self.width, 3 * pixels
        kernel = self.kernel_shape
        order = channels_first(pixels)
        transform = Transform(
            Axis.COLUMNS,
            lambda tensor: Reshaped(order.forward(tensor), kernel),
            lambda tensor: order.backward(Reshaped(tensor, stored)),
        )
        self.rules.append(Rule(source, "v.patch_embd.weight", kernel, transform, stored))

    def add_frames(self, source: str, stored: Shape) -> None:
        for name in _FRAMES:
            self.rules.append(_FrameRule(source, name, self.kernel_shape, stored_shape=stored))

    def add_inputs(self) -> None:
        raise NotImplementedError

    def add_block(self, source: str, target: str, layer: int) -> None:
        for module, name in self.block_norms.items():
            self.norm(f"{source}.{module}", f"{target}.{name}")
        self.add_mixer(source, target, layer)
        self.add_feed_forward(source, target)

    def add_mixer(self, source: str, target: str, layer: int) -> None:
        self.add_projections(f"{source}.{self.attention_name}", target)
        shape = self.width, self.vision.num_heads * self.vision.head_size
        self.block_linear(f"{source}.{self.output_name}", f"{target}.attn_out", shape)

    def add_projections(self, source: str, target: str, rotated: Transform = SAME) -> None:
        queries = self.vision.num_heads * self.vision.head_size, self.width
        keys = self.vision.num_kv_heads * self.vision.head_size, self.width
        self.block_linear(f"{source}.q_proj", f"{target}.attn_q", queries, rotated)
        self.block_linear(f"{source}.k_proj", f"{target}.attn_k", keys, rotated)
        self.block_linear(f"{source}.v_proj", f"{target}.attn_v", keys)

    def add_feed_forward(self, source: str, target: str) -> None:
        size = self.vision.intermediate_size
        is_swapped = self.swaps_square_layers and size == self.width
        swaps = {"up": "down", "down": "up"} if is_swapped else {}
        for role, module in self.feed_forward_names.items():
            shape = (self.width, size) if role == "down" else (size, self.width)
            self.block_linear(f"{source}.{module}", f"{target}.ffn_{swaps.get(role, role)}", shape)

    def add_head(self) -> None:
        raise NotImplementedError

    # The way back

    @classmethod
    def restore_text(cls, values: dict[str, Any], header: Header) -> dict[str, Any]:
        """text_config, from what the text model's file would be exported with alone."""
        return values

    def restore_text_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        inner = f"model.{self.text_module}."
        return {re.sub(r"^model\.", inner, name): tensor for name, tensor in tensors.items()}


class SiglipConverter(ProjectorConverter):
    """The tower that several lineages borrow."""

    tower_name: ClassVar[str]
    block_norms = {"layer_norm1": "ln1", "layer_norm2": "ln2"}
    feed_forward_names = {"up": "mlp.fc1", "down": "mlp.fc2"}
    output_name = "self_attn.out_proj"
    swaps_square_layers = True

    def check(self) -> None:
        super().check()
        if self.image_size() % (self.vision.patch_size * self.vision.merge_size):
            raise self.refusal("image_size", "needs a whole number of tokens to a side")

    def add_keys(self) -> None:
        super().add_keys()
        self.set_count("projector.scale_factor", self.vision.merge_size)

    def add_inputs(self) -> None:
        name = f"{self.tower_name}.embeddings"
        table = (self.image_size() // self.vision.patch_size) ** 2, self.width
        self.linear(f"{name}.patch_embedding", "v.patch_embd", self.kernel_shape, bias=True)
        self.add(f"{name}.position_embedding.weight", "v.position_embd.weight", table)

    def add_head(self) -> None:
        self.norm(f"{self.tower_name}.post_layernorm", "v.post_ln")


def converter_of(family: type[VisionConfig]) -> type[ProjectorConverter]:
    converter = vision.find("convert", ProjectorConverter, family.names[0])
    assert converter, f"no vision/convert.py has the name {family.names[0]}"
    return converter


def projector_blueprint(settings: VisionConfig) -> ProjectorConverter:
    return converter_of(type(settings))(settings)
