"""Single tensors for Python programs: open a model, read rows, save arrays."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ggtools.arguments import public
from ggtools.conversion.choose import find_type
from ggtools.dtypes import F32, SAFETENSORS_DTYPES
from ggtools.errors import GGToolsError, listing
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.gguf import MAX_RANK
from ggtools.formats.locate import open_checkpoint
from ggtools.formats.values import gguf_value
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Entry, Format, lay_out
from ggtools.pipeline.written import Written, file_path, write_all
from ggtools.quant.codec import Floats
from ggtools.tensors import InMemory, Tensor


@public
def open(source: StrPath) -> Checkpoint:
    """Read the headers of a GGUF or safetensors file, a folder or a hub model."""
    return open_checkpoint(source)


@public
def read(checkpoint: Checkpoint, name: str, rows: slice | None = None) -> Floats:
    """A tensor as float32, or only some of its rows, as a matrix."""
    if name not in checkpoint.tensors:
        raise GGToolsError(f"{checkpoint.name} has no tensor {name}")
    tensor = checkpoint.tensors[name]
    try:
        wanted = range(tensor.rows)[rows or slice(None)]
    except (TypeError, ValueError) as error:
        raise GGToolsError(f"cannot read the rows {rows}: {error}") from None
    if not wanted or not tensor.count:
        return np.empty(tensor.shape if rows is None else (len(wanted), tensor.columns), np.float32)
    if rows is None:
        return tensor.array()
    return tensor.values(min(wanted[0], wanted[-1]), max(wanted[0], wanted[-1]) + 1)[:: wanted.step]


def _in_memory(name: str, given: object) -> InMemory:
    try:
        array = np.asarray(given)
        if array.dtype.kind in "cOSUmM":
            raise TypeError(f"it holds {array.dtype}")
        with np.errstate(over="ignore"):  # Writing refuses the infinities.
            values = np.ascontiguousarray(array, np.float32)
    except (TypeError, ValueError) as error:
        raise GGToolsError(f"tensor {name} is not an array of real numbers: {error}") from None
    if array.dtype.kind in "iu" and (values != array).any():
        raise GGToolsError(f"tensor {name} holds integers that float32 would round")
    if not values.size:
        return InMemory(np.empty((0, 0), np.uint8), values.shape, F32)
    return InMemory.of(values)


def _entry(name: str, given: object, type_name: str | None, form: Format) -> Entry:
    if isinstance(given, Tensor) and type_name is None:
        entry = Entry.copy(name, given)
    else:
        tensor = given if isinstance(given, Tensor) else _in_memory(name, given)
        entry = Entry(name, tensor, F32 if type_name is None else find_type(type_name))
    shape = entry.tensor.shape
    if form == "safetensors":
        storable = entry.dtype.name in SAFETENSORS_DTYPES and name != "__metadata__"
    else:
        storable = entry.dtype.gguf_id is not None and 0 not in shape and len(shape) <= MAX_RANK
    if not storable or entry.tensor.columns % entry.dtype.block:
        raise GGToolsError(f"{form} cannot hold {name}, {list(shape)}, as {entry.dtype}")
    return entry


def _metadata(given: Mapping[str, object], form: Format) -> Metadata:
    if form == "safetensors" and not all(isinstance(value, str) for value in given.values()):
        raise GGToolsError("safetensors metadata must be strings")
    architecture = str(given.get("general.architecture"))
    return {key: gguf_value(key, value, architecture) for key, value in given.items()}


@public
def save(
    path: StrPath,
    tensors: Mapping[str, object],
    metadata: Mapping[str, object] | None = None,
    *,
    types: Mapping[str, str] | None = None,
    force: bool = False,
) -> Written:
    """Write a GGUF file, or a safetensors file if the name says so.

    Arrays become F32 and an opened model's tensors are copied, unless `types` names another type.
    """
    form: Format = "safetensors" if Path(path).suffix.lower() == ".safetensors" else "gguf"
    types = types or {}
    if unknown := [name for name in types if name not in tensors]:
        raise GGToolsError(f"types names tensors that are not being saved: {listing(unknown)}")
    entries = [_entry(name, given, types.get(name), form) for name, given in tensors.items()]
    output = lay_out(file_path(path, form), form, _metadata(metadata or {}, form), entries)
    return write_all([output], (), force, Workers())
