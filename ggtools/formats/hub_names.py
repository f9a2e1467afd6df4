"""The ways that people write a place on the hub. Nothing here makes a request.

OWNER/REPO[@REVISION][/PATH][:TAG] joins huggingface_hub's `hf://` grammar (utils/_hf_uris.py) and
the tag of llama.cpp's -hf and of Ollama.
"""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, unquote

from ggtools.errors import GGToolsError

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"refs/(?:pr/\d+|convert/[\w.-]+)|[^/:@]+"
_NAME = re.compile(
    rf"{_REPO}(?:@(?P<revision>{_REVISION}))?(?P<path>(?:/[^/:@]+)*)/?"
    rf"(?::(?P<tag>[\w.-]+))?(?(revision)|(?:@(?P<late_revision>{_REVISION}))?)",
    re.ASCII,
)
_PAGE = re.compile(
    rf"{_REPO}/(?:tree|blob|resolve|raw)/(?P<revision>{_REVISION})(?P<path>(?:/[^/]+)*)/?", re.ASCII
)
_SITE = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_ANY_SITE = re.compile(r"[a-z][a-z0-9+]+://(?:[^/]*@)?([^/?#]*)", re.IGNORECASE)
_NOT_MODELS = ("datasets", "spaces", "collections", "buckets")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None
    path: str = ""
    """A file or a subfolder."""
    tag: str | None = None
    """Picks one of several GGUF files."""

    @property
    def root(self) -> str:
        """The repository at its revision, as a user would write it."""
        if self.revision is None:
            return self.repo
        is_plain = re.fullmatch(_REVISION, self.revision)
        return f"{self.repo}@{self.revision if is_plain else quote(self.revision, safe='')}"


def _from_match(match: re.Match[str] | None) -> HubName | None:
    if match is None:
        return None
    fields = match.groupdict()
    revision = unquote(fields["revision"] or fields.get("late_revision") or "")
    path = fields["path"].removeprefix("/")
    if {".", ".."} & {*path.split("/"), *revision.split("/")}:
        return None
    return HubName(
        fields["repo"], None if revision in ("", "main") else revision, path, fields.get("tag")
    )


def _from_address(address: str, rest: str) -> HubName:
    """`rest` follows the site's name."""
    route, _, query = rest.partition("#")[0].partition("?")
    name = _from_match(_PAGE.fullmatch(route) or _NAME.fullmatch(route))
    if name is None or name.repo.partition("/")[0] in _NOT_MODELS:
        raise GGToolsError(f"{address.partition('?')[0]} is not the address of a model")
    # A model's page has this in its address while it shows one file's header.
    viewed = parse_qs(query).get("show_file_info", [unquote(name.path)])
    return HubName(name.repo, name.revision, viewed[0], name.tag)


def hub_name(text: str) -> HubName | None:
    """None if it reads as a mistyped local path, which must not leave the machine."""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    if site := _SITE.match(text):
        return _from_address(text, text[site.end() :])
    if mirror and text.startswith(mirror + "/"):
        return _from_address(text, text.removeprefix(mirror + "/"))
    if other := _ANY_SITE.match(text):
        raise GGToolsError(
            f"models are fetched only from the Hugging Face hub, not from {other[1] or other[0]}; "
            "download it, and name the file or the folder"
        )
    name = _from_match(_NAME.fullmatch(text))
    if name is None or name.repo.lower().endswith(_FILE_SUFFIXES):
        return None
    owner = text.partition("/")[0]
    if not os.path.lexists(owner):
        return name
    if name.tag or name.revision:
        raise GGToolsError(
            f"there is no {text} in the local folder {owner}; for the hub's, write hf.co/{text}"
        )
    return None
