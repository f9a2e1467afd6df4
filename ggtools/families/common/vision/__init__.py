"""What image encoders share. A lineage that has some makes its statements again in `vision/`.

A class is registered by listing `names`: multimodal model types or, in `runtime`, llama.cpp's
projector types.
"""

import importlib
from pathlib import Path
from typing import TypeVar

from ggtools import families

_T = TypeVar("_T")


def find(statement: families.Statement, base: type[_T], name: str) -> type[_T] | None:
    root = Path(families.__file__).parent
    seeing = [each for each in families.lineages() if (root / each / "vision").is_dir()]
    for lineage in sorted(seeing, key=name.startswith, reverse=True):
        module = importlib.import_module(f"{families.__name__}.{lineage}.vision.{statement}")
        for each in vars(module).values():
            is_kind = isinstance(each, type) and issubclass(each, base)
            if is_kind and name in vars(each).get("names", ()):
                found: type[_T] = each
                return found
    return None
