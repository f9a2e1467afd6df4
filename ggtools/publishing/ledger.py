"""A release's folder, and the record in it that lets a later run keep what is finished.

Files are made and verified in a hidden folder, and move out together. So the release's own
folder holds the old release or the new one, and never a file that has not passed.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import filelock

from ggtools.errors import GGToolsError, file_errors, listing
from ggtools.files import LocalFile
from ggtools.parallel import for_each
from ggtools.pipeline.execute import Workers, write
from ggtools.pipeline.plan import Output
from ggtools.pipeline.swap import signals_deferred
from ggtools.pipeline.targets import check_targets, files_in
from ggtools.publishing.fingerprints import sha256
from ggtools.publishing.quality import Quality

WORK = ".ggtools"
DOCUMENTS = "documents"
"""The fingerprint of the card and the like, which every run writes again."""
_FORMER_DOCUMENTS = "former documents"
_RECORDS = "release.json"
_LOCK = "lock"


@dataclass(frozen=True)
class Record:
    """One finished thing: a model, whole or in parts, the importance matrix or the documents."""

    digests: dict[str, str]
    """SHA-256, by file name."""
    quality: Quality | None = None
    """None until it has passed verification."""


def _read_records(path: Path) -> dict[str, Record]:
    """A damaged record vouches for nothing."""
    try:
        return {
            fingerprint: Record(
                dict(saved["digests"]), saved["quality"] and Quality.from_json(saved["quality"])
            )
            for fingerprint, saved in LocalFile.at(path).json().items()
        }
    except (GGToolsError, KeyError, TypeError, ValueError):
        return {}


class Ledger:
    """Records are by fingerprint: a digest of everything that decides a file's bytes."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.folder = folder
        self.work = folder / WORK
        self.records = _read_records(self.work / _RECORDS)
        self._threads = threads
        named = {name for record in self.records.values() for name in record.digests}
        present = (*files_in(folder), *files_in(self.work))
        self._digests = self._hash(p for p in present if p.name in named and p.is_file())

    def _hash(self, paths: Iterable[Path]) -> dict[Path, str]:
        digests: dict[Path, str] = {}
        for_each(lambda path: digests.update({path: sha256(path)}), paths, self._threads)
        return digests

    def _intact(self, record: Record, place: Path) -> list[Path]:
        paths = (place / name for name in record.digests)
        return [path for path in paths if self._digests.get(path) == record.digests[path.name]]

    def paths(self, fingerprint: str) -> list[Path]:
        """Where the finished files are. Empty unless all are there, unchanged."""
        if record := self.records.get(fingerprint):
            for place in (self.folder, self.work):
                if len(intact := self._intact(record, place)) == len(record.digests):
                    return intact
        return []

    def digests(self, fingerprints: Iterable[str]) -> dict[str, str]:
        """By file name."""
        records = (self.records[fingerprint] for fingerprint in fingerprints)
        return {name: digest for record in records for name, digest in record.digests.items()}

    def _released(self, fingerprints: Collection[str]) -> set[Path]:
        """The unchanged files in the release's folder that have one of these fingerprints."""
        records = (self.records[each] for each in fingerprints if each in self.records)
        return {path for record in records for path in self._intact(record, self.folder)}

    def check_replacing(
        self, wanted: Collection[str], names: Iterable[str], inputs: Sequence[Path], force: bool
    ) -> None:
        """Refuse to lose any file but our own documents, unless `force`.

        `wanted` are the new release's fingerprints, and `names` its files.
        """
        existing = {self.folder / name for name in names if os.path.lexists(self.folder / name)}
        harmless = self._released([*wanted, DOCUMENTS, _FORMER_DOCUMENTS])
        lost = sorted((existing | self._released(self.records)) - harmless)
        check_targets(lost, inputs, force=True)
        if lost and not force:
            raise GGToolsError(
                f"{self.folder} holds {listing(path.name for path in lost)}: made from another "
                "source or with other options, or changed since. Use --force to replace them"
            )

    def clear_work(self, wanted: Collection[str]) -> None:
        """Remove what earlier runs left waiting, but for what is wanted."""
        kept = {path for fingerprint in wanted for path in self.paths(fingerprint)}
        for path in files_in(self.work):
            if path not in kept and path.name not in (_RECORDS, _LOCK):
                self._remove(path)

    def _remove(self, path: Path) -> None:
        with file_errors("remove", path):
            path.unlink()
        self._digests.pop(path, None)

    def _save(self) -> None:
        text = json.dumps({key: asdict(record) for key, record in self.records.items()})
        write([Output.of_text(self.work / _RECORDS, text)], (), True, Workers(1))

    def add(self, finished: Mapping[str, Sequence[Path]]) -> None:
        """Files that have been written in `work`, by fingerprint."""
        self._digests |= self._hash([path for paths in finished.values() for path in paths])
        if DOCUMENTS in finished and DOCUMENTS in self.records:  # Ours, until they are replaced.
            self.records.setdefault(_FORMER_DOCUMENTS, self.records[DOCUMENTS])
        for fingerprint, paths in finished.items():
            self.records[fingerprint] = Record({path.name: self._digests[path] for path in paths})
        self._save()

    def approve(self, fingerprint: str, quality: Quality) -> None:
        self.records[fingerprint] = replace(self.records[fingerprint], quality=quality)
        self._save()

    def reject(self, fingerprint: str) -> None:
        for path in self.paths(fingerprint):
            self._remove(path)

    def release(self, wanted: Sequence[str]) -> list[Path]:
        """Move the wanted files out, in order, in place of our others. Returns those that went."""
        waiting = [path for each in wanted for path in self.paths(each) if path.parent == self.work]
        names = self.digests(wanted)
        obsolete = sorted(path for path in self._released(self.records) if path.name not in names)
        with signals_deferred():
            for path in obsolete:
                self._remove(path)
            for path in waiting:
                with file_errors("write", self.folder / path.name):
                    os.replace(path, self.folder / path.name)
                self._digests[self.folder / path.name] = self._digests.pop(path)
            self.records = {fingerprint: self.records[fingerprint] for fingerprint in wanted}
            self._save()
        self.clear_work(wanted)
        return obsolete


@contextlib.contextmanager
def open_ledger(folder: Path, threads: int) -> Iterator[Ledger]:
    """Keeps other runs out. If nothing comes to be recorded, it leaves no trace."""
    work = folder / WORK
    if work.is_symlink():
        raise GGToolsError(f"{work} is a link, and must be a folder of the release's own")
    lock = filelock.FileLock(work / _LOCK)
    with file_errors("write to", folder), contextlib.suppress(filelock.Timeout):
        work.mkdir(exist_ok=True)
        lock.acquire(blocking=False)
    if not lock.is_locked:
        raise GGToolsError(f"another run is writing {folder}")
    try:
        yield Ledger(folder, threads)
    finally:
        with contextlib.suppress(OSError):  # Windows refuses; there, releasing removes it.
            os.unlink(lock.lock_file)
        lock.release()
        with contextlib.suppress(OSError):
            work.rmdir()
