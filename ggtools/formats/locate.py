"""Turns what a user names into an opened model."""

import os
import re
from pathlib import Path

from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats import gguf, safetensors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder, LocalFolder, read_shards, read_weights

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")


def _is_hub_id(source: StrPath) -> bool:
    """OWNER/NAME, unless it reads as a mistyped local path, which must not leave the machine."""
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not source.lower().endswith(_FILE_SUFFIXES)
        and not os.path.lexists(source.partition("/")[0])
    )


def locate(source: StrPath, stream: bool = False) -> Folder | LocalFile:
    """A folder, a hub model or a single file."""
    if os.path.isdir(source):
        return LocalFolder(source)
    if not _is_hub_id(source):
        return LocalFile.at(source)
    from ggtools.formats import hub  # Slow to import, and local work never needs it.

    return hub.open_hub_model(str(source), stream)


def read_checkpoint(place: Folder | LocalFile) -> Checkpoint:
    if isinstance(place, Folder):
        return read_weights(place)
    name = place.path.name.lower()
    start = place.head(64)
    if name.endswith(".index.json"):
        return read_shards(LocalFolder(Path(place.name).parent), place.path.name)
    if start.startswith(gguf.MAGIC) or name.endswith(".gguf"):
        return gguf.read(place, LocalFile.at)
    if start[8:9] == b"{" or name.endswith(".safetensors"):
        return safetensors.read_file(place)
    raise GGToolsError(f"{place} is neither a GGUF nor a safetensors file")


def read_single_model(file: LocalFile) -> Checkpoint:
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


def open_gguf(path: StrPath) -> Checkpoint:
    return gguf.read(LocalFile.at(path), LocalFile.at)


def is_gguf(path: StrPath) -> bool:
    return os.path.isfile(path) and LocalFile.at(path).head(len(gguf.MAGIC)) == gguf.MAGIC


def local_paths(checkpoint: Checkpoint) -> list[Path]:
    return [file.path for file in checkpoint.files if isinstance(file, LocalFile)]


def input_paths(place: Folder | LocalFile, checkpoint: Checkpoint) -> list[Path]:
    """Every local file that belongs to an opened model."""
    return local_paths(checkpoint) + (place.paths() if isinstance(place, Folder) else [place.path])
