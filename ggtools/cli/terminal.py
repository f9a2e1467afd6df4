"""Everything that reaches the terminal goes through here, so that a model's text stays text."""

import dataclasses
import errno
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ggtools.errors import GGToolsError

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, but for those in `keep`."""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def is_closed_pipe(error: OSError) -> bool:
    """Windows reports one as an invalid argument."""
    on_windows = os.name == "nt" and error.errno == errno.EINVAL and error.filename is None
    return on_windows or isinstance(error, BrokenPipeError)


def _echo(text: str | bytes, nl: bool = True, err: bool = False) -> None:
    try:
        click.echo(text, nl=nl, err=err)
    except OSError as error:
        if is_closed_pipe(error):
            raise
        stream = "standard error" if err else "standard output"
        raise GGToolsError(f"cannot write to {stream}: {error.strerror}") from error


def say(line: str = "") -> None:
    _echo(printable(line))


def tell(label: str, lines: Iterable[str]) -> None:
    """Messages on standard error, which keep out of a pipe's way."""
    for line in lines:
        _echo(f"{label}: {printable(line)}", err=True)


def emit(text: str) -> None:
    """Text with line breaks of its own. A pipe or a file gets it exactly."""
    if sys.stdout.isatty():
        _echo(printable(text, keep="\n\t"), nl=False)
    else:
        _echo(text.encode("utf-8", "surrogateescape"), nl=False)


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = (), indent: str = "") -> None:
    """Aligned columns; those in `right` are flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append(indent + "  ".join(padded).rstrip())
    if lines:
        _echo("\n".join(lines))


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        derived = [
            name for name, member in vars(type(value)).items() if isinstance(member, property)
        ]
        return {name: _as_json(getattr(value, name)) for name in (*derived, *vars(value))}
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN.
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def say_json(value: object) -> None:
    _echo(json.dumps(_as_json(value), indent=2).replace("\x7f", "\\u007f"))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar for each stage, on a terminal. A stage without a total is an announcement."""
    bars: dict[str, Any] = {}

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    def update(stage: str, done: int, total: int) -> None:
        if not total:
            close()
            tell("note", [stage])
        elif shown:
            if stage not in bars:
                from tqdm import tqdm

                close()
                form = "{desc} {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"
                bars[stage] = tqdm(
                    desc=stage, total=total, leave=False, bar_format=form, smoothing=0.05
                )
            bars[stage].update(done - bars[stage].n)

    shown = sys.stderr.isatty()
    try:
        yield update
    finally:
        close()
