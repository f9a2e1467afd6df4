"""Edits the metadata and tensor list of a safetensors model, and the settings in its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ggtools.editing.request import Request, check_present, edited_metadata
from ggtools.editing.settings_files import SettingsFiles
from ggtools.editing.tensors import describe_names, new_names, with_names
from ggtools.editing.token_ids import with_token_ids
from ggtools.errors import GGToolsError, listing
from ggtools.families.loading import read_config
from ggtools.files import LocalFile
from ggtools.formats import safetensors
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.folder import INDEX, SINGLE, TEMPLATES_FOLDER, Folder
from ggtools.formats.parts import Parts
from ggtools.pipeline.plan import Output, lay_out, shard_index
from ggtools.pipeline.written import copies, side_files
from ggtools.tokenizer.source import SourceEncoder, read_tokenizer


def _edited_shards(
    model: Checkpoint, changes: Metadata, removed: Sequence[str], names: Mapping[str, str]
) -> list[Checkpoint]:
    """Every shard has metadata of its own."""
    return [
        replace(
            with_names(shard, names), metadata=edited_metadata(shard.metadata, changes, removed)
        )
        for shard in map(safetensors.read_file, model.files)
    ]


def _lay_out(shard: Checkpoint, path: Path) -> Output:
    return lay_out(path, "safetensors", shard.metadata, copies(shard))


def _copy_folder(
    place: Folder | LocalFile, shards: Sequence[Checkpoint], folder: Path
) -> list[Output]:
    """The shards in a new folder, with their index and whatever else makes them a model."""
    needed = [shard for shard in shards if shard.tensors] or shards
    outputs = [_lay_out(shard, folder / Path(shard.name).name) for shard in needed]
    if outputs[0].path.name != SINGLE:
        outputs.insert(0, shard_index(folder / INDEX, outputs))
    return outputs + (side_files(place, folder) if isinstance(place, Folder) else [])


def _new_index(
    place: Folder | LocalFile, model: Checkpoint, shards: Sequence[Output]
) -> list[Output]:
    """For an edit in place that changes which tensors there are."""
    if isinstance(place, Folder):
        return [shard_index(Path(place.open(INDEX).name), shards)] if INDEX in place else []
    if place not in model.files:
        return [shard_index(Path(place.name), shards)]
    if Parts.of(place.name):
        raise GGToolsError(f"{place} is a shard, whose index lists its tensors; name the folder")
    return []


def _find_token(folder: Folder, text: str) -> int | None:
    encoder = SourceEncoder(read_tokenizer(folder, read_config(folder)))
    if text in encoder.tokenizer.ids:
        return encoder.tokenizer.ids[text]
    ids = encoder.encode(text)
    return ids[0] if len(ids) == 1 and encoder.decode(ids) == text else None


def _header_text(key: str, value: object) -> str:
    if not isinstance(value, str | int | float | np.number):
        raise GGToolsError(f"safetensors metadata is text, so {key} cannot be {repr(value)[:60]}")
    return str(value)


def _template_file(name: str) -> str:
    return "chat_template.jinja" if name == "default" else f"{TEMPLATES_FOLDER}/{name}.jinja"


def edit_safetensors(
    place: Folder | LocalFile, model: Checkpoint, request: Request, output: Path | None
) -> tuple[list[Output], list[str]]:
    """A key goes to the folder's settings if it is one of them, and else to the weights' header."""
    if request.templates and not isinstance(place, Folder):
        raise GGToolsError("a safetensors file holds no chat template; name the model's folder")
    folder = place if isinstance(place, Folder) else None
    if folder and "chat_template" in request.removed and _template_file("default") in folder:
        raise GGToolsError(f"{folder} keeps its chat template in {_template_file('default')}")
    settings = SettingsFiles(folder)
    check_present(model, [key for key in request.removed if not settings.remove(key)])
    removed = [key for key in request.removed if key in model.metadata]
    changes: Metadata = {}
    for key, value in request.settings.items():
        setting = with_token_ids(key, value, partial(_find_token, folder)) if folder else value
        if not settings.set(key, setting) or key in model.metadata:
            changes[key] = _header_text(key, value)
    names = new_names(model, request)
    notes = describe_names(names, model) + settings.harm()
    if folder and (new := [key for key in changes if key not in model.metadata]):
        notes.append(
            f"{listing(new)} went to the weights' header, and so changes nothing that loads; "
            "write KEY:json=VALUE to add a key to config.json"
        )

    shards = _edited_shards(model, changes, removed, names)
    changes_tensors = bool(request.dropped or request.renamed)
    outputs = []
    if output and place not in model.files:
        outputs = _copy_folder(place, shards, output)
    elif changes or removed or changes_tensors:
        outputs = [_lay_out(shard, output or Path(shard.name)) for shard in shards]
        if changes_tensors and not output:
            outputs += _new_index(place, model, outputs)
    texts = settings.changed()
    texts |= {_template_file(name): text for name, text in request.templates.items()}
    written = [Output.of_text((output or Path(place.name)) / n, t) for n, t in texts.items()]
    return list({each.path: each for each in outputs + written}.values()), notes
