"""Sizes in bytes. MB and GB are powers of 1000; MiB and GiB are powers of 1024."""

import re
from decimal import Decimal

from ggtools.errors import GGToolsError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) *(?:([kmgt])(i?))?b?")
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
