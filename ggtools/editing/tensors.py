"""Drops and renames tensors, whatever the format."""

import fnmatch
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from ggtools.editing.request import Request
from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Checkpoint

_RESERVED_NAMES = ("", "__metadata__")


def _dropped(model: Checkpoint, pattern: str) -> list[str]:
    """Never a part of a name, by which `output.weight` would take `attn_output.weight` too."""
    if pattern in model.tensors:
        return [pattern]
    names = [name for name in model.tensors if fnmatch.fnmatchcase(name, pattern)]
    if not names:
        raise GGToolsError(
            f"{model.name} has no tensor {pattern} to drop; give a whole name, or a glob with *"
        )
    return names


def _renamed(names: Collection[str], old: str, new: str) -> dict[str, str]:
    """Each * of `new` stands for what the same * of `old` matched."""
    if old.count("*") != new.count("*"):
        raise GGToolsError(f"cannot rename {old} to {new}: both need the same number of *")
    pattern = re.compile("(.*?)".join(map(re.escape, old.split("*"))), re.DOTALL)
    first, *rest = new.split("*")
    renamed = {
        name: first + "".join(map(str.__add__, match.groups(), rest))
        for name in names
        if (match := pattern.fullmatch(name))
    }
    if not renamed:
        raise GGToolsError(f"there is no tensor {old} to rename; give a whole name, or use *")
    return renamed


def new_names(model: Checkpoint, request: Request) -> dict[str, str]:
    """The name that each kept tensor is to have. The first renaming that matches wins."""
    dropped = {name for pattern in request.dropped for name in _dropped(model, pattern)}
    kept = [name for name in model.tensors if name not in dropped]
    if dropped and not kept:
        raise GGToolsError(f"{listing(request.dropped)} would drop every tensor of {model.name}")
    renamed: dict[str, str] = {}
    for old, new in request.renamed.items():
        renamed = _renamed(kept, old, new) | renamed
    for name in renamed.values():
        if name in _RESERVED_NAMES or not name.isprintable():
            raise GGToolsError(f"a tensor cannot be named {name!r}")
    names = {name: renamed.get(name, name) for name in kept}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise GGToolsError(f"two tensors would be named {listing(twice)}")
    return names


def with_names(part: Checkpoint, names: Mapping[str, str]) -> Checkpoint:
    tensors = {names[name]: tensor for name, tensor in part.tensors.items() if name in names}
    return replace(part, tensors=tensors)


def describe_names(names: Mapping[str, str], model: Checkpoint) -> list[str]:
    """Notes of what the patterns matched."""
    dropped = [name for name in model.tensors if name not in names]
    renamed = [f"{old} to {new}" for old, new in names.items() if old != new]
    done = {"dropped": dropped, "renamed": renamed}
    return [f"{verb} {listing(items, 3)}" for verb, items in done.items() if items]
