"""Replaces a set of files, so that a reader finds the old set, the new one, or no model.

Every old file is moved aside before any new one is named. The files without which nothing loads
go first and come last. Meanwhile a journal lists them all, so that a killed run can be undone.
"""

import contextlib
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ggtools.errors import GGToolsError, file_errors
from ggtools.files import LocalFile

PARTIAL = "partial"
REPLACED = "replaced"
_JOURNAL = "journal"
_FATAL_SIGNALS = (
    "SIGINT",
    "SIGTERM",
    "SIGHUP",
    "SIGQUIT",
    "SIGBREAK",
    "SIGALRM",
    "SIGUSR1",
    "SIGUSR2",
    "SIGXCPU",
    "SIGVTALRM",
    "SIGPWR",
)


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Deliver signals after the block. A mask would not do: another thread would take them."""
    with contextlib.ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            pending = afterwards.enter_context(contextlib.ExitStack())

            def defer(number: int, frame: object) -> None:
                pending.callback(signal.raise_signal, number)

            for name in _FATAL_SIGNALS:
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) not in (None, signal.SIG_IGN):
                    afterwards.callback(signal.signal, number, signal.signal(number, defer))
        yield


def _most_needed_first(paths: Sequence[Path]) -> list[Path]:
    def rank(path: Path) -> int:
        if path.suffix.lower() in (".gguf", ".safetensors"):
            return 0
        return 1 if path.name == "config.json" else 2

    return sorted(paths, key=rank)


def _identity(path: Path) -> list[int] | None:
    """What tells a file of ours, under any name, from one that was put in its place."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _write_journal(home: Path, paths: Sequence[Path]) -> None:
    """Each file's name, and the identity of its successor if it has one."""
    entries = {
        path.relative_to(home.parent).as_posix(): _identity(beside(path, PARTIAL)) for path in paths
    }
    with open(beside(home, _JOURNAL), "x", encoding="ascii") as stream:
        json.dump(entries, stream)
        stream.flush()
        os.fsync(stream.fileno())


def _read_journal(home: Path) -> dict[Path, object]:
    file = LocalFile.at(beside(home, _JOURNAL))
    file.content()  # An unreadable journal is an error.
    try:
        entries = file.json()
    except GGToolsError:
        return {}  # The run was killed while writing it, before anything had moved.
    inside = [name for name in entries if not Path(name).anchor and ".." not in Path(name).parts]
    return {home.parent / name: entries[name] for name in inside if Path(name).name}


def is_unfinished(home: Path) -> bool:
    return os.path.lexists(beside(home, _JOURNAL))


def undo(home: Path) -> None:
    """Put back the old files of an unfinished swap. It deletes none, and may be repeated."""
    if not is_unfinished(home):
        return
    successors = _read_journal(home)
    paths = _most_needed_first(list(successors))
    with file_errors("restore the old files of", home):
        for path in paths:
            is_new = successors[path] and _identity(path) == successors[path]
            if is_new and not os.path.lexists(beside(path, PARTIAL)):
                os.replace(path, beside(path, PARTIAL))
        for path in reversed(paths):
            if os.path.lexists(beside(path, REPLACED)) and not os.path.lexists(path):
                os.replace(beside(path, REPLACED), path)
        os.unlink(beside(home, _JOURNAL))


def swap(new: Sequence[Path], stale: Sequence[Path], home_of: Callable[[Path], Path]) -> None:
    """Give each new file's temporary its name, and remove the stale files: all, or none.

    Files with the same home make one model, and share a journal there.
    """
    if len(new) == 1 and not stale:
        with file_errors("replace", new[0]):
            os.replace(beside(new[0], PARTIAL), new[0])
        return
    paths = _most_needed_first([*new, *stale])
    models: dict[Path, list[Path]] = {}
    for path in paths:
        models.setdefault(home_of(path), []).append(path)
    try:
        _exchange(models, paths, _most_needed_first(new))
    except BaseException:
        for home in models:
            undo(home)
        raise
    for path in paths:
        with contextlib.suppress(OSError):
            beside(path, REPLACED).unlink()


def _exchange(
    models: Mapping[Path, Sequence[Path]], old: Sequence[Path], new: Sequence[Path]
) -> None:
    for home, members in models.items():
        with file_errors("write", home):
            _write_journal(home, members)
    for path in filter(os.path.lexists, old):
        with file_errors("replace", path):
            os.replace(path, beside(path, REPLACED))
    for path in reversed(new):
        with file_errors("write", path):
            os.replace(beside(path, PARTIAL), path)
    for home in models:
        with file_errors("write", home):
            os.unlink(beside(home, _JOURNAL))
