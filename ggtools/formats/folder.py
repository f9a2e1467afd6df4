"""A model folder, and which of its files are the weights."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ggtools.errors import GGToolsError, file_errors, listing
from ggtools.files import File, LocalFile, StrPath
from ggtools.formats import safetensors
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.tensors import Tensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATES_FOLDER = "additional_chat_templates"
_NOT_THE_MODEL = re.compile(
    r"\.|consolidated|optimizer|scheduler|rng_state|adapter_model|(\d+_)?adapters\.", re.IGNORECASE
)
_MODULE = re.compile(r"\d+_\w+/")
"""The folder of one of sentence-transformers' modules, which are read apart."""
_PICKLES = re.compile(r"(pytorch_model|consolidated|model).*\.(bin|pt|pth|ckpt)$")


class Folder(ABC):
    """Files by relative name, on disk or on the hub."""

    index: str | None = None
    """The index of its shards, if the user named one."""

    def __init__(self, name: str, title: str, names: list[str]) -> None:
        self.name = name
        self.title = title
        self.names = sorted(names)
        self._spellings = {each.lower(): each for each in self.names} | {n: n for n in names}

    def __str__(self) -> str:
        return self.name

    def __contains__(self, name: str) -> bool:
        return name in self._spellings or name.lower() in self._spellings

    @abstractmethod
    def _open(self, name: str) -> File: ...

    def open(self, name: str) -> File:
        """A file, in whatever letter case it was saved."""
        if name not in self:
            raise GGToolsError(f"{self} has no {name}")
        return self._open(self._spellings.get(name) or self._spellings[name.lower()])

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's content, or nothing if the file is absent."""
        return self.open(name).json() if name in self else {}

    def paths(self) -> list[Path]:
        """The files on this machine that an output must not replace."""
        return []


class LocalFolder(Folder):
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        with file_errors("read", path):
            names = os.listdir(path)
            if (self.path / TEMPLATES_FOLDER).is_dir():
                templates = os.listdir(self.path / TEMPLATES_FOLDER)
                names += [f"{TEMPLATES_FOLDER}/{name}" for name in templates]
        real = self.path.resolve()
        # A hub cache keeps a model in models--OWNER--NAME/snapshots/REVISION.
        cached = real.parent.name == "snapshots" and "--" in real.parent.parent.name
        title = real.parent.parent.name.rpartition("--")[2] if cached else real.name
        super().__init__(str(path), title, names)

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or ("/" in name and os.path.isfile(self.path / name))

    def open(self, name: str) -> File:
        return self._open(name) if "/" in name else super().open(name)

    def _open(self, name: str) -> File:
        return LocalFile.at(self.path / name)

    def paths(self) -> list[Path]:
        return [self.path / name for name in self.names if not name.lower().endswith(".gguf")]


def _read_index(folder: Folder, index: str) -> dict[str, str]:
    weight_map = folder.json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise GGToolsError(f"{index} in {folder} has no weight_map of tensor names to file names")
    for shard in set(weight_map.values()):
        forms = PurePosixPath(shard), PureWindowsPath(shard)
        if "\0" in shard or any(form.anchor or ".." in form.parts for form in forms):
            raise GGToolsError(f"{index} names {shard}, which is outside the model's folder")
    return weight_map


def read_shards(folder: Folder, index: str) -> Checkpoint:
    weight_map = _read_index(folder, index)
    shards = sorted(set(weight_map.values()))
    if absent := [shard for shard in shards if shard not in folder]:
        raise GGToolsError(f"{folder} lacks {listing(absent)}, which {index} lists")
    parts = {shard: safetensors.read_file(folder.open(shard)) for shard in shards}
    if absent := [name for name, shard in weight_map.items() if name not in parts[shard].tensors]:
        raise GGToolsError(f"{index} lists tensors that its shards lack: {listing(absent)}")
    tensors: dict[str, Tensor] = {}
    metadata: Metadata = {}
    for shard, part in parts.items():
        tensors |= {n: t for n, t in part.tensors.items() if weight_map.get(n, shard) == shard}
        metadata = part.metadata | metadata
    files = tuple(part.files[0] for part in parts.values())
    return Checkpoint(folder.name, "safetensors", metadata, tensors, files)


def _no_weights(folder: Folder) -> GGToolsError:
    if pickles := [name for name in folder.names if _PICKLES.match(name)]:
        return GGToolsError(
            f"{folder} holds its weights only as pickles ({listing(pickles, 2)}), which can run "
            "code and are never loaded. If you trust them, load the model in transformers and "
            "call save_pretrained(folder), which writes safetensors"
        )
    if files := [name for name in folder.names if name.lower().endswith(".gguf")]:
        return GGToolsError(
            f"{folder} has no weights in {SINGLE} or {INDEX}. To use a GGUF file there, name it: "
            f"{listing(files, 20)}"
        )
    return GGToolsError(f"{folder} has no weights: looked for {SINGLE} and {INDEX}")


def _may_be_weights(name: str) -> bool:
    return name.lower().endswith(".safetensors") and not (_NOT_THE_MODEL.match(name) or "/" in name)


def has_weights(folder: Folder) -> bool:
    """Whether it holds a model's weights, in any form. An adapter's do not count."""
    return any(_may_be_weights(name) or _PICKLES.match(name) for name in folder.names)


def weight_names(folder: Folder) -> list[str]:
    """From the index if there is one, which spares reading each shard's header."""
    return list(_read_index(folder, INDEX) if INDEX in folder else read_weights(folder).tensors)


def read_weights(folder: Folder) -> Checkpoint:
    """The model's tensors, with a note of any safetensors files that are not part of it."""
    present = [name for name in folder.names if name.lower().endswith(".safetensors")]
    candidates = [name for name in present if _may_be_weights(name)]
    shards = set(_read_index(folder, INDEX).values()) if INDEX in folder else set()
    if SINGLE in folder and SINGLE not in shards and any(shard in folder for shard in shards):
        raise GGToolsError(
            f"{folder} holds both {SINGLE} and shards listed in {INDEX}, and tools disagree "
            "on which is the model. Remove the stale one"
        )
    if shards and (SINGLE not in folder or SINGLE in shards):
        found = read_shards(folder, INDEX)
    elif SINGLE in folder or (len(candidates) == 1 and "-of-" not in candidates[0]):
        shards = {SINGLE if SINGLE in folder else candidates[0]}
        found = safetensors.read_file(folder.open(*shards))
    elif candidates:
        raise GGToolsError(f"{folder} holds {listing(candidates)} but no {INDEX}")
    else:
        raise _no_weights(folder)
    used = {shard.lower() for shard in shards}
    ignored = [name for name in present if name.lower() not in used and not _MODULE.match(name)]
    notes = (f"ignored {listing(ignored)}: not part of the model",) if ignored else ()
    return Checkpoint(folder.name, "safetensors", found.metadata, found.tensors, found.files, notes)
