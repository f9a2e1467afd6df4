"""Plans a repair: the source's keys over the file's tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats import sampling
from ggtools.formats.checkpoint import Checkpoint, Metadata, Strings, Value, plain
from ggtools.formats.gguf import encode_value
from ggtools.formats.header import Header, UnloadableError, type_name
from ggtools.formats.key_types import accepted_types
from ggtools.formats.own_keys import SOURCE_KEY
from ggtools.formats.summary import Key, summarise_key
from ggtools.formats.tokens import PREFIX
from ggtools.formats.values import gguf_setting
from ggtools.tokenizer.runtime import RuntimeTokenizer, has_tokenizer

_ARCHITECTURE = "general.architecture"
_NAME = "general.name"
_TOKENIZER = "tokenizer."
_PER_TOKEN = (PREFIX + "tokens", PREFIX + "token_type", PREFIX + "scores")
_EMBEDDING = "token_embd.weight"
_SETTINGS_AS_TENSORS = ("rope_freqs.", "rope_factors_")


@dataclass(frozen=True)
class Change:
    name: str
    """A key's, or that of a tensor of settings which was added."""
    before: Key | None
    after: Key | None
    """None if it was removed."""
    items: int | None = None
    """How many items differ, if it was an array and is one of the same length."""


def _with_rows(source: Checkpoint, file: Checkpoint) -> Metadata:
    """The source's keys. Other converters drop embedding rows that have no token."""
    keys = dict(source.metadata)
    ours, theirs = (each.tensors.get(_EMBEDDING) for each in (source, file))
    if not (ours and theirs and theirs.rows < ours.rows):
        return keys
    for key in _PER_TOKEN:
        if isinstance(items := keys.get(key), Strings):
            keys[key] = Strings.of(items[: theirs.rows])
        elif isinstance(items, np.ndarray):
            keys[key] = items[: theirs.rows]
    if (key := Header(source).full_key("vocab_size")) in keys:
        keys[key] = np.uint32(theirs.rows)
    return keys


def _taken_keys(source: Checkpoint, file: Checkpoint) -> Metadata:
    """All that change what llama.cpp does. The rest describe the file, and are its publisher's."""
    prefixes = [_ARCHITECTURE, "general.type", sampling.PREFIX, _TOKENIZER]
    prefixes.append(Header(source).full_key(""))
    if SOURCE_KEY in file.metadata:
        prefixes.append(SOURCE_KEY)
    return {k: v for k, v in _with_rows(source, file).items() if k.startswith(tuple(prefixes))}


def _loadable(key: str, value: Value, architecture: str) -> "Value | None":
    """A value that the source does not have, in a type that llama.cpp takes, if there is one."""
    if isinstance(value, list):
        return None
    accepted = accepted_types(key, architecture)
    if not accepted or type_name(value) in accepted:
        return value
    try:
        return gguf_setting(key, plain(value), {}, architecture)[1]
    except GGToolsError:
        return None


def _stripping(model: Checkpoint) -> tuple[set[str], set[str]] | None:
    """The tokens that swallow spaces, which llama.cpp tells from the model's name."""
    header = Header(model)
    try:
        tokenizer = RuntimeTokenizer(header) if has_tokenizer(header) else None
    except UnloadableError:
        return None
    return (tokenizer.rstrip, tokenizer.lstrip) if tokenizer else None


def _with_fitting_name(source: Checkpoint, metadata: Metadata) -> Metadata:
    name = {_NAME: metadata.get(_NAME, "")}
    if _stripping(replace(source, metadata=source.metadata | name)) == _stripping(source):
        return metadata
    return metadata | {_NAME: source.metadata.get(_NAME, "")}


def _candidates(source: Checkpoint, file: Checkpoint) -> Iterator[Metadata]:
    """First with all the keys that only the file has, then without more and more of them."""
    architecture = Header(source).architecture
    former = f"{file.get(_ARCHITECTURE)}."
    taken = _taken_keys(source, file)
    merged: Metadata = {}
    for key, value in (file.metadata | taken).items():
        is_outdated = key.startswith(former) and former != f"{architecture}."
        if key in taken:
            merged[key] = value
        elif not is_outdated and (kept := _loadable(key, value, architecture)) is not None:
            merged[key] = kept
    merged = _with_fitting_name(source, merged)
    settings = f"{architecture}."
    tried = []
    for doubted in ((), (settings,), (PREFIX,), (settings, PREFIX), (settings, _TOKENIZER)):
        keys = [key for key in merged if key in taken or not key.startswith(doubted)]
        if keys not in tried:
            tried.append(keys)
            yield {key: merged[key] for key in keys}


def repaired(
    source: Checkpoint, file: Checkpoint, count_faults: Callable[[Checkpoint], float]
) -> Checkpoint:
    """A key that only the file has stays, unless the file has fewer faults without its kind."""
    constants = {
        name: tensor
        for name, tensor in source.tensors.items()
        if name.startswith(_SETTINGS_AS_TENSORS) and name not in file.tensors
    }
    results = []
    for metadata in _candidates(source, file):
        model = replace(file, metadata=metadata, tensors=file.tensors | constants, files=())
        if not (faults := count_faults(model)):
            return model
        results.append((faults, model))
    return min(results, key=lambda result: result[0])[1]


def _differing_items(before: "Value | None", after: "Value | None") -> int | None:
    arrays = Strings | np.ndarray
    if isinstance(before, arrays) and isinstance(after, arrays) and len(before) == len(after):
        return sum(a != b for a, b in zip(plain(before), plain(after), strict=True))
    return None


def changes_between(file: Checkpoint, mended: Checkpoint) -> list[Change]:
    changes = []
    for key in file.metadata | mended.metadata:
        sides = file.metadata.get(key), mended.metadata.get(key)
        before, after = (None if side is None else encode_value(side) for side in sides)
        if before != after:
            shown = [None if side is None else summarise_key(side) for side in sides]
            changes.append(Change(key, shown[0], shown[1], _differing_items(*sides)))
    for name, tensor in mended.tensors.items():
        if name not in file.tensors:
            changes.append(Change(name, None, summarise_key(tensor.array())))
    return changes
