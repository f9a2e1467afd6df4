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
from ggtools.files import File, LocalFile
from ggtools.formats.folder import Folder
from ggtools.formats.hub_requests import ATTEMPTS, HubUnavailableError, patiently, read_range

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


class HubFolder(Folder):
    """With `stream`, weights are never stored. Other files go to the hub's cache."""

    def __init__(self, repo: str, stream: bool, attempts: int) -> None:
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        request = partial(hub.model_info, repo, files_metadata=True, timeout=timeout)
        info = patiently(request, repo, attempts)
        self.revision = str(info.sha)
        self.stream = stream
        self.sizes = {file.rfilename: file.size for file in info.siblings or ()}
        super().__init__(repo, repo.rpartition("/")[2], list(self.sizes))
        self._recorded = False

    def _open(self, name: str) -> File:
        title = f"{self.name}/{name}"
        if self.stream and name.endswith(".safetensors"):
            url = hub.hf_hub_url(self.name, name, revision=self.revision)
            size = self.sizes[name] or patiently(partial(hub.get_hf_file_metadata, url), title).size
            return HubFile(title, size or 0, url)
        download = partial(hub.hf_hub_download, self.name, name, revision=self.revision)
        path = patiently(download, title, _FEW_ATTEMPTS)
        if not self.stream and not self._recorded:
            self._record(name)
        return LocalFile.at(path)

    def _record(self, fetched: str) -> None:
        """Let later runs find this revision without the hub. A read-only cache is no error."""
        self._recorded = True
        with contextlib.suppress(OSError):
            _listing(self.name, self.revision).write_text("\n".join(self.names), "utf-8")
        with contextlib.suppress(GGToolsError):
            # The cache learns which revision is main only when a file is asked for by that name.
            patiently(partial(hub.hf_hub_download, self.name, fetched), self.name, _FEW_ATTEMPTS)


class CachedFolder(Folder):
    """The main branch, as it was last fetched."""

    def __init__(self, repo: str, snapshot: Path) -> None:
        self.snapshot = snapshot
        with file_errors("read", snapshot):
            names = {path.relative_to(snapshot).as_posix() for path in self.paths()}
        with contextlib.suppress(OSError):  # Another program may have filled the cache.
            names |= set(_listing(repo, snapshot.name).read_text("utf-8").splitlines())
        super().__init__(repo, repo.rpartition("/")[2], list(names))

    def _open(self, name: str) -> File:
        if not (self.snapshot / name).exists():
            raise GGToolsError(f"the cached copy of {self} lacks {name}; run this once online")
        return LocalFile.at(self.snapshot / name)

    def paths(self) -> list[Path]:
        return [path for path in self.snapshot.rglob("*") if path.is_file()]


def _cached_main(repo: str) -> Path | None:
    try:
        # With no patterns, a snapshot that lacks some files will do.
        return Path(hub.snapshot_download(repo, local_files_only=True, allow_patterns=[]))
    except (OSError, HFValidationError):
        return None


def open_hub_model(repo: str, stream: bool) -> Folder:
    snapshot = _cached_main(repo)
    if hub.constants.HF_HUB_OFFLINE:
        if snapshot is None:
            raise GGToolsError(
                f"{repo} is not a local path, and HF_HUB_OFFLINE finds no cached copy "
                "of its main branch"
            )
        return CachedFolder(repo, snapshot)
    try:
        return HubFolder(repo, stream, _FEW_ATTEMPTS if snapshot else ATTEMPTS)
    except HubUnavailableError as error:
        if snapshot is None:
            raise GGToolsError(f"{repo} is not a local path, and {error}") from None
        _log.warning("%s; using the cached revision %s", error, snapshot.name[:7])
        return CachedFolder(repo, snapshot)
