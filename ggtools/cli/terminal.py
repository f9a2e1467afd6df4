"""Everything that reaches the terminal goes through here, so that a model's text stays text.

On a terminal, lines wrap between words, and verdicts and labels have colour. A pipe or a file gets
neither: there, one message is one line.
"""

import dataclasses
import errno
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import click

from ggtools.display.text import aligned, printable
from ggtools.errors import GGToolsError

_PROGRAMS = r"(?:ggtools|llama-[a-z]+|ollama|hf|pip)"
# Wrapping keeps these whole. A command stands in backticks, or else ends the line: after a colon,
# which may be in colour, or alone.
_WORD = re.compile(rf"(?:^|(?<=:)|(?<=:\x1b\[0m)) *{_PROGRAMS} .*| *(?:`[^`]*`|[^ ])+")
_COLOURS = {
    "error": "red",
    "fault": "red",
    "warning": "yellow",
    "limit": "yellow",
    "unchecked": "yellow",
    "note": "cyan",
    "proof": "green",
    "fix": "green",
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Words that are green if all is well, and red if not. A table's cell may be one."""

    words: str
    ok: bool

    def __str__(self) -> str:
        return self.words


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


def _coloured(text: str, colour: str | None, stream: TextIO) -> str:
    refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if colour is None or refused or not stream.isatty():
        return text
    return click.style(text, fg=colour, bold=True)


def _coloured_verdict(verdict: Verdict) -> str:
    return _coloured(printable(verdict.words), "green" if verdict.ok else "red", sys.stdout)


def _columns(stream: TextIO) -> int:
    """0 where there is no width to keep to."""
    try:
        return os.get_terminal_size(stream.fileno()).columns
    except OSError:
        return 0


def screen_width() -> int:
    """0 if standard output is a pipe or a file."""
    return (_columns(sys.stdout) or 80) if sys.stdout.isatty() else 0


def _wrapped(line: str, stream: TextIO) -> str:
    """Later lines hang under the first. The terminal itself folds a word that is too long."""
    columns = _columns(stream)
    if not columns or len(line) <= columns:
        return line
    first, *words = _WORD.findall(line) or [""]
    margin = " " * (len(first) - len(first.lstrip(" ")) + 2)
    lines = [first]
    for word in words:
        if len(click.unstyle(lines[-1] + word)) <= columns:
            lines[-1] += word
        else:
            lines.append(margin + word.removeprefix(" "))
    return "\n".join(lines)


def _labelled(label: str, line: str, stream: TextIO, indent: str = "") -> str:
    start = _coloured(f"{label}:", _COLOURS.get(label), stream)
    return _wrapped(f"{indent}{start} {printable(line)}", stream)


def say(line: str = "") -> None:
    _echo(_wrapped(printable(line), sys.stdout))


def say_verdict(subject: object, words: str, ok: bool, rest: str = "") -> None:
    """SUBJECT: WORDS REST, such as "model.gguf: DIFFERS from its source"."""
    line = f"{printable(str(subject))}: {_coloured_verdict(Verdict(words, ok))} {printable(rest)}"
    _echo(_wrapped(line.rstrip(" "), sys.stdout))


def say_findings(label: str, lines: Iterable[str], indent: str = "  ") -> None:
    """Part of a result, each line under a label such as "fault", "limit", "fix" or "note"."""
    for line in lines:
        _echo(_labelled(label, line, sys.stdout, indent))


def say_command(lead: str, command: str | Iterable[object]) -> None:
    """A command to copy, after the text that leads to it. Separate words are quoted for a shell."""
    text = command if isinstance(command, str) else shlex.join(map(str, command))
    _echo(printable(lead + text))


def tell(label: str, lines: Iterable[str]) -> None:
    """Messages on standard error, which keep out of a pipe's way."""
    for line in lines:
        _echo(_labelled(label, line, sys.stderr), err=True)


def emit(text: str) -> None:
    """Text with line breaks of its own. A pipe or a file gets it exactly."""
    if sys.stdout.isatty():
        _echo(printable(text, keep="\n\t"), nl=False)
    else:
        _echo(text.encode("utf-8", "surrogateescape"), nl=False)


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = (), indent: str = "") -> None:
    """Aligned columns; those in `right` are flush right."""

    def style(cell: object, text: str) -> str:
        return _coloured_verdict(cell) if isinstance(cell, Verdict) else text

    if lines := aligned(rows, right, indent, style):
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
