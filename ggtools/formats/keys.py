"""Turns text that a user typed into a GGUF value of the type that llama.cpp demands."""

import json
from typing import Any

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Strings, Value
from ggtools.formats.header import type_name
from ggtools.formats.key_types import accepted_types

_INTEGERS = ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64")
_SCALARS = (*_INTEGERS, "FLOAT32", "FLOAT64", "BOOL", "STRING")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def _natural_type(value: object) -> str:
    if isinstance(value, list):
        kinds = {_natural_type(item).replace("UINT32", "INT32") for item in value}
        return f"[{'FLOAT32' if 'FLOAT32' in kinds else min(kinds, default='STRING')}]"
    if type(value) is int:
        return "UINT32" if 0 <= value < 2**32 else "INT32" if -(2**31) <= value < 0 else "INT64"
    return {"bool": "BOOL", "float": "FLOAT32"}.get(type(value).__name__, "STRING")


def _scalar(value: Any, kind: str) -> Any:
    if kind == "STRING":
        return value if isinstance(value, str) else json.dumps(value)
    text = str(value).strip().lower()
    if kind == "BOOL":
        return np.bool_(_TRUTH[text])
    with np.errstate(over="raise"):
        number = np.dtype(kind.lower()).type(float(text) if kind.startswith("FLOAT") else int(text))
    if not np.isfinite(number):
        raise ValueError(text)
    return number


def _split_spec(spec: str) -> tuple[str, str]:
    """The key, and the type after it if there is one."""
    key, _, stated = spec.rpartition(":")
    if key and stated.upper().strip("[]") in _SCALARS:
        return key, stated
    if not spec:
        raise GGToolsError("a key's name cannot be empty")
    return spec, ""


def _parsed(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _demanded(key: str, parsed: object, architecture: str) -> str | None:
    accepted = accepted_types(key, architecture)
    if isinstance(parsed, list) and _natural_type(parsed) in accepted:
        return _natural_type(parsed)
    fitting = [kind for kind in accepted if kind.startswith("[") == isinstance(parsed, list)]
    return next(iter(fitting or accepted), None)


def typed_value(
    spec: str, value: object, existing: dict[str, Value], architecture: str
) -> tuple[str, Value]:
    """`spec` is KEY or KEY:TYPE. An unknown key keeps the type it has, or takes the value's."""
    key, stated = _split_spec(spec)
    parsed = _parsed(value)
    demanded = _demanded(key, parsed, architecture)
    if demanded and stated and stated.upper() != demanded:
        raise GGToolsError(f"llama.cpp demands {demanded} for {key}, not {stated}")
    otherwise = type_name(existing[key]) if key in existing else _natural_type(parsed)
    kind = stated.upper() or demanded or otherwise
    try:
        if not kind.startswith("["):
            return key, _scalar(value, kind)
        if not isinstance(parsed, list):
            raise TypeError(key)
        items = [_scalar(item, kind[1:-1]) for item in parsed]
        return key, Strings.of(items) if kind == "[STRING]" else np.array(items, kind[1:-1].lower())
    except (ValueError, KeyError, TypeError, ArithmeticError):
        hint = " (write an array as JSON)" if kind.startswith("[") else ""
        raise GGToolsError(
            f"{key} takes {kind}, and {str(value)[:80]!r} is not one{hint}"
        ) from None
