"""A low-rank update, and the weight that it gives."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ggtools.dtypes import BF16, F32
from ggtools.quant.codec import Floats, Rows
from ggtools.tensors import Shape, Tensor, transposed


@dataclass(frozen=True)
class Update:
    """scale * left @ right, for one matrix or for each of a stack of experts."""

    left: Tensor
    right: Tensor
    scale: float
    lengths: Tensor | None = None
    """DoRA then gives each row of the sum a learned length."""
    lengths_of_columns: bool = False
    is_transposed: bool = False
    """Whether the weight is stored with its last two axes the other way round."""

    @property
    def rank(self) -> int:
        return self.left.columns

    @property
    def is_zero(self) -> bool:
        factors = self.left, self.right
        return not (self.scale and all(_has_values(factor) for factor in factors))

    def fits(self, shape: Shape) -> bool:
        if min(len(shape), len(self.left.shape), len(self.right.shape)) < 2 or not self.rank:
            return False
        *stack, height, width = shape
        if self.is_transposed:
            height, width = width, height
        if self.lengths and self.lengths.shape != (width if self.lengths_of_columns else height,):
            return False
        expected = (*stack, height, self.rank), (*stack, self.rank, width)
        return (self.left.shape, self.right.shape) == expected

    def applied_to(self, base: Tensor) -> Tensor:
        if self.is_transposed:
            return transposed(Merged(transposed(base), self))
        return Merged(base, self)


def _has_values(tensor: Tensor) -> bool:
    return any(tensor.values(*rows).any() for rows in tensor.chunks())


class Merged(Tensor):
    def __init__(self, base: Tensor, update: Update) -> None:
        # Rounding to the base's few levels again would lose the update.
        super().__init__(base.shape, F32, BF16 if base.origin.quantized else base.origin)
        self.base = base
        self.update = update

    def _product(self, start: int, stop: int) -> Floats:
        update = self.update
        height = self.shape[-2]
        pieces = []
        for index in range(start // height, -(-stop // height)):
            left = update.left.values(max(start, index * height), min(stop, (index + 1) * height))
            right = update.right.values(index * update.rank, (index + 1) * update.rank)
            pieces.append(left * np.float32(update.scale) @ right)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _sum(self, start: int, stop: int) -> Floats:
        total = self._product(start, stop)
        total += self.base.values(start, stop)
        return total

    @cached_property
    def _column_norms(self) -> Floats:
        squares = [np.square(self._sum(*rows)).sum(axis=0) for rows in self.chunks()]
        return np.asarray(np.sqrt(np.sum(squares, axis=0)))

    def read(self, start: int, stop: int) -> Rows:
        lengths = self.update.lengths
        with np.errstate(all="ignore"):
            total = self._sum(start, stop)
            if lengths and self.update.lengths_of_columns:
                total *= lengths.array() / self._column_norms
            elif lengths:
                total *= (lengths.array()[start:stop] / np.linalg.norm(total, axis=1))[:, None]
        return total.view(np.uint8)


@dataclass
class Changes:
    """What an adapter does, under the names of the base model's weights."""

    whole: dict[str, Tensor] = field(default_factory=dict)
    """Weights that take the place of the base's, before any update."""
    updates: dict[str, Update] = field(default_factory=dict)

    def applied_to(self, base: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = base | self.whole
        return tensors | {name: u.applied_to(tensors[name]) for name, u in self.updates.items()}
