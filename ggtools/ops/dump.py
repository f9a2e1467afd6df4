"""`ggtools dump`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggtools.arguments import public
from ggtools.checks.loading import load_problems
from ggtools.display import reprs
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.locate import locate, read_checkpoint
from ggtools.formats.summary import Key, summarise_key, summarise_setting
from ggtools.parallel import for_each, thread_count
from ggtools.patterns import matching
from ggtools.tensors import Tensor


@dataclass(frozen=True)
class Stats:
    """Of the finite values, but for `non_finite`."""

    minimum: float
    maximum: float
    rms: float
    zeros: int
    non_finite: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dimensions: tuple[int, ...]
    """In the format's own order: innermost first in GGUF, last in safetensors."""
    type: str
    count: int
    nbytes: int
    stats: Stats | None = None


@dataclass(frozen=True)
class Dump:
    format: str
    files: tuple[str, ...]
    size: int
    architecture: str | None
    parameters: int
    context: int | None
    bits_per_weight: float
    metadata: dict[str, Key]
    tensors: tuple[TensorInfo, ...]
    warnings: tuple[str, ...]

    __repr__ = reprs.dump


def _stats(tensor: Tensor, threads: int) -> Stats:
    pieces: dict[int, tuple[float, ...]] = {}

    def measure(rows: tuple[int, int]) -> None:
        values = tensor.values(*rows).ravel()
        count = len(values)
        low = values.min()
        high = values.max()
        if not (np.isfinite(low) and np.isfinite(high)):
            values = values[np.isfinite(values)]
            low = values.min(initial=np.inf)
            high = values.max(initial=-np.inf)
        squares = np.einsum("i,i->", values, values, dtype=np.float64)
        pieces[rows[0]] = low, high, squares, (values == 0).sum(), count - len(values)

    for_each(measure, tensor.chunks(), threads if tensor.count > 1 << 20 else 1)
    low, high, squares, zeros, bad = (
        np.array([pieces[k] for k in sorted(pieces)], float).reshape(-1, 5).T
    )
    if not (finite := tensor.count - int(bad.sum())):
        return Stats(math.nan, math.nan, math.nan, 0, tensor.count)
    return Stats(
        float(low.min()),
        float(high.max()),
        math.sqrt(squares.sum() / finite),
        int(zeros.sum()),
        int(bad.sum()),
    )


def _open(source: StrPath) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint, and the config.json that goes with a folder."""
    place = locate(source, stream=True)
    return read_checkpoint(place), place.json("config.json") if isinstance(place, Folder) else {}


@public
def read_key(source: StrPath, name: str) -> Any:
    """The whole value of one key.

    Args:
        source: A GGUF or safetensors file, a model folder or a hub id.
        name: A metadata key, or a key of a folder's config.json.

    Returns:
        The value, in Python's built-in types.

    Example:
        >>> ggtools.read_key("mini.gguf", "llama.block_count")
        2
    """
    checkpoint, config = _open(source)
    if name not in checkpoint.metadata and name not in config:
        raise GGToolsError(f"{checkpoint.name} has no key {name}")
    return checkpoint.get(name, config.get(name))


def _first(kind: type, *values: object) -> Any:
    return next((value for value in values if type(value) is kind), None)


def _context(
    checkpoint: Checkpoint, config: dict[str, Any], architecture: str | None
) -> int | None:
    stated = checkpoint.get(f"{architecture}.context_length")
    text = _first(dict, config.get("text_config"), config)
    found: int | None = _first(
        int, stated, text.get("max_position_embeddings"), text.get("n_positions")
    )
    return found


@public
def dump(
    source: StrPath, *, tensor: str | None = None, stats: bool = False, threads: int | None = None
) -> Dump:
    """Describe a GGUF file, a safetensors file or a model folder. Only `stats` reads weights.

    Args:
        source: A GGUF or safetensors file, a model folder or a hub id.
        tensor: List only the tensors that match this glob or regular expression.
        stats: Also give each listed tensor's range, RMS, zeros and non-finite values.
        threads: How many threads work. By default, one for each core that the process may use.

    Returns:
        `format`, `files`, `size`, `architecture`, `parameters`, `context`, `bits_per_weight`,
        `metadata` with long arrays shortened, `tensors`, and `warnings` of what would stop
        llama.cpp loading the file.

    Example:
        >>> result = ggtools.dump("mini.gguf", tensor="blk.0.attn_q.*")
        >>> result.architecture, [(each.name, each.type) for each in result.tensors]
        ('llama', [('blk.0.attn_q.weight', 'Q4_K')])
    """
    checkpoint, config = _open(source)
    names: Sequence[str] = list(checkpoint.tensors)
    if tensor is not None and not (names := matching(tensor, names)):
        raise GGToolsError(f"no tensor of {checkpoint.name} matches {tensor}")
    is_gguf = checkpoint.format == "gguf"
    threads = thread_count(threads)

    def describe(name: str) -> TensorInfo:
        found = checkpoint.tensors[name]
        return TensorInfo(
            name=name,
            dimensions=found.shape[::-1] if is_gguf else found.shape,
            type=found.dtype.name,
            count=found.count,
            nbytes=found.nbytes,
            stats=_stats(found, threads) if stats else None,
        )

    architecture = _first(str, checkpoint.get("general.architecture"), config.get("model_type"))
    metadata = {key: summarise_setting(value) for key, value in config.items()}
    metadata |= {key: summarise_key(value) for key, value in checkpoint.metadata.items()}
    problems = load_problems(checkpoint) if is_gguf else []
    return Dump(
        format=checkpoint.format,
        files=tuple(file.name for file in checkpoint.files),
        size=sum(file.size for file in checkpoint.files),
        architecture=architecture,
        parameters=checkpoint.parameters,
        context=_context(checkpoint, config, architecture),
        bits_per_weight=checkpoint.bits_per_weight,
        metadata=metadata,
        tensors=tuple(map(describe, names)),
        warnings=(*checkpoint.notes, *problems),
    )
