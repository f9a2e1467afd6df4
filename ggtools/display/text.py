"""Aligned columns, in which a model's text stays text."""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

Row: TypeAlias = Sequence[object]

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, but for those in `keep`."""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def aligned(
    rows: Sequence[Row],
    right: Sequence[int] = (),
    indent: str = "",
    style: Callable[[object, str], str] = lambda _, text: text,
) -> list[str]:
    """Columns in `right` are flush right. `style` takes a cell and its text, and adds no width."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row, texts in zip(rows, cells, strict=True):
        padded = []
        for column, (cell, text) in enumerate(zip(row, texts, strict=True)):
            padding = " " * (widths[column] - len(text))
            shown = style(cell, text)
            padded.append(padding + shown if column in right else shown + padding)
        lines.append(indent + "  ".join(padded).rstrip())
    return lines
