"""An image encoder's settings and weights, as transformers reads them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ggtools.errors import GGToolsError
from ggtools.families.common import vision
from ggtools.formats.folder import Folder, read_weights
from ggtools.source import lora, mlx, names, quantized
from ggtools.source.config import MAX_LAYERS, Config, activation_name
from ggtools.source.loading import Source, left_out_parts
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

EMBEDDING = "embed_tokens.weight"
"""Among an encoder's tensors, the text model's embedding."""
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
"""transformers' utils/constants.py"""

_PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"


def read_processor(folders: Sequence[Folder]) -> Settings:
    """The image processor's settings, which transformers 5 nests in those of the processor."""
    for folder in folders:
        outer = Settings(folder.json(_PROCESSOR), _PROCESSOR)
        if outer.has("image_processor"):
            return outer.section("image_processor")
        if IMAGE_PROCESSOR in folder:
            return Settings(folder.json(IMAGE_PROCESSOR), IMAGE_PROCESSOR)
    raise GGToolsError(f"{folders[-1]} has no {IMAGE_PROCESSOR} to say how images are prepared")


def _with_defaults(stated: Settings, defaults: dict[str, Any]) -> Settings:
    values = {key: value for key, value in stated.values.items() if value is not None}
    return Settings(defaults | values, stated.origin)


