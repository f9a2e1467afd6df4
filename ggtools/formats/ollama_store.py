"""Finds a model's files in Ollama's store on this machine. No server is asked.

Names follow Ollama's types/model/name.go, and the layout its manifest/paths.go and manifest.go.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile
from ggtools.formats import gguf
from ggtools.formats.parts import Parts

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # That of Linux's installer.
_MANIFESTS = ("manifests-v2", "manifests")  # In the order that Ollama tries them.
_DEFAULT_PLACE = re.compile(
    r"^(?:(?:registry\.ollama\.ai|ollama\.com)/)?(?:library/)?", re.IGNORECASE
)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_RUNNERS = ("llamacpp", "ggml", "ollama")  # Those whose files are GGUF, llama.cpp's first.


def _stores() -> list[Path]:
    if stated := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(stated)]
    return [Path(os.path.expanduser("~/.ollama/models")), _SERVICE_STORE]


def _shortest(name: str) -> str:
    """As `ollama list` shows it: with a tag, and without the default host and namespace."""
    tagged = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    return _DEFAULT_PLACE.sub("", tagged)


def _installed() -> list[tuple[str, Path, Path]]:
    """Each model's name, store and manifest. The last is at HOST/NAMESPACE/MODEL/TAG."""
    found = []
    for store in _stores():
        for folder in _MANIFESTS:
            for path in sorted(store.glob(f"{folder}/*/*/*/*")):
                *place, tag = path.parts[-4:]
                name = _shortest(f"{'/'.join(place).replace('%3A', ':')}:{tag}")
                if os.path.isfile(path):
                    found.append((name, store, path))
    return found


def _objects(manifest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = manifest.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


class StoredModel:
    def __init__(self, name: str) -> None:
        """`name` follows "ollama:". Ollama ignores its letter case."""
        self.name = f"ollama:{name}"
        installed = _installed()
        matches = [each for each in installed if each[0].lower() == _shortest(name).lower()]
        if not matches:
            names = dict.fromkeys(each[0] for each in installed)
            advice = (
                f"It has {listing(names, 20)}" if names else "If it is elsewhere, set OLLAMA_MODELS"
            )
            stores = " or ".join(map(str, _stores()))
            raise GGToolsError(f"Ollama's store ({stores}) has no model {name!r}. {advice}")
        _, self.store, path = matches[0]
        self.manifest = self._for_gguf(LocalFile.at(path).json())

    def _path(self, entry: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(str(entry.get("digest")))):
            raise GGToolsError(f"the manifest of {self.name} has a digest that is not a SHA-256")
        return self.store / "blobs" / f"sha256-{digest[1]}"

    def _for_gguf(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """A tag may list a manifest for each runner, in place or as a blob, fetched or not."""
        for runner in _RUNNERS:
            for child in _objects(manifest, "manifests"):
                if str(child.get("runner")).lower() != runner:
                    continue
                if child.get("layers"):
                    return child
                if self._path(child).exists():
                    return LocalFile.at(self._path(child)).json()
        return manifest

    def _blobs(self, kind: str) -> list[LocalFile]:
        layers = _objects(self.manifest, "layers")
        return [LocalFile.at(self._path(e)) for e in layers if e.get("mediaType") == _LAYER + kind]

    def model(self) -> LocalFile:
        blobs = self._blobs("model")
        if not blobs:
            raise GGToolsError(f"{self.name} has no GGUF file on this machine")
        if adapters := self._blobs("adapter"):
            raise GGToolsError(
                f"{self.name} is a base model with an adapter. Name the base, {blobs[0]}, and pass "
                f"the adapter as --lora {adapters[0]}"
            )
        if len(blobs) == 1:
            return replace(blobs[0], name=self.name)
        blobs.sort(key=lambda blob: str(gguf.read_file(blob).get("split.no")).zfill(5))
        names = Parts(self.name, len(blobs), ".gguf")
        parts = tuple(replace(blob, name=names.name(index)) for index, blob in enumerate(blobs))
        return replace(parts[0], parts=parts)

    def projector(self) -> LocalFile | None:
        return next(iter(self._blobs("projector")), None)
