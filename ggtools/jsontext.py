"""Parses JSON from outside, within limits that are checked before any object is built."""

import json
from typing import Any

import numpy as np

from ggtools.errors import GGToolsError

MAX_DEPTH = 64
MAX_ITEMS = 1 << 22

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_PIECE = 1 << 20


def _check_limits(data: bytes, origin: str) -> None:
    """Parsing 100 MB of brackets would take seconds and gigabytes. Counting them does not."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = commas = 0
    in_string = False
    for start in range(0, len(data), _PIECE):
        piece = data[start : start + _PIECE].translate(None, _ALL_BUT_STRUCTURE)
        marks = np.frombuffer(piece, np.uint8)
        quotes = marks == ord('"')
        marks = marks[(np.logical_xor.accumulate(quotes) == in_string) & ~quotes]
        in_string ^= bool(np.count_nonzero(quotes) % 2)
        brackets = marks[marks != ord(",")]
        depths = depth + np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1).cumsum()
        if depths.max(initial=0) > MAX_DEPTH:
            raise GGToolsError(f"{origin} is nested too deeply: the limit is {MAX_DEPTH}")
        depth = depths[-1] if len(depths) else depth
        commas += len(marks) - len(brackets)
        if commas >= MAX_ITEMS:
            raise GGToolsError(f"{origin} has too many items: the limit is {MAX_ITEMS:,}")


def parse_json(data: bytes, origin: str) -> dict[str, Any]:
    """A JSON object, or an error that says where `origin` is broken."""
    try:
        encoding = json.detect_encoding(data)
        _check_limits(data if "utf-8" in encoding else data.decode(encoding).encode(), origin)
        value = json.loads(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise GGToolsError(f"{origin} is not valid JSON: {error.msg} ({place})") from None
    except ValueError as error:
        raise GGToolsError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise GGToolsError(f"{origin} must hold a JSON object")
    return value
