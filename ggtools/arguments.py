"""Holds a public function's arguments to its annotations, so that none is silently misread."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
    runtime_checkable,
)

import numpy as np

from ggtools.errors import GGToolsError, describe

P = ParamSpec("P")
R = TypeVar("R")

Text: TypeAlias = Annotated[str, "may be empty"]
"""Any other string is a name or a choice, and so cannot be empty."""


@runtime_checkable
class Module(Protocol):
    """A torch module: a transformers or PEFT model, or a wrapper around one."""

    def named_children(self) -> Iterable[tuple[str, Any]]: ...


@runtime_checkable
class Pretrained(Protocol):
    """One of transformers' tokenizers or processors."""

    def save_pretrained(self, save_directory: str, /) -> object: ...


_NAMES: dict[object, str] = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a mapping",
    Callable: "a function",
    Enum: "an enum's member",
    Module: "a model in memory",
    Pretrained: "a tokenizer",
}


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _kind(hint: Any) -> Any:
    return str if hint == Text else get_origin(hint) or hint


def _fits(value: Any, kind: Any) -> bool:
    is_flag = isinstance(value, bool | np.bool_)
    if kind is bool:
        return is_flag or (type(value) is int and value in (0, 1))
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not is_flag
        return is_number and (kind is float or value % 1 == 0)
    if kind is Sequence:
        return isinstance(value, Iterable) and not isinstance(value, bytes | bytearray | Mapping)
    if kind is os.PathLike:
        return isinstance(value, os.PathLike) and isinstance(os.fspath(value), str)
    return isinstance(value, kind)


def _conform(name: str, value: Any, hint: Any) -> Any:
    """The value as the annotation has it. A lone string counts as a list of one."""
    if hint is object:
        return value
    options = _options(hint)
    fitting = [option for option in options if _fits(value, _kind(option))]
    if not fitting:
        wanted = " or ".join(_NAMES.get(kind, f"a {kind.__name__}") for kind in map(_kind, options))
        raise GGToolsError(f"{name} must be {wanted}, not {repr(value)[:60]}")
    kind = _kind(fitting[0])
    inner = get_args(fitting[0])
    if kind is Sequence:
        if inner[0] is int and isinstance(value, Set):
            raise GGToolsError(f"{name} must be a list: a set has no order")
        items = [value] if isinstance(value, str | os.PathLike) else value
        return [_conform(f"each item of {name}", item, inner[0]) for item in items]
    if kind is Mapping:
        return {
            _conform(f"each key of {name}", key, str): _conform(f"{name}[{key!r}]", item, inner[1])
            for key, item in value.items()
        }
    if fitting[0] is str and not value:
        raise GGToolsError(f"{name} cannot be empty")
    is_path = kind in (str, os.PathLike) and os.PathLike in map(_kind, options)
    if is_path and "\0" in os.fspath(value):
        raise GGToolsError(f"{name} holds a NUL character, which no path can")
    if kind is os.PathLike:
        return Path(value)
    return kind(value) if kind in (bool, int, float) else value


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments, and report any failure of the operating system as a GGToolsError."""

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        call = inspect.signature(function).bind(*arguments, **keywords)
        for name, value in call.arguments.items():
            call.arguments[name] = _conform(name, value, function.__annotations__[name])
        try:
            return function(*call.args, **call.kwargs)
        except OSError as error:
            raise GGToolsError(describe(error)) from error

    return checked
