"""Sizes in bytes. MB and GB are powers of 1000; MiB and GiB are powers of 1024."""

import re
from decimal import Decimal

from ggtools.errors import GGToolsError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) *(?:([kmgt])(i?))?b?")
_TOKENS = re.compile(r"([0-9]{1,10}(?:\.[0-9]{1,3})?) *([km]?)")
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    count = 0
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = int(Decimal(number) * base ** _POWERS.get(prefix, 0))
    if count <= 0:
        raise GGToolsError(f"{size!r} is not a size; write it like 900MB, 2GB or 1.5GiB")
    return count


def format_size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.{3 if factor >= 1e9 else 1}f} {unit}"
    return f"{count:.0f} B"


def parse_tokens(count: int | str) -> int:
    """A context's length, where k is 1,024: "128k" is 131,072, as models' cards have it."""
    match = _TOKENS.fullmatch(str(count).strip().lower().replace(",", "").replace("_", ""))
    tokens = Decimal(match[1]) * 1024 ** _POWERS.get(match[2], 0) if match else Decimal(0)
    if not 1 <= tokens < 1 << 32 or tokens % 1:
        raise GGToolsError(
            f"the context must be at least 1 token, written like 4096 or 16k, not {count}"
        )
    return int(tokens)


def bits_per_weight(tensor_bytes: int, weights: int) -> float:
    """Of a file's tensors alone, without its header or padding, as llama.cpp logs it."""
    return 8 * tensor_bytes / max(weights, 1)
