"""The model families, and the registry that finds them.

Each folder here but `common` is a lineage, and makes three statements:

    config.py, source.py   what transformers does: its settings, and its forward pass
    convert.py             how that maps to GGUF's keys and tensors, and back
    runtime.py             what llama.cpp does; it may import none of the others

A class is registered by giving itself a `model_type` or an `architecture`. Lineages are searched
in the order in which their names resemble the one sought, so usually just one is imported.
"""

import importlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

Statement: TypeAlias = Literal["config", "source", "convert", "runtime"]
_T = TypeVar("_T")


@cache
def lineages() -> list[str]:
    packages = (path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
    return sorted(name for name in packages if name != "common")


def _likeness(lineage: str, name: str) -> tuple[bool, bool, int]:
    """Whether the name holds the lineage's, or its end; and how many first letters they share."""
    lineage = lineage.replace("_", "")
    name = name.replace("-", "").replace("_", "")
    shared = sum(name.startswith(lineage[:end]) for end in range(1, len(lineage) + 1))
    return lineage in name, lineage[-4:] in name, shared


def _naming_attribute(statement: Statement) -> str:
    return "architecture" if statement == "runtime" else "model_type"


def registered(statement: Statement, base: type[_T], like: str = "") -> Iterator[type[_T]]:
    """Every family's subclass of `base`. Lineages are imported as the iteration reaches them."""
    attribute = _naming_attribute(statement)
    for lineage in sorted(lineages(), key=lambda each: _likeness(each, like), reverse=True):
        module = importlib.import_module(f"{__name__}.{lineage}.{statement}")
        for each in vars(module).values():
            is_own = isinstance(each, type) and each.__module__ == module.__name__
            if is_own and issubclass(each, base) and attribute in vars(each):
                yield each


def find(statement: Statement, base: type[_T], name: str) -> type[_T] | None:
    """The subclass of `base` for a model_type or, in `runtime`, for an architecture."""
    attribute = _naming_attribute(statement)
    classes = registered(statement, base, name)
    return next((each for each in classes if getattr(each, attribute) == name), None)
