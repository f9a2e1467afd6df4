"""`ggtools diff`."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ggtools.arguments import public
from ggtools.display import reprs
from ggtools.editing.settings_files import CONFIG, SETTINGS_FILES
from ggtools.errors import GGToolsError
from ggtools.files import File, StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.gguf import encode_value
from ggtools.formats.locate import locate, read_checkpoint
from ggtools.formats.scales import folded
from ggtools.formats.summary import Key, summarise_key, summarise_setting
from ggtools.parallel import Progress, for_each, thread_count
from ggtools.pipeline.targets import is_read_with_weights
from ggtools.tensors import Tensor


@dataclass(frozen=True)
class KeyChange:
    """A side is None where the key is absent."""

    name: str
    first: Key | None
    second: Key | None


@dataclass(frozen=True)
class TensorChange:
    name: str
    types: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    rmse: float
    relative_error: float
    """RMSE over the first tensor's RMS. Both are NaN if the shapes differ or a value is NaN."""


@dataclass(frozen=True)
class Diff:
    metadata: tuple[KeyChange, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[TensorChange, ...]
    """The worst first."""
    identical_tensors: int

    __repr__ = reprs.diff

    @property
    def equal(self) -> bool:
        return not (self.metadata or self.added or self.removed or self.changed)


def _key_changes(first: Checkpoint, second: Checkpoint) -> tuple[KeyChange, ...]:
    changes = []
    for name in first.metadata | second.metadata:
        a, b = (each.metadata.get(name) for each in (first, second))
        if a is None or b is None or encode_value(a) != encode_value(b):
            changes.append(
                KeyChange(name, *(None if v is None else summarise_key(v) for v in (a, b)))
            )
    return tuple(changes)


def _digest(file: File) -> Key:
    """The same for files that differ only in their layout."""
    if file.name.lower().endswith(".json"):
        data = json.dumps(file.json(), sort_keys=True).encode()
    else:
        data = file.content() if file.name.lower().endswith(".model") else file.text().encode()
    return Key("FILE", hashlib.sha256(data).hexdigest()[:16])


def _settings(folder: Folder) -> dict[str, Key]:
    """The keys of the settings files, and a digest of each other file that is part of the model."""
    settings: dict[str, Key] = {}
    for name in filter(is_read_with_weights, folder.names):
        if name.lower() in SETTINGS_FILES:
            prefix = "" if name.lower() == CONFIG else f"{name.lower()}:"
            settings |= {prefix + key: Key("JSON", v) for key, v in folder.json(name).items()}
        else:
            settings[name.lower()] = _digest(folder.open(name))
    return settings


def _setting_changes(first: Folder, second: Folder) -> tuple[KeyChange, ...]:
    def shown(key: Key | None) -> Key | None:
        return summarise_setting(key.value) if key and key.type == "JSON" else key

    a, b = map(_settings, (first, second))
    return tuple(
        KeyChange(name, shown(a.get(name)), shown(b.get(name)))
        for name in a | b
        if a.get(name) != b.get(name)
    )


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and all(np.array_equal(a.read(*rows), b.read(*rows)) for rows in a.chunks())


def _sum_of_squares(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _errors(
    pairs: Mapping[str, tuple[Tensor, Tensor]], threads: int, progress: Progress | None
) -> dict[str, tuple[float, float]]:
    """The RMS error and the relative error of each pair of one shape, a few rows at a time."""
    pieces: dict[str, list[tuple[float, float]]] = {name: [] for name in pairs}

    def jobs() -> Iterator[tuple[str, tuple[int, int]]]:
        done = 0
        total = sum(first.count for first, _ in pairs.values())
        for name, pair in pairs.items():
            for start, stop in max(pair, key=lambda tensor: tensor.grain).chunks():
                yield name, (start, stop)
                done += (stop - start) * pair[0].columns
                if progress:
                    progress("comparing weights", done, total)

    def compare(job: tuple[str, tuple[int, int]]) -> None:
        name, rows = job
        first, second = (tensor.values(*rows) for tensor in pairs[name])
        with np.errstate(all="ignore"):
            pieces[name].append((_sum_of_squares(first), _sum_of_squares(second - first)))

    for_each(compare, jobs(), threads)
    errors = {}
    for name, sums in pieces.items():
        # Unlike sum, fsum does not depend on the order in which the threads finished.
        signal, noise = (math.fsum(each[side] for each in sums) for side in (0, 1))
        relative = math.sqrt(noise / signal) if signal else noise and noise * math.inf
        errors[name] = math.sqrt(noise / max(pairs[name][0].count, 1)), relative
    return errors


def _tensor_changes(
    first: Checkpoint, second: Checkpoint, threads: int, progress: Progress | None
) -> tuple[TensorChange, ...]:
    """The tensors whose bytes differ, the worst first. A weight's error counts its scale in."""
    pairs = {n: (t, second.tensors[n]) for n, t in first.tensors.items() if n in second.tensors}
    applied = [each.tensors | folded(each.tensors) for each in (first, second)]
    same: dict[str, bool] = {}
    for_each(lambda name: same.setdefault(name, _same_bytes(*pairs[name])), pairs, threads)
    unequal = {name: pair for name, pair in pairs.items() if not same[name]}
    comparable = {
        n: (applied[0][n], applied[1][n]) for n, (a, b) in unequal.items() if a.shape == b.shape
    }
    errors = _errors(comparable, threads, progress)
    changes = []
    for name, (a, b) in unequal.items():
        types = (a.dtype.name, b.dtype.name)
        rmse, relative_error = errors.get(name, (math.nan, math.nan))
        changes.append(TensorChange(name, types, (a.shape, b.shape), rmse, relative_error))
    changes.sort(key=lambda change: -np.nan_to_num(change.relative_error, nan=math.inf))
    return tuple(changes)


@public
def diff(
    first: StrPath, second: StrPath, *, threads: int | None = None, progress: Progress | None = None
) -> Diff:
    """Compare two GGUF models or two safetensors models, however each is split.

    Args:
        first: A GGUF or safetensors file, a model folder or a hub id.
        second: Another, of the same format.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        `equal`; the keys that differ, in `metadata`; the names of the tensors `added` and
        `removed`; and those `changed`, each with its error, the worst first.

    Example:
        >>> ggtools.diff("mini.gguf", "mini.gguf").equal
        True
    """
    threads = thread_count(threads)
    places = [locate(source, stream=True) for source in (first, second)]
    a, b = map(read_checkpoint, places)
    if a.format != b.format:
        raise GGToolsError(
            f"{a.name} is {a.format} but {b.name} is {b.format}; use `ggtools verify` to "
            "compare those"
        )
    keys = _key_changes(a, b)
    if isinstance(places[0], Folder) and isinstance(places[1], Folder):
        keys = _setting_changes(places[0], places[1]) + keys
    changed = _tensor_changes(a, b, threads, progress)
    return Diff(
        metadata=keys,
        added=tuple(name for name in b.tensors if name not in a.tensors),
        removed=tuple(name for name in a.tensors if name not in b.tensors),
        changed=changed,
        identical_tensors=len(a.tensors.keys() & b.tensors.keys()) - len(changed),
    )
