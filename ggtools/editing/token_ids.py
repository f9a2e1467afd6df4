"""Lets a token's text stand for its id in a setting."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import TypeAlias

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header
from ggtools.formats.tokens import PREFIX
from ggtools.tokenizer.common.runtime import read_strings
from ggtools.tokenizer.common.string_index import StringIndex
from ggtools.tokenizer.runtime import RuntimeTokenizer

Finder: TypeAlias = Callable[[str], int | None]

_HOLDS_IDS = re.compile(r"(tokenizer\.ggml\.)?(\w+_token_ids?|(begin_)?suppress_tokens)(:.*)?")


def find_in_gguf(model: Checkpoint, text: str) -> int | None:
    """As the vocabulary spells the token, or as a prompt would."""
    if PREFIX + "tokens" not in model.metadata:
        return None
    header = Header(model)
    index = StringIndex(read_strings(header, PREFIX + "tokens")).find(text)
    if index is None:
        with contextlib.suppress(GGToolsError):  # A tokenizer that we cannot run.
            ids = RuntimeTokenizer(header).with_space_prefix(False).encode(text)
            return ids[0] if len(ids) == 1 else None
    return index


def _parsed(value: object) -> object:
    """Text that reads as JSON is that: 7 is an id, and "7" with its quotes is a token."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def with_token_ids(spec: str, value: object, find: Finder) -> object:
    """The value for KEY[:TYPE], with an id in place of each text if the key holds ids."""
    if not _HOLDS_IDS.fullmatch(spec):
        return value

    def as_id(item: object) -> object:
        if not isinstance(item, str):
            return item
        if (index := find(item)) is None:
            raise GGToolsError(
                f"{spec} takes a token's id or its text, and the vocabulary has no {item[:80]!r}"
            )
        return index

    parsed = _parsed(value)
    if isinstance(parsed, list | tuple):
        return [as_id(item) for item in parsed]
    return as_id(parsed) if isinstance(parsed, str) else value
