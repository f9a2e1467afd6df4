"""The general.* keys that say what a model is called, who made it, and from what.

They are the ones that llama.cpp's converter takes from the card and the name (gguf-py's
metadata.py). Trainers fill cards with the paths of their machine, so every value is screened.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from ggtools.formats import naming
from ggtools.formats.checkpoint import Metadata, Strings
from ggtools.formats.folder import Folder, LocalFolder
from ggtools.formats.model_card import read_card
from ggtools.tensors import Tensor

HUB = "https://huggingface.co/"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

# Each general.* key, and the card's keys for it. Of texts the first is taken; lists are joined.
_TEXTS = {
    "name": ("name", "model_name"),
    "author": ("author", "model_author", "model_creator"),
    "version": ("version", "model_version"),
    "organization": ("organization", "model_organization"),
    "finetune": ("finetune", "model_finetune"),
    "basename": ("basename", "model_basename", "model_type"),
    "description": ("description", "model_description"),
    "size_label": ("size_label", "model_size_label"),
    "license": ("license",),
    "license.name": ("license_name",),
    "license.link": ("license_link",),
    "source.url": ("url", "model_url"),
    "source.doi": ("doi", "model_doi"),
    "source.uuid": ("uuid", "model_uuid"),
    "source.repo_url": ("repo_url", "model_repo_url"),
}
_LISTS = {"tags": ("tags", "pipeline_tag"), "languages": ("languages", "language")}
_ORIGINS = {
    "base_model": ("base_model", "base_models", "base_model_sources"),
    "dataset": ("datasets", "dataset", "dataset_sources"),
}
_ORIGIN_FIELDS = (
    *("name", "author", "version", "organization", "description"),
    *("url", "doi", "uuid", "repo_url"),
)
_CARD_KEYS = {key for table in (_TEXTS, _LISTS, _ORIGINS) for row in table.values() for key in row}
_LICENSE_KEYS = ("general.license", "general.license.name", "general.license.link")

_LONGEST_TEXT = 2000
_MOST_ITEMS = 2000
_MOST_ORIGINS = 200
_NULLS = ("~", "null", "Null", "NULL")
_ADDRESS = re.compile(r"(https?|ssh)://(git@)?[^\s/@]+(?=[/\s]|$)\S*")
"""One that holds a password does not match, and so reads as a path."""
_PATH = re.compile(r"""(^|[\s:="'(\[,])(~\w*|\.\.?)?/\S|\\""")
_CACHED = re.compile(r"models--(\w[\w.-]*?)--(\w[\w.-]*)[/\\]snapshots[/\\]\w+[/\\]?$", re.ASCII)

Origin = dict[str, str]
"""A base model or a dataset, by the last words of its keys."""


def one_line(text: str) -> str:
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(text.split())


def _text(value: object) -> str:
    """A value that is fit to publish, or nothing."""
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT or value in _NULLS:
        return ""
    text = one_line(value)
    return "" if _PATH.search(_ADDRESS.sub("", text)) else text


def _items(value: object) -> list[object]:
    return value[:_MOST_ITEMS] if isinstance(value, list) else [value]


def _texts(value: object) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_text, _items(value)))))


def _is_repository(name: str) -> bool:
    """A relative path can look the same: outputs/checkpoint-500, data/train.jsonl."""
    is_saved_file = re.search(r"/checkpoint-\d+$|\.(jsonl?|csv|txt|parquet)$", name)
    is_here = os.path.lexists(name.partition("/")[0])
    return bool(REPOSITORY.fullmatch(name)) and not (is_saved_file or is_here)


def _cached_repository(path: str) -> str | None:
    match = _CACHED.search(path)
    return f"{match[1]}/{match[2]}" if match else None


def repository_of(folder: Folder) -> str | None:
    """OWNER/NAME, if the folder is on the hub or in its cache."""
    if isinstance(folder, LocalFolder):
        return _cached_repository(str(folder.path.resolve()))
    match = REPOSITORY.match(folder.name)  # A revision or a subfolder may follow.
    return match[0] if match else None


def _named(name: str, parameters: int) -> Origin:
    return {"name": naming.title_case(name), "version": naming.name_parts(name, parameters).version}


def _on_hub(repository: str, parameters: int) -> Origin:
    owner, _, name = repository.partition("/")
    known = {"organization": naming.title_case(owner), "repo_url": HUB + repository}
    return _named(name, parameters) | known


def _origin(item: object, parameters: int) -> Origin:
    if isinstance(item, dict):
        return {field: _text(item.get(field)) for field in _ORIGIN_FIELDS}
    if isinstance(item, str) and (cached := _cached_repository(item[-_LONGEST_TEXT:])):
        return _on_hub(cached, parameters)
    text = _text(item)
    if _ADDRESS.fullmatch(text):
        repository = text.removeprefix(HUB)
        is_on_hub = REPOSITORY.fullmatch(repository)
        return _on_hub(repository, parameters) if is_on_hub else {"repo_url": text}
    if "/" not in text:
        return _named(text, parameters)
    return _on_hub(text, parameters) if _is_repository(text) else {}


