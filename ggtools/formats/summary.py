"""Metadata values and settings, cut short enough to show."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggtools.formats.checkpoint import Value, plain
from ggtools.formats.header import type_name

SHOWN_ITEMS = 8


@dataclass(frozen=True)
class Key:
    type: str
    value: Any
    """Of an array, only the first items."""
    length: int | None = None


def _shortened(value: Value) -> Any:
    if isinstance(value, str | np.generic):
        return plain(value)
    return [_shortened(item) for item in itertools.islice(value, SHOWN_ITEMS)]


def summarise_key(value: Value) -> Key:
    return Key(
        type_name(value),
        _shortened(value),
        None if isinstance(value, str | np.generic) else len(value),
    )


def summarise_setting(value: object) -> Key:
    if isinstance(value, list):
        return Key("JSON", value[:SHOWN_ITEMS], len(value))
    return Key("JSON", value)
