"""Gives outputs their names only once they are complete."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ggtools.errors import GGToolsError, file_errors, listing
from ggtools.formats.gguf import PART
from ggtools.pipeline.plan import Output


def check_targets(paths: Sequence[Path], inputs: Iterable[Path], force: bool) -> None:
    """Refuse to replace an input, under any name, or anything else unless `force`."""
    inputs = list(inputs)
    for path in paths:
        if not path.parent.is_dir():
            raise GGToolsError(f"cannot write {path}: the folder {path.parent} does not exist")
        if not os.path.lexists(path):
            continue
        if os.path.exists(path) and not os.path.isfile(path):
            raise GGToolsError(f"cannot write {path}: it is a folder or a device, not a file")
        for source in inputs:
            with contextlib.suppress(OSError):
                if path.samefile(source):
                    raise GGToolsError(f"{path} is an input, and inputs are never overwritten")
        if not force:
            raise GGToolsError(f"{path} exists; use --force to replace it")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[None]:
    """Keep other runs away from `path`. The system releases the lock if this run is killed."""
    import filelock

    lock = filelock.FileLock(_beside(path, "lock"))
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


def _check_space(outputs: Sequence[Output]) -> None:
    for folder in {output.path.parent for output in outputs}:
        needed = sum(output.size for output in outputs if output.path.parent == folder)
        with file_errors("write to", folder):
            free = shutil.disk_usage(folder).free
        if needed > free:
            raise GGToolsError(f"{folder} has {free:,} bytes free, but the output needs {needed:,}")


def _publish(temporary: Path, path: Path) -> None:
    with file_errors("write", path):
        if path.exists():
            # Only here could a power cut cost data, so only here do we wait for the disk.
            with open(temporary, "r+b") as stream:
                os.fsync(stream.fileno())
            shutil.copymode(path, temporary)
        os.replace(temporary, path)


@contextlib.contextmanager
def staged(outputs: Sequence[Output], inputs: Iterable[Path], force: bool) -> Iterator[list[Path]]:
    """Yield empty temporary files, and rename them if the block succeeds.

    Their names are fixed, so a run clears away what a killed one left. The first output,
    by which a reader finds the others, is renamed last.
    """
    paths = [output.path for output in outputs]
    check_targets(paths, inputs, force)
    if len({os.path.abspath(path) for path in paths}) < len(paths):
        raise GGToolsError(f"two outputs have the same name: {listing(paths)}")
    temporaries = [_beside(path, "partial") for path in paths]
    with contextlib.ExitStack() as claims:
        for whole in sorted({path.with_name(PART.sub("", path.name)) for path in paths}):
            claims.enter_context(_claim(whole))  # One claim covers all parts of a split model.
        try:
            for temporary, path in zip(temporaries, paths, strict=True):
                with file_errors("write", path):
                    temporary.unlink(missing_ok=True)
            _check_space(outputs)
            for temporary, output in zip(temporaries, outputs, strict=True):
                with file_errors("write", output.path), open(temporary, "xb") as stream:
                    stream.truncate(output.size)
            yield temporaries
            check_targets(paths, (), force)
            for temporary, path in reversed(list(zip(temporaries, paths, strict=True))):
                _publish(temporary, path)
        finally:
            for temporary in temporaries:
                with contextlib.suppress(OSError):
                    temporary.unlink()
