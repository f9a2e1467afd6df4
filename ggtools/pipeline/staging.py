"""Gives outputs their names only once they are complete."""

import contextlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ggtools.errors import GGToolsError, file_errors, listing
from ggtools.formats.folder import SINGLE, TEMPLATES_FOLDER
from ggtools.pipeline.plan import Output
from ggtools.pipeline.swap import (
    PARTIAL,
    REPLACED,
    beside,
    is_unfinished,
    signals_deferred,
    swap,
    undo,
)
from ggtools.pipeline.targets import (
    check_targets,
    files_in,
    is_read_with_weights,
    stale_files,
    whole_name,
)

_LEFTOVER = re.compile(rf"\.(\.*[^.].*)\.({PARTIAL}|{REPLACED})")


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[None]:
    """Keep other runs away from `path`. The system releases the lock if this run is killed."""
    import filelock

    lock = filelock.FileLock(beside(path, "lock"))
    try:
        with file_errors("write", path), contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        if not lock.is_locked:
            raise GGToolsError(f"another run is writing {path}")
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):  # Windows refuses; there, releasing removes it.
                os.unlink(lock.lock_file)
            lock.release()


def _home_of(folder: Path | None, path: Path) -> Path:
    """The one name that stands for all files of a model."""
    return folder / SINGLE if folder and path.is_relative_to(folder) else whole_name(path)


def _undo_killed_runs(homes: Iterable[Path]) -> None:
    for home in filter(is_unfinished, homes):
        with _claim(home):
            undo(home)


def recover(source: Path) -> None:
    """Put back the files of a model that a killed run was replacing, so that it can be read."""
    is_folder = os.path.isdir(source)
    homes = [(source if is_folder else source.parent) / SINGLE]
    for file in files_in(source) if is_folder else [source]:
        if (real := Path(os.path.realpath(file))).name:
            homes.append(whole_name(real))
    _undo_killed_runs(homes)


def _is_setting_of(folder: Path | None, path: Path) -> bool:
    if folder is None or not path.is_relative_to(folder):
        return False
    return is_read_with_weights(path.relative_to(folder).as_posix())


def _clear_leftovers(claimed: set[Path], folder: Path | None) -> None:
    """What killed runs left of these models, into however many parts they were cut."""
    places = {name.parent for name in claimed} | ({folder / TEMPLATES_FOLDER} if folder else set())
    for place in places:
        for file in files_in(place):
            if not (match := _LEFTOVER.fullmatch(file.name)):
                continue
            path = place / match[1]
            if whole_name(path) in claimed or _is_setting_of(folder, path):
                with file_errors("remove", file):
                    file.unlink()


def _check_space(outputs: Sequence[Output]) -> None:
    for folder in {output.path.parent for output in outputs}:
        needed = sum(output.size for output in outputs if output.path.parent == folder)
        with file_errors("write to", folder):
            free = shutil.disk_usage(folder).free
        if needed > free:
            raise GGToolsError(f"{folder} has {free:,} bytes free, but the output needs {needed:,}")


def _create(path: Path, size: int) -> None:
    with open(path, "xb", buffering=0) as stream:
        if sys.platform == "win32":
            # There truncate is the C runtime's _chsize_s, which writes out every zero.
            import ctypes
            import msvcrt

            stream.seek(size)
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
            if not ctypes.WinDLL("kernel32", use_last_error=True).SetEndOfFile(handle):
                raise ctypes.WinError(ctypes.get_last_error())
        else:
            stream.truncate(size)


def _make_durable(paths: Sequence[Path], stale: Sequence[Path]) -> None:
    """Only when files are replaced could a power cut cost data, so only then do we wait."""
    if not stale and not any(map(os.path.exists, paths)):
        return
    for path in paths:
        with file_errors("write", path):
            with open(beside(path, PARTIAL), "r+b") as stream:
                os.fsync(stream.fileno())
            if path.is_file():
                shutil.copymode(path, beside(path, PARTIAL))


def _set_aside(paths: Sequence[Path], home_of: Callable[[Path], Path]) -> str:
    """Move finished files that could not be named to where no run clears them away. Says where."""
    folders: dict[Path, Path] = {}
    try:
        for path in paths:
            home = home_of(path)
            if home not in folders:
                names = (home.with_name(f"{home.name}.new{n or ''}") for n in itertools.count())
                folders[home] = next(name for name in names if not os.path.lexists(name))
            kept = folders[home] / path.relative_to(home.parent)
            kept.parent.mkdir(parents=True, exist_ok=True)
            os.replace(beside(path, PARTIAL), kept)
    except OSError:
        for folder in folders.values():
            with contextlib.suppress(OSError):
                folder.rmdir()
        places = [*folders.values(), *(beside(path, PARTIAL) for path in paths)]
        return listing(place for place in places if os.path.lexists(place))
    return listing(folders.values())


@contextlib.contextmanager
def staged(
    outputs: Sequence[Output],
    inputs: Iterable[Path],
    force: bool,
    *,
    folder: Path | None = None,
    in_place: bool = False,
    notes: list[str] | None = None,
) -> Iterator[list[Path]]:
    """Yield empty temporary files, and rename them all if the block succeeds.

    `folder` holds the one model that the outputs belong to. Unless they change it `in_place`,
    they replace it whole. `notes` learns which old files went.
    """
    inputs = list(inputs)
    paths = [output.path for output in outputs]
    if len({os.path.abspath(path) for path in paths}) < len(paths):
        raise GGToolsError(f"two outputs have the same name: {listing(paths)}")
    temporaries = [beside(path, PARTIAL) for path in paths]
    home_of = partial(_home_of, folder)
    homes = set(map(home_of, paths))
    claimed = homes | {whole_name(path) for path in paths if not _is_setting_of(folder, path)}
    _undo_killed_runs(homes)
    check_targets(paths, inputs, force)

    def checked_stale_files() -> list[Path]:
        check_targets(paths, inputs, force)
        return [] if in_place else stale_files(paths, inputs, force, folder)

    with contextlib.ExitStack() as claims:
        for name in sorted(claimed):
            claims.enter_context(_claim(name))
        stale = checked_stale_files()
        _clear_leftovers(claimed, folder)
        _check_space(outputs)
        finished = False
        try:
            for temporary, output in zip(temporaries, outputs, strict=True):
                with file_errors("write", output.path):
                    _create(temporary, output.size)
            yield temporaries
            _make_durable(paths, stale)
            with signals_deferred():
                finished = True
                try:
                    stale = checked_stale_files()  # Files may have come, or been opened, since.
                    swap(paths, stale, home_of)
                except GGToolsError as error:
                    place = _set_aside(paths, home_of)
                    raise GGToolsError(f"{error}. The finished output is in {place}") from error
                claims.close()  # A deferred signal may end the process at once.
        finally:
            for temporary in () if finished else temporaries:
                with contextlib.suppress(OSError):
                    temporary.unlink()
    if stale and notes is not None:
        notes.append(f"removed {listing(stale)}, which would have mixed with the output")
