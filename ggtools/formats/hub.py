"""A model on the Hugging Face hub, pinned to one revision: downloaded, read by range, or cached."""

import contextlib
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub as hub
import numpy as np
from huggingface_hub.errors import HFValidationError
from numpy.typing import NDArray

from ggtools.errors import GGToolsError, file_errors
from ggtools.files import MAX_TEXT_BYTES, File, LocalFile
from ggtools.formats.hub_names import HubName
from ggtools.formats.hub_requests import ATTEMPTS, HubUnavailableError, patiently, read_range
from ggtools.formats.repository import Repository

_FEW_ATTEMPTS = 3  # Where huggingface_hub retries too, or a cached copy would do.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubFile(File):
    url: str

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        if not count:
            return np.empty(0, np.uint8)
        request = partial(read_range, self.url, self.size, offset, count)
        return np.frombuffer(patiently(request, self.name), np.uint8)


def _listing(repo: str, revision: str) -> Path:
    """The names of a revision's files. The cache cannot tell an absent one from one not fetched."""
    return hub.cached_assets_path("ggtools", repo) / f"{revision}.txt"


class HubFolder(Repository):
    """With `stream`, weights are never stored. Other files go to the hub's cache."""

    def __init__(self, name: HubName, stream: bool, attempts: int) -> None:
        self.repo = name.repo
        self.branch = name.revision
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        request = partial(
            hub.model_info, self.repo, revision=self.branch, files_metadata=True, timeout=timeout
        )
        info = patiently(request, name.root, attempts)
        self.revision = str(info.sha)
        self.stream = stream
        self.sizes = {file.rfilename: file.size for file in info.siblings or ()}
        super().__init__(name.root, self.repo.rpartition("/")[2], list(self.sizes))
        self._recorded = False

    def _open(self, name: str) -> File:
        title = f"{self.name}/{name}"
        if self.stream and name.lower().endswith((".safetensors", ".gguf")):
            url = hub.hf_hub_url(self.repo, name, revision=self.revision)
            size = self.sizes[name] or patiently(partial(hub.get_hf_file_metadata, url), title).size
            return HubFile(title, size or 0, url)
        if self.stream and (self.sizes[name] or 0) > MAX_TEXT_BYTES:
            raise GGToolsError(f"{title} is neither a GGUF nor a safetensors file")
        download = partial(hub.hf_hub_download, self.repo, name, revision=self.revision)
        path = patiently(download, title, _FEW_ATTEMPTS)
        if not self.stream and not self._recorded:
            self._record(name)
        return LocalFile.at(path)

    def _record(self, fetched: str) -> None:
        """Let later runs find this revision without the hub. A read-only cache is no error."""
        self._recorded = True
        with contextlib.suppress(OSError):
            _listing(self.repo, self.revision).write_text("\n".join(self.names), "utf-8")
        # The cache learns a branch's commit only when a file is asked for by the branch's name.
        download = partial(hub.hf_hub_download, self.repo, fetched, revision=self.branch)
        with contextlib.suppress(GGToolsError):
            patiently(download, self.name, _FEW_ATTEMPTS)


class CachedFolder(Repository):
    """A revision as it was last fetched."""

    def __init__(self, name: HubName, snapshot: Path) -> None:
        self.snapshot = snapshot
        with file_errors("read", snapshot):
            names = {path.relative_to(snapshot).as_posix() for path in self.paths()}
        with contextlib.suppress(OSError):  # Another program may have filled the cache.
            names |= set(_listing(name.repo, snapshot.name).read_text("utf-8").splitlines())
        super().__init__(name.root, name.repo.rpartition("/")[2], list(names))

    def _open(self, name: str) -> File:
        if not (self.snapshot / name).exists():
            raise GGToolsError(f"the cached copy of {self} lacks {name}; run this once online")
        return LocalFile.at(self.snapshot / name)

    def paths(self) -> list[Path]:
        return [path for path in self.snapshot.rglob("*") if path.is_file()]


def _snapshot(name: HubName) -> Path | None:
    try:
        # With no patterns, a snapshot that lacks some files will do.
        found = hub.snapshot_download(
            name.repo, revision=name.revision, local_files_only=True, allow_patterns=[]
        )
    except (OSError, HFValidationError):
        return None
    return Path(found)


def open_repository(name: HubName, stream: bool) -> Repository:
    snapshot = _snapshot(name)
    if hub.constants.HF_HUB_OFFLINE:
        if snapshot is None:
            wanted = "that revision" if name.revision else "its main branch"
            raise GGToolsError(
                f"{name.root} is not a local path, and HF_HUB_OFFLINE finds no cached copy "
                f"of {wanted}"
            )
        return CachedFolder(name, snapshot)
    try:
        return HubFolder(name, stream, _FEW_ATTEMPTS if snapshot else ATTEMPTS)
    except HubUnavailableError as error:
        if snapshot is None:
            raise GGToolsError(f"{name.root} is not a local path, and {error}") from None
        _log.warning("%s; using the cached revision %s", error, snapshot.name[:7])
        return CachedFolder(name, snapshot)
