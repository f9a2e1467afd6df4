"""Presents any source as the GGUF model that it would become, without writing anything."""

import json
from dataclasses import dataclass
from pathlib import Path

from ggtools.conversion.identity import identified
from ggtools.errors import GGToolsError, listing
from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.convert import blueprint_of
from ggtools.families.loading import (
    UnknownFamilyError,
    load_source,
    read_config,
    refuse_family_for_file,
)
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.folder import Folder
from ggtools.formats.locate import local_paths, locate, read_single_model
from ggtools.formats.own_keys import SOURCE_KEY, SOURCE_KEY_VERSION
from ggtools.source import purpose
from ggtools.source.config import Config
from ggtools.source.loading import HEAD, Source
from ggtools.tokenizer.convert.from_gguf import inexpressible
from ggtools.tokenizer.convert.to_gguf import translate_tokenizer, without_tokenizer
from ggtools.tokenizer.source import SourceTokenizer, read_tokenizer


@dataclass(frozen=True)
class Opened:
    """`gguf` is the model in GGUF's terms. `source` is None if it was a GGUF file to begin with."""

    gguf: Checkpoint
    source: Source | None
    paths: list[Path]


def metadata_of(
    blueprint: Blueprint, tokenizer: SourceTokenizer | None, name: str
) -> tuple[Metadata, list[str]]:
    """All keys but those that depend on the quant type, and notes for the user."""
    config = blueprint.config
    notes = list(blueprint.notes)
    kept: dict[str, object] = {"version": SOURCE_KEY_VERSION, "model_type": config.model_type}
    kept["config"] = {key: config.values.get(key) for key in sorted(blueprint.inexpressible)}
    if config.task and config.task.unheld:
        kept["task"] = config.task.unheld
    vocabulary = without_tokenizer()
    if tokenizer is not None:
        translation = translate_tokenizer(
            tokenizer, config.vocab_size, name, blueprint.architecture
        )
        name = translation.name
        vocabulary = translation.keys
        kept["tokenizer"] = inexpressible(tokenizer)
        notes += translation.notes
    general: Metadata = {
        "general.architecture": blueprint.architecture,
        "general.type": "model",
        "general.name": name,
    }
    own: Metadata = {SOURCE_KEY: json.dumps(kept, separators=(",", ":"), sort_keys=True)}
    return general | blueprint.keys | own | vocabulary, notes


def _translate(source: Source, with_tokenizer: bool) -> Checkpoint:
    blueprint = blueprint_of(source.config, HEAD in source.tensors)
    tensors = blueprint.assemble(source.tensors)
    tokenizer = (
        read_tokenizer(source.folder, source.config, source.adapter) if with_tokenizer else None
    )
    metadata, notes = metadata_of(blueprint, tokenizer, source.folder.title)
    model = Checkpoint(source.folder.name, "gguf", metadata, tensors, notes=(*source.notes, *notes))
    return identified(model, source.folder, source.adapter)


def _config_or_suggestion(
    name: StrPath, folder: Folder, family: str | None, task: str | None
) -> Config:
    try:
        return read_config(folder, family, task)
    except UnknownFamilyError as error:
        from ggtools.conversion.lookalikes import fitting_families

        if not (fitting := fitting_families(name)):
            raise
        raise GGToolsError(
            f"{error.finding}. Its tensors fit {listing(fitting, 3)}: if it is only a renamed "
            f"copy, pass --family {fitting[0]}"
        ) from None


def open_model(
    name: StrPath,
    lora: StrPath | None = None,
    tokenizer: bool = True,
    *,
    stream: bool = False,
    dry_run: bool = False,
    family: str | None = None,
    task: str | None = None,
) -> Opened:
    place = locate(name, stream)
    if isinstance(place, Folder):
        config = _config_or_suggestion(name, place, family, task)
        if lora is None:
            blueprint_of(config, not config.tied)  # Refuse bad settings before any download.
        source = load_source(place, lora, stream, dry_run, family, task)
        return Opened(_translate(source, tokenizer), source, source.paths)
    refuse_family_for_file(place, family)
    purpose.refuse_task_for_file(place, task)
    checkpoint = read_single_model(place)
    if lora is not None or not tokenizer:
        raise GGToolsError(
            "--lora and --no-tokenizer need a model folder as the source, not a GGUF file"
        )
    if not checkpoint.tensors or checkpoint.get("general.type") == "imatrix":
        raise GGToolsError(f"{place} is not a model with weights")
    return Opened(checkpoint, None, local_paths(checkpoint))
