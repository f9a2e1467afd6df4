"""Turns what a user names into an opened model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, overload

from ggtools.errors import GGToolsError
from ggtools.files import File, LocalFile, StrPath
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder, LocalFolder, read_shards, read_weights

if TYPE_CHECKING:
    from ggtools.formats.hub_names import HubName
    from ggtools.formats.ollama_store import StoredModel

_OLLAMA = "ollama:"


def _is_path(source: StrPath) -> bool:
    """What exists here wins over any other reading of the same text."""
    return not isinstance(source, str) or os.path.lexists(source)


def _in_ollama(source: StrPath) -> "StoredModel | None":
    if _is_path(source) or not str(source).lower().startswith(_OLLAMA):
        return None
    from ggtools.formats.ollama_store import StoredModel

    return StoredModel(str(source)[len(_OLLAMA) :].removeprefix("//"))


def _on_hub(source: StrPath) -> "HubName | None":
    if _is_path(source):
        return None
    from ggtools.formats.hub_names import hub_name

    return hub_name(str(source))


@overload
def locate(source: StrPath) -> Folder | LocalFile: ...
@overload
def locate(source: StrPath, stream: bool) -> Folder | File: ...
def locate(source: StrPath, stream: bool = False) -> Folder | File:
    """A folder or a file: here, on the hub or in Ollama's store. `stream` downloads no weights."""
    if isinstance(source, Folder):  # A model in memory.
        return source
    if os.path.isdir(source):
        return LocalFolder(source)
    if stored := _in_ollama(source):
        return stored.model()
    if (name := _on_hub(source)) is None:
        return LocalFile.at(source)
    from ggtools.formats import hub, repository  # Slow to import, and local work never needs it.

    return repository.choose(hub.open_repository(name, stream), name.path, name.tag)


def locate_file(source: StrPath) -> LocalFile:
    """For what cannot be a folder. A file on the hub is downloaded."""
    place = LocalFile.at(source) if _is_path(source) else locate(source)
    if isinstance(place, Folder):
        raise GGToolsError(f"{place} is a model's folder, not a GGUF file")
    return place


def remote_projector(source: StrPath, model: File) -> File | None:
    """The projector that comes with a model from Ollama or the hub. It is not downloaded."""
    if stored := _in_ollama(source):
        return stored.projector()
    if (name := _on_hub(source)) is None:
        return None
    from ggtools.formats import hub, repository

    return repository.projector_for(hub.open_repository(name, stream=True), model)


def _read_gguf(file: File) -> Checkpoint:
    parts = {part.name: part for part in file.parts}
    return gguf.read(file, lambda name: parts.get(name) or LocalFile.at(name))


def read_checkpoint(place: Folder | File) -> Checkpoint:
    if isinstance(place, Folder):
        return read_shards(place, place.index) if place.index else read_weights(place)
    name = place.name.lower()
    start = place.head(64)
    if name.endswith(".index.json"):
        path = Path(place.name)
        return read_shards(LocalFolder(path.parent), path.name)
    if start.startswith(gguf.MAGIC) or name.endswith(".gguf"):
        return _read_gguf(place)
    if start[8:9] == b"{" or name.endswith(".safetensors"):
        return safetensors.read_file(place)
    raise GGToolsError(f"{place} is neither a GGUF nor a safetensors file")


def read_single_model(file: File) -> Checkpoint:
    """A model with its settings, which only a GGUF file can hold."""
    checkpoint = read_checkpoint(file)
    if checkpoint.format != "gguf":
        raise GGToolsError(
            f"{file} holds only weights; name the model's folder, which holds config.json"
        )
    return checkpoint


def open_checkpoint(source: StrPath) -> Checkpoint:
    """Read the headers of a GGUF or safetensors file, an index, a folder or a hub model."""
    return read_checkpoint(locate(source, stream=True))


def open_gguf(source: StrPath) -> Checkpoint:
    return _read_gguf(locate_file(source))


def is_gguf(source: StrPath) -> bool:
    is_elsewhere = _in_ollama(source) or _on_hub(source)
    if not (is_elsewhere or os.path.isfile(source)):
        return False
    place = locate(source, stream=True)
    return isinstance(place, File) and place.head(len(gguf.MAGIC)) == gguf.MAGIC


def local_paths(checkpoint: Checkpoint) -> list[Path]:
    return [file.path for file in checkpoint.files if isinstance(file, LocalFile)]


def input_paths(place: Folder | File, checkpoint: Checkpoint) -> list[Path]:
    """Every local file that belongs to an opened model."""
    if isinstance(place, Folder):
        return local_paths(checkpoint) + place.paths()
    return local_paths(checkpoint) + ([place.path] if isinstance(place, LocalFile) else [])
