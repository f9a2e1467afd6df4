"""Runs a model a layer at a time, and shows what each weight is multiplied by."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats.imatrix import Importance
from ggtools.model.network import Model
from ggtools.model.run import Run, Weight
from ggtools.parallel import Progress
from ggtools.quant.codec import Floats
from ggtools.tensors import Tensor

if TYPE_CHECKING:
    from ggtools.model.pooling import TextNetwork

BATCH_TOKENS = 2048


class NotFiniteError(GGToolsError):
    """The forward pass overflowed, or met a NaN weight."""


@dataclass
class Seen:
    """One matrix of inputs, and the weights that read it: each a name and an expert or None."""

    rows: Floats
    readers: dict[tuple[str, int | None], None] = field(default_factory=dict)


def layer_inputs(model: "TextNetwork", ids: np.ndarray, threads: int) -> Iterator[list[Seen]]:
    """The inputs within each layer, and then the head's."""
    seen: dict[int, Seen] = {}

    def observe(weight: Weight, rows: Floats) -> None:
        if not np.isfinite(rows.sum()):
            raise NotFiniteError(f"the inputs of {weight.name} are not finite")
        # Holding the rows keeps their address unique.
        seen.setdefault(rows.ctypes.data, Seen(rows)).readers[weight.name, weight.expert] = None

    def collected() -> list[Seen]:
        return [seen.pop(key) for key in list(seen)]

    run = Run(ids, threads, observer=observe)
    x = model.embed(run)
    for layer in model.layers:
        x = layer(x, run)
        yield collected()
    if isinstance(model, Model):
        observe(model.head.output.weight, model.head.final_norm(x, run).reshape(-1, x.shape[-1]))
    else:
        model.head(x, run)
    yield collected()


def measure_importance(
    model: "TextNetwork",
    tensors: dict[str, Tensor],
    ids: np.ndarray,
    threads: int,
    progress: Progress | None,
) -> dict[str, Importance]:
    """The summed squared inputs of each of `tensors` that the text reaches."""
    entries: dict[str, Importance] = {}
    batches = np.array_split(ids, -(-ids.size // BATCH_TOKENS))
    steps = (layer for batch in batches for layer in layer_inputs(model, batch, threads))
    for done, layer in enumerate(steps, 1):
        for seen in layer:
            squares = np.einsum("ij,ij->j", seen.rows, seen.rows)
            for name, expert in (reader for reader in seen.readers if reader[0] in tensors):
                experts = 1 if expert is None else tensors[name].shape[0]
                entry = entries.setdefault(name, Importance.blank(experts, len(squares)))
                entry.sums[expert or 0] += squares
                entry.counts[expert or 0] += len(seen.rows)
        if progress:
            progress("measuring importance", done, len(batches) * (len(model.layers) + 1))
    return entries
