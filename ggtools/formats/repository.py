"""What a name means within a repository: a folder, a file, or one of several GGUF models.

Tags and the files that only go with a model follow llama.cpp's common/download.cpp. Where it would
take the first of several matches, the user is asked to choose.
"""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ggtools.errors import GGToolsError, listing
from ggtools.files import File
from ggtools.formats.folder import Folder, has_weights
from ggtools.formats.parts import Parts
from ggtools.units import format_size

_PROJECTOR = re.compile("mmproj", re.IGNORECASE)
_DRAFT = re.compile("(mtp|dflash|eagle3|dspark)-")
_IMPORTANCE = re.compile(
    r"(?!.*q\d).*imatrix", re.IGNORECASE
)  # Not a quant that was made with one.
_BITS = re.compile(r"[-._][a-z]+(\d+)\w*\.gguf$", re.IGNORECASE)
_MOST_LISTED = 60


class Repository(Folder):
    """A folder whose names include those in its subfolders."""

    sizes: Mapping[str, int | None] = {}
    """Of the files, where they are known without fetching them."""


class _Subfolder(Repository):
    def __init__(self, parent: Repository, path: str) -> None:
        self.parent = parent
        self.prefix = f"{path}/"
        inside = [n.removeprefix(self.prefix) for n in parent.names if n.startswith(self.prefix)]
        self.sizes = {name: parent.sizes.get(self.prefix + name) for name in inside}
        super().__init__(f"{parent}/{path}", parent.title, inside)

    def _open(self, name: str) -> File:
        return self.parent.open(self.prefix + name)

    def paths(self) -> list[Path]:
        return self.parent.paths()


def _subfolder(repository: Repository, path: str) -> Repository:
    return _Subfolder(repository, path) if path else repository


def _parts_of(name: str) -> list[str]:
    parts = Parts.of(name)
    return [parts.name(index) for index in range(parts.count)] if parts and parts.count else [name]


def _gguf_files(folder: Folder) -> dict[str, list[str]]:
    """Each one's parts, by the name that it has or would have unsplit."""
    found: dict[str, list[str]] = {}
    for name in folder.names:
        whole = parts.whole if (parts := Parts.of(name)) else name
        if name.lower().endswith(".gguf") and (whole not in found or whole == name):
            found[whole] = _parts_of(name)
    return found


def _is_model(path: str) -> bool:
    name = posixpath.basename(path)
    return not (_PROJECTOR.search(name) or _DRAFT.search(name) or _IMPORTANCE.match(name))


def _tags(models: Sequence[str]) -> dict[str, str]:
    """What tells each from the others: its name, less the words that they all begin with."""
    stems = [posixpath.splitext(posixpath.basename(name))[0] for name in models]
    words = [re.split("[-.]", stem.lower())[:-1] for stem in stems]
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))
    start = sum(len(column[0]) + 1 for column in shared)
    return {name: stem[start:] for name, stem in zip(models, stems, strict=True)}


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    """A tag is whole words, so F16 is not BF16. Q4_K_M is not UD-Q4_K_M if there are both."""
    exact = [name for name, own in _tags(models).items() if own.lower() == tag.lower()]
    words = re.compile(rf"(^|[-./_]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    return exact or [name for name in models if words.search(name)]


def _menu(folder: Repository, models: Mapping[str, list[str]], shown: Sequence[str]) -> str:
    """The choices, each as it is written after the folder's name."""
    tags = _tags(list(models))
    choices = []
    for name in shown:
        has_tag = re.fullmatch(r"[\w.-]+", tags[name]) and _tagged(list(models), tags[name]) == [
            name
        ]
        size = sum(folder.sizes.get(part) or 0 for part in models[name])
        choices.append((size, f":{tags[name]}" if has_tag else f"/{name}"))
    described = (
        f"{text} ({format_size(size)})" if size else text for size, text in sorted(choices)
    )
    return f"Add one of these to {folder}: {listing(described, _MOST_LISTED)}"


def _open_parts(folder: Folder, names: Sequence[str]) -> File:
    if absent := [name for name in names if name not in folder]:
        raise GGToolsError(f"{folder} lacks {listing(absent)}")
    parts = tuple(replace(folder.open(name), name=f"{folder}/{name}") for name in names)
    return replace(parts[0], parts=parts)


def _chosen_model(folder: Repository, tag: str | None) -> Folder | File:
    models = {name: parts for name, parts in _gguf_files(folder).items() if _is_model(name)}
    if tag is None:
        trained = any("/" not in name and name.endswith(".safetensors") for name in folder.names)
        if trained or has_weights(folder) or not models:
            return folder
    elif not models:
        raise GGToolsError(f"{folder} has no GGUF model for :{tag} to choose; name it without that")
    # To Ollama, a name with no tag has this one.
    fitting = list(models) if tag in (None, "latest") else _tagged(list(models), str(tag))
    if len(fitting) == 1:
        return _open_parts(folder, models[fitting[0]])
    if not fitting:
        raise GGToolsError(f"{folder} has no {tag}. {_menu(folder, models, list(models))}")
    tagged = f" with {tag}" if len(fitting) < len(models) else ""
    raise GGToolsError(
        f"{folder} has {len(fitting)} GGUF models{tagged}. {_menu(folder, models, fitting)}"
    )


def _chosen_file(repository: Repository, path: str) -> Folder | File:
    parts = Parts.of(path)
    index = f"{parts.whole}.index.json" if parts else path
    if index.endswith(".safetensors.index.json") and index in repository:
        folder = _subfolder(repository, posixpath.dirname(index))
        folder.index = posixpath.basename(index)
        return folder
    return _open_parts(repository, _parts_of(path) if path.lower().endswith(".gguf") else [path])


def choose(repository: Repository, path: str, tag: str | None) -> Folder | File:
    """A part of a split model stands for all of it. Only the chosen files are opened."""
    files = _gguf_files(repository)
    if path not in repository and path not in files:
        folder = _subfolder(repository, path)
        if folder.names or not path:
            return _chosen_model(folder, tag)
        choices = f". {_menu(repository, files, list(files))}" if files else ""
        raise GGToolsError(f"{repository} has no {path}{choices}")
    if tag is not None:
        raise GGToolsError(f"{repository}/{path} is a file, so it takes no :{tag}")
    return _open_parts(repository, files[path]) if path in files else _chosen_file(repository, path)


def _bits(name: str) -> int:
    return int(match[1]) if (match := _BITS.search(name)) else 0


def projector_for(repository: Repository, model: File) -> File | None:
    """The one in the nearest folder up from the model's, and there the nearest to it in bits."""
    path = model.name.removeprefix(f"{repository}/")
    bits = _bits(parts.whole if (parts := Parts.of(path)) else path)
    files = _gguf_files(repository)
    candidates = [
        name
        for name in files
        if _PROJECTOR.search(posixpath.basename(name))
        and path.startswith(name[: name.rfind("/") + 1])
    ]
    if not candidates:
        return None
    best = min(candidates, key=lambda name: (-name.count("/"), abs(_bits(name) - bits)))
    return _open_parts(repository, files[best])
