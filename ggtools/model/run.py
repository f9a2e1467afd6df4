"""The state of one forward pass, and its matrix multiplication."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ggtools.parallel import for_each
from ggtools.quant.codec import Floats
from ggtools.tensors import CHUNK_WEIGHTS, Tensor


@dataclass(frozen=True)
class Weight:
    """A tensor, or a view of one, under the name that its own format gives it."""

    name: str
    tensor: Tensor
    expert: int | None = None

    def of_expert(self, index: int) -> "Weight":
        return Weight(self.name, self.tensor.item(index), index)


@dataclass
class Run:
    """`ids` is (sequences, positions). Activations are (sequences, positions, width)."""

    ids: NDArray[np.intp]
    threads: int
    start: int = 0
    """The position of the first id."""
    cache: dict[object, Any] | None = None
    """What earlier positions left for later ones, when generating."""
    shared: dict[object, Any] = field(default_factory=dict)
    """What earlier layers left for later ones."""
    observer: Callable[[Weight, Floats], None] | None = None
    """Is shown the input rows of every multiplication."""

    @property
    def positions(self) -> NDArray[np.intp]:
        return np.arange(self.start, self.start + self.ids.shape[1])

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        """x @ weight.T, decoding a few rows of the weight at a time."""
        tensor, flat = weight.tensor, np.ascontiguousarray(x.reshape(-1, x.shape[-1]))
        if self.observer:
            self.observer(weight, flat)
        out = np.empty((len(flat), tensor.rows), np.float32)

        def compute(rows: tuple[int, int]) -> None:
            np.matmul(flat, tensor.values(*rows).T, out=out[:, rows[0] : rows[1]])

        # BLAS repacks x for every piece, so many inputs call for taller pieces.
        height = min(2 * len(flat), 1024, -(-tensor.rows // 2))
        pieces = list(tensor.chunks(max(CHUNK_WEIGHTS, height * tensor.columns)))
        for_each(compute, pieces, min(self.threads, len(pieces)))
        return out.reshape(*x.shape[:-1], tensor.rows)


@contextmanager
def computing() -> Iterator[None]:
    """The setting for forward passes: our threads instead of BLAS's, and no NaN warnings."""
    with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        yield
