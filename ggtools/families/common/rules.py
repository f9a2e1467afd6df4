"""Rules: how one GGUF tensor is made from a source's tensors, and taken apart again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.quant.codec import Floats
from ggtools.tensors import (
    Mapped,
    Reshaped,
    Reunited,
    Shape,
    Stacked,
    Tensor,
    scaled,
    select_rows,
    shifted,
    transposed,
)


class Axis(Enum):
    """Which axis of a weight, (outputs, inputs), a transform moves.

    A bias moves with the rows. So would an adapter's B matrix, and its A with the columns.
    """

    NONE = "nothing moves, though values may change"
    ROWS = "the outputs are reordered"
    COLUMNS = "the inputs are reordered"
    BOTH = "rows and columns change places"


class Transform(NamedTuple):
    """A view of a source tensor as GGUF has it, and the inverse."""

    axis: Axis
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], Tensor]

    def then(self, other: "Transform") -> "Transform":
        """At most one of the two may move anything."""
        return Transform(
            other.axis if self.axis is Axis.NONE else self.axis,
            lambda tensor: other.forward(self.forward(tensor)),
            lambda tensor: self.backward(other.backward(tensor)),
        )


SAME = Transform(Axis.NONE, lambda tensor: tensor, lambda tensor: tensor)
TRANSPOSE = Transform(Axis.BOTH, transposed, transposed)
PLUS_ONE = Transform(Axis.NONE, partial(shifted, amount=1), partial(shifted, amount=-1))


def _decay(log_rate: Floats) -> Floats:
    return -np.exp(log_rate)


def _log_rate(decay: Floats) -> Floats:
    return np.log(-decay)


DECAY = Transform(Axis.NONE, partial(Mapped, function=_decay), partial(Mapped, function=_log_rate))
"""From a recurrent layer's A_log to its A."""


def scale(factors: float | np.ndarray) -> Transform:
    """Folds a multiplier into a weight, or one into each of its rows."""
    return Transform(
        Axis.NONE, partial(scaled, factors=factors), partial(scaled, factors=1 / factors)
    )


def reshape(stored: Shape, shape: Shape) -> Transform:
    """For a small tensor."""
    return Transform(Axis.NONE, partial(Reshaped, shape=shape), partial(Reshaped, shape=stored))


def reorder(order: Sequence[int], axis: Axis = Axis.ROWS) -> Transform:
    """In each run of len(order) rows or columns, the new one at i is the old one at order[i]."""
    inverse = np.argsort(order).tolist()
    index = {Axis.ROWS: -2, Axis.COLUMNS: -1}[axis]
    return Transform(
        axis,
        lambda tensor: select_rows(tensor, len(order), order, index),
        lambda tensor: select_rows(tensor, len(order), inverse, index),
    )


def pair_halves(head_size: int) -> Transform:
    """transformers rotates row j of a head with row j + size/2; llama.cpp wants them adjacent.

    This is `permute` in llama.cpp's conversion/llama.py.
    """
    return reorder([j // 2 + j % 2 * head_size // 2 for j in range(head_size)])


class Pool:
    """Hands out a model's tensors, and remembers what was asked for in vain or never."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.unused = dict.fromkeys(tensors)
        self.missing: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, shape: Shape) -> Tensor | None:
        if name not in self.tensors:
            self.missing.append(name)
            return None
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise GGToolsError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        self.unused.pop(name, None)
        return tensor


@dataclass(frozen=True)
class Rule:
    """`shape` is the GGUF tensor's, in NumPy order."""

    source: str
    target: str
    shape: Shape
    transform: Transform = SAME
    stored_shape: Shape | None = None
    """The source tensor's shape, where the transform changes it."""

    def gather(self, pool: Pool) -> Tensor | None:
        tensor = pool.take(self.source, self.stored_shape or self.shape)
        return tensor and self.transform.forward(tensor)

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The source tensors, given all the GGUF tensors."""
        return {self.source: self.transform.backward(tensors[self.target])}


class Share(NamedTuple):
    """The rows that one GGUF tensor takes from each run of a fused tensor's rows."""

    target: str
    rows: Sequence[int]
    transform: Transform = SAME


@dataclass(frozen=True, kw_only=True)
class ShareRule(Rule):
    """One of the tensors that the source stores as one."""

    own: Share
    shares: tuple[Share, ...]

    def gather(self, pool: Pool) -> Tensor | None:
        assert self.stored_shape
        whole = pool.take(self.source, self.stored_shape)
        period = sum(len(share.rows) for share in self.shares)
        return whole and self.own.transform.forward(select_rows(whole, period, self.own.rows))

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.stored_shape
        parts = [(s.transform.backward(tensors[s.target]), s.rows) for s in self.shares]
        return {self.source: Reunited(parts, self.stored_shape)}


@dataclass(frozen=True)
class ExpertsRule(Rule):
    """One matrix of every expert. `source` has {} for the expert's number.

    transformers 5 may instead store them `fused` in one tensor: as its part `half` of
    two (gate, then up), or with `half` None as the whole of it.
    """

    fused: tuple[str, ...] = ()
    half: int | None = None

    def gather(self, pool: Pool) -> Tensor | None:
        stack = self._stack(pool)
        return stack and self.transform.forward(stack)

    def _stack(self, pool: Pool) -> Tensor | None:
        experts, height, width = self.shape
        fused = next((name for name in self.fused if name in pool), None)
        if fused is None:
            parts = [pool.take(self.source.format(e), (height, width)) for e in range(experts)]
            return Stacked([p for p in parts if p], self.shape) if all(parts) else None
        if self.half is None:
            return pool.take(fused, self.shape)
        both = pool.take(fused, (experts, 2 * height, width))
        rows = range(self.half * height, (self.half + 1) * height)
        return both and select_rows(both, 2 * height, rows)

    def scatter(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stack = self.transform.backward(tensors[self.target])
        return {self.source.format(e): stack.item(e) for e in range(self.shape[0])}
