"""Parses a tokenizer's JSON file in little memory.

Parsed whole, its text can take 190 MB as one string, and its merges 170 MB as lists of two. So the
longest array is cut out of the text a batch at a time, and each merge is kept as one string.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from ggtools.files import File
from ggtools.jsontext import MAX_ITEMS, parse_json

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_PAIR = rb"\[\s*+%b\s*+,\s*+%b\s*+\]" % (_STRING, _STRING)
_FLAT_OBJECT = rb'\{(?:[^"{}\[]++|%b)*+\}' % _STRING


def _cut_items(
    data: bytes, key: bytes, item: bytes, shrink: Callable[[Any], object]
) -> tuple[list[object], bytes]:
    """An array's first items, and the text without them. Anything amiss is left in the text."""
    items: list[object] = []
    opening = re.search(rb'"%b"\s*:\s*\[' % key, data)
    if not opening or data.count(b",") >= MAX_ITEMS:  # parse_json must see that it has too many.
        return items, data
    start = end = opening.end()
    batches = re.compile(rb"(?:\s*+%b\s*+,){1000}" % item)
    while batch := batches.match(data, end):
        try:
            items += map(shrink, json.loads(b"[%b]" % batch[0].removesuffix(b",")))
        except ValueError:
            break
        end = batch.end()
    lines = b"\n" * data.count(b"\n", start, end)  # So that an error names the right one.
    return items, data[:start] + lines + data[end:]


def _put_back(holder: object, key: str, items: list[object]) -> None:
    if isinstance(holder, dict) and isinstance(holder.get(key), list):
        holder[key][:0] = items


def parse_tokenizer_json(file: File) -> dict[str, Any]:
    """Some of its merges may have become strings."""
    merges, rest = _cut_items(file.content(), b"merges", _PAIR, " ".join)
    document = parse_json(rest, file.name)
    _put_back(document.get("model"), "merges", merges)
    return document


def parse_tekken_json(file: File) -> dict[str, Any]:
    tokens, rest = _cut_items(file.content(), b"vocab", _FLAT_OBJECT, dict)
    document = parse_json(rest, file.name)
    _put_back(document, "vocab", tokens)
    return document
