"""Turns a Python program's values into GGUF's."""

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats import gguf
from ggtools.formats.checkpoint import Metadata, Strings, Value, plain
from ggtools.formats.header import type_name
from ggtools.formats.key_types import demanded_type
from ggtools.formats.keys import typed_value

_ARRAYS = (list, tuple, np.ndarray, Strings)


def _from_numpy(key: str, value: np.ndarray | np.generic) -> Value:
    if value.ndim > 1:
        raise GGToolsError(f"{key} has {value.ndim} dimensions, but a GGUF array has one")
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return Strings.of(array.tolist()) if array.ndim else str(array)
    stored = array.dtype.newbyteorder("<")
    if stored not in gguf.NUMBER_TYPES:
        raise GGToolsError(f"{key} is {array.dtype}, which GGUF's metadata cannot hold")
    converted: Value = array.astype(stored)[()]
    return converted


def _check_plain(key: str, value: object) -> None:
    items = value if isinstance(value, list) else [value]
    kinds = {type(item) for item in items}
    if not (kinds <= {int, float} or kinds in ({bool}, {str})):
        raise GGToolsError(
            f"{key} must be a string, a number, a bool or a list of one of those, "
            f"not {repr(value)[:60]}"
        )


def gguf_value(key: str, value: object, architecture: str) -> Value:
    """NumPy's types are kept. Python's get the type that llama.cpp demands, or else their own."""
    if isinstance(value, str | Strings):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(key, value)
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, _ARRAYS) for item in value):
            return [gguf_value(key, item, architecture) for item in value]
        if value and all(isinstance(item, np.generic) for item in value):
            return _from_numpy(key, np.array(value))
        value = list(value)
    _check_plain(key, value)
    return typed_value(key, value, {}, architecture)[1]


def gguf_setting(
    spec: str, value: object, existing: Metadata, architecture: str
) -> tuple[str, Value]:
    """What `--set` makes of KEY[:TYPE] and a value, be that text, Python's or NumPy's."""
    if isinstance(value, np.ndarray | np.generic | Strings):
        stored = gguf_value(spec, value, architecture)
        if ":" not in spec and not demanded_type(spec, architecture):
            spec = f"{spec}:{type_name(stored)}"
        value = plain(stored)
    value = list(value) if isinstance(value, tuple) else value
    _check_plain(spec, value)
    return typed_value(spec, value, existing, architecture)
