"""Patterns that select tensors by name."""

import fnmatch
import re
from collections.abc import Iterable


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Names in which a regular expression is found, as in llama-quantize, or that match a glob."""
    try:
        search = re.compile(pattern).search
    except re.error:
        search = re.compile(f"^{fnmatch.translate(pattern)}").search
    return [name for name in names if search(name) or fnmatch.fnmatchcase(name, pattern)]
