"""What llama.cpp does with a projector file: tools/mtmd/mtmd-model.cpp and mtmd-graph.cpp.

Its loader checks no shapes, and takes most tensors only if they are there. So does this.
"""

from dataclasses import replace
from typing import ClassVar

from ggtools.dtypes import F16, F32
from ggtools.errors import GGToolsError
from ggtools.families.common import vision
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import UnloadableError
from ggtools.formats.projector import ProjectorHeader
from ggtools.model.parts import Chain, Linear, Norm, Part, Residual, chain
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

_UNMODELLED_KEYS = ("vision.feature_layer", "vision.image_grid_pinpoints")


class ProjectorGraph:
    names: ClassVar[tuple[str, ...]]
    centered: ClassVar[bool] = True
    """NORM_TYPE_NORMAL, as against NORM_TYPE_RMS."""
    rope: ClassVar[GridRope | None] = None
    swaps_feed_forward: ClassVar[bool] = False
    """Whether it mends old files, in which up and down had each other's names."""
    merge_key: ClassVar[str] = "vision.projector.scale_factor"
    usual_merge: ClassVar[int]

    def __init__(self, header: ProjectorHeader) -> None:
        self.header = header
        self.unused = dict.fromkeys(header.tensors)
        self.n_embd = header.positive("vision.embedding_length")
        self.n_head = header.count("vision.attention.head_count")  # 0 where there are no blocks.
        self.n_head_kv = header.count("vision.attention.head_count_kv", self.n_head)
        self.d_head = header.count("vision.attention.head_dim", 0) or self.n_embd // max(
            self.n_head, 1
        )
        self.epsilon = header.real("vision.attention.layer_norm_epsilon")
        self.image_size = header.count("vision.image_size")
        self.patch_size = header.positive("vision.patch_size")
        self.merge_size = header.positive(self.merge_key, self.usual_merge)
        header.count("vision.feed_forward_length")

    # Tensors

    def __contains__(self, name: str) -> bool:
        return name in self.header.tensors

    def weight(self, name: str) -> Weight:
        if name not in self:
            raise UnloadableError(f"tensor {name} is missing")
        if not self.header.tensors[name].count:
            raise UnloadableError(f"tensor {name} is empty")
        self.unused.pop(name, None)
        return Weight(name, self.header.tensors[name])

    def vector(self, name: str) -> Weight:
        """A tensor that is added or multiplied elementwise, which ggml does only in F32."""
        weight = self.weight(name)
        if weight.tensor.dtype != F32:
            raise UnloadableError(f"tensor {name} is {weight.tensor.dtype}, but must be F32")
        return weight

    def optional(self, name: str) -> Weight | None:
        return self.vector(name) if name in self else None

    def unquantized(self, name: str) -> Weight:
        weight = self.weight(name)
        if weight.tensor.dtype.quantized:
            raise UnloadableError(f"tensor {name} is {weight.tensor.dtype}, but must be a float")
        return weight

    def kernel(self, name: str) -> Weight:
        tensor = self.weight(name).tensor
        if tensor.dtype not in (F16, F32):
            raise UnloadableError(f"tensor {name} is {tensor.dtype}, but must be F16 or F32")
        if tensor.shape[1:] != (3, self.patch_size, self.patch_size):
            raise self.header.error("vision.patch_size", f"does not fit {name}")
        return Weight(name, Flattened(tensor))

    def linear(self, name: str) -> Linear:
        return Linear(self.weight(f"{name}.weight"), self.optional(f"{name}.bias"))

    def projection(self, name: str) -> Part:
        """build_mm"""
        return self.linear(name)

    def norm(self, name: str, size: int = 0) -> Norm:
        weight = self.optional(f"{name}.weight")
        bias = self.optional(f"{name}.bias")
        return Norm(size or self.n_embd, self.epsilon, weight, bias, self.centered)

    def optional_norm(self, name: str, size: int = 0) -> Norm | None:
        return self.norm(name, size) if f"{name}.weight" in self else None

    # The graph

    def pixels(self) -> Pixels:
        keys = "vision.image_mean", "vision.image_std"
        mean, deviation = (self.header.items(key, "FLOAT32")[:3] for key in keys)
        if len(mean + deviation) < 6:
            raise self.header.error(keys[0], "and image_std need three items each")
        return Pixels(mean, deviation)

    def patch_embedding(self) -> Part:
        return Linear(self.kernel("v.patch_embd.weight"), self.optional("v.patch_embd.bias"))

    def positions(self) -> Part | None:
        return None

    def inputs(self) -> Chain:
        return chain(
            self.pixels(),
            Merge(self.patch_size, channels_first=True),
            self.patch_embedding(),
            self.positions(),
            self.optional_norm("v.pre_ln"),
        )

    def activation(self) -> str:
        gelu = self.header.flag("use_gelu", False)
        silu = self.header.flag("use_silu", False)
        if gelu and silu:
            raise self.header.error("use_gelu", "and use_silu are both true")
        return "gelu_tanh" if gelu else "silu" if silu else "quick_gelu"

    def fused_projections(self, name: str) -> list[Part]:
        fused = self.linear(f"{name}.attn_qkv")
        size = self.n_head * self.d_head
        if fused.weight.tensor.rows != 3 * size or (
            fused.bias and fused.bias.tensor.count != 3 * size
        ):
            raise UnloadableError(f"{name}.attn_qkv does not fit the heads")
        return [*fused.split(size, size, size)]

    def separate_projections(self, name: str) -> list[Part]:
        for each, heads in (("q", self.n_head), ("k", self.n_head_kv)):
            if self.weight(f"{name}.attn_{each}.weight").tensor.rows != heads * self.d_head:
                raise UnloadableError(f"{name}.attn_{each} does not fit the heads")
        return [self.projection(f"{name}.attn_{each}") for each in "qkv"]

    def projections(self, name: str) -> list[Part]:
        is_fused = f"{name}.attn_qkv.weight" in self
        return self.fused_projections(name) if is_fused else self.separate_projections(name)

    def attention(self, name: str, layer: int) -> PatchAttention:
        query, key, value = self.projections(name)
        output = self.projection(f"{name}.attn_out")
        return PatchAttention(query, key, value, output, self.d_head, self.d_head**-0.5, self.rope)

    def with_head_norms(self, name: str, plain: PatchAttention) -> PatchAttention:
        query = chain(plain.query, self.optional_norm(f"{name}.attn_q_norm", self.d_head))
        key = chain(plain.key, self.optional_norm(f"{name}.attn_k_norm", self.d_head))
        return replace(plain, query=query, key=key)

    def mixer(self, name: str, layer: int) -> Part:
        return self.attention(name, layer)

    def feed_forward(self, name: str) -> Perceptron:
        up = self.projection(f"{name}.ffn_up")
        down = self.projection(f"{name}.ffn_down")
        row = self.weight(f"{name}.ffn_down.weight").tensor.columns
        if self.swaps_feed_forward and row == self.n_embd:
            up, down = down, up
        gate = self.projection(f"{name}.ffn_gate") if f"{name}.ffn_gate.weight" in self else None
        return Perceptron(gate, up, down, self.activation())

    def block(self, name: str, layer: int) -> Block:
        attention = chain(
            self.norm(f"{name}.ln1"),
            self.mixer(name, layer),
            self.optional_norm(f"{name}.attn_post_norm"),
        )
        feed_forward = chain(
            self.norm(f"{name}.ln2"),
            self.feed_forward(name),
            self.optional_norm(f"{name}.ffn_post_norm"),
        )
        return Block(chain(Residual(attention), Residual(feed_forward)))

    def perceptron(self, up: str, down: str) -> Perceptron:
        """Those after the blocks always use FFN_GELU."""
        return Perceptron(None, self.linear(up), self.linear(down), "gelu_tanh")

    def head(self) -> Chain:
        raise NotImplementedError

    def size(self, key: str) -> int | None:
        return self.header.count(f"vision.{key}", 0) or None

    def sizing(self) -> Sizing:
        return Sizing()

    def tower(self) -> Tower:
        count = self.header.count("vision.block_count")
        return Tower(
            inputs=self.inputs(),
            blocks=tuple(self.block(f"v.blk.{layer}", layer) for layer in range(count)),
            head=self.head(),
            sizing=self.sizing(),
            patch_size=self.patch_size,
            merge_size=self.merge_size,
            text_width=self.header.count("vision.projection_dim"),
        )

    def strays(self) -> list[str]:
        """Tensors and keys that the tower does not account for, but for those of an audio tower."""
        audio = ("a.", "mm.a.") if self.header.flag("has_audio_encoder", False) else ()
        keys = [self.header.full_key(key) for key in _UNMODELLED_KEYS if key in self.header]
        return [name for name in self.unused if not name.startswith(audio)] + keys


class SiglipGraph(ProjectorGraph):
    """models/siglip.cpp"""

    swaps_feed_forward = True

    def positions(self) -> Part:
        return GridPositions(self.vector("v.position_embd.weight"))


def projector_graph(checkpoint: Checkpoint) -> ProjectorGraph:
    """This and the graph's `tower` raise UnloadableError for what would stop llama.cpp."""
    header = ProjectorHeader(checkpoint)
    if not header.flag("has_vision_encoder", False):
        raise header.error("has_vision_encoder", "is not true")
    name = header.text("projector_type", "") or header.text("vision.projector_type")
    found = vision.find("runtime", ProjectorGraph, name)
    if found is None:
        raise GGToolsError(f"{checkpoint.name} has the projector {name}, which ggtools cannot run")
    return found(header)
