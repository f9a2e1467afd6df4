"""Digests of what decides a file's bytes, so that none is kept from another source or options."""

import hashlib
import os
from pathlib import Path

import ggtools
from ggtools.conversion.job import Job
from ggtools.errors import file_errors
from ggtools.files import LocalFile, StrPath
from ggtools.formats import gguf
from ggtools.formats.checkpoint import Checkpoint
from ggtools.source.loading import Source

_WEIGHTS = (".safetensors", ".gguf")


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def sha256(path: Path) -> str:
    with file_errors("read", path), open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def of_text(text: StrPath | None) -> str | None:
    """Its ending says whether it is a dataset."""
    return None if text is None else sha256(LocalFile.at(text).path) + Path(text).suffix


def _stamp(path: Path) -> tuple[int, ...]:
    """A copy can keep its original's time of modification, but not its time of change."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def of_model(model: Checkpoint, source: Source | None, inputs: list[Path]) -> str:
    """Hashing every weight would take as long as converting it.

    The files' stamps show any change on disk. Each tensor's first row shows what settings, such as
    an adapter's scale, make of them.
    """
    contents = hashlib.sha256(gguf.layout(model.metadata, {})[0])
    for tensor in model.tensors.values():
        contents.update(tensor.read(0, min(tensor.rows, 1)).tobytes())
    weights = (path for path in inputs if not source or path.suffix.lower() in _WEIGHTS)
    hub_revision = source and getattr(source.adapter, "revision", None)  # It has no local path.
    stamps = sorted(set(map(_stamp, weights)))
    return digest(ggtools.__version__, contents.hexdigest(), stamps, hub_revision)


def of_job(job: Job, model: str, calibration: str) -> str:
    """The headers hold the keys, and each tensor's type."""
    headers = [hashlib.sha256(output.header).hexdigest() for output in job.outputs]
    return digest(model, calibration if job.uses_importance else None, job.path.name, headers)
