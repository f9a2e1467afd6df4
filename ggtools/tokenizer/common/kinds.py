"""The kinds of tokenizer. Each is a folder, which is imported only when a search reaches it."""

import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType

KINDS = ("byte_level", "sentencepiece", "wordpiece", "unigram")


def modules_of_kinds(name: str, kinds: Sequence[str] = KINDS) -> Iterator[ModuleType]:
    return (importlib.import_module(f"ggtools.tokenizer.{kind}.{name}") for kind in kinds)
