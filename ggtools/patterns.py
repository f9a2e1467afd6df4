"""Patterns that select tensors by name."""

import fnmatch
import re
from collections.abc import Iterable


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that match a glob, or else those in which a regular expression is found.

    llama-quantize knows only the second, by which `blk.1.*` takes layer 10 too.
    """
    names = list(names)
    globbed = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    if globbed and set(pattern) & set("*?["):
        return globbed
    try:
        search = re.compile(pattern).search
    except re.error:
        return globbed
    return [name for name in names if search(name) or name in globbed]
