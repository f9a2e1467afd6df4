"""Single tensors for Python programs: open a model, read rows, save arrays."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.locate import open_checkpoint
from ggtools.ops.choose import find_type
from ggtools.ops.written import Written, write_all
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Entry, Format, lay_out
from ggtools.quant.codec import Floats
from ggtools.tensors import InMemory, Tensor


def open(source: StrPath) -> Checkpoint:
    """Read the headers of a GGUF or safetensors file, a folder or a hub model."""
    return open_checkpoint(source)


def read(checkpoint: Checkpoint, name: str, rows: slice | None = None) -> Floats:
    """A tensor as float32, or only some of its rows, as a matrix."""
    if name not in checkpoint.tensors:
        raise GGToolsError(f"{checkpoint.name} has no tensor {name}")
    tensor = checkpoint.tensors[name]
    wanted = range(tensor.rows)[rows or slice(None)]
    if not wanted or not tensor.count:
        return np.empty(tensor.shape if rows is None else (len(wanted), tensor.columns), np.float32)
    if rows is None:
        return tensor.array()
    return tensor.values(min(wanted[0], wanted[-1]), max(wanted[0], wanted[-1]) + 1)[:: wanted.step]


def save(
    path: StrPath,
    tensors: Mapping[str, ArrayLike | Tensor],
    metadata: Metadata | None = None,
    *,
    types: Mapping[str, str] | None = None,
    force: bool = False,
) -> Written:
    """Write a GGUF file, or a safetensors file if the name says so.

    Arrays become F32 and an opened model's tensors are copied, unless `types` names another type.
    """
    form: Format = "safetensors" if Path(path).suffix.lower() == ".safetensors" else "gguf"
    entries = []
    for name, given in tensors.items():
        tensor = given if isinstance(given, Tensor) else InMemory.of(given)
        if name in (types or {}):
            entry = Entry(name, tensor, find_type((types or {})[name]))
        else:
            entry = (
                Entry.copy(name, tensor) if isinstance(given, Tensor) else Entry(name, tensor, F32)
            )
        storable = entry.dtype.gguf_id is not None and tensor.count and len(tensor.shape) <= 4
        if form == "safetensors":
            storable = entry.dtype.gguf_id is None or not entry.dtype.quantized
        if not storable or tensor.columns % entry.dtype.block:
            raise GGToolsError(f"{form} cannot hold {name}, {list(tensor.shape)}, as {entry.dtype}")
        entries.append(entry)
    if form == "safetensors" and not all(
        isinstance(value, str) for value in (metadata or {}).values()
    ):
        raise GGToolsError("safetensors metadata must be strings")
    return write_all([lay_out(Path(path), form, metadata or {}, entries)], (), force, Workers())
