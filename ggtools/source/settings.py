"""Typed access to a JSON object of settings, with errors that name the key."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ggtools.errors import GGToolsError

_LARGEST_COUNT = 2**31 - 1
_LARGEST_REAL = 3e38


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Settings:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    def spelling(self, key: str) -> str:
        return key

    def error(self, key: str, problem: str) -> GGToolsError:
        value = self.values.get(key)
        shown = "{...}" if isinstance(value, dict) else json.dumps(value)[:200]
        return GGToolsError(f"{self.origin}: {self.spelling(key)} is {shown}, {problem}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if not (_is_number(value) and least <= value <= _LARGEST_COUNT and value == int(value)):
            raise self.error(key, f"but must be a whole number from {least} to {_LARGEST_COUNT}")
        return int(value)

    def real(self, key: str, default: float | None = None, positive: bool = True) -> float:
        value = self._get(key, default)
        low = math.ulp(0) if positive else -_LARGEST_REAL
        if not (_is_number(value) and low <= value <= _LARGEST_REAL):
            raise self.error(key, f"but must be a {'positive' if positive else 'finite'} number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.error(key, "but must be true or false")
        return bool(value)

    def word(self, key: str, default: str | None = None) -> str:
        """A name, in lower case."""
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "but must be a name")
        return value.strip().lower()

    def items(
        self, key: str, kind: type | tuple[type, ...], length: int | None = None
    ) -> list[Any]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise self.error(key, "which is not the kind of list expected")
        if length is not None and len(value) != length:
            raise self.error(key, f"but must have {length} items")
        return value

    def section(self, key: str) -> "Settings":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "but must be an object")
        return Settings(value, f"{self.origin}, in {key}")
