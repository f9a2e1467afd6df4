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
    """Read a model's headers, and none of its weights.

    Args:
        source: A GGUF or safetensors file, a model folder or a hub id.

    Returns:
        The model's `metadata` and `tensors`, by name. Its `get(key)` gives a value in Python's
        built-in types, and `ggtools.read` gives a tensor's weights.

    Example:
        >>> model = ggtools.open("mini.gguf")
        >>> model.get("llama.block_count"), model.tensors["token_embd.weight"].shape
        (2, (512, 256))
    """
    return open_checkpoint(source)


@public
def read(checkpoint: Checkpoint, name: str, rows: slice | None = None) -> Floats:
    """Decode a tensor of any type, or only some of its rows.

    Args:
        checkpoint: A model, from `ggtools.open`.
        name: The tensor's name.
        rows: The rows to read, counted through all axes but the last.

    Returns:
        A float32 array in NumPy order: of the tensor's shape, or with `rows` a matrix.

    Example:
        >>> ggtools.read(ggtools.open("mini.gguf"), "token_embd.weight", slice(0, 8)).shape
        (8, 256)
    """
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

    Args:
        path: The file to write.
        tensors: By name: arrays, which become F32, or an opened model's tensors, which are copied.
        metadata: For GGUF, a NumPy value keeps its type, and a Python value gets the one that
            llama.cpp demands for its key. For safetensors, only strings.
        types: Other types for some of the tensors, by name: {"weight": "q8_0"}.
        force: Replace the file if it exists.

    Returns:
        The `paths` that were written, their `size` in bytes, and `notes`.

    Example:
        >>> written = ggtools.save("w.gguf", {"w": [[0.5, 1.5]]}, types={"w": "f16"})
        >>> ggtools.read(ggtools.open("w.gguf"), "w").tolist()
        [[0.5, 1.5]]
    """
    form: Format = "safetensors" if Path(path).suffix.lower() == ".safetensors" else "gguf"
    types = types or {}
    if unknown := [name for name in types if name not in tensors]:
        raise GGToolsError(f"types names tensors that are not being saved: {listing(unknown)}")
    entries = [_entry(name, given, types.get(name), form) for name, given in tensors.items()]
    output = lay_out(file_path(path, form), form, _metadata(metadata or {}, form), entries)
    return write_all([output], (), force, Workers())
