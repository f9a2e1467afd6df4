"""A model on the Hugging Face hub, pinned to one revision: downloaded, or read by range."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import huggingface_hub as hub
import numpy as np
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray

from ggtools.errors import GGToolsError
from ggtools.files import File, LocalFile
from ggtools.formats.folder import Folder, LocalFolder

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_LOG_IN = "accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise GGToolsError(f"{repo} is gated: {_LOG_IN}") from None
    except RepositoryNotFoundError:
        raise GGToolsError(f"{repo} is not a file, a folder, or a hub model you can read") from None
    except Exception as error:  # The HTTP library, and so its errors, vary with the hub's version.
        raise GGToolsError(
            f"{repo} is not a local path, and the hub failed: {_cause(error)}"
        ) from None


def _cause(error: Exception) -> str:
    """What went wrong, without the error's own text, which may quote a token or a signed URL."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__


@dataclass(frozen=True)
class HubFile(File):
    url: str

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        if not count:
            return np.empty(0, np.uint8)
        span = f"{offset}-{offset + count - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        for attempt in range(ATTEMPTS):
            pause = FIRST_PAUSE_SECONDS * 2**attempt
            try:
                with hub.get_session().stream(
                    "GET", self.url, headers=headers, timeout=60
                ) as reply:
                    status, answer = reply.status_code, reply.headers
                    asked_for = answer.get("Content-Range") == f"bytes {span}/{self.size}"
                    whole = status == 200 and count == self.size
                    data = reply.read() if (status == 206 and asked_for) or whole else b""
            except Exception as error:
                problem = _cause(error)
            else:
                if len(data) == count:
                    return np.frombuffer(data, np.uint8)
                if status in (401, 403):
                    raise GGToolsError(f"{self} is gated or private: {_LOG_IN}")
                problem = "a short reply" if status == 206 else f"HTTP {status} to a range request"
                if status != 206 and status not in _TRANSIENT:
                    break
                if (asked := answer.get("Retry-After", "")).isdigit():
                    pause = int(asked)
            if attempt + 1 < ATTEMPTS:
                time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
        raise GGToolsError(f"cannot read {self} from the hub: {problem}")


class HubFolder(Folder):
    """With `stream`, weights are never stored. Other files go to the hub's cache."""

    def __init__(self, repo: str, stream: bool) -> None:
        with _hub_errors(repo):
            info = hub.model_info(repo, files_metadata=True)
        self.revision, self.stream = info.sha, stream
        self.sizes = {file.rfilename: file.size for file in info.siblings or ()}
        super().__init__(repo, repo.rpartition("/")[2], list(self.sizes))

    def _open(self, name: str) -> File:
        with _hub_errors(self.name):
            if self.stream and name.endswith(".safetensors"):
                url = hub.hf_hub_url(self.name, name, revision=self.revision)
                size = self.sizes[name] or hub.get_hf_file_metadata(url).size or 0
                return HubFile(f"{self.name}/{name}", size, url)
            path = hub.hf_hub_download(self.name, name, revision=self.revision)
        return LocalFile.at(path)


def open_hub_model(repo: str, stream: bool) -> Folder:
    if not hub.constants.HF_HUB_OFFLINE:
        return HubFolder(repo, stream)
    with _hub_errors(repo):
        repos = hub.scan_cache_dir().repos
    cached = [each for known in repos if known.repo_id == repo for each in known.revisions]
    if not cached:
        raise GGToolsError(f"{repo} is not a local path, and HF_HUB_OFFLINE finds no cached copy")
    return LocalFolder(max(cached, key=lambda each: each.last_modified).snapshot_path)
