"""Joins a text model that is being exported with its projector."""

from dataclasses import dataclass
from typing import Any

from ggtools.errors import GGToolsError, listing
from ggtools.families.common import vision
from ggtools.families.common.convert import converters_of
from ggtools.families.common.rules import Pool
from ggtools.families.common.vision.config import IMAGE_PROCESSOR, VisionConfig
from ggtools.families.common.vision.convert import ProjectorConverter, converter_of
from ggtools.families.loading import parse_config
from ggtools.formats.checkpoint import Checkpoint, plain, to_bytes
from ggtools.formats.header import Header
from ggtools.formats.own_keys import VISION_KEY
from ggtools.jsontext import parse_json
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

_SHARED_WITH_THE_TEXT = ("dtype", "torch_dtype", "tie_word_embeddings")


@dataclass(frozen=True)
class WholeModel:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    files: dict[str, dict[str, Any]]
    """More JSON files, by name."""


def _kept(projector: Checkpoint) -> Settings:
    if VISION_KEY not in projector.metadata:
        raise GGToolsError(
            f"{projector.name} was not written by ggtools, so it lacks settings that transformers "
            "needs, such as the ids of its image tokens"
        )
    return Settings(parse_json(to_bytes(str(projector.get(VISION_KEY))), VISION_KEY), VISION_KEY)


def _encoder_tensors(blueprint: ProjectorConverter, projector: Checkpoint) -> dict[str, Tensor]:
    if changed := [k for k, value in blueprint.keys.items() if projector.get(k) != plain(value)]:
        raise GGToolsError(
            f"{projector.name} belongs to another text model, or was edited: its "
            f"{listing(changed)} would not be kept"
        )
    pool = Pool(projector.tensors)
    for rule in blueprint.rules:
        pool.take(rule.target, rule.shape)
    if odd := [*pool.missing, *pool.unused]:
        raise GGToolsError(f"{projector.name} does not match its settings in {listing(odd)}")
    return {
        blueprint.config.root + name: tensor
        for rule in blueprint.rules
        for name, tensor in rule.scatter(projector.tensors).items()
    }


def joined(
    header: Header, values: dict[str, Any], tensors: dict[str, Tensor], projector: Checkpoint
) -> WholeModel:
    """`values` and `tensors` are the text model's, as it would be exported alone."""
    kept = _kept(projector)
    outer = kept.section("config")
    family = vision.find("config", VisionConfig, outer.word("model_type"))
    if family is None:
        raise outer.error("model_type", "which cannot be exported with its projector")
    text_type = kept.word("text_type")
    if all(each.model_type != text_type for each in converters_of(header.architecture)):
        raise GGToolsError(
            f"{projector.name} is for a {text_type} model, not {header.architecture}"
        )
    converter = converter_of(family)
    text = converter.restore_text(values, header) | {"model_type": text_type}
    del text["architectures"]
    shared = {key: values[key] for key in _SHARED_WITH_THE_TEXT}
    encoder = {**outer.section("vision_config").values, **converter.restored_settings}
    whole = {**outer.values, **shared, "text_config": text, "vision_config": encoder}
    processor = kept.section("image_processor")
    config = parse_config(whole, f"the settings of {projector.name}")
    blueprint = converter(family(config, processor, folders=()))
    tensors = blueprint.restore_text_tensors(tensors) | _encoder_tensors(blueprint, projector)
    return WholeModel(whole, tensors, {IMAGE_PROCESSOR: dict(processor.values)})