class VisionConfig(Settings):
    """config.json's vision_config, with the image processor's settings."""

    names: ClassVar[tuple[str, ...]]
    parts: ClassVar[tuple[str, ...]]
    """The modules that hold the encoder's weights."""
    unread: ClassVar[tuple[str, ...]] = ()
    """How the names start of stored weights that play no part in an image's embeddings."""
    renamed_modules: ClassVar[dict[str, str]] = {}
    """For a released module's name, that of transformers 5 (conversion_mapping.py)."""
    defaults: ClassVar[dict[str, Any]]
    processor_defaults: ClassVar[dict[str, Any]]
    spellings: ClassVar[dict[str, str]] = {}
    """For a usual key, the family's own name."""

    def __init__(self, text: Config, processor: Settings, folders: Sequence[Folder]) -> None:
        """`folders` are the adapter's, if any, and then the model's."""
        stated = _with_defaults(text.outer.section("vision_config"), self.defaults)
        respelled = {usual: stated.values.get(own) for usual, own in self.spellings.items()}
        super().__init__({**stated.values, **respelled}, stated.origin)
        self.text = text
        self.folders = folders
        self.stated_processor = processor
        self.processor = _with_defaults(processor, self.processor_defaults)
        self.width = self.count("hidden_size")
        self.patch_size = self.count("patch_size")
        self.num_layers = self.count("num_hidden_layers", least=0)
        self.num_heads = self.count("num_attention_heads")
        if self.num_layers > MAX_LAYERS:
            raise self.error("num_hidden_layers", f"but the limit is {MAX_LAYERS}")
        if self.head_size < 1:
            raise self.error("num_attention_heads", f"but the width is {self.width}")

    def spelling(self, key: str) -> str:
        return self.spellings.get(key, key)

    @property
    def head_size(self) -> int:
        return self.width // self.num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.num_heads

    @property
    def intermediate_size(self) -> int:
        return self.count("intermediate_size")

    @property
    def activation(self) -> str:
        return activation_name(self.word("hidden_act"))

    @property
    def epsilon(self) -> float:
        return self.real("layer_norm_eps")

    @property
    def merge_size(self) -> int:
        """Patches along each side of the square that becomes one token."""
        raise NotImplementedError

    @property
    def rope_theta(self) -> float:
        rope = self.section("rope_parameters")
        if rope.word("rope_type", "default") not in ("default", "axial"):
            raise rope.error("rope_type", "which is not known for images")
        return rope.real("rope_theta", self.real("rope_theta"))

    @property
    def rope_sections(self) -> list[int] | None:
        """How the text model shares its pairs among an image's time, rows and columns."""
        return None

    def _colours(self, key: str) -> list[float]:
        processor = self.processor
        is_list = isinstance(processor.values[key], list)
        items = processor.items(key, (int, float), 3) if is_list else [processor.values[key]] * 3
        is_positive = key == "image_std"
        return [Settings({key: x}, processor.origin).real(key, None, is_positive) for x in items]

    def normalization(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation, for colours between 0 and 1."""
        processor = self.processor
        mean = [0.0] * 3
        deviation = [1.0] * 3
        if processor.flag("do_normalize", True):
            mean = self._colours("image_mean")
            deviation = self._colours("image_std")
        rescales = processor.flag("do_rescale", True)
        white = 255 * processor.real("rescale_factor", 1 / 255) if rescales else 255
        if math.isclose(white, 1):
            return mean, deviation
        return [each / white for each in mean], [each / white for each in deviation]


class AreaLimitedConfig(VisionConfig):
    """For the families that use image_processing_qwen2_vl.py."""

    processor_defaults: ClassVar[dict[str, Any]] = {
        **CLIP_COLOURS,
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    }

    def _pixel_limit(self, key: str, misnomer: str) -> int:
        """The older key overrules `size`, whose "edges" are areas too."""
        size = self.processor.section("size")
        if self.processor.has(key):
            return self.processor.count(key)
        return size.count(key if size.has(key) else misnomer)

    @property
    def min_pixels(self) -> int:
        return self._pixel_limit("min_pixels", "shortest_edge")

    @property
    def max_pixels(self) -> int:
        return self._pixel_limit("max_pixels", "longest_edge")


@dataclass(frozen=True)
class VisionSource:
    config: VisionConfig
    tensors: dict[str, Tensor]
    """As floats, with any adapter merged, and without the model's root in their names."""
    stored_parts: list[str]
    """All that the weights hold beside the text model, the encoder's own among them."""


def _own_tensors(
    stored: Mapping[str, Tensor], text: Config, family: type[VisionConfig]
) -> dict[str, Tensor]:
    parts = family.parts
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        plain = names.canonical(name, text)
        if names.other_part(plain) not in parts:
            continue
        plain = ".".join(family.renamed_modules.get(word, word) for word in plain.split("."))
        if plain in tensors:
            raise GGToolsError(f"the weights hold {plain} twice, once as {name}")
        if not plain.endswith((".inv_freq", ".original_inv_freq", ".position_ids")):
            tensors[plain] = tensor
    if not tensors:
        raise GGToolsError(f"the weights have no {parts[0]}")
    return tensors


def vision_family(text: Config) -> type[VisionConfig]:
    if text.wrapper is None or not text.outer.has("vision_config"):
        raise GGToolsError(f"{text.origin} has no vision_config")
    family = vision.find("config", VisionConfig, text.wrapper.model_type)
    if family is None:
        raise GGToolsError(f"the image encoder of {text.wrapper.model_type} is not supported")
    return family


def load_vision(source: Source) -> VisionSource:
    text = source.config
    family = vision_family(text)
    weights = read_weights(source.folder)
    if mlx.has_saved(weights, text):
        raise GGToolsError("MLX lays out an image encoder in its own way; use the original model's")
    stored = weights.tensors
    tensors = _own_tensors(stored, text, family)
    folders = [folder for folder in (source.adapter, source.folder) if folder]
    config = family(text, read_processor(folders), folders)
    tensors = quantized.decode_all(tensors, text, source.folder)
    if source.adapter:
        tensors = lora.merge_parts(tensors, text, source.adapter, family.parts)
    own = {name.removeprefix(text.root): tensor for name, tensor in tensors.items()}
    own = {name: tensor for name, tensor in own.items() if not name.startswith(family.unread)}
    parts = left_out_parts((names.canonical(name, text) for name in stored), text)
    return VisionSource(config, own | {EMBEDDING: source.tensors[text.embedding_name]}, parts)
