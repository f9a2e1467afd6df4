"""Edits a folder's JSON settings."""

import json
from collections.abc import Iterator
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.families.loading import config_classes, parse_config
from ggtools.formats.folder import Folder

CONFIG = "config.json"
SETTINGS_FILES = (CONFIG, "generation_config.json", "tokenizer_config.json")
_ROPE = "rope_parameters"
_KINDS: dict[type, str] = {bool: "true or false", int: "a number", float: "a number"}


def _json_value(key: str, value: object, old: object) -> Any:
    """Text is read as JSON, unless the key holds text. A number or a flag must stay one."""
    if isinstance(value, str) and not isinstance(old, str):
        word = value.strip().lower()
        try:
            value = json.loads(word if word in ("true", "false") else value)
        except (ValueError, RecursionError):
            if isinstance(old, list | dict) or word.startswith(("[", "{")):
                raise GGToolsError(f"{key} takes JSON, and {value!r} is not valid") from None
    try:
        stored = json.loads(json.dumps(value, allow_nan=False, default=lambda each: each.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise GGToolsError(f"{key} cannot be {value!r}, which JSON cannot hold") from None
    kind = _KINDS.get(type(old))
    if kind and not isinstance(stored, list | None) and _KINDS.get(type(stored)) != kind:
        raise GGToolsError(f"{key} takes {kind}, not {value!r}")
    return stored


def _is_known_setting(key: str) -> bool:
    return key.startswith("rope_") or any(
        key in each.defaults for each in config_classes().values()
    )


def _problem(config: dict[str, Any]) -> str | None:
    try:
        parse_config(config)
    except GGToolsError as error:
        return str(error)
    return None


class SettingsFiles:
    """A key is changed wherever it is stated. Dots lead into nested objects."""

    def __init__(self, folder: Folder | None) -> None:
        names = [name for name in folder.names if name.lower() in SETTINGS_FILES] if folder else []
        self._before = {name: folder.json(name) for name in names} if folder else {}
        self._files: dict[str, dict[str, Any]] = json.loads(json.dumps(self._before))
        self._config_name = next((name for name in names if name.lower() == CONFIG), None)

    @property
    def _text_config(self) -> dict[str, Any] | None:
        config = self._files[self._config_name] if self._config_name else None
        nested = config and config.get("text_config")
        return nested if isinstance(nested, dict) else config

    def _parents(self, key: str) -> Iterator[dict[str, Any]]:
        """The objects in which the last part of the key could be."""
        text = self._text_config or {}
        for section in (*self._files.values(), text, text.get(_ROPE)):
            for step in key.split(".")[:-1]:
                section = section.get(step) if isinstance(section, dict) else None
            if isinstance(section, dict):
                yield section

    def set(self, spec: str, value: object) -> bool:
        """Whether it is a setting. KEY:json always is, even if no file states it yet."""
        forced = spec.lower().endswith(":json")
        key = spec.rpartition(":")[0] if forced else spec
        name = key.rpartition(".")[2]
        if key == "chat_template" and self._files:
            raise GGToolsError("set a folder's chat template with --chat-template")
        parents = list(self._parents(key))
        holders = [parent for parent in parents if name in parent]
        if not holders and "." in key:
            holders = parents[:1]
        elif not holders and (forced or _is_known_setting(key)) and (text := self._text_config):
            if key.startswith("rope_") and text.get(_ROPE) and not forced:
                raise GGToolsError(f"this model keeps its RoPE in {_ROPE}; set {_ROPE}.KEY")
            holders = [text]
        if forced and not holders:
            raise GGToolsError(f"there is no place for {key} in a {CONFIG}")
        for holder in holders:
            holder[name] = _json_value(key, value, None if forced else holder.get(name))
        return bool(holders)

    def remove(self, key: str) -> bool:
        """Whether it was there."""
        name = key.rpartition(".")[2]
        holders = [parent for parent in self._parents(key) if name in parent]
        for holder in holders:
            holder.pop(name, None)
        return bool(holders)

    def changed(self) -> dict[str, str]:
        """The new text of each file that differs."""
        return {
            name: json.dumps(values, indent=2) + "\n"
            for name, values in self._files.items()
            if json.dumps(values) != json.dumps(self._before[name])
        }

    def harm(self) -> list[str]:
        """What is wrong with config.json now, if nothing was before."""
        if not self._config_name or _problem(self._before[self._config_name]):
            return []
        problem = _problem(self._files[self._config_name])
        return [problem] if problem else []
