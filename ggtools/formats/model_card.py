"""Reads the YAML at the top of a model's README.md. Anyone may have written anything there."""

import codecs
import re
import textwrap
from collections.abc import Collection
from typing import Any

from ggtools.errors import GGToolsError, listing
from ggtools.files import File
from ggtools.formats.folder import Folder

NAME = "README.md"
_MOST_BYTES = 2_000_000
_LONGEST_ENTRY = 20_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"""^["']?(\w[\w-]*)["']? *:(?=\s|$)""", re.MULTILINE)


def _front_matter(file: File) -> str:
    data = file.head(_MOST_BYTES)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell saves.
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    match = _FRONT_MATTER.match(re.sub(r"\r\n?", "\n", text))
    # YAML forbids tabs, but the hub shows cards that have them.
    return textwrap.dedent(match[1].replace("\t", "  ")) if match else ""


def _entries(front_matter: str) -> dict[str, str]:
    """The lines of each top-level key."""
    keys = list(_KEY.finditer(front_matter))
    ends = [key.start() for key in keys[1:]] + [len(front_matter)]
    return {key[1]: front_matter[key.start() : end] for key, end in zip(keys, ends, strict=False)}


def _parse(key: str, entry: str, anchors: dict[Any, Any]) -> object:
    """None if it is broken. An alias is a reference to its anchor's value, never a copy."""
    import yaml  # Many folders have no card.

    if len(entry) > _LONGEST_ENTRY:
        return None
    try:
        loader = yaml.BaseLoader(entry)  # Every scalar stays text: `no` is Norwegian.
        loader.anchors = anchors
        return loader.get_single_data().get(key)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return None


def read_card(folder: Folder, wanted: Collection[str], notes: list[str]) -> dict[str, object]:
    """The wanted keys, as nested strings, lists and dicts. Do not walk a value to its full depth.

    Each is parsed alone, so a broken one spoils no other, and pages of scores cost nothing.
    """
    if NAME not in folder:
        return {}
    try:
        entries = _entries(_front_matter(folder.open(NAME)))
    except GGToolsError as error:
        notes.append(f"the model card is left out: {error}")
        return {}
    anchors: dict[Any, Any] = {}
    values = {key: _parse(key, entry, anchors) for key, entry in entries.items() if key in wanted}
    if broken := [key for key, value in values.items() if value is None]:
        notes.append(
            f"left out of the model card in {folder}, as broken or overlong YAML: {listing(broken)}"
        )
    return {key: value for key, value in values.items() if value is not None}
