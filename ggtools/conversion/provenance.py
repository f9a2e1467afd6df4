"""The keys that say where a file's importance came from, as llama-quantize writes them.

They hold files' names, never their folders.
"""

from pathlib import PureWindowsPath

import numpy as np

from ggtools.files import LocalFile, StrPath
from ggtools.formats import imatrix
from ggtools.formats.checkpoint import Metadata

_PREFIX = "quantize.imatrix."
_BUILT_IN = "ggtools built-in text"
FROM_NORMS: Metadata = {_PREFIX + "dataset": "the model's own norms"}
"""As long as the built-in text's name, so that falling back to norms changes no planned size."""


def _last_name(path: StrPath) -> str:
    return PureWindowsPath(path).name  # It takes either kind of slash.


def text_name(text: StrPath | None) -> str:
    return _BUILT_IN if text is None else _last_name(text)


def from_text(text: StrPath | None) -> Metadata:
    return {_PREFIX + "dataset": text_name(text)}


def from_matrix(path: StrPath, entries: int) -> Metadata:
    dataset, chunks = imatrix.origin(LocalFile.at(path))
    keys: Metadata = {_PREFIX + "file": _last_name(path)}
    if dataset:
        keys[_PREFIX + "dataset"] = _last_name(dataset)
    keys[_PREFIX + "entries_count"] = np.uint32(entries)
    if chunks:
        keys[_PREFIX + "chunks_count"] = np.uint32(chunks)
    return keys