def _origin_keys(kind: str, origins: Sequence[Origin]) -> Metadata:
    origins = [origin for origin in origins if any(origin.values())]
    keys: Metadata = {f"general.{kind}.count": np.uint32(len(origins))} if origins else {}
    for index, origin in enumerate(origins):
        keys |= {f"general.{kind}.{index}.{field}": text for field, text in origin.items() if text}
    return keys


def _is_plain_tag(tag: str) -> bool:
    """PEFT tags an adapter with its base's id or path: base_model:adapter:models/llama."""
    return "/" not in tag or _is_repository(tag.rpartition(":")[2])


def _card_keys(folder: Folder, parameters: int, notes: list[str]) -> Metadata:
    card = read_card(folder, _CARD_KEYS, notes)
    keys: Metadata = {}
    for key, spellings in _TEXTS.items():
        stated = (",".join(_texts(card.get(spelling)))[:_LONGEST_TEXT] for spelling in spellings)
        if text := next(filter(None, stated), ""):
            keys[f"general.{key}"] = text.rpartition("/")[2] if key == "name" else text
    for kind, spellings in _ORIGINS.items():
        items = _items(next((card[spelling] for spelling in spellings if spelling in card), []))
        keys |= _origin_keys(kind, [_origin(item, parameters) for item in items[:_MOST_ORIGINS]])
    for key, spellings in _LISTS.items():
        texts = dict.fromkeys(text for each in spellings for text in _texts(card.get(each)))
        if plain := list(filter(_is_plain_tag, texts)):
            keys[f"general.{key}"] = Strings.of(plain)
    return {key: value for key, value in keys.items() if value}


def _name_keys(title: str, parameters: int) -> Metadata:
    title = one_line(title)
    parts = {"name": naming.title_case(title)} | asdict(naming.name_parts(title, parameters))
    return {f"general.{key}": text for key, text in parts.items() if text}


def _owner_keys(folder: Folder) -> Metadata:
    """transformers saves what it loaded as _name_or_path, so in a fine-tune that is the base."""
    loaded = _text(folder.json("config.json").get("_name_or_path"))
    owner, _, name = loaded.partition("/")
    is_this_model = _is_repository(loaded) and name.lower() == folder.title.lower()
    return {"general.organization": naming.title_case(owner)} if is_this_model else {}


def _count(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.count for tensor in tensors.values())


def model_keys(folder: Folder, tensors: Mapping[str, Tensor], notes: list[str]) -> Metadata:
    """The card overrides the name, and the name the size of `tensors`, if there are any."""
    parameters = _count(tensors)
    counted: Metadata = {"general.size_label": naming.size_label(tensors)} if tensors else {}
    named = _name_keys(folder.title, parameters) | _owner_keys(folder)
    return counted | named | _card_keys(folder, parameters, notes)


def _tuned(title: str, own: Metadata, base: Metadata, origin: Origin, parameters: int) -> Metadata:
    """Size, languages and licence are the base's, unless the adapter states its `own`."""
    inherited = ["general.size_label", "general.languages"]
    if not any(key in own for key in _LICENSE_KEYS):
        inherited += _LICENSE_KEYS
    keys = {key: base[key] for key in inherited if key in base} | _name_keys(title, parameters)
    keys |= {key: value for key, value in own.items() if not key.startswith("general.base_model.")}
    if keys.get("general.name") == base.get("general.name"):
        keys["general.name"] = f"{keys.get('general.name', '')} Finetune".strip()
        keys["general.finetune"] = f"{keys.get('general.finetune', '')}-finetune".lstrip("-")
    return keys | _origin_keys("base_model", [origin])


def _as_origin(folder: Folder, parameters: int) -> Origin:
    repository = repository_of(folder)
    return _on_hub(repository, parameters) if repository else _named(folder.title, parameters)


def fine_tune_keys(
    base: Folder, adapter: Folder, tensors: Mapping[str, Tensor], notes: list[str]
) -> Metadata:
    """A fine-tune is named for its adapter, and has its base as base model."""
    parameters = _count(tensors)
    return _tuned(
        adapter.title,
        _card_keys(adapter, parameters, notes),
        model_keys(base, tensors, notes),
        _as_origin(base, parameters),
        parameters,
    )


def merged_file_keys(
    base: Metadata, folder: Folder | None, adapter: Metadata, stem: str
) -> Metadata:
    """The same for a LoRA GGUF. `stem` is its file's name, for one that has no name in its keys."""
    name = _text(base.get("general.name"))
    origin = _as_origin(folder, 0) if folder else {"name": name}
    own = {key: value for key, value in adapter.items() if is_authorship(key)}
    return _tuned("" if "general.name" in own else stem, own, base, origin, 0)


def is_authorship(key: str) -> bool:
    """Whether it is one of the keys that this module writes."""
    group, _, name = key.partition(".")
    is_known = name in _TEXTS or name in _LISTS or name.partition(".")[0] in _ORIGINS
    return group == "general" and is_known
