"""A GGUF model's settings, read with the strictness of llama.cpp's loader."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint, Strings, Value, plain
from ggtools.formats.key_types import MODEL_KEYS

_REQUIRED: Any = object()
_UNPREFIXED = ("general.", "tokenizer.")


class UnloadableError(GGToolsError):
    """The file is well-formed GGUF, but llama.cpp would refuse to load it as a model."""


def type_name(value: Value) -> str:
    """A value's type as gguf-dump prints it."""
    if isinstance(value, np.generic):
        return value.dtype.name.upper()
    if isinstance(value, np.ndarray):
        return f"[{value.dtype.name.upper()}]"
    if isinstance(value, Strings):
        return "[STRING]"
    return "STRING" if isinstance(value, str) else "[ARRAY]"


class Header:
    """Keys are relative to the architecture, unless they start with general. or tokenizer.

    An architecture's key must have the type in MODEL_KEYS, and any other the type asked for.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = checkpoint.tensors
        self.architecture = self.text("general.architecture")

    def full_key(self, key: str) -> str:
        return key if key.startswith(_UNPREFIXED) else f"{self.architecture}.{key}"

    def __contains__(self, key: str) -> bool:
        return self.full_key(key) in self.checkpoint.metadata

    def error(self, key: str, problem: str) -> UnloadableError:
        return UnloadableError(f"key {self.full_key(key)} {problem}")

    def _get(self, key: str, default: Any, *types: str) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise self.error(key, "is missing")
            return default
        value = self.checkpoint.metadata[self.full_key(key)]
        if type_name(value) not in types:
            raise self.error(key, f"is {type_name(value)}, but llama.cpp demands {types[0]}")
        return plain(value)

    def _scalar(self, key: str, default: Any, asked: str) -> Any:
        return self._get(key, default, asked if key.startswith(_UNPREFIXED) else MODEL_KEYS[key][0])

    def check_type(self, key: str) -> None:
        """For a key that llama.cpp reads, though it may have no use for it."""
        self._get(key, None, *MODEL_KEYS[key])

    def count(self, key: str, default: int = _REQUIRED) -> int:
        return int(self._scalar(key, default, "UINT32"))

    def positive(self, key: str, default: int = _REQUIRED, most: int = 1 << 31) -> int:
        if not 0 < (value := self.count(key, default)) <= most:
            raise self.error(key, f"is {value}, but must be from 1 to {most}")
        return value

    def real(self, key: str, default: float = _REQUIRED) -> float:
        return float(self._scalar(key, default, "FLOAT32"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._scalar(key, default, "BOOL"))

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return str(self._scalar(key, default, "STRING"))

    def items(self, key: str, *types: str, default: list[Any] = _REQUIRED) -> list[Any]:
        """`types` are those of the items. An architecture's key needs none."""
        arrays = [f"[{name}]" for name in types] or [t for t in MODEL_KEYS[key] if t[0] == "["]
        items: list[Any] = self._get(key, default, *arrays)
        return items

    @property
    def layers(self) -> int:
        """Those that a forward pass runs: draft layers come last and are left out."""
        blocks = self.positive("block_count", most=512)
        if (drafts := self.count("nextn_predict_layers", 0)) >= blocks:
            raise self.error("nextn_predict_layers", f"is {drafts}, which leaves no other layer")
        return blocks - drafts

    def without_drafts(self, names: Iterable[str]) -> list[str]:
        """Those of these tensors that do not belong to a draft layer."""
        drafts = tuple(f"blk.{i}." for i in range(self.layers, self.count("block_count")))
        return [name for name in names if not name.startswith(drafts)]

    def per_layer(self, key: str, default: int = _REQUIRED) -> list[int]:
        """A count that is given once, or once for each layer."""
        value = self._get(key, default, *MODEL_KEYS[key])
        blocks = self.count("block_count")
        values = value if isinstance(value, list) else [value] * self.layers
        if isinstance(value, list) and len(values) != blocks:
            raise self.error(key, f"has {len(values)} items for {blocks} layers")
        return [int(each) for each in values[: self.layers]]

    def is_array(self, key: str) -> bool:
        return key in self and type_name(self.checkpoint.metadata[self.full_key(key)])[0] == "["
