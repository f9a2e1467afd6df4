"""The state of one forward pass, and its matrix multiplication."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ggtools.parallel import for_each
from ggtools.quant.codec import Floats
from ggtools.quant.product import Inputs
from ggtools.tensors import CHUNK_WEIGHTS, Tensor


@dataclass(frozen=True)
class Weight:
    """A tensor, or a view of one, under the name that its own format gives it."""

    name: str
    tensor: Tensor
    expert: int | None = None
    stack: Tensor | None = None
    """For an expert's matrix, the tensor of all experts."""
    columns: tuple[int, ...] = field(default=(), compare=False)
    """For comparing only: the order in which another convention has the tensor's columns."""

    def of_expert(self, index: int) -> "Weight":
        return Weight(self.name, self.tensor.item(index), index, self.tensor)


@dataclass(frozen=True, eq=False)
class Route:
    """The tokens that go to one expert, and their `rows` among those gathered for several."""

    expert: int
    tokens: NDArray[np.intp]
    rows: slice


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
    tokens: NDArray[np.intp] | None = None
    """Where only some tokens are computed, as in an expert: their rising indices in `ids.flat`."""
    as_runtime: NDArray[np.bool_] | None = None
    """For each sequence, whether to follow llama.cpp where it can only come near the source."""

    @property
    def positions(self) -> NDArray[np.intp]:
        return np.arange(self.start, self.start + self.ids.shape[1])

    def with_past(self, key: object, x: Floats) -> Floats:
        """When generating, `x` after what earlier positions left under this key."""
        if self.cache is None:
            return x
        self.cache[key] = np.concatenate([self.cache[key], x], 1) if key in self.cache else x
        joined: Floats = self.cache[key]
        return joined

    def state(self, key: object, *shape: int) -> Floats:
        """A recurrent layer's state, to be changed in place. It starts as zeros."""
        states = {} if self.cache is None else self.cache
        if key not in states:
            states[key] = np.zeros(shape, np.float32)
        found: Floats = states[key]
        return found

    def of_tokens(self, tokens: NDArray[np.intp]) -> Self:
        return replace(self, tokens=tokens)

    def rows_between(self, first: int, stop: int) -> slice:
        """The rows of a multiplication's input that hold this range of `ids.flat`."""
        if self.tokens is None:
            return slice(first, stop)
        return slice(*np.searchsorted(self.tokens, (first, stop)).tolist())

    def for_each_piece(
        self, function: Callable[[tuple[int, int]], None], tensor: Tensor, inputs: int
    ) -> None:
        """Share out ranges of a weight's rows, for a multiplication by `inputs` rows."""
        # Every piece reads all the inputs, so many inputs call for taller pieces.
        height = min(inputs, 512, -(-tensor.rows // 2))
        pieces = list(tensor.chunks(max(2 * CHUNK_WEIGHTS, height * tensor.columns)))
        for_each(function, pieces, min(self.threads, len(pieces)))

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        """x @ weight.T"""
        flat = np.ascontiguousarray(x.reshape(-1, x.shape[-1]))
        if self.observer:
            self.observer(weight, flat)
        out = np.empty((len(flat), weight.tensor.rows), np.float32)
        self.multiply_into(out, weight.tensor, flat)
        return out.reshape(*x.shape[:-1], -1)

    def multiply_into(self, out: Floats, tensor: Tensor, x: Floats) -> None:
        inputs = Inputs(x)

        def compute(rows: tuple[int, int]) -> None:
            inputs.times(tensor.read(*rows), tensor.dtype, out[:, slice(*rows)])

        self.for_each_piece(compute, tensor, len(x))

    def multiply_experts(self, stack: Weight, x: Floats, routes: Sequence[Route]) -> Floats:
        """Each route's rows of x by its expert's matrix."""
        return np.concatenate(
            [
                self.of_tokens(route.tokens).multiply(stack.of_expert(route.expert), x[route.rows])
                for route in routes
            ]
        )


@contextmanager
def computing() -> Iterator[None]:
    """The setting for forward passes: our threads instead of BLAS's, and no NaN warnings."""
    with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        yield
