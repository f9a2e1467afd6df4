"""After configuration_*.py and image_processing_pixtral.py in models/{pixtral,mistral3,llava}."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar

from ggtools.errors import GGToolsError
from ggtools.families.common.vision.config import CLIP_COLOURS, VisionConfig
from ggtools.formats.folder import Folder
from ggtools.source.config import Config, activation_name
from ggtools.source.settings import Settings

_BREAK = "[IMG_BREAK]"


def _added_tokens(folder: Folder) -> Iterator[tuple[str, object]]:
    """Each one's id and text. The small file comes first."""
    config = Settings(folder.json("tokenizer_config.json"), "tokenizer_config.json")
    table = config.section("added_tokens_decoder")
    yield from ((key, table.section(key).values.get("content")) for key in table.values)
    tokenizer = Settings(folder.json("tokenizer.json"), "tokenizer.json")
    for token in tokenizer.items("added_tokens", dict):
        yield str(token.get("id")), token.get("content")


class Mistral3VisionConfig(VisionConfig):
    names: ClassVar[tuple[str, ...]] = ("mistral3",)
    parts = ("vision_tower", "multi_modal_projector")
    defaults = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
        "rope_theta": 1e4,
    }
    processor_defaults = {**CLIP_COLOURS, "size": {"longest_edge": 1024}}
    merges_patches: ClassVar[bool] = True
    usual_tower: ClassVar[str] = "pixtral"
    usual_feature_layer: ClassVar[int] = -1
    usual_bias: ClassVar[bool] = False

    def __init__(self, text: Config, processor: Settings, folders: Sequence[Folder]) -> None:
        outer = text.outer
        stated = outer.section("vision_config")
        if stated.word("model_type", self.usual_tower) != "pixtral":
            raise stated.error("model_type", "but only Pixtral's encoder is supported")
        super().__init__(text, processor, folders)
        last = (-1, self.num_layers)
        if outer.values.get("vision_feature_layer", self.usual_feature_layer) not in last:
            raise outer.error("vision_feature_layer", "but only the last layer is supported")
        self.projector_activation = activation_name(outer.word("projector_hidden_act", "gelu"))
        self.has_projector_bias = outer.flag("multimodal_projector_bias", self.usual_bias)

    @property
    def epsilon(self) -> float:
        return 1e-5  # modeling_pixtral.py

    @property
    def merge_size(self) -> int:
        return self.text.outer.count("spatial_merge_size", 2) if self.merges_patches else 1

    @property
    def longest_edge(self) -> int:
        return self.processor.section("size").count("longest_edge")

    @cached_property
    def break_id(self) -> int:
        """The token that the processor puts between an image's rows."""
        for folder in self.folders:
            for index, text in _added_tokens(folder):
                if text == _BREAK and index.isdecimal() and int(index) < self.text.vocab_size:
                    return int(index)
        raise GGToolsError(f"the tokenizer has no {_BREAK}")


class PixtralVisionConfig(Mistral3VisionConfig):
    names = ("llava",)
    merges_patches = False
    usual_tower = "clip_vision_model"
    usual_feature_layer = -2
    usual_bias = True

    def __init__(self, text: Config, processor: Settings, folders: Sequence[Folder]) -> None:
        super().__init__(text, processor, folders)
        key = "vision_feature_select_strategy"
        if text.outer.word(key, "default") != "full":
            raise text.outer.error(key, 'but only "full" is supported')
