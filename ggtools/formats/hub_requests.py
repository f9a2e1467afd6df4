"""Requests to the Hugging Face hub that outlast its faults and its rate limits.

huggingface_hub retries only its own downloads, and before 1.2 ignores the RateLimit header.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ggtools.errors import GGToolsError

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 600  # The hub counts requests in windows of five minutes.
_TIMEOUT_SECONDS = 60
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_EXPIRED = (400, 401, 403, 404, 410)  # How file servers refuse an old signature.
_LOG_IN = "accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"

_log = logging.getLogger(__name__)
_locations: dict[str, str] = {}
_resolving = threading.Lock()


class HubUnavailableError(GGToolsError):
    """The hub gave no answer, as opposed to a refusal."""


class _BadRange(Exception):
    """A range request's reply did not hold the range."""

    def __init__(self, response: Any, transient: bool) -> None:
        self.response = response
        self.transient = transient


def _response(error: BaseException) -> Any:
    """The reply behind an error, if there was one. Downloads wrap the error that they met."""
    replies = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((reply for reply in replies if reply is not None), None)


def _cause(error: Exception) -> str:
    """What went wrong, without the error's own text, which may quote a token or a signed URL."""
    if (response := _response(error)) is None:
        return getattr(error, "strerror", None) or type(error.__cause__ or error).__name__
    if response.status_code == 206:
        return "a wrong or short reply"
    return f"HTTP {response.status_code}" + (
        " to a range request" if isinstance(error, _BadRange) else ""
    )


def _is_transient(error: Exception) -> bool:
    if isinstance(error, _BadRange):
        return error.transient
    response = _response(error)
    return response is None or response.status_code in _TRANSIENT


def _asked_pause(error: Exception) -> int:
    """Seconds. When a limit is used up, the hub sends `RateLimit: "resolvers";r=0;t=SECONDS`."""
    response = _response(error)
    headers = {} if response is None else response.headers
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return int(used_up[1]) + 1
    asked = headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


def patiently(request: Callable[[], T], name: str, attempts: int = ATTEMPTS) -> T:
    """The result of a request about the model or file `name`, or one clear error."""
    for attempt in range(attempts):
        try:
            return request()
        except GatedRepoError:
            raise GGToolsError(f"{name} is gated: {_LOG_IN}") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise GGToolsError(
                f"{name} is not a file, a folder, or a hub model you can read"
            ) from None
        except RevisionNotFoundError:
            raise GGToolsError(f"{name} names a branch, tag or commit that is not there") from None
        except MemoryError:
            raise
        except Exception as error:  # The HTTP library, and so its errors, vary with the hub's.
            problem = f"cannot read {name} from the hub: {_cause(error)}"
            if not _is_transient(error):
                raise GGToolsError(problem) from None
            asked = min(_asked_pause(error), _LONGEST_PAUSE_SECONDS)
        if attempt + 1 < attempts:
            if asked:
                _log.warning("the hub asks for a pause; waiting %d s", asked)
            time.sleep(max(asked, FIRST_PAUSE_SECONDS * 2**attempt))
    raise HubUnavailableError(problem)


def _location(url: str) -> str:
    """Where the hub's resolver sends us for a file. Requests to that place are not limited."""
    with _resolving:
        if url not in _locations:
            # The default Accept header asks for Xet's description of the file instead.
            metadata = hub.get_hf_file_metadata(url, headers={"Accept": "*/*"})
            _locations[url] = metadata.location
        return _locations[url]


def _forget(url: str, location: str) -> None:
    with _resolving:
        if _locations.get(url) == location:  # Another thread may have renewed it.
            del _locations[url]


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Callable[[], bytes]]]:
    """A reply, and a function that reads its body. The hub's session has the user's proxies."""
    session: Any = hub.get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as reply:
            yield reply, reply.read
    else:  # Before 1.0, the session is from requests.
        with session.get(url, headers=headers, timeout=_TIMEOUT_SECONDS, stream=True) as reply:
            yield reply, lambda: reply.content


def read_range(url: str, size: int, offset: int, count: int) -> bytes:
    """One attempt at some bytes of a file that has `size` in all."""
    location = _location(url)
    on_hub = urlsplit(location)[:2] == urlsplit(url)[:2]
    span = f"{offset}-{offset + count - 1}"
    headers = build_hf_headers(token=None if on_hub else False)
    headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
    with _get(location, headers) as (reply, read):
        status = reply.status_code
        asked_for = status == 206 and reply.headers.get("Content-Range") == f"bytes {span}/{size}"
        data = read() if asked_for or (status == 200 and count == size) else b""
    if len(data) == count:
        return data
    if status in _EXPIRED:
        _forget(url, location)
    raise _BadRange(reply, transient=status in (206, *_TRANSIENT, *_EXPIRED))
